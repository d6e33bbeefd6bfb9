"""Stores that differ from a plain SQLite file: in their threads, their artifacts, their links and their workspaces."""

import json
import os
import shutil
import threading
from pathlib import Path
from types import SimpleNamespace

import mlflow
import pytest
import sqlalchemy
from mlflow.entities import FileInfo
from mlflow.store.artifact.artifact_repo import ArtifactRepository
from mlflow.store.artifact.artifact_repository_registry import _artifact_repository_registry

from mlflow_doctor.core.evidence.process import Ending
from mlflow_doctor.tracking import dialects, open_runs
from tests.support import cli, eventually, flagged, stored_json
from tests.tracking.helpers import BROKEN, HEALTHY, log_curve, stored_run, tags_of


@pytest.mark.parametrize("pool", ["StaticPool", "SingletonThreadPool", "memory", "shared memory"])
def test_a_store_that_is_not_for_threads_is_used_only_by_the_users_thread(store, monkeypatch, pool):
    uri = {"memory": "sqlite:///:memory:", "shared memory": "sqlite:///file:a?mode=memory&cache=shared&uri=true"}
    monkeypatch.setenv("MLFLOW_SQLALCHEMYSTORE_POOLCLASS", {"memory": "", "shared memory": "QueuePool"}.get(pool, pool))
    client, threads = mlflow.MlflowClient(uri.get(pool, store)), set()
    engine = client._tracking_client.store.engine
    sqlalchemy.event.listen(engine, "checkout", lambda *_: threads.add(threading.current_thread().name))
    stored_run(client, HEALTHY, tags={"doctor.reference": "true"})
    run_id = stored_run(client, BROKEN, status="RUNNING")
    assert tags_of(client, run_id)["doctor.rules"] == "non-finite"
    client.set_terminated(run_id)
    report = stored_json(client, run_id)
    assert (report["finished"], "worse-than-reference" in report["passed"]) == (True, True)
    assert threads == {threading.current_thread().name}


def test_a_process_that_can_start_no_thread_still_trains_and_gets_its_verdict(client, monkeypatch):
    def refuse(thread):
        raise RuntimeError("can't start new thread")

    monkeypatch.setattr(threading.Thread, "start", refuse)
    assert tags_of(client, stored_run(client, BROKEN))["doctor.rules"] == "non-finite"


class WriteOnce(ArtifactRepository):
    """Refuses a second upload to one path, as Azure ML does, and cannot delete, like Databricks."""

    def _path(self, path):
        return Path(self.artifact_uri.removeprefix("once://store"), path or "")

    def log_artifact(self, local_file, artifact_path=None):
        self._path(artifact_path).mkdir(parents=True, exist_ok=True)
        with (self._path(artifact_path) / Path(local_file).name).open("xb") as target:
            target.write(Path(local_file).read_bytes())

    def log_artifacts(self, local_dir, artifact_path=None):
        raise NotImplementedError

    def list_artifacts(self, path=None):
        return [FileInfo(f"{path}/{each.name}", False, 1) for each in self._path(path).glob("*")]

    def _download_file(self, remote_file_path, local_path):
        shutil.copy(self._path(remote_file_path), local_path)

    def delete_artifacts(self, artifact_path=None):
        raise mlflow.MlflowException("Not implemented yet")


def test_a_store_that_neither_replaces_nor_deletes_files(client, tmp_path, monkeypatch):
    monkeypatch.setitem(_artifact_repository_registry._registry, "once", WriteOnce)
    experiment = client.create_experiment("once", f"once://store{tmp_path}/blobs")
    with pytest.raises(MemoryError), mlflow.start_run(experiment_id=experiment) as run:
        run_id = run.info.run_id
        log_curve(client, run_id, BROKEN)
        eventually(lambda: len(client.list_artifacts(run_id, "doctor")) == 3)
        raise MemoryError
    for version in (2, 3):
        tags = tags_of(client, run_id)
        assert tags["doctor.report"] == f"doctor/report-{version}.json"
        assert f"/artifacts/doctor/report-{version}.html)" in tags["mlflow.note.content"]
        report = json.loads(Path(client.download_artifacts(run_id, tags["doctor.report"], tmp_path)).read_text())
        assert (flagged(report), report["lost_evidence"]) == ({"crashed", "non-finite"}, None)
        cli("scan", "--all")
    cleared = cli("scan", "--all", "--clear")
    assert (cleared.exit_code, "cannot delete doctor/evidence-2.json, doctor/evidence.json" in cleared.stderr) == (
        0,
        True,
    )
    assert [tag for tag in tags_of(client, run_id) if "doctor" in tag or "note" in tag] == []


@pytest.mark.parametrize(
    ("uri", "link", "running"),
    [
        ("http://host", "#/experiments/7/runs/abc", "RUNNING"),
        ("arn:aws:sagemaker:eu:1:mlflow-tracking-server/a", "#/experiments/7/runs/abc", "RUNNING"),
        ("databricks://profile", "/ml/experiments/7/runs/abc", "RUNNING"),
        ("azureml://eu.api.invalid/mlflow", None, "Running"),
    ],
)
def test_hosted_stores_get_their_own_links_and_filters(uri, link, running):
    run = SimpleNamespace(info=SimpleNamespace(run_id="abc", experiment_id="7"))
    assert (dialects.is_server(uri), dialects.run_link(uri, run)) == (True, link)
    assert dialects.status_filter(uri, "RUNNING") == f"attributes.status = '{running}'"


@pytest.mark.skipif(not hasattr(mlflow, "set_workspace"), reason="this MLflow has no workspaces")
def test_a_run_is_written_in_its_own_workspace_after_the_script_has_left_it(store, monkeypatch):
    from mlflow.utils.workspace_context import WorkspaceContext

    monkeypatch.setenv("MLFLOW_ENABLE_WORKSPACES", "true")
    client = mlflow.MlflowClient(store)
    client.create_workspace("team-a")
    with WorkspaceContext("team-a"):
        run_id = stored_run(client, BROKEN, client.create_experiment("theirs"), status="RUNNING")
    opened = open_runs.find(run_id)
    open_runs.forget(opened)
    opened.live.close(Ending("ended"))  # As at exit.
    assert "MLFLOW_WORKSPACE" not in os.environ
    with WorkspaceContext("team-a"):
        tags = tags_of(client, run_id)
    assert (tags["doctor.checked"], "report.html?workspace=team-a)" in tags["mlflow.note.content"]) == ("closed", True)
