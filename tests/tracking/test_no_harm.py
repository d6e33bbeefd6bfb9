"""Whatever goes wrong on our side or the store's, the user's program goes on as it would have."""

import json
import re
import shutil
import signal
import sqlite3
import sys
import time
from pathlib import Path
from unittest.mock import Mock

import mlflow
import pytest
from mlflow import MlflowClient
from mlflow.exceptions import MlflowException

from mlflow_doctor.core.evidence.process import Ending
from mlflow_doctor.engine import live_run
from mlflow_doctor.tracking import open_runs
from tests.support import WITH_MLFLOW, Server, eventually, flagged, python_path, run_script, stored_json
from tests.tracking.helpers import BROKEN, HEALTHY, log_curve, stored_run, tags_of


def locally_saved_report(stderr):
    (message,) = [line for line in stderr.splitlines() if line.startswith("mlflow-doctor: ")]
    return json.loads(Path(re.search(r"saved in (\S+)", message)[1]).read_text())


def test_mlflows_errors_and_results_are_unchanged(client):
    with mlflow.start_run() as run:
        assert mlflow.log_param("lr", 0.1) == 0.1
        with pytest.raises(MlflowException, match="Changing param values is not allowed"):
            mlflow.log_param("lr", 0.2)
        with pytest.raises(MlflowException):
            mlflow.log_metric("loss", "high")
        assert mlflow.log_metric("loss", 1.0, synchronous=False).wait() is None
        assert client.log_metric(run_id=run.info.run_id, key="loss", value=0.5, step=1) is None
        assert not any(key.startswith("doctor") for key in run.data.tags)
    assert stored_json(client, run.info.run_id)["metrics"]["loss"]["count"] == 2
    with pytest.raises(MlflowException):
        client.set_terminated("0" * 32)


@pytest.mark.parametrize("kind", [SystemExit, RuntimeError])
def test_a_signal_that_lands_while_we_follow_a_call_reaches_the_script(client, on_signal, capfd, kind):
    class Signalling(float):
        def item(self):
            if sys._getframe(1).f_globals["__name__"].startswith("mlflow_doctor."):
                signal.raise_signal(signal.SIGUSR1)
            return float(self)

    def handler(number, frame):
        raise kind("pre-empted")

    on_signal(handler)
    with mlflow.start_run() as run:
        with pytest.raises(kind, match="pre-empted"):
            client.log_metric(run.info.run_id, "loss", Signalling(1.0))
        log_curve(client, run.info.run_id, BROKEN, first=1)
    assert tags_of(client, run.info.run_id)["doctor.rules"] == "non-finite"
    assert "failed" not in capfd.readouterr().err


def test_an_artifact_store_that_refuses(client, tmp_path, capfd):
    (tmp_path / "a-file").touch()
    run_id = stored_run(client, BROKEN, client.create_experiment("closed", str(tmp_path / "a-file" / "below")))
    assert tags_of(client, run_id)["doctor.rules"] == "non-finite"
    assert flagged(locally_saved_report(capfd.readouterr().err)) == {"non-finite"}


def test_a_store_that_refuses_our_tags(client, tmp_path, capfd, monkeypatch):
    # MLflow takes the refusal for a race, and would sleep for 13 s between its attempts.
    monkeypatch.setattr("mlflow.store.tracking.sqlalchemy_store.time", Mock(wraps=time, sleep=lambda seconds: None))
    with sqlite3.connect(tmp_path / "mlflow.db") as database:
        database.execute(
            "CREATE TRIGGER read_only BEFORE INSERT ON tags WHEN NEW.key LIKE 'doctor%' "
            "BEGIN SELECT RAISE(ABORT, 'permission denied'); END"
        )
    run_id = stored_run(client, BROKEN)
    assert client.get_run(run_id).info.status == "FINISHED"
    assert flagged(locally_saved_report(capfd.readouterr().err)) == {"non-finite"}


@pytest.mark.trial
def test_a_server_that_hangs_and_then_dies(store, empty_database, tmp_path, capfd, monkeypatch):
    monkeypatch.setenv("MLFLOW_HTTP_REQUEST_MAX_RETRIES", "0")
    assert live_run.CLOSING_SECONDS < 10
    monkeypatch.setattr(live_run, "CLOSING_SECONDS", 1.0)
    (tmp_path / "server").mkdir()
    shutil.copy(empty_database, tmp_path / "server" / "mlflow.db")
    with Server(tmp_path / "server") as server:
        remote = MlflowClient(server.url)
        hung, dead = (stored_run(remote, HEALTHY, status="RUNNING") for _ in range(2))
        server.signal(signal.SIGSTOP)
        open_runs.find(hung).live.close(Ending("ended"))  # As at exit, where MLflow calls nothing.
        open_runs.forget(open_runs.find(hung))
        assert locally_saved_report(capfd.readouterr().err)["status"] == "healthy"
        server.kill()
        with pytest.raises(MlflowException, match="Connection"):
            remote.set_terminated(dead)
        assert locally_saved_report(capfd.readouterr().err)["status"] == "healthy"


def test_a_description_at_the_limit_is_never_cut(client):
    text = "x" * (mlflow.utils.validation.MAX_TAG_VAL_LENGTH - 20)
    run_id = stored_run(client, BROKEN, tags={"mlflow.note.content": text})
    assert (tags_of(client, run_id)["mlflow.note.content"], tags_of(client, run_id)["doctor.status"]) == (
        text,
        "critical",
    )


def test_five_thousand_metric_names_from_eight_threads(client):
    from concurrent.futures import ThreadPoolExecutor

    def log(thread):
        metrics = [mlflow.entities.Metric(f"layer_{thread}_{number}/mean", 0.5, 1, 0) for number in range(625)]
        client.log_batch(run.info.run_id, metrics=metrics)

    with mlflow.start_run() as run, ThreadPoolExecutor(8) as pool:
        log_curve(client, run.info.run_id, BROKEN)
        list(pool.map(log, range(8)))
    report = eventually(lambda: stored_json(client, run.info.run_id))
    assert (flagged(report), len(report["metrics"])) == ({"non-finite"}, 5001)


def test_forked_workers_broken_plugins_and_the_users_own_state(client, tmp_path):
    plugins = tmp_path / "site" / "broken-1.0.dist-info"
    plugins.mkdir(parents=True)
    (plugins / "METADATA").write_text("Metadata-Version: 2.1\nName: broken\nVersion: 1.0\n")
    (plugins / "entry_points.txt").write_text("[mlflow_doctor]\nbroken = no_such_module\n")
    source = """
        import os, random, sys, warnings
        import mlflow, numpy

        numpy.seterr(all="raise")
        client = mlflow.MlflowClient()
        client.search_experiments()
        states = random.getstate(), numpy.random.get_state()[1].tolist()
        warnings.filterwarnings("error", module="mlflow_doctor")
        run_id = client.create_run("0", run_name="parent").info.run_id
        for worker in range(3):
            if not (child := os.fork()):
                client.log_metric(run_id, "worker_score", worker, step=worker)
                own = client.create_run("0", run_name="worker").info.run_id
                for step, loss in enumerate([2.0, 1.0]):
                    client.log_metric(own, "loss", loss, step=step)
                client.set_terminated(own)
                sys.exit(0)  # which runs the exit handlers that it inherited
            assert os.waitpid(child, 0)[1] == 0
            assert "doctor.status" not in client.get_run(run_id).data.tags
        for step, loss in enumerate([2.0, 0.0, float("inf"), float("nan")]):
            client.log_metric(run_id, "loss", loss, step=step)
        client.set_terminated(run_id)
        assert "torch" not in sys.modules
        assert states == (random.getstate(), numpy.random.get_state()[1].tolist())
    """
    done = run_script(source, tmp_path, warm=WITH_MLFLOW, PYTHONPATH=python_path(tmp_path / "site"))
    assert [line.split(",")[0] for line in done.stderr.splitlines() if line.startswith("mlflow-doctor: ")] == [
        "mlflow-doctor: the plugin broken failed to load"
    ]
    runs = client.search_runs(["0"])
    assert sorted(run.data.tags["doctor.status"] for run in runs) == ["critical", "healthy", "healthy", "healthy"]
    assert stored_json(client, runs[0].info.run_id)["skipped"][0]["rule"] == "plugin:broken"


def test_an_mlflow_whose_private_class_has_moved_still_imports(store, tmp_path):
    source = """
        import builtins

        def moved(name, globals=None, *rest, original=builtins.__import__, **named):
            asked_by_us = (globals or {}).get("__name__", "").startswith("mlflow_doctor")
            if asked_by_us and name == "mlflow.tracking._tracking_service.client":
                raise ModuleNotFoundError(name)
            return original(name, globals, *rest, **named)

        builtins.__import__ = moved
        import mlflow

        with mlflow.start_run():
            mlflow.log_metric("loss", float("nan"))
    """
    assert run_script(source, tmp_path).stderr.count("mlflow-doctor: cannot attach") == 1


def test_importing_us_first_still_attaches_and_importing_mlflow_loads_little_of_us(client, tmp_path):
    source = """
        import sys
        import mlflow_doctor
        import mlflow

        assert not {"mlflow_doctor.rules", "mlflow_doctor.core.run", "pluggy", "duckdb", "pynvml"} & sys.modules.keys()
        mlflow.start_run()
    """
    run_script(source, tmp_path)
    assert client.search_runs(["0"])[0].data.tags["doctor.status"] == "unknown"


def test_a_logged_model_does_not_come_to_require_us(client, tmp_path):
    pytest.importorskip("torch")

    class Model(mlflow.pyfunc.PythonModel):
        def load_context(self, context):
            import torch  # which is when the probe wakes

            self.one = torch.ones(1)

        def predict(self, context, model_input, params=None):
            return model_input

    mlflow.pyfunc.save_model(tmp_path / "model", python_model=Model())
    requirements = (tmp_path / "model" / "requirements.txt").read_text()
    assert "torch" in requirements and "doctor" not in requirements


JOINS_EVERY_THREAD = """
import threading, mlflow
with mlflow.start_run():
    mlflow.log_metric("loss", 1.0)
    names = [thread.name for thread in threading.enumerate()]
    for thread in threading.enumerate():
        if thread is not threading.current_thread():
            thread.join()
print(names)
"""


def test_a_script_that_joins_every_thread_does_not_wait_for_ours(store, tmp_path):
    assert "mlflow-doctor-check" in run_script(JOINS_EVERY_THREAD, tmp_path, timeout=120, warm=WITH_MLFLOW).stdout
