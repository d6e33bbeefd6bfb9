"""What being installed costs an MLflow user, against `MLFLOW_DOCTOR=off` in the same run.

    python benchmarks/attachment.py

On and off take turns, so that a busy machine weighs on both alike.
"""

from __future__ import annotations

import gc
import logging
import os
import random
import statistics
import subprocess
import sys
import tempfile
import threading
import time
from collections.abc import Callable

os.environ["MLFLOW_DISABLE_TELEMETRY"] = "true"

import mlflow
import psutil


def in_turns(measure: Callable[[], float], rounds: int) -> dict[str, list[float]]:
    samples: dict[str, list[float]] = {"on": [], "off": []}
    for number in range(rounds):
        for switch in ("on", "off") if number % 2 else ("off", "on"):
            os.environ["MLFLOW_DOCTOR"] = switch
            samples[switch].append(measure())
    os.environ["MLFLOW_DOCTOR"] = "on"
    return samples


def child(source: str) -> subprocess.CompletedProcess[str]:
    return subprocess.run([sys.executable, "-c", source], capture_output=True, text=True, check=True)


IMPORTING = """
import atexit, collections.abc, functools, importlib, threading, time, typing  # MLflow needs these in any case
began = time.process_time()
import mlflow_doctor.engine.probe, mlflow_doctor.tracking.attach as attach, mlflow_doctor.tracking.entry
ours, original = time.process_time() - began, attach.attach

def timed():
    global ours
    import mlflow.tracking._tracking_service.client
    before = time.process_time()
    original()
    ours += time.process_time() - before

attach.attach = timed
import mlflow
assert mlflow.tracking._tracking_service.client.TrackingServiceClient.log_metric._doctor_observes
print(ours / (time.process_time() - began - ours))
"""


def importing() -> None:
    """Whole imports vary by far more than our share, so that is timed within each import."""
    on, off = map(statistics.median, in_turns(lambda: float(child(IMPORTING).stdout), 5).values())
    print(f"import mlflow: {on:+.2%} when on, {off:+.2%} when off, against not being installed")


def logging_metrics(points: int = 1500) -> None:
    """Two runs' calls differ by 1% with no doctor at all, so our share is timed within each call."""
    from mlflow_doctor.tracking import attach, open_runs

    client, noise = mlflow.MlflowClient(), random.Random(0).lognormvariate
    run_id, inner = client.create_run("0").info.run_id, client._tracking_client
    plain = type(inner).log_metric.__wrapped__
    theirs = whole = 0.0

    def timed(*args: object, **kwargs: object) -> None:
        nonlocal theirs
        began = time.perf_counter()
        plain(*args, **kwargs)
        theirs += time.perf_counter() - began

    log = attach._observed("log_metric", timed)
    time.sleep(2)  # the machine checks are part of starting a run
    others_before = time.process_time() - time.thread_time()
    for step in range(points):
        loss = (1 + 4 / (1 + step / 200) ** 0.5) * noise(0, 0.05)
        began = time.perf_counter()
        log(inner, run_id, "loss", loss, step=step)
        whole += time.perf_counter() - began
    background = time.process_time() - time.thread_time() - others_before
    assert open_runs.find(run_id).live._history.last_step("loss") == points - 1
    client.set_terminated(run_id)
    print(
        f"log_metric on SQLite: {whole / theirs - 1:+.2%} of {theirs / points * 1e3:.2f} ms; "
        f"background looks add {background / theirs:.1%} of that in CPU time"
    )


def short_run() -> float:
    began = time.perf_counter()
    with mlflow.start_run():
        opened = time.perf_counter()
        for step in range(3):
            mlflow.log_metric("loss", 3 - step, step=step)
        logged = time.perf_counter()
    return opened - began + time.perf_counter() - logged


def starting_and_ending() -> None:
    on, off = map(statistics.median, in_turns(short_run, 30).values())
    print(f"start plus end of a run: {on - off:+.3f} s ({on:.3f} s against {off:.3f} s)")
    source = (
        f"import runpy; module = runpy.run_path({__file__!r}); module['mlflow'].search_experiments(); "
        "print(module['short_run']())"
    )
    on, off = map(statistics.median, in_turns(lambda: float(child(source).stdout), 5).values())
    print(f"the same for a process's first run, which loads the doctor: {on - off:+.3f} s")


def many_runs(count: int = 1000) -> None:
    def held() -> float:
        time.sleep(0.5)
        gc.collect()
        return psutil.Process().memory_info().rss / 2**20

    for _ in range(100):
        short_run()
    before = held()
    for _ in range(count):
        short_run()
    print(f"{count} runs in one process: memory {held() - before:+.1f} MB, {threading.active_count()} threads alive")


if __name__ == "__main__":
    logging.getLogger("mlflow").setLevel(logging.ERROR)
    with tempfile.TemporaryDirectory() as folder:
        os.chdir(folder)
        mlflow.search_experiments()
        for benchmark in (importing, logging_metrics, starting_and_ending, many_runs):
            if benchmark.__name__ in sys.argv[1:] or len(sys.argv) == 1:
                benchmark()
