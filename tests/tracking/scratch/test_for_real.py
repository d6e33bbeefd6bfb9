"""With `check --log`, local stores are written under a prefix that nothing stored or returned shows."""

import os
import shutil
from pathlib import Path

import mlflow
import pytest
from mlflow import MlflowClient

from mlflow_doctor.tracking.scratch import write_for_real
from tests.tracking.scratch.processes import Multiplier, contents, factor_of, in_process, log_multiplier


@pytest.mark.parametrize("uri", [None, "sqlite:///link/own.db", "runs"])
def test_a_local_store_is_whole_once_the_prefix_is_gone(tmp_path, empty_database, uri):
    real_root = tmp_path / "the-real-root"
    work = tmp_path / "my work"
    real_work = real_root / work.relative_to("/")
    for folder in (work, real_work):
        (folder / "data").mkdir(parents=True)
        (folder / "link").symlink_to(work / "data")
    shutil.copy(empty_database, real_work / "mlflow.db")
    shutil.copy(empty_database, real_work / "data" / "own.db")

    def script():
        os.chdir(work)
        write_for_real(real_root)
        mlflow.set_tracking_uri(uri)
        mlflow.set_experiment("mine")
        with mlflow.start_run() as run:
            mlflow.log_metric("loss", 1)
            mlflow.log_text("text", "notes.txt")
            log_multiplier(2, registered_model_name="model")
        assert factor_of("models:/model/1") == 2
        downloaded = mlflow.artifacts.download_artifacts(run.info.artifact_uri)
        assert Path(downloaded, "notes.txt").read_text() == "text"
        assert real_root.name not in f"{mlflow.get_tracking_uri()} {run.info.artifact_uri} {downloaded}"
        return run.info.run_id

    run_id = in_process(script)
    assert not any(contents(work).values())
    assert not any(real_root.name.encode() in text for text in contents(real_work).values() if text)

    shutil.rmtree(work)
    real_work.rename(work)

    def afterwards():
        os.chdir(work)
        mlflow.set_tracking_uri(uri)
        assert mlflow.get_run(run_id).data.metrics == {"loss": 1}
        assert mlflow.artifacts.load_text(f"runs:/{run_id}/notes.txt") == "text"
        assert factor_of("models:/model/1") == 2

    in_process(afterwards)


def test_the_scripts_own_files_are_read_where_it_wrote_them(tmp_path):
    real_root = tmp_path / "root"
    path = tmp_path / "checkpoints" / ("a" * 32) / "model"

    def script():
        mlflow.set_tracking_uri((tmp_path / "mlruns").as_uri())
        write_for_real(real_root)
        mlflow.pyfunc.save_model(real_root / path.relative_to("/"), python_model=Multiplier(2), pip_requirements=[])
        mlflow.pyfunc.save_model(path, python_model=Multiplier(3), pip_requirements=[])
        return factor_of(str(path))

    assert in_process(script) == 3


def test_a_server_is_left_alone(server, tmp_path):
    def script():
        write_for_real(tmp_path)
        mlflow.set_tracking_uri(server.url)
        mlflow.set_experiment("written for real")
        with mlflow.start_run() as run:
            mlflow.log_text("text", "notes.txt")
        return run.info.run_id

    run_id = in_process(script)
    assert MlflowClient(server.url).get_run(run_id).info.status == "FINISHED"
    assert [path.read_text() for path in server.folder.rglob(f"{run_id}/artifacts/notes.txt")] == ["text"]
    assert contents(tmp_path) == {}
