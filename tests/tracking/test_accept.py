"""Accepting a finding in a stored or a live run."""

from pathlib import Path

import mlflow
import pytest

from mlflow_doctor import TrainingStopped
from mlflow_doctor.engine import writer
from mlflow_doctor.tracking import open_runs
from tests.curves import changed, falling
from tests.support import cli, eventually, stored_json
from tests.tracking.helpers import BROKEN, HEALTHY, log_curve, stored_run, tags_of


def version_of(client, run_id):
    client.create_registered_model("churn")
    client.create_model_version("churn", f"runs:/{run_id}/model", run_id=run_id)
    return "models:/churn/1"


def test_the_command_updates_the_run_and_its_models_and_can_be_undone(client):
    run_id = stored_run(client, BROKEN, run_name="mine")
    model = version_of(client, run_id)
    assert cli("accept", "mine", "non-finite", "--reason", "saved before, at step 29").exit_code == 0
    tags = tags_of(client, run_id)
    assert tags["doctor.accept.non-finite"] == "critical: saved before, at step 29"
    assert (tags["doctor.status"], tags["doctor.rules"]) == ("healthy", "")
    assert stored_json(client, run_id)["diagnoses"][-1]["accepted"] == "saved before, at step 29"
    assert client.get_model_version("churn", "1").tags["doctor.status"] == "healthy"
    page = "http://localhost:5000/#/models/churn/versions/1"
    assert [cli(*each).exit_code for each in (["gate", model], ["gate", page], ["scan", "--all"])] == [0, 0, 0]

    assert cli("accept", "mine", "non-finite", "--undo").exit_code == 0
    assert client.get_model_version("churn", "1").tags["doctor.status"] == "critical"
    assert cli("gate", model).exit_code == 1


def test_wrong_uses_write_nothing(client, switched_off):
    run_id = stored_run(client, BROKEN)
    cases = {
        "It has non-finite": ["loss-spike", "--reason", "fine"],
        "either --reason": ["non-finite", "--reason", " "],
        "has no tag": ["non-finite", "--undo"],
    }
    for words, arguments in cases.items():
        done = cli("accept", run_id, *arguments)
        assert done.exit_code == 2 and words in done.stderr
    assert not [name for name in tags_of(client, run_id) if name.startswith("doctor.")]


def test_the_command_covers_a_warning_only_as_a_warning(client, switched_off):
    run_id = stored_run(client, changed(falling(200, noise=0.02), slice(120, 121), 30.0).tolist())
    cli("accept", run_id, "loss-spike", "--reason", "one bad batch")
    assert tags_of(client, run_id)["doctor.accept.loss-spike"] == "warning: one bad batch"


def test_a_tag_or_a_setting_counts_for_a_run_that_was_judged_before(client):
    run_id = stored_run(client, BROKEN)
    assert cli("gate", run_id).exit_code == 1
    client.set_tag(run_id, "doctor.accept.non-finite", "known")
    assert cli("gate", run_id).exit_code == 0
    client.delete_tag(run_id, "doctor.accept.non-finite")
    assert cli("gate", run_id).exit_code == 1
    Path("pyproject.toml").write_text('[tool.mlflow-doctor.accept]\nnon-finite = "critical: known"')
    assert cli("scan", "--all").exit_code == 0
    Path("pyproject.toml").unlink()
    assert cli("scan", "--all").exit_code == 1


def test_a_later_evaluation_keeps_what_the_project_has_accepted_since(client):
    run_id = stored_run(client, BROKEN)
    Path("pyproject.toml").write_text('[tool.mlflow-doctor.accept]\nnon-finite = "critical: known"')
    with mlflow.start_run(run_id=run_id):
        mlflow.log_metric("test_accuracy", 0.9)
    assert tags_of(client, run_id)["doctor.status"] == "healthy"


def test_an_accepted_crash_passes_the_gate_and_earns_no_score(client):
    with pytest.raises(OSError), mlflow.start_run() as run:
        log_curve(client, run.info.run_id, HEALTHY)
        raise OSError("the upload failed")
    cli("accept", run.info.run_id, "crashed", "--reason", "the model was saved")
    assert cli("gate", run.info.run_id).exit_code == 0
    assert "doctor.score" not in tags_of(client, run.info.run_id)


def test_stop_on_lets_a_version_through_once_its_finding_is_accepted(client, monkeypatch):
    run_id = stored_run(client, BROKEN)
    monkeypatch.setenv("MLFLOW_DOCTOR_STOP_ON", "critical")
    with pytest.raises(TrainingStopped):
        version_of(client, run_id)
    client.set_tag(run_id, "doctor.accept.non-finite", "known")
    assert client.create_model_version("churn", f"runs:/{run_id}/model", run_id=run_id).version == 1


def test_a_live_run_learns_of_a_tag_from_the_ui(client, monkeypatch):
    monkeypatch.setattr(writer, "RETRY_SECONDS", 0.02)
    with mlflow.start_run() as run:
        run_id = run.info.run_id
        live = open_runs.find(run_id).live
        log_curve(client, run_id, BROKEN)
        eventually(lambda: live.check() and "as of step 39" in tags_of(client, run_id).get("doctor.summary", ""))
        behind_our_back = client._tracking_client.store
        behind_our_back.set_tag(run_id, mlflow.entities.RunTag("doctor.accept.non-finite", "known"))
        eventually(lambda: live.check() and tags_of(client, run_id)["doctor.status"] == "healthy")
        assert "doctor.score" not in tags_of(client, run_id)
        behind_our_back.delete_tag(run_id, "doctor.accept.non-finite")
    assert tags_of(client, run_id)["doctor.status"] == "critical"
    assert "as of" not in tags_of(client, run_id)["doctor.summary"]


def test_a_project_can_take_back_what_it_accepted_when_the_run_was_made(client):
    Path("pyproject.toml").write_text('[tool.mlflow-doctor.accept]\nnon-finite = "critical: known"')
    run_id = stored_run(client, BROKEN)
    assert cli("gate", run_id).exit_code == 0
    Path("pyproject.toml").write_text("[tool.mlflow-doctor.accept]")
    assert cli("gate", run_id).exit_code == 1


def test_a_scan_of_the_whole_store_writes_this_projects_acceptance_to_no_run(client):
    run_id = stored_run(client, BROKEN)
    Path("pyproject.toml").write_text('[tool.mlflow-doctor.accept]\nnon-finite = "critical: known"')
    assert cli("scan", "--all").exit_code == 0
    assert tags_of(client, run_id)["doctor.status"] == "critical"
    assert cli("scan", "--experiment", "Default").exit_code == 0
    assert tags_of(client, run_id)["doctor.status"] == "healthy"
