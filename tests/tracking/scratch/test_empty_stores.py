"""A store that does not exist, or cannot be read, counts as empty and is left as it is."""

import contextlib
import logging
import os
import shutil
import socket
import sqlite3

import mlflow
import pytest
from mlflow import MlflowClient

from mlflow_doctor.tracking.scratch import hold_back_writes, real_store
from tests.support import free_port, run_script
from tests.tracking.scratch.processes import contents, in_process


@pytest.fixture
def work(tmp_path):
    (tmp_path / "work").mkdir()
    return tmp_path / "work"


def log_and_read_back(work, uri, experiment='Bob\'s "best"'):
    """Return the warnings of a script that logs to `uri`."""
    warnings = []
    logger = logging.getLogger("mlflow.doctor")
    logger.setLevel(logging.WARNING)  # A command that an earlier test ran in this process has quieted MLflow.
    logger.addFilter(lambda record: warnings.append(record.getMessage()))
    os.chdir(work)
    hold_back_writes(work.parent / "scratch")
    mlflow.set_tracking_uri(uri)
    mlflow.set_experiment(experiment)
    with mlflow.start_run() as run:
        mlflow.log_metrics({"loss": 1, "loss/train": 2})
        mlflow.log_params({"model/depth": 3, "model": "mlp"})
        mlflow.log_text("text", "notes.txt")
    [found] = mlflow.search_runs(filter_string=f"run_id = '{run.info.run_id}'", output_format="list")
    assert found.data.metrics == {"loss": 1, "loss/train": 2}
    assert found.data.params == {"model/depth": "3", "model": "mlp"}
    MlflowClient().create_registered_model(run.info.run_id)
    assert run.info.run_id in [each.name for each in mlflow.search_registered_models()]
    assert "MLFLOW_HTTP_REQUEST_MAX_RETRIES" not in os.environ
    return warnings


@pytest.mark.parametrize("uri", [None, "sqlite:///new/own.db", "sqlite:///:memory:", "new/mlruns", "file:./mlruns"])
def test_a_store_that_does_not_exist_is_not_made(work, uri):
    assert in_process(log_and_read_back, work, uri) == []
    assert contents(work) == {}


def test_an_empty_folder_stays_empty(work):
    assert in_process(log_and_read_back, work, str(work), "mine") == []
    assert contents(work) == {}


@pytest.mark.parametrize("state", ["no tables", "no default experiment", "older schema", "no database"])
def test_a_database_is_not_completed(work, empty_database, state):
    path = work / "own.db"
    path.touch()
    if state in ("no default experiment", "older schema"):
        shutil.copy(empty_database, path)
    if state == "older schema":
        with contextlib.closing(sqlite3.connect(path)) as database:
            database.executescript("DROP TABLE input_tags; UPDATE alembic_version SET version_num = '3500859a5d39'")
    if state == "no database":
        path.write_text("These are notes, and no database. " * 10)
    before = contents(work)
    warnings = in_process(log_and_read_back, work, "sqlite:///own.db")
    assert contents(work) == before
    assert bool(warnings) == (state != "no tables")


@pytest.mark.parametrize("scheme", ["http", "postgresql+psycopg2"])
def test_a_server_that_refuses_is_not_waited_for(work, scheme):
    warnings = in_process(log_and_read_back, work, f"{scheme}://me:hunter2@127.0.0.1:{free_port()}/team")
    assert "counts as empty" in warnings[0]
    assert "did not answer" not in str(warnings)
    assert "hunter2" not in str(warnings)


@pytest.mark.parametrize("scheme", ["http", "postgresql+psycopg2"])
def test_a_silent_server_is_waited_for_once_by_all_processes(work, scheme, monkeypatch):
    monkeypatch.setattr(real_store, "FIRST_ANSWER_SECONDS", 0.2)
    with socket.create_server(("127.0.0.1", 0)) as silent:
        uri = f"{scheme}://127.0.0.1:{silent.getsockname()[1]}/team"
        [warning] = in_process(log_and_read_back, work, uri)
        assert "did not answer" in warning
        assert in_process(log_and_read_back, work, uri) == []


def test_a_script_with_no_store_yet_never_imports_the_database_code(work):
    source = f"""
        import pathlib, sys
        from mlflow_doctor.tracking.scratch import hold_back_writes

        assert "mlflow" not in sys.modules
        import mlflow

        hold_back_writes(pathlib.Path({str(work.parent / "scratch")!r}))
        mlflow.set_tracking_uri("sqlite:///own.db")
        mlflow.set_experiment("mine")
        mlflow.log_metric("loss", 1)
        assert "mlflow.store.tracking.sqlalchemy_store" not in sys.modules
    """
    run_script(source, work)
    assert list(contents(work)) == ["script.py"]
