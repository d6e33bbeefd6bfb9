"""Every way of using MLflow gets a diagnosis, with no word of the doctor in the user's code."""

import contextlib
import gc
import shutil
import threading
import weakref

import mlflow
import pytest
from mlflow import MlflowClient

import mlflow_doctor
from mlflow_doctor.tracking import open_runs
from tests.support import eventually, flagged, stored_json
from tests.tracking.helpers import BROKEN, HEALTHY, log_curve, stored_run, tags_of


def log_all(values, name="loss", first=0, **options):
    for step, value in enumerate(values, first):
        mlflow.log_metric(name, value, step=step, **options)


def test_a_healthy_run_prints_nothing_and_gets_its_verdict(client, capfd):
    with mlflow.start_run(description="mine") as run:
        log_all(HEALTHY)
    tags, report = tags_of(client, run.info.run_id), stored_json(client, run.info.run_id)
    assert "mlflow-doctor" not in "".join(capfd.readouterr())
    assert (tags["doctor.status"], tags["doctor.rules"], tags["mlflow.note.content"]) == ("healthy", "", "mine")
    assert float(tags["doctor.score"]) == report["health_score"] > 0.95
    assert (report["schema_version"], report["source"]) == (1, run.info.run_id)
    assert report["metrics"]["loss"]["count"] == 40
    assert {each["rule"]: each["reason"] for each in report["skipped"]}[
        "overfitting"
    ] == "no validation loss was logged"
    data = client.get_run(run.info.run_id).data
    assert (set(data.metrics), data.params) == ({"loss"}, {})


def test_a_warning_is_printed_once_and_written_while_the_run_goes_on(client, capfd):
    with mlflow.start_run(description="my *own* text\n") as run:
        log_all(BROKEN)
        report = eventually(lambda: stored_json(client, run.info.run_id))
        assert flagged(report) == {"non-finite"}
        assert tags_of(client, run.info.run_id)["doctor.status"] == "critical"
    assert capfd.readouterr().err.count("CRITICAL non-finite at step 30") == 1
    description = tags_of(client, run.info.run_id)["mlflow.note.content"]
    assert description.startswith("my *own* text\n\n\n<!--")
    assert description.count("**non-finite** at step 30") == 1
    assert stored_json(client, run.info.run_id)["metrics"]["loss"]["last"] == "nan"


def test_a_warning_that_cleared_up_leaves_no_trace(client):
    with mlflow.start_run() as run:
        log_curve(client, run.info.run_id, [2.5] * 60)
        eventually(lambda: "mlflow.note.content" in tags_of(client, run.info.run_id))
        log_curve(client, run.info.run_id, HEALTHY, first=60)
    tags = tags_of(client, run.info.run_id)
    assert (tags["doctor.status"], "mlflow.note.content" in tags) == ("healthy", False)


def test_nested_runs_and_a_sweeps_parent(client):
    with mlflow.start_run() as parent:
        children = []
        for values in (HEALTHY, BROKEN):
            with mlflow.start_run(nested=True) as child:
                log_curve(client, child.info.run_id, values)
            children.append(child)
        mlflow.log_metric("best_loss", 0.5)
    statuses = [tags_of(client, run.info.run_id)["doctor.status"] for run in (parent, *children)]
    assert statuses == ["unknown", "healthy", "critical"]
    assert tags_of(client, parent.info.run_id)["doctor.best"] == children[0].info.run_id


def test_asynchronous_logging_and_metrics_without_a_step(client):
    with mlflow.start_run() as run:
        for value in BROKEN:
            mlflow.log_metrics({"train/loss": value}, synchronous=False)
    assert stored_json(client, run.info.run_id)["diagnoses"][0]["step"] == 30


def test_logging_a_model_does_not_replay_the_curve(client):
    class Model(mlflow.pyfunc.PythonModel):
        def predict(self, context, model_input: list[str], params=None):
            return model_input

    with mlflow.start_run() as run:
        for value in HEALTHY:
            mlflow.log_metric("loss", value)
        mlflow.pyfunc.log_model("model", python_model=Model(), pip_requirements=[])
    report = stored_json(client, run.info.run_id)
    assert (report["status"], report["metrics"]["loss"]["count"]) == ("healthy", len(HEALTHY))


def test_concurrent_runs_in_two_stores(client, empty_database, tmp_path):
    shutil.copy(empty_database, tmp_path / "second.db")
    clients, runs = [client, MlflowClient(f"sqlite:///{tmp_path / 'second.db'}")], {}

    def train(number):
        runs[number] = stored_run(clients[number % 2], BROKEN if number < 2 else HEALTHY)

    threads = [threading.Thread(target=train, args=(number,)) for number in range(4)]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join()
    statuses = [stored_json(clients[number % 2], runs[number])["status"] for number in range(4)]
    assert statuses == ["critical", "critical", "healthy", "healthy"]


def test_a_server(server, store):
    remote = MlflowClient(server.url)  # and the global tracking URI is another store's
    run_id = stored_run(remote, BROKEN, remote.create_experiment("attach"))
    assert tags_of(remote, run_id)["doctor.rules"] == "non-finite"
    assert flagged(stored_json(remote, run_id)) == {"non-finite"}
    assert tags_of(remote, stored_run(remote, HEALTHY))["doctor.status"] == "healthy"


def test_a_resumed_run_is_judged_with_its_history_and_its_old_crash_is_over(client):
    with pytest.raises(MemoryError), mlflow.start_run() as run:
        log_all(HEALTHY)
        raise MemoryError
    assert tags_of(client, run.info.run_id)["doctor.rules"] == "crashed"
    with mlflow.start_run(run_id=run.info.run_id):
        log_all([9.0, 0.5, 0.5], first=40)  # a spike, but only beside what came before
    report = stored_json(client, run.info.run_id)
    assert (flagged(report), report["metrics"]["loss"]["count"]) == ({"loss-spike"}, 43)


def test_a_resumed_run_that_crashes_at_once_says_so_again(client, capfd):
    run_id = None
    for first in (0, 2):
        with pytest.raises(MemoryError), mlflow.start_run(run_id=run_id) as run:
            log_all(HEALTHY[first : first + 2], first=first)
            raise MemoryError
        run_id = run.info.run_id
    assert [(found["rule"], found["step"]) for found in stored_json(client, run_id)["diagnoses"]] == [("crashed", 3)]
    assert capfd.readouterr().err.count("CRITICAL crashed") == 2


def test_a_later_evaluation_keeps_what_the_training_process_saw(client, monkeypatch, capfd):
    monkeypatch.setenv("MLFLOW_DOCTOR_IGNORE", "non-finite")
    with pytest.raises(MemoryError), mlflow.start_run() as run:
        log_all(BROKEN)
        raise MemoryError
    monkeypatch.delenv("MLFLOW_DOCTOR_IGNORE")
    capfd.readouterr()
    with mlflow.start_run(run_id=run.info.run_id):
        mlflow.log_metric("test_accuracy", 0.9)
        live = open_runs.find(run.info.run_id).live
        eventually(lambda: live.report(finished=False, wait=False).run.series("loss"))
        live.check()  # The background thread may or may not get to this before the run ends.
    report = stored_json(client, run.info.run_id)
    assert (flagged(report), report["metrics"]["test_accuracy"]["last"]) == ({"crashed"}, 0.9)
    assert "mlflow-doctor" not in capfd.readouterr().err


def test_a_launcher_that_ends_the_run_does_not_blank_its_childs_verdict(client, monkeypatch):
    run_id = client.create_run("0").info.run_id
    store = client._tracking_client.store
    for step, value in enumerate(BROKEN):  # as another process would, unseen by us
        store.log_metric(run_id, mlflow.entities.Metric("loss", value, step, step))
    client.set_terminated(run_id)
    assert tags_of(client, run_id)["doctor.rules"] == "non-finite"


def test_adding_a_score_to_old_runs_starts_nothing(client, monkeypatch):
    monkeypatch.setenv("MLFLOW_DOCTOR", "off")
    run_id = stored_run(client, BROKEN)
    monkeypatch.delenv("MLFLOW_DOCTOR")
    client.log_metric(run_id, "test_loss", 0.4)
    assert not open_runs.find(run_id).live.is_started
    assert run_id not in [session.run_id for session in open_runs.to_close_at_exit(None)]
    assert "doctor.status" not in tags_of(client, run_id)


def test_a_launcher_of_many_runs_gets_few_threads_and_claims_none(client):
    run_ids = [client.create_run("0").info.run_id for _ in range(20)]
    assert sum(open_runs.find(run_id).live.is_started for run_id in run_ids) <= 8
    for step, value in enumerate(BROKEN):  # one of them is trained here after all
        client.log_metric(run_ids[-1], "loss", value, step=step)
    assert open_runs.find(run_ids[-1]).live.is_started
    client.set_terminated(run_ids[-1])
    assert not {session.run_id for session in open_runs.to_close_at_exit(None)} & set(run_ids)
    assert [tags_of(client, run_id).get("doctor.status") for run_id in run_ids] == [None] * 19 + ["critical"]
    open_runs.abandon_all()


def test_the_switch(client, monkeypatch):
    monkeypatch.setattr("mlflow_doctor.core.switch._override", None)
    monkeypatch.setenv("MLFLOW_DOCTOR", "off")
    off = stored_run(client, BROKEN)
    mlflow_doctor.enable()
    on = stored_run(client, BROKEN)
    mlflow_doctor.disable()
    disabled = stored_run(client, BROKEN)
    assert ["doctor.status" in tags_of(client, run_id) for run_id in (off, on, disabled)] == [False, True, False]


def test_roles_can_be_set_and_rules_ignored_by_tag(client, monkeypatch):
    monkeypatch.setenv("MLFLOW_DOCTOR_ROLES", "loss=objective")
    with mlflow.start_run() as run:
        log_curve(client, run.info.run_id, BROKEN, "objective")
    assert tags_of(client, run.info.run_id)["doctor.rules"] == "non-finite"
    ignoring = stored_run(client, BROKEN, tags={"doctor.ignore": "plateau, non-finite"})
    assert tags_of(client, ignoring)["doctor.status"] == "healthy"


def test_a_mistyped_setting_costs_one_line_and_not_the_checks(client, monkeypatch, capfd):
    monkeypatch.setenv("MLFLOW_DOCTOR_SELECT", "non-finit")
    run_ids = [stored_run(client, BROKEN) for _ in range(2)]
    assert capfd.readouterr().err.count("Did you mean 'non-finite'") == 1
    assert tags_of(client, run_ids[1])["doctor.rules"] == "non-finite"


def test_stop_on_raises_from_the_next_logging_call(client, monkeypatch):
    monkeypatch.setenv("MLFLOW_DOCTOR_STOP_ON", "critical")
    with pytest.raises(mlflow_doctor.TrainingStopped, match="non-finite"), mlflow.start_run() as run:
        log_all(BROKEN)
    report = stored_json(client, run.info.run_id)
    assert (flagged(report), report["metrics"]["loss"]["count"]) == ({"non-finite"}, 31)
    assert (report["stopped"]["rule"], report["stopped"]["last_good_step"]) == ("non-finite", 29)


def test_a_stop_that_the_script_swallows_is_not_reported_as_a_stop(client, monkeypatch):
    monkeypatch.setenv("MLFLOW_DOCTOR_STOP_ON", "critical")
    with mlflow.start_run() as run:
        for step, value in enumerate(BROKEN):
            with contextlib.suppress(Exception):
                mlflow.log_metric("loss", value, step=step)
    report = stored_json(client, run.info.run_id)
    assert (report["stopped"], "training went on" in report["notes"][0]) == (None, True)


def test_a_live_report_follows_the_run_and_its_section_outlasts_an_edit(client, monkeypatch):
    for name, seconds in {"CLAIM_SECONDS": 0.1, "RETRY_SECONDS": 0.1, "REFRESH_SECONDS": (0.1, 0.1)}.items():
        monkeypatch.setattr(f"mlflow_doctor.engine.writer.{name}", seconds)
    monkeypatch.setattr("mlflow_doctor.engine.live_run._PAUSE", 0.1)
    with mlflow.start_run() as run:
        run_id = run.info.run_id
        log_curve(client, run_id, BROKEN)
        assert eventually(lambda: stored_json(client, run_id))["last_step"] == 39
        client.set_tag(run_id, "mlflow.note.content", "typed over it")
        eventually(lambda: tags_of(client, run_id)["mlflow.note.content"].startswith("typed over it\n\n<!--"))
        log_curve(client, run_id, BROKEN[-10:], first=40)
        eventually(lambda: stored_json(client, run_id)["last_step"] == 49)


def test_scikit_learn_autologging_prints_nothing(client, capfd):
    from sklearn.linear_model import LogisticRegression

    mlflow.sklearn.autolog(log_models=False, silent=True)
    try:
        LogisticRegression().fit([[0], [1], [2], [3]], [0, 0, 1, 1])
    finally:
        mlflow.sklearn.autolog(disable=True)
    run = mlflow.last_active_run()
    assert "training_log_loss" in run.data.metrics
    assert run.data.tags["doctor.status"] == "unknown"
    assert "mlflow-doctor" not in capfd.readouterr().err


def test_nothing_is_left_behind_when_a_run_ends(client):
    with mlflow.start_run() as run:
        log_all(BROKEN)
        history = weakref.ref(open_runs.find(run.info.run_id).live._history)
    eventually(
        lambda: not [t for t in threading.enumerate() if t.name in ("mlflow-doctor-check", "mlflow-doctor-write")]
    )
    eventually(lambda: gc.collect() is not None and history() is None)


def test_autologging_does_not_hold_back_the_nan_that_stops_a_run(client, monkeypatch):
    from mlflow.utils.autologging_utils import BatchMetricsLogger

    monkeypatch.setenv("MLFLOW_DOCTOR_STOP_ON", "critical")
    with pytest.raises(mlflow_doctor.TrainingStopped), mlflow.start_run() as run:
        logger = BatchMetricsLogger(run.info.run_id)
        for step, loss in enumerate(BROKEN):
            logger.record_metrics({"loss": loss}, step)
            logger.total_log_batch_time = 1e6  # By its own reckoning, it would now never send again.
    assert step == 30
