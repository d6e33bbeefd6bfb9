"""What the machine checks cost a run: in the caller's thread, and until their evidence is ready.

    python benchmarks/machine.py [--runs N]

The collectors are driven as a live run drives them, on a SQLite store, with the rest of the doctor off.
"""

import argparse
import gc
import os
import statistics
import tempfile
import threading
import time

import psutil

from mlflow_doctor.core.evidence.machine import Machine
from mlflow_doctor.core.evidence.store import EvidenceStore

os.environ |= {"MLFLOW_DISABLE_TELEMETRY": "true", "MLFLOW_DOCTOR": "off"}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--runs", type=int, default=1000)
    runs = parser.parse_args().runs
    from mlflow import MlflowClient

    from mlflow_doctor import Config, RunContext
    from mlflow_doctor.tracking.client import RunClient, TrackedRun
    from mlflow_doctor.tracking.live_store import LiveStore

    with tempfile.TemporaryDirectory() as folder:
        os.chdir(folder)
        uri = f"sqlite:///{folder}/mlflow.db"
        client = MlflowClient(uri)
        LiveStore(uri, "idle", False)  # loads what is loaded before any collector starts
        creating, starting, finishing, memory = [], [], [], []
        for _ in range(runs):
            began = time.perf_counter()
            run = client.create_run("0")
            created = time.perf_counter()
            from mlflow_doctor.tracking.preflight import collectors

            active = collectors(
                RunContext(run.info.run_id, Config()), TrackedRun(RunClient(client), run.info.run_id, uri, run)
            )
            for collector in active:
                collector.start()
            started = time.perf_counter()
            for collector in active:
                collector.stop()
            evidence = EvidenceStore(each for collector in active for each in collector.collect(wait=True))
            assert evidence[Machine].packages
            creating.append(created - began)
            starting.append(started - created)
            finishing.append(time.perf_counter() - started)
            memory.append(psutil.Process().memory_info().rss)
    for label, times in (
        ("MLflow's create_run", creating),
        ("in the caller's thread", starting),
        ("until ready", finishing),
    ):
        print(f"{label:24} first {1000 * times[0]:6.1f} ms, median {1000 * statistics.median(times):5.1f} ms")
    gc.collect()
    time.sleep(0.2)
    print(f"threads left: {sum(thread.name.startswith('mlflow-doctor') for thread in threading.enumerate())}")
    print(f"memory growth over the second half of {runs:,} runs: {(memory[-1] - memory[runs // 2]) / 2**20:.1f} MiB")


if __name__ == "__main__":
    main()
