"""Which endings are crashes, in a `with` block and at the end of the process."""

import contextlib
import signal
import sys

import mlflow
import pytest

from tests.support import WITH_MLFLOW, cli, cli_json, flagged, run_script, stored_json
from tests.tracking.helpers import tags_of


class TrialPruned(Exception):
    """Optuna's, which is known by its name."""


def lightning_ctrl_c():
    try:
        raise KeyboardInterrupt
    except KeyboardInterrupt:
        sys.exit(1)


def ending_of(client, error):
    with contextlib.suppress(BaseException), mlflow.start_run() as run:
        mlflow.log_metric("loss", 2.0, step=0)
        mlflow.log_metric("loss", 1.0, step=1)
        if callable(error):
            error()
        raise error
    return stored_json(client, run.info.run_id)


@pytest.mark.parametrize("error", [TrialPruned(), KeyboardInterrupt(), SystemExit(0), lightning_ctrl_c])
def test_these_are_no_crash(client, error):
    report = ending_of(client, error)
    assert (report["status"], report["diagnoses"]) == ("healthy", [])


@pytest.mark.parametrize("error", [SystemExit(3), ValueError("cannot reach postgresql://me:hunter2@db/data")])
def test_these_are(client, error):
    report = ending_of(client, error)
    assert flagged(report) == {"crashed"}
    assert "test_endings.py" in report["diagnoses"][0]["evidence"][1]["observation"]
    assert "hunter2" not in str(report) + str(stored_json(client, report["source"], "evidence.json"))


def test_a_real_optuna_trial_that_is_pruned_is_no_crash(client):
    optuna = pytest.importorskip("optuna")
    assert ending_of(client, optuna.TrialPruned())["diagnoses"] == []


def test_an_old_exception_is_not_this_runs(client, monkeypatch):
    try:
        raise MemoryError
    except MemoryError as error:
        monkeypatch.setattr(sys, "last_value", error, raising=False)  # as a notebook leaves it
        run_id = client.create_run("0").info.run_id
        client.set_terminated(run_id, "KILLED")
    assert tags_of(client, run_id)["doctor.status"] == "unknown"


def test_a_run_that_failed_for_an_unseen_reason_is_not_tagged_healthy_and_keeps_its_evidence(client):
    interrupted = ending_of(client, KeyboardInterrupt())["source"]
    with mlflow.start_run() as run:
        mlflow.log_metric("loss", 2.0, step=0)
        mlflow.log_metric("loss", 1.0, step=1)
        mlflow.end_run("KILLED")
    run_id = run.info.run_id
    assert [tags_of(client, each)["doctor.status"] for each in (interrupted, run_id)] == ["unknown", "unknown"]
    passed = stored_json(client, run_id)["passed"]
    client.set_terminated(run_id, "FINISHED")
    [report] = cli_json("scan", "--run", run_id)["runs"]
    assert (tags_of(client, run_id)["doctor.status"], "low-disk" in set(passed) & set(report["passed"])) == (
        "healthy",
        True,
    )


@pytest.mark.parametrize(
    ("start", "label"), [("with mlflow.start_run():", "failed"), ("if mlflow.start_run():", "unknown")]
)
def test_a_run_that_ctrl_c_ended_is_not_called_healthy_and_is_no_alarm(client, tmp_path, start, label):
    source = f"""
        import mlflow

        {start}
            for step in range(3):
                mlflow.log_metric("loss", 3 - step, step=step)
            raise KeyboardInterrupt
    """
    assert (
        "mlflow-doctor" not in run_script(source, tmp_path, check=False, warm=WITH_MLFLOW).stderr.split("Traceback")[0]
    )
    [run] = client.search_runs(["0"])
    run_id = run.info.run_id
    assert run.data.tags["doctor.status"] == "unknown" and "interrupted" in run.data.tags["doctor.summary"].lower()
    scanned = cli("scan", "--run", run_id, "--fail-on", "warning")
    assert scanned.exit_code == 0 and "HEALTHY" not in scanned.stdout
    assert tags_of(client, run_id)["doctor.status"] == "unknown" and "doctor.score" not in tags_of(client, run_id)
    assert stored_json(client, run_id)["label"] == label
    assert cli("gate", run_id).exit_code == 1


def runs_by_name(client):
    return {run.info.run_name: run for run in client.search_runs(["0"])}


def test_an_uncaught_exception_reaches_every_run_that_it_ended(client, tmp_path):
    source = """
        from concurrent.futures import ThreadPoolExecutor
        import mlflow
        from mlflow_doctor.tracking.artifacts import DoctorFolder

        # An upload to S3 goes through a thread pool, and those refuse work once `atexit` handlers run.
        write = DoctorFolder.write
        DoctorFolder.write = lambda *arguments: ThreadPoolExecutor().submit(write, *arguments).result()

        def train():
            for step in range(3):
                mlflow.log_metric("loss", 3 - step, step=step)

        with mlflow.start_run(run_name="earlier"):
            train()
        mlflow.MlflowClient().create_run("0", run_name="client")
        mlflow.start_run(run_name="parent")
        mlflow.start_run(run_name="plain", nested=True)
        train()
        try:
            mlflow.start_run(run_name="finally", nested=True)
            raise RuntimeError("CUDA out of memory. Tried to allocate 2.00 GiB")
        finally:
            mlflow.end_run()
    """
    done = run_script(source, tmp_path, check=False, warm=WITH_MLFLOW)
    runs = runs_by_name(client)
    assert done.returncode == 1
    assert {name: run.data.tags["doctor.rules"] for name, run in runs.items()} == {
        "earlier": "",
        **dict.fromkeys(("client", "parent", "plain", "finally"), "crashed"),
    }
    assert (runs["plain"].info.status, runs["client"].info.status) == ("FINISHED", "RUNNING")
    assert done.stderr.count("CRITICAL crashed") == 1
    assert flagged(stored_json(client, runs["plain"].info.run_id)) == {"crashed"}
    assert "Halve the batch size" in done.stderr


def test_runs_left_open_are_closed_at_exit_and_a_killed_job_keeps_its_warning(client, tmp_path):
    source = """
        import os, signal, sys, time
        import mlflow

        client = mlflow.MlflowClient()
        run_id = client.create_run("0", run_name=os.environ["ENDING"]).info.run_id
        for step, loss in enumerate([3, 2, 1, float("nan")]):
            client.log_metric(run_id, "loss", loss, step=step)
        if os.environ["ENDING"] == "killed":
            while not client.list_artifacts(run_id, "doctor")[2:]:
                time.sleep(0.1)
            os.kill(os.getpid(), signal.SIGKILL)
    """
    run_script(source, tmp_path, warm=WITH_MLFLOW, ENDING="left-open")
    killed = run_script(source, tmp_path, check=False, warm=WITH_MLFLOW, ENDING="killed")
    assert killed.returncode == -signal.SIGKILL
    for run in runs_by_name(client).values():
        assert (run.info.status, run.data.tags["doctor.rules"]) == ("RUNNING", "non-finite")
        assert flagged(stored_json(client, run.info.run_id)) == {"non-finite"}
