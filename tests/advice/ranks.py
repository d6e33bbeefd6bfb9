"""Runs train.py on two ranks, over gloo on loopback. Rank 0 is this process, and has the MLflow run."""

import os
import runpy
import time

import mlflow
import torch.distributed as dist

from mlflow_doctor.collect.loop import activity, watchdog
from mlflow_doctor.engine import live_run


def log(step, **metrics):
    """Log now and then, or rank 0 would be a straggler."""
    if step % 8 == 0:
        mlflow.log_metrics(metrics, step)


def main(port):
    watchdog.TICK = 0.05
    live_run._PAUSE = 0.05
    activity._counters = dict  # At that pace the watchdog's own work would pass for progress.
    reading_end, writing_end = os.pipe()
    is_first = os.fork() != 0
    rank = 0 if is_first else 1
    dist.init_process_group("gloo", f"tcp://127.0.0.1:{port}", rank=rank, world_size=2)
    names = {"dist": dist, "mlflow": mlflow, "time": time, "rank": rank, "world_size": 2}
    if is_first:
        with mlflow.start_run():
            runpy.run_path("train.py", names | {"log": log})
        os._exit(0)
    try:
        os.close(writing_end)
        runpy.run_path("train.py", names | {"log": lambda step, **metrics: None})
        os.read(reading_end, 1)  # This returns when rank 0 has ended.
    finally:
        os._exit(0)
