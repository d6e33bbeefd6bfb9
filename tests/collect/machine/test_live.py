"""The collectors inside real MLflow runs."""

import gc
import json
import threading
import weakref

import mlflow
import pandas as pd
import pytest
from mlflow.data.meta_dataset import MetaDataset
from mlflow.data.sources import LocalArtifactDatasetSource

from mlflow_doctor import PreflightFailed
from mlflow_doctor.collect.machine import software, ticker
from mlflow_doctor.core.evidence.data import Data
from mlflow_doctor.core.evidence.machine import Machine, Usage
from mlflow_doctor.core.evidence.store import EvidenceStore
from mlflow_doctor.tracking import datasets, earlier_machines, preflight
from tests.collect.logs.reading import save
from tests.collect.machine.nvml import device
from tests.support import eventually, flagged, run_script, stored_json

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning:mlflow")


@pytest.fixture(autouse=True)
def patient(monkeypatch):
    """A busy test machine must not look like a slow store."""
    monkeypatch.setattr(datasets, "CLOSING_WAIT", 60)
    monkeypatch.setattr(preflight, "_STORE_WAIT", 60)


def train(during=lambda: None):
    with mlflow.start_run() as run:
        during()
        for step, loss in enumerate([3.0, 2.0, 1.0]):
            mlflow.log_metric("loss", loss, step)
    return run.info.run_id


def severities(client, run_id):
    return {(found["rule"], found["severity"]) for found in stored_json(client, run_id)["diagnoses"]}


def evidence(client, run_id):
    return EvidenceStore.from_dict(stored_json(client, run_id, "evidence.json")["evidence"])


def reviews():
    return pd.DataFrame(
        {"text": [f"private words {i % 90}" for i in range(100)], "grade": ["kept-secret"] * 99 + ["other"]}
    )


def test_the_snapshot_is_stored_and_no_thread_is_left(client):
    run_id = train()
    assert evidence(client, run_id)[Machine].packages["mlflow"] == mlflow.__version__
    assert stored_json(client, run_id)["status"] == "healthy"
    ours = {f"mlflow-doctor-{name}" for name in ("machine", "usage", "data")}
    eventually(lambda: ours.isdisjoint(thread.name for thread in threading.enumerate()))


def test_a_dataset_that_could_not_be_checked_is_said_and_limits_the_verdict(client, capsys):
    def log_both():
        mlflow.log_input(mlflow.data.from_pandas(pd.DataFrame({"x": range(50)}), name="whole"), "training")
        mlflow.log_input(MetaDataset(LocalArtifactDatasetSource("vanished.csv"), name="vanished"), "validation")

    report = stored_json(client, train(log_both))
    assert (report["status"], report["unchecked"]) == ("unknown", ["data"])
    assert "because vanished (validation) could not be checked" in report["summary"]
    assert "the dataset vanished (validation) could not be checked" in capsys.readouterr().err


NOTEBOOK = """
import sys, types
# DuckDB takes this for a Jupyter kernel that has no ipywidgets.
kernel = types.SimpleNamespace(config={"IPKernelApp": {}})
sys.modules["IPython"] = types.SimpleNamespace(get_ipython=lambda: kernel)
sys.modules["ipywidgets"] = None
del __file__

import duckdb, mlflow_doctor
try:
    duckdb.connect().execute("SET enable_progress_bar = true")
except duckdb.InvalidInputException:
    print("refused")
print(*mlflow_doctor.preflight("rows.csv", config={"select": "duplicate-rows"}).flagged_rules)
"""


def test_data_is_checked_in_a_notebook_without_ipywidgets(tmp_path):
    reviews().loc[[*range(90), *range(60)]].to_csv(tmp_path / "rows.csv", index=False)
    assert run_script(NOTEBOOK, tmp_path).stdout.split() == ["refused", "duplicate-rows"]


def test_in_a_sweep_a_warning_is_raised_once(client, pod, capsys, monkeypatch):
    first, second = train(), train()
    earlier_machines._raised.clear()  # as in the next process of the sweep
    third = train()
    for run, severity in ((first, "warning"), (second, "info"), (third, "info")):
        assert ("output-on-ephemeral-disk", severity) in severities(client, run)
    assert not flagged(stored_json(client, second)) | flagged(stored_json(client, third))
    assert capsys.readouterr().err.count("The MLflow store is on a disk") == 1
    earlier_machines._raised.clear()
    monkeypatch.setattr("platform.node", lambda: "another-pod")
    assert ("output-on-ephemeral-disk", "warning") in severities(client, train())


def test_an_output_dir_param_replaces_the_working_folder(client, pod):
    run_id = train(lambda: mlflow.log_param("output_dir", str(pod / "out")))
    subjects = {
        found["subject"] for found in stored_json(client, run_id)["diagnoses"] if found["rule"].startswith("output")
    }
    assert subjects == {"store"}


def test_a_package_that_changed_since_the_last_healthy_run(client, monkeypatch):
    healthy = train()
    upgraded = software.packages() | {"numpy": "99.0"}
    monkeypatch.setattr(software, "packages", lambda: upgraded)
    [found] = [each for each in stored_json(client, train())["diagnoses"] if each["rule"] == "environment-changed"]
    assert (found["severity"], found["evidence"][0]["metric"]) == ("info", "numpy")
    assert healthy in found["explanation"]


def test_strict_fails_the_run_with_its_report(client, gpus, monkeypatch):
    monkeypatch.setenv("MLFLOW_DOCTOR_STRICT", "true")
    assert client.get_run(train()).info.status == "FINISHED"
    gpus(device(RemappedRows=(0, 8, 0, 1)))
    with pytest.raises(PreflightFailed):
        mlflow.start_run()
    [run] = client.search_runs(["0"], "attributes.status = 'FAILED'")
    assert "gpu-unhealthy" in flagged(stored_json(client, run.info.run_id))
    assert mlflow.active_run() is None


def test_a_snapshot_that_fails_is_a_listed_skip(client, monkeypatch):
    monkeypatch.setattr(software, "packages", lambda: 1 / 0)
    reasons = {skip["rule"]: skip["reason"] for skip in stored_json(client, train())["skipped"]}
    assert "ZeroDivisionError" in reasons["low-disk"]


def test_resource_use_is_sampled(client, gpus, monkeypatch):
    monkeypatch.setattr(ticker, "SECONDS", 0.01)
    gpus(device())
    ticks = []

    def wait_for_ticks():
        ticker.ticker.add(tick := lambda: ticks.append(1))
        eventually(lambda: len(ticks) > 3)
        ticker.ticker.remove(tick)

    readings = evidence(client, train(wait_for_ticks))[Usage].readings
    assert (readings["gpu_percent:0"][0], readings["memory_used"][0] > 1e7) == (42, True)


def test_a_logged_frame_is_checked_without_storing_its_cells_or_keeping_it(client):
    frame, untouched = reviews(), reviews()

    def log(frame):
        mlflow.log_input(mlflow.data.from_pandas(frame, targets="grade"), "training")
        mlflow.log_input(mlflow.data.from_pandas(frame[:20], targets="grade"), "validation")

    run_id = train(lambda frame=frame: log(frame))
    report = stored_json(client, run_id)
    assert {"duplicate-rows", "class-imbalance", "split-leakage", "conflicting-labels"} == flagged(report)
    stored = json.dumps([report, evidence(client, run_id).to_dict(), client.get_run(run_id).data.tags])
    assert "private words" not in stored
    assert "kept-secret" not in stored
    pd.testing.assert_frame_equal(frame, untouched)
    reference = weakref.ref(frame)
    del frame
    gc.collect()
    assert reference() is None


def test_class_names_are_stored_on_request(client, monkeypatch):
    monkeypatch.setenv("MLFLOW_DOCTOR_STORE_EXAMPLES", "true")
    run_id = train(lambda: mlflow.log_input(mlflow.data.from_pandas(reviews(), targets="grade")))
    assert evidence(client, run_id)[Data].datasets[0].classes[0].name == "kept-secret"


def test_a_local_file_is_checked_and_an_unreadable_one_is_a_listed_skip(client, tmp_path):
    def log(path):
        return train(lambda: mlflow.log_input(MetaDataset(LocalArtifactDatasetSource(str(path)))))

    assert "duplicate-rows" in flagged(stored_json(client, log(save(tmp_path / "a.csv", reviews().to_csv()))))
    report = stored_json(client, log(save(tmp_path / "b.csv", "text,label\na,1\nb,1\nprivate,1,2\n")))
    assert "ragged" in {skip["rule"]: skip["reason"] for skip in report["skipped"]}["duplicate-rows"]
    assert report["status"] == "unknown"


def test_a_script_that_ends_during_a_long_check_exits_cleanly(client, tmp_path):
    script = """
        import time, mlflow
        from mlflow.data.meta_dataset import MetaDataset
        from mlflow.data.sources import LocalArtifactDatasetSource
        from mlflow_doctor.tracking import datasets
        datasets.CLOSING_WAIT = 0
        mlflow.start_run()
        for step in range(3):
            mlflow.log_metric("loss", 3 - step, step)
        mlflow.log_input(MetaDataset(LocalArtifactDatasetSource("rows.csv")))
        [collector] = datasets._working
        while not (collector._inspector and (collector._inspector.progress()[1] or 0) > 0):
            time.sleep(0.001)
    """
    save(tmp_path / "rows.csv", "text,label\n" + "é,1\n" * 5_000_000)
    assert "Traceback" not in run_script(script, tmp_path).stderr
    report = stored_json(client, client.search_runs(["0"])[0].info.run_id)
    assert (
        "not been checked to the end" in {skip["rule"]: skip["reason"] for skip in report["skipped"]}["duplicate-rows"]
    )
