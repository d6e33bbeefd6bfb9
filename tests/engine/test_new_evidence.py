"""What a record class says of itself is all that the engine needs to know of a new kind of evidence."""

from dataclasses import dataclass

import mlflow
import pytest

from mlflow_doctor import Collector, Config, Detector, Log, Measurement, Missing, Severity
from mlflow_doctor.engine.builder import RunBuilder
from mlflow_doctor.engine.collectors import CollectorGroup
from mlflow_doctor.engine.judge import judge, judge_measurements
from mlflow_doctor.engine.registry import as_detector
from mlflow_doctor.engine.ruleset import RuleSet
from mlflow_doctor.testing import assert_quiet, make_run
from mlflow_doctor.tracking import open_runs
from tests.curves import falling
from tests.support import stored_json


@dataclass
class Harvest(Measurement):
    kind = "harvest"
    when_missing = "nothing was harvested"
    name_in_summary = "the harvest"
    shows_training = True

    tonnes: int


@dataclass
class SoilTest(Measurement):
    kind = "soil-test"
    is_on_request = True

    acidity: float


class PoorHarvest(Detector):
    rule = "poor-harvest"
    needs = (Harvest,)

    def detect(self, run):
        if not run.evidence[Harvest].tonnes:
            yield self.diagnose(Severity.WARNING, "Nothing grew")


class SourSoil(Detector):
    rule = "sour-soil"
    needs = (SoilTest,)

    def detect(self, run):
        if run.evidence[SoilTest].acidity < 5:
            yield self.diagnose(Severity.WARNING, "The soil is sour")


class Gathers(Collector):
    def __init__(self, *found, name=""):
        self.found, self.name = found, name

    def collect(self, wait):
        return self.found


RULES = RuleSet(Config(), [PoorHarvest, SourSoil])


def test_a_rule_is_skipped_with_its_records_reason_unless_that_comes_only_on_request():
    report = judge(make_run(loss=falling()), RULES)
    assert [(skip.rule, skip.reason) for skip in report.skipped] == [("poor-harvest", "nothing was harvested")]
    assert not report.unchecked
    failed = judge(make_run(evidence=[Missing("soil-test", "the probe broke")]), RULES)
    assert ("sour-soil", "the probe broke") in [(skip.rule, skip.reason) for skip in failed.skipped]


@pytest.mark.parametrize(
    ("found", "status"),
    [(SoilTest(4.0), "warning"), (SoilTest(7.0), "healthy"), (Missing("soil-test", "-"), "unknown")],
)
def test_a_report_of_one_record_lists_only_its_rules(found, status):
    rules = RuleSet(Config())
    rules.add(SourSoil)
    report = judge_measurements([found], rules, "the field")
    listed = [*report.flagged_rules, *report.passed, *(skip.rule for skip in report.skipped)]
    assert (report.status, report.source, listed) == (status, "the field", ["sour-soil"])


def test_a_record_can_be_all_the_training_that_a_run_has():
    assert judge(make_run(evidence=[Harvest(3)]), RULES).status == "healthy"
    assert judge(make_run(evidence=[SoilTest(7.0)]), RULES).status == "unknown"


def test_what_a_reader_left_out_limits_the_verdict():
    builder = RunBuilder(RULES)
    builder.add_log(Log([], evidence=[Harvest(3), Missing("harvest", "one field was flooded")]))
    report = builder.judge(finished=True)
    assert report.passed == ["poor-harvest"] and "but the harvest could not be checked" in report.summary


def test_evidence_may_arrive_after_the_run_has_ended(client):
    def gather(collector, run_id=None):
        with mlflow.start_run(run_id) as run:
            mlflow.log_metric("score", 0.9)
            open_runs.find(run.info.run_id).live.add_collectors([collector])
        return run.info.run_id

    run_id = gather(Gathers(Harvest(3), name="spring"))
    gather(Gathers(Harvest(4), name="autumn"), run_id)
    stored = stored_json(client, run_id, "evidence.json")["evidence"]
    assert (stored["spring"], stored["autumn"]) == ({"harvest": [{"tonnes": 3}]}, {"harvest": [{"tonnes": 4}]})
    assert stored_json(client, run_id)["status"] == "healthy"


def test_collectors_of_one_class_add_up_and_one_that_fails_costs_only_its_own(capsys):
    group = CollectorGroup()
    group.start([Gathers(Harvest(1)), Gathers({"tonnes": 5}), Gathers(Harvest(2))])
    assert group.collect(wait=False).all(Harvest) == [Harvest(1), Harvest(2)]
    assert "Gathers failed" in capsys.readouterr().err


def test_a_metric_may_have_the_name_of_a_measurement():
    class Units(Detector):
        rule = "units"
        needs = ("units",)

        def detect(self, run):
            return []

    assert_quiet(Units, make_run(units=[1.0, 2.0]))


@pytest.mark.parametrize(("needs", "message"), [(Harvest, r"as in \(Harvest,\)"), ((dict,), "neither a name nor")])
def test_a_mistake_in_needs_is_explained(needs, message):
    with pytest.raises(TypeError, match=message):
        as_detector(type("Mistaken", (PoorHarvest,), {"needs": needs}))
