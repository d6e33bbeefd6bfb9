"""Unchecked is not healthy: the summary names the evidence that nothing could be made of."""

import json

import pytest

from mlflow_doctor import Config, Detector, Inconclusive, NotChecked, Report
from mlflow_doctor.core.evidence.file import upgrade
from mlflow_doctor.core.evidence.measurement import CURVES, Missing
from mlflow_doctor.core.evidence.process import Activity
from mlflow_doctor.engine.judge import judge
from mlflow_doctor.engine.ruleset import RuleSet
from mlflow_doctor.testing import loop_evidence, make_run
from tests.curves import falling
from tests.support import ROOT

LOOP = json.loads((ROOT / "tests/rules/loop/loop-v1.json").read_text())


class Passes(Detector):
    """Finds nothing."""

    rule, needs = "passes", ("loop",)

    def detect(self, run):
        return []


class Fails(Passes):
    """Raises."""

    rule = "fails"

    def detect(self, run):
        raise RuntimeError("no")


@pytest.mark.parametrize(
    ("loop", "detectors", "is_unchecked"),
    [
        (LOOP, [Passes], False),
        (LOOP | {"blind": {"probe": "backward failed"}}, [Passes], True),
        ({"unavailable": "the hooks failed"}, [Passes], True),
        (None, [Passes], False),
    ],
)
def test_a_loop_that_could_not_be_checked_is_named(loop, detectors, is_unchecked):
    report = judge(
        make_run(loss=falling(), evidence=upgrade({"loop": loop} if loop else {})), RuleSet(Config(), detectors)
    )
    assert ("but the loop could not be checked" in report.summary) == is_unchecked


def judged(evidence, detectors=None, **curves):
    return judge(make_run(loss=falling(), evidence=evidence, **curves), RuleSet(Config(), detectors))


@pytest.mark.parametrize(
    ("evidence", "detectors", "reason"),
    [
        (loop_evidence(), [Passes, Fails], "the rule failed: RuntimeError: no"),
        ([Missing("loop", "it was cut off", may_hide_fault=True)], [Passes], "it was cut off"),
        (loop_evidence(Missing("loop", "half was dropped", may_hide_fault=True)), [Passes], "half was dropped"),
        ([Missing(CURVES, "lines were passed over", may_hide_fault=True)], None, "lines were passed over"),
    ],
)
def test_a_gap_that_could_hide_a_fault_leaves_no_score(evidence, detectors, reason):
    report = judged(evidence, detectors)
    for each in report, Report.from_dict(report.to_dict()):
        assert (each.status, each.health_score, list(each.gaps)) == ("unknown", None, [reason])
        assert each.summary.startswith("Not fully checked") and each.summary.endswith(reason)


def test_a_gap_that_no_rule_reads_limits_nothing():
    assert judged(loop_evidence(Missing(CURVES, "cut", may_hide_fault=True)), [Passes]).status == "healthy"


def test_a_finding_stands_beside_a_gap():
    report = judged([Missing(CURVES, "cut", may_hide_fault=True)], grad_norm=[float("nan")] * 50)
    assert (report.status, report.flagged_rules) == ("warning", ["non-finite"])


class Waits(Detector):
    """Cannot tell yet whether the run is alive."""

    rule, needs = "waits", (Activity,)

    def detect(self, run):
        raise Inconclusive("no heartbeat")


class FailsToWait(Fails):
    """Raises, under the name of the built-in rule about silence."""

    rule, needs = "stalled", (Activity,)


def test_a_doubt_about_signs_of_life_is_a_silence_under_any_name_and_a_failure_is_none():
    report = judged([Activity("RUNNING", 0)], [Waits, FailsToWait])
    for each in report, Report.from_dict(report.to_dict()):
        assert (each.silence, each.lasting_gaps) == ("No heartbeat", ["the rule failed: RuntimeError: no"])


class DoesNotApply(Passes):
    """Has nothing to judge."""

    rule = "does-not-apply"

    def detect(self, run):
        raise NotChecked("there is no GPU")


@pytest.mark.parametrize(
    ("evidence", "settings", "tag", "unchecked"),
    [
        (loop_evidence(), {"ignore": "passes"}, "", []),
        (loop_evidence(), {"select": "does-not-apply"}, "", []),
        (loop_evidence(), {}, "passes", []),
        ([Missing("loop", "the hooks failed")], {"ignore": "passes"}, "does-not-apply", []),
        ([Missing("loop", "the hooks failed")], {"ignore": "passes"}, "", ["loop"]),
    ],
)
def test_what_is_ignored_is_not_what_could_not_be_checked(evidence, settings, tag, unchecked):
    run = make_run(loss=falling(), evidence=evidence, tags={"doctor.ignore": tag})
    assert judge(run, RuleSet(Config(**settings), [Passes, DoesNotApply])).unchecked == unchecked
