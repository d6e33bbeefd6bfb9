"""Runs the demo's trainings as ordinary MLflow runs, and reads back what the automatic attachment wrote."""

from __future__ import annotations

import json
import logging
import sqlite3
from collections.abc import Callable, Iterator
from contextlib import closing
from importlib.util import find_spec
from pathlib import Path

import mlflow

from mlflow_doctor.analysis.overview import Outcome
from mlflow_doctor.core.errors import InputError
from mlflow_doctor.core.switch import enable
from mlflow_doctor.demo import spirals
from mlflow_doctor.tracking import dialects, stored, tags
from mlflow_doctor.tracking.connect import find_runs
from mlflow_doctor.tracking.sweeps import outcome_of

EXPERIMENT = "mlflow-doctor-demo"
_VIEW = "doctor"


def check_store(path: Path) -> None:
    """Raise InputError if the file is someone else's store or database, which the demo would add its runs to."""
    if not path.exists() or not path.stat().st_size:
        return
    try:
        with closing(sqlite3.connect(f"{path.resolve().as_uri()}?mode=ro", uri=True)) as database:
            has_demo = database.execute("SELECT 1 FROM experiments WHERE name = ?", [EXPERIMENT]).fetchone()
            has_runs = database.execute("SELECT 1 FROM runs").fetchone()
        if has_demo or not has_runs:
            return
    except sqlite3.Error:
        pass  # It is no MLflow store at all.
    raise InputError(f"{path} is not the demo's store, so it is left as it is. Give another --folder.")


def save_view(uri: str, experiment_id: str) -> str | None:
    """Save a view of the runs with our verdict as its columns, as the UI's Share button would, and return its link."""
    widths = {f"tags.`{tags.STATUS}`": 110, f"tags.`{tags.SUMMARY}`": 520}
    view = {"selectedColumns": list(widths), "columnOrder": list(widths), "columnWidths": widths}
    mlflow.MlflowClient(uri).set_experiment_tag(experiment_id, f"mlflow.sharedViewState.{_VIEW}", json.dumps(view))
    return dialects.page_link(uri, experiment_id, "/runs", viewStateShareKey=_VIEW)


def prepare_experiment(client: mlflow.MlflowClient, folder: Path) -> None:
    """Create the demo's experiment, or bring it back empty if it was deleted, since it then still holds its name."""
    experiment = client.get_experiment_by_name(EXPERIMENT)
    if experiment is None:
        client.create_experiment(EXPERIMENT, (folder / "artifacts").as_uri())
    elif experiment.lifecycle_stage != "active":
        client.restore_experiment(experiment.experiment_id)
        for run in list(find_runs(client, [experiment.experiment_id])):  # MLflow has restored these too.
            client.delete_run(run.info.run_id)


def train_all(uri: str, folder: Path, tell: Callable[[str], None]) -> Iterator[Outcome]:
    """Run each training as an MLflow run, and yield its outcome. `tell` gets a line of progress for the user."""
    enable()
    logging.getLogger("mlflow").setLevel(logging.ERROR)
    mlflow.set_tracking_uri(uri)
    client = mlflow.MlflowClient(uri)
    prepare_experiment(client, folder)
    mlflow.set_experiment(EXPERIMENT)
    trainings = list(spirals.TRAININGS)
    if find_spec("sklearn"):
        from mlflow_doctor.demo import churn

        trainings += churn.TRAININGS
    if find_spec("torch"):
        from mlflow_doctor.demo import torch_loops

        trainings += torch_loops.TRAININGS
    else:
        tell("With torch installed, the demo also shows bugs inside a PyTorch loop, and `mlflow-doctor check`.")
    for training in trainings:
        tell(f"Training {training.name}: {training.story}")
        with mlflow.start_run(run_name=training.name) as run:
            mlflow.log_params(dict(training.params))
            training.run(lambda metrics, step: mlflow.log_metrics(dict(metrics), step))
        finished = client.get_run(run.info.run_id)
        report = stored.read_report(client, finished)
        if report is None:
            raise InputError(f"The run {training.name} got no report. Is mlflow-doctor installed in this environment?")
        yield outcome_of(client, finished, report, EXPERIMENT)
