"""An accepted finding stays in the report, and counts nowhere."""

import pytest

from mlflow_doctor import Config, Detector, Doctor, DoctorError, Report, Severity, TrainingStopped
from mlflow_doctor.engine.judge import judge
from mlflow_doctor.engine.ruleset import RuleSet
from mlflow_doctor.testing import make_run
from tests.tracking.helpers import BROKEN, HEALTHY


def rule(name, severity, symptoms=()):
    class Rule(Detector):
        rule = name
        needs = ("loss",)
        explains = symptoms

        def detect(self, run):
            yield self.diagnose(Severity(severity), f"Found {name}")

    return Rule


def judged(rules, tags=None, **accept):
    return judge(make_run(loss=HEALTHY, tags=tags), RuleSet(Config(accept=accept), rules))


def test_it_stays_visible_and_counts_nowhere():
    report = judged([rule("hot", "warning")], hot="we like it so")
    for each in (report, Report.from_dict(report.to_dict())):
        assert [(found.rule, found.accepted) for found in each.diagnoses] == [("hot", "we like it so")]
        assert (each.status, each.health_score, each.flagged_rules, each.verdict) == ("healthy", 1.0, [], [])
        assert each.summary.endswith("(+1 accepted)")


def test_a_warning_goes_with_its_cause_and_a_critical_symptom_stands_alone():
    rules = [rule("hot", "warning", ("smoke", "fire")), rule("smoke", "warning", ("smell",))]
    report = judged([*rules, rule("smell", "warning"), rule("fire", "critical")], hot="why not")
    assert (report.flagged_rules, report.accepted_rules) == (["fire"], ["hot", "smoke", "smell"])
    assert [found.rule for found in report.causes] == ["fire", "hot"]
    assert (report.summary, report.health_score) == ("Found fire (+3 accepted)", 0.5)


def test_accepting_a_symptom_leaves_its_cause():
    report = judged([rule("hot", "warning", ("smoke",)), rule("smoke", "warning")], smoke="harmless")
    assert report.flagged_rules == ["hot"]
    assert [found.accepted for found in report.symptoms_of(report.causes[0])] == ["harmless"]


@pytest.mark.parametrize(
    ("tags", "accept", "note"),
    [
        ({}, {"fire": "seen"}, "accepted only as a warning"),
        ({}, {"fire": "Critical: seen"}, None),
        ({"doctor.accept.fire": "seen"}, {}, None),
        ({"doctor.accept.fire": "warning: seen"}, {}, "accepted only as a warning"),
        ({"doctor.accept.fire": " "}, {}, "until it has a reason"),
        ({"doctor.accept.fier": "seen"}, {}, "Did you mean 'fire'?"),
        ({"doctor.accept": "fire"}, {}, "names no rule"),
    ],
)
def test_what_covers_a_critical_finding(tags, accept, note):
    report = judged([rule("fire", "critical")], tags, **accept)
    if note is None:
        assert (report.status, report.diagnoses[0].accepted, report.notes) == ("healthy", "seen", [])
    else:
        assert report.status == "critical" and note in report.notes[0]


def test_it_is_not_announced_and_stops_nothing(capsys):
    def train(**config):
        doctor = Doctor({"stop_on": "critical", **config})
        return [found for step, loss in enumerate(BROKEN) for found in doctor.log(step, loss=loss)]

    assert train(accept={"non-finite": "critical: a test"}) == []
    assert capsys.readouterr().err == ""
    with pytest.raises(TrainingStopped):
        train()


@pytest.mark.parametrize(
    ("accept", "message"),
    [
        ({"loss-spike": ""}, "needs a reason"),
        ({"loss-spike": True}, "needs a reason"),
        (["loss-spike"], "loss-spike=REASON"),
        ({"loss-spoke": "fine"}, "Did you mean 'loss-spike'"),
    ],
)
def test_a_wrong_setting_is_explained(accept, message):
    with pytest.raises(DoctorError, match=message):
        Doctor({"accept": accept})
