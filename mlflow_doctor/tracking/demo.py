"""Runs the demo's trainings as ordinary MLflow runs, and reads back what the automatic attachment wrote."""

from __future__ import annotations

import logging
from collections.abc import Callable, Iterator
from importlib.util import find_spec
from pathlib import Path

import mlflow

from mlflow_doctor.core.errors import InputError
from mlflow_doctor.core.experiment import Outcome
from mlflow_doctor.core.switch import enable
from mlflow_doctor.demo import spirals
from mlflow_doctor.tracking import stored

EXPERIMENT = "mlflow-doctor-demo"


def train_all(uri: str, folder: Path, tell: Callable[[str], None]) -> Iterator[Outcome]:
    enable()
    logging.getLogger("mlflow").setLevel(logging.ERROR)
    mlflow.set_tracking_uri(uri)
    client = mlflow.MlflowClient(uri)
    if client.get_experiment_by_name(EXPERIMENT) is None:
        client.create_experiment(EXPERIMENT, (folder / "artifacts").as_uri())
    experiment = mlflow.set_experiment(EXPERIMENT)
    trainings = list(spirals.TRAININGS)
    if find_spec("torch"):
        from mlflow_doctor.demo import torch_loops

        trainings += torch_loops.TRAININGS
    else:
        tell("With torch installed, the demo also shows bugs inside a PyTorch loop.")
    for training in trainings:
        tell(f"Training {training.name}: {training.story}")
        with mlflow.start_run(run_name=training.name) as run:
            mlflow.log_params(dict(training.params))
            training.run(lambda metrics, step: mlflow.log_metrics(dict(metrics), step))
        finished = client.get_run(run.info.run_id)
        if (report := stored.read_report(client, finished)) is None:
            raise InputError(f"The run {training.name} got no report. Is mlflow-doctor installed in this environment?")
        yield Outcome.of(report, experiment.experiment_id, finished.data.params, None)
