"""What any release has stored must keep opening. Add a sample with each new `schema_version`; never edit one."""

import json

from mlflow_doctor import Report
from mlflow_doctor.core import report
from mlflow_doctor.tracking import stored
from tests.support import ROOT, cli, cli_json, flagged
from tests.tracking.helpers import stored_run

SAMPLES = ROOT / "tests" / "samples"


def test_the_current_versions_have_samples():
    assert (SAMPLES / f"report-v{report.SCHEMA_VERSION}.json").exists()
    assert (SAMPLES / f"evidence-v{stored.EVIDENCE_VERSION}.json").exists()


def test_a_version_1_report_opens_whole():
    saved = json.loads((SAMPLES / "report-v1.json").read_text())
    again = Report.from_dict(saved).to_dict()
    assert {key: again[key] for key in saved} == saved
    assert "CRITICAL crashed" in cli("show", SAMPLES / "report-v1.json").stdout


def test_version_1_evidence_is_judged_again(client, switched_off):
    run_id = stored_run(client, [2.0, 1.9, 1.8, 1.7, 0.0, 0.0], tags={"doctor.status": "critical"})
    client.log_text(run_id, (SAMPLES / "evidence-v1.json").read_text(), "doctor/evidence.json")
    assert flagged(cli_json("scan", "--all")["runs"][0]) == {"crashed", "non-finite"}
