"""What any release has stored must keep opening. Add a sample with each new `schema_version`; never edit one."""

import json
from dataclasses import asdict, dataclass

import pytest

from mlflow_doctor import Config, Measurement, Report
from mlflow_doctor.core import report, storage
from mlflow_doctor.core.errors import InputError
from mlflow_doctor.core.evidence import file
from mlflow_doctor.core.evidence.data import Data
from mlflow_doctor.core.evidence.machine import Machine
from mlflow_doctor.core.evidence.measurement import class_of
from mlflow_doctor.core.evidence.process import Ending
from mlflow_doctor.engine.judge import judge
from mlflow_doctor.engine.ruleset import RuleSet
from mlflow_doctor.testing import make_run
from tests.support import ROOT, cli, cli_json, flagged
from tests.tracking.helpers import stored_run

SAMPLES = ROOT / "tests" / "samples"


def test_the_current_versions_have_samples():
    assert (SAMPLES / f"report-v{report.SCHEMA_VERSION}.json").exists()
    assert (SAMPLES / f"evidence-v{file.SCHEMA_VERSION}.json").exists()


def test_a_version_1_report_opens_whole():
    saved = json.loads((SAMPLES / "report-v1.json").read_text())
    assert holds(Report.from_dict(saved).to_dict(), saved)
    assert "CRITICAL crashed" in cli("show", SAMPLES / "report-v1.json").stdout


def test_version_1_evidence_is_judged_again(client, switched_off):
    run_id = stored_run(client, [2.0, 1.9, 1.8, 1.7, 0.0, 0.0], tags={"doctor.status": "critical"})
    client.log_text(run_id, (SAMPLES / "evidence-v1.json").read_text(), "doctor/evidence.json")
    assert flagged(cli_json("scan", "--all")["runs"][0]) == {"crashed", "non-finite"}


# Each release wrote one of these for the same script. It logs a dataset with copies, never calls zero_grad, and then
# runs out of memory, beside a plugin that counts cores. Only the host, the paths and the list of packages were edited.
OF_ONE_SCRIPT = ["evidence-v1-loop-v1.json", "evidence-v1-loop-v2.json", "evidence-v2.json"]


@dataclass
class Cores(Measurement):
    kind = "cores"
    count: int


def opened(name):
    return file.from_text((SAMPLES / name).read_text(), name)


@pytest.mark.parametrize("name", OF_ONE_SCRIPT)
def test_each_releases_evidence_gives_the_same_verdict(name):
    report = judge(make_run(evidence=opened(name)), RuleSet(Config(ignore=["scheduler-not-stepped"])))
    assert set(report.flagged_rules) == {"crashed", "missing-zero-grad", "duplicate-rows"}
    assert not [skip for skip in report.skipped if "failed" in skip.reason or "could not be read" in skip.reason]
    assert {"Machine", "Data", "Training loop"} <= {section.title for section in report.sections}


@pytest.mark.parametrize("name", OF_ONE_SCRIPT)
def test_every_stored_record_opens_and_is_written_again_unchanged(name):
    evidence = opened(name)
    for records in evidence.to_dict().values():
        for kind, found in records.items():
            assert len(evidence.all(class_of(kind))) == len(found), kind
    assert evidence[Cores] == Cores(1)
    text = file.to_text(evidence)
    assert file.to_text(file.from_text(text, name)) == text


def holds(new, old):
    """Whether each value of `old` is in `new`, at the same place."""
    if isinstance(old, dict):
        return all(holds(new[key], value) for key, value in old.items() if key != "schema_version")
    if isinstance(old, list):
        return len(new) == len(old) and all(map(holds, new, old))
    return new == old


@pytest.mark.parametrize("name", OF_ONE_SCRIPT[:2])
def test_the_upgrade_loses_nothing(name):
    old, evidence = json.loads((SAMPLES / name).read_text())["evidence"], opened(name)

    def typed(kind):
        return storage.strict([asdict(each) for each in evidence.all(class_of(kind))])

    for kind in ("machine", "usage", "data"):
        assert holds(typed(kind), [old[kind]]), kind
    ending = evidence[Ending]
    assert holds(asdict(ending) | {"kind": ending.how, "type": ending.exception}, old["ending"])

    loop = old["loop"]
    assert holds(loop | {"framework": ""}, typed("loop")[0])
    assert {each.name: each.values.tolist() for each in evidence.series()} == {
        name: points["values"] for name, points in loop["series"].items()
    }
    if loop["schema_version"] == 2:
        assert all(holds(typed(kind), records) for kind, records in loop["measurements"].items())
    else:
        groups = [{key: value for key, value in each.items() if key != "scored"} for each in loop["parameters"]]
        assert holds(typed("parameters"), groups) and holds(typed("units"), loop["units"])
        assert [each["question"] for each in typed("facts")] == [each["kind"] for each in loop["facts"]]


def test_what_version_1_could_not_gather_keeps_its_reason():
    data = json.loads((SAMPLES / OF_ONE_SCRIPT[1]).read_text())["evidence"]["data"]
    data |= {"facts": {"big.csv": "could not be checked"}, "unchecked": ["big.csv"]}
    evidence = file.upgrade({"machine": {"unavailable": "it hung"}, "data": data, "temperature": 21.5})
    assert evidence.lacks(Machine) == "it hung"
    assert Data in evidence and evidence.why_missing(Data.kind) == "big.csv could not be checked"
    assert evidence.to_dict()["temperature"] == {"temperature": [{"value": 21.5}]}


@pytest.mark.parametrize("stored", [[], {"loop": 5}, {"loop": {"loop": 5}}, {"loop": {"loop": [5]}}])
@pytest.mark.parametrize("version", [1, 2])
def test_a_damaged_file_is_a_clear_error(version, stored):
    with pytest.raises(InputError, match=r"holds no evidence|no schema_version"):
        file.from_text(json.dumps({"schema_version": version, "evidence": stored}), "the file")
