"""A whole `scan --dry-run`, start-up included, against merely reading the same histories.

    python benchmarks/scan.py [--runs 200] [--rest] [--tenfold]

Each run has 3 series of 2,000 points. `--tenfold` repeats the scan on ten times the runs, which needs 4 GB of disk.
"""

from __future__ import annotations

import argparse
import os
import sqlite3
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from pathlib import Path

os.environ |= {"MLFLOW_DISABLE_TELEMETRY": "true", "MLFLOW_DOCTOR": "off", "MLFLOW_LOGGING_LEVEL": "ERROR"}
sys.path.insert(0, str(Path(__file__).parent.parent))

import numpy as np
import psutil
from mlflow import MlflowClient

from tests.support import Server

POINTS, NAMES = 2000, ("loss", "grad_norm", "lr")


def add_runs(database: Path, count: int) -> list[str]:
    """Points go in by SQL, since logging them would take an hour."""
    client, random, steps = MlflowClient(f"sqlite:///{database}"), np.random.default_rng(count), np.arange(POINTS)
    run_ids = [client.create_run("0").info.run_id for _ in range(count)]
    with sqlite3.connect(database) as connection:
        for number, run_id in enumerate(run_ids):
            loss = (0.5 + 2 * np.exp(-steps / 400)) * random.lognormal(0, 0.05, POINTS)
            loss[1500:] *= 20 if number % 10 == 0 else 1
            began = 1_700_000_000_000 + (count + number) * POINTS * 100
            for name, values in zip(
                NAMES, (loss, random.lognormal(0, 0.2, POINTS), np.full(POINTS, 1e-3)), strict=True
            ):
                rows = [(name, value, began + 100 * step, step, run_id) for step, value in enumerate(values.tolist())]
                insert = "INSERT INTO {} (key, value, timestamp, step, run_uuid, is_nan) VALUES (?, ?, ?, ?, ?, 0)"
                connection.executemany(insert.format("metrics"), rows)
                connection.execute(insert.format("latest_metrics"), rows[-1])
        connection.execute("UPDATE runs SET status = 'FINISHED', end_time = start_time")
    return run_ids


def seconds(work: Callable[[], object]) -> float:
    began = time.perf_counter()
    work()
    return time.perf_counter() - began


def scan(uri: str, *options: str) -> tuple[float, float]:
    """Seconds, and peak memory in MB."""
    command = [sys.executable, "-m", "mlflow_doctor", "scan", "--all", "--fail-on=never", "--tracking-uri", uri]
    began, peak = time.perf_counter(), 0
    process = psutil.Popen([*command, *options], stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL)
    while process.poll() is None:
        peak = max(peak, process.memory_info().rss)
        time.sleep(0.02)
    assert process.returncode == 0
    return time.perf_counter() - began, peak / 2**20


def compare(label: str, uri: str, run_ids: list[str]) -> tuple[float, float]:
    client = MlflowClient(uri)
    public = seconds(lambda: [len(client.get_metric_history(run_id, name)) for run_id in run_ids for name in NAMES])
    ours, memory = scan(uri, "--dry-run")
    print(
        f"{label}: get_metric_history {public:.1f} s, scan {ours:.1f} s, {public / ours:.1f} times faster", flush=True
    )
    return ours, memory


def bare_select(database: Path, run_ids: list[str]) -> None:
    query = "SELECT timestamp, step, value, is_nan FROM metrics WHERE run_uuid = ? AND key = ? ORDER BY step"
    with sqlite3.connect(database) as connection:
        floor = seconds(lambda: [len(connection.execute(query, (r, n)).fetchall()) for r in run_ids for n in NAMES])
    print(f"the floor, a bare SQL select: {floor:.1f} s", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--runs", type=int, default=200)
    parser.add_argument("--rest", action="store_true")
    parser.add_argument("--tenfold", action="store_true")
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder:
        os.chdir(folder)
        database = Path(folder, "mlflow.db")
        uri, run_ids = f"sqlite:///{database}", add_runs(database, options.runs)
        time_taken, memory = compare("SQLite", uri, run_ids)
        bare_select(database, run_ids)
        if options.rest:
            with Server(folder) as server:
                compare("REST", server.url, run_ids)
        print(f"a scan that writes back: {scan(uri)[0]:.1f} s; a rescan: {scan(uri)[0]:.1f} s", flush=True)
        if options.tenfold:
            add_runs(database, 9 * options.runs)
            subprocess.run(
                [sys.executable, "-m", "mlflow_doctor", "scan", "--all", "--clear"], capture_output=True, check=True
            )
            more_time, more_memory = scan(uri, "--dry-run")
            print(f"tenfold runs: {more_time / time_taken:.1f} times the time, {more_memory / memory:.2f} the memory")


if __name__ == "__main__":
    main()
