"""Fills the MLflow store with a team's day of made-up runs, for `mlflow-doctor scan` to judge."""

import time

import mlflow
import numpy as np
from mlflow.entities import Metric, Param

import mlflow_doctor

STEPS = np.arange(60)
random = np.random.default_rng(0)
client = mlflow.MlflowClient()


def falling(floor: float) -> np.ndarray:
    return (floor + 2 * np.exp(-STEPS / 12)) * random.normal(1, 0.02, len(STEPS))


def log_run(experiment: str, owner: str, name: str, lr: float, **curves: np.ndarray) -> None:
    if not client.get_experiment_by_name(experiment):
        client.create_experiment(experiment)
    experiment_id = client.get_experiment_by_name(experiment).experiment_id
    began = int(time.time() - 3600) * 1000
    run_id = client.create_run(experiment_id, began, {"mlflow.user": owner}, name).info.run_id
    points = [
        Metric(metric, float(value), began + step * 30_000, step)
        for metric, curve in curves.items()
        for step, value in enumerate(curve)
    ]
    client.log_batch(run_id, points, [Param("lr", str(lr))])
    client.set_terminated(run_id)


mlflow_doctor.disable()  # The runs are logged as on machines where it is not installed.
for lr in (0.001, 0.003, 0.01):
    log_run("speech", "audio", f"conformer-{lr}", lr, loss=falling(0.3), val_loss=falling(0.4))
for lr in (0.03, 0.05):
    log_run("speech", "audio", f"conformer-{lr}", lr, loss=np.where(STEPS < 25, falling(0.3), np.nan))
log_run("photos", "vision", "resnet", 0.001, loss=falling(0.2), val_loss=falling(0.3))
log_run("photos", "vision", "resnet-tiny-set", 0.001, loss=falling(0.01), val_loss=falling(0.1) + STEPS / 50)
