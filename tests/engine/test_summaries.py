"""A verdict claims no more than the run has earned."""

import pytest

from mlflow_doctor import Config, Doctor, Report
from mlflow_doctor.core.evidence.process import Ending
from mlflow_doctor.engine.judge import judge
from mlflow_doctor.engine.ruleset import RuleSet
from mlflow_doctor.testing import make_run
from tests.tracking.helpers import BROKEN, HEALTHY


def judged(loss, **run):
    return judge(make_run(loss=loss, **run), RuleSet(Config(ignore="crashed")))


@pytest.mark.parametrize("status", ["FINISHED", "FAILED", "KILLED"])
@pytest.mark.parametrize("how", ["interrupted", "crash"])
def test_a_run_that_was_cut_short_has_no_score_whatever_mlflow_lists(how, status):
    report = judged(HEALTHY, evidence=[Ending(how, status)])
    assert report.health_score is None and not report.summary.startswith("No problem")


def test_a_live_verdict_says_when_it_held():
    for loss in (HEALTHY, BROKEN):
        report = judged(loss, finished=False, observed_at=1_700_000_000)
        assert report.summary.endswith(" (as of step 39, 2023-11-14 22:13 UTC)")
        assert Report.from_dict(report.to_dict()).summary == report.summary
        ended = judged(loss, observed_at=1_700_000_000)
        assert ended.judged_at is None and "as of" not in ended.summary
    assert judged(HEALTHY, finished=False).health_score is None


def test_the_count_of_checks_gives_way_to_what_was_not_seen():
    assert Report(passed=["a", "b"]).summary == "No problem found by 2 checks"
    expected = "No problem found, but the training loop was not observed and no validation was logged"
    assert judged(HEALTHY).summary == expected


def test_a_console_log_has_no_status_in_mlflow(tmp_path):
    lines = [f"step {step} loss {loss:.4f}" for step, loss in enumerate(HEALTHY)]
    lines += ["Traceback (most recent call last):", '  File "train.py", line 9, in <module>', "KeyError: 'x'"]
    (tmp_path / "train.log").write_text("\n".join(lines))
    report = Doctor().load(tmp_path / "train.log").report()
    assert (report.flagged_rules, report.run_status) == (["crashed"], None)
    ignoring = Doctor({"ignore": "crashed"}).load(tmp_path / "train.log").report()
    assert ignoring.summary.startswith("Crashed.") and ignoring.health_score is None
