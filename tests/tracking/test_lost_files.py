"""A verdict is never lowered for lack of evidence, and tags are written whatever happens to the files."""

import json
import shutil
import threading
from pathlib import Path

import mlflow
import pytest

from mlflow_doctor.engine import live_run
from mlflow_doctor.tracking.artifacts import DoctorFolder
from tests.support import cli, eventually, stored_json
from tests.tracking.helpers import BROKEN, HEALTHY, log_curve, stored_run, tags_of

DAMAGE = {
    "folder gone": shutil.rmtree,
    "no evidence": lambda folder: (folder / "evidence.json").unlink(),
    "no report": lambda folder: (folder / "report.json").unlink(),
    "evidence cut": lambda folder: (folder / "evidence.json").write_text('{"schema_version": 1, "evi'),
    "report empty": lambda folder: (folder / "report.json").write_text(""),
    "wrong shape": lambda folder: (folder / "evidence.json").write_text('{"schema_version":1,"evidence":{"ending":5}}'),
}


def folder_of(client, run_id):
    return Path(client.get_run(run_id).info.artifact_uri.removeprefix("file://"), "doctor")


def crashed_run(client):
    with pytest.raises(MemoryError), mlflow.start_run() as run:
        log_curve(client, run.info.run_id, HEALTHY)
        raise MemoryError
    return run.info.run_id


def verdict(client, run_id):
    return tags_of(client, run_id)["doctor.status"], tags_of(client, run_id)["doctor.rules"]


@pytest.mark.parametrize("damage", DAMAGE)
def test_neither_scans_nor_an_evaluation_erase_a_crash(client, damage):
    scanned, evaluated = crashed_run(client), crashed_run(client)
    for run_id in (scanned, evaluated):
        DAMAGE[damage](folder_of(client, run_id))
    with mlflow.start_run(run_id=evaluated):
        mlflow.log_metric("test_accuracy", 0.9)
    for _ in range(2):
        assert cli("scan", "--all", "--force").exit_code == 1
        assert verdict(client, scanned) == verdict(client, evaluated) == ("critical", "crashed")
    assert "ran out of memory" in stored_json(client, scanned)["summary"]


def test_a_run_whose_evidence_is_lost_is_no_longer_called_healthy(client):
    with mlflow.start_run() as run:
        log_curve(client, run.info.run_id, HEALTHY)
    DAMAGE["no evidence"](folder_of(client, run.info.run_id))
    cli("scan", "--all")
    report = stored_json(client, run.info.run_id)
    assert (report["status"], report["health_score"]) == ("unknown", None)
    assert report["lost_evidence"] in report["summary"]


def test_files_older_than_the_tags_do_not_lower_the_verdict(client):
    run_id = stored_run(client, HEALTHY)
    client.set_tag(run_id, "doctor.status", "warning")
    client.set_tag(run_id, "doctor.rules", "low-disk")
    for _ in range(2):
        cli("scan", "--all", "--force")
        assert verdict(client, run_id) == ("warning", "low-disk")


def test_a_finding_that_needed_the_runs_own_settings_outlasts_them(client, monkeypatch):
    monkeypatch.setenv("MLFLOW_DOCTOR_ROLES", "loss=objective")
    with mlflow.start_run() as run:
        log_curve(client, run.info.run_id, [*HEALTHY, *[float("nan")] * 3, *HEALTHY[-1:]], "objective")
    monkeypatch.delenv("MLFLOW_DOCTOR_ROLES")
    before = verdict(client, run.info.run_id)
    shutil.rmtree(folder_of(client, run.info.run_id))
    cli("scan", "--all")
    assert verdict(client, run.info.run_id) == before != ("healthy", "")


@pytest.mark.parametrize("damage", ["evidence cut", "report empty", "newer"])
def test_a_resumed_run_is_tagged_whatever_its_files_hold(client, damage):
    run_id = stored_run(client, HEALTHY)
    report = folder_of(client, run_id) / "report.json"
    report.write_text('{"schema_version": 99}') if damage == "newer" else DAMAGE[damage](report.parent)
    with mlflow.start_run(run_id=run_id):
        log_curve(client, run_id, BROKEN[-5:], first=40)
    assert verdict(client, run_id) == ("critical", "non-finite")
    assert json.loads(report.read_text()).get("status") == (None if damage == "newer" else "critical")


@pytest.mark.parametrize("call", ["read", "write"])
def test_an_artifact_store_that_hangs_does_not_hold_back_the_tags(client, monkeypatch, call):
    run_id, stuck, released = stored_run(client, HEALTHY), threading.Event(), threading.Event()
    monkeypatch.setattr(live_run, "CLOSING_SECONDS", 1.0)
    monkeypatch.setattr(DoctorFolder, call, lambda *_: stuck.set() or released.wait())
    try:
        with pytest.raises(MemoryError), mlflow.start_run(run_id=run_id):
            log_curve(client, run_id, BROKEN[-5:], first=40)
            assert stuck.wait(30)
            raise MemoryError
        eventually(lambda: set(verdict(client, run_id)[1].split(",")) == {"crashed", "non-finite"})
    finally:
        released.set()
