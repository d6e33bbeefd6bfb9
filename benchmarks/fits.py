"""What watching costs a fit and its evaluation, in a real MLflow run.

    python benchmarks/fits.py [--rows N ...]

Our time is measured directly, around each call into the watcher, since a fit's own noise is larger than the answer.
It is the CPU time of the user's thread, as the median of three rounds. The first fit of a process also imports the
watcher, which is shown apart. The allowance is 2% of the fit, or 50 ms if that is more.
"""

import argparse
import os
import statistics
import tempfile
import time
import tracemalloc
from collections.abc import Callable
from typing import Any

os.environ["MLFLOW_DISABLE_TELEMETRY"] = "true"

import mlflow
import numpy as np
import pandas as pd
from sklearn.linear_model import Ridge
from sklearn.metrics import r2_score

from mlflow_doctor.tracking import fits

COLUMNS = 20
ROUNDS = 3


class Stopwatch:
    """Adds up the time that is spent inside the guard through which the watcher does all its work."""

    def __init__(self) -> None:
        self._seconds = 0.0
        self._guarded = fits._guarded
        fits._guarded = self._timed

    def _timed(self, *arguments: Any) -> Any:
        began = time.thread_time()
        result = self._guarded(*arguments)
        self._seconds += time.thread_time() - began
        return result

    def measure(self, work: Callable[[], object]) -> tuple[float, float]:
        """Return the seconds of the work itself, and ours."""
        self._seconds = 0.0
        began = time.thread_time()
        work()
        return time.thread_time() - began - self._seconds, self._seconds


def table(rows: int, as_frame: bool, seed: int) -> tuple[Any, np.ndarray]:
    chance = np.random.default_rng(seed)
    cells = chance.random((rows, COLUMNS), np.float32)
    labels = cells[:, :3].sum(axis=1) + chance.random(rows, np.float32)
    if as_frame:
        return pd.DataFrame(cells), labels
    return cells, labels


def one_round(stopwatch: Stopwatch, train: tuple[Any, Any], test: tuple[Any, Any]) -> list[float]:
    model = Ridge()
    with mlflow.start_run():
        fit = stopwatch.measure(lambda: model.fit(*train))
        evaluation = stopwatch.measure(lambda: r2_score(test[1], model.predict(test[0])))
    return [*fit, *evaluation]


def kept_megabytes(train: tuple[Any, Any]) -> float:
    tracemalloc.start()
    model = Ridge().fit(*train)
    kept, _ = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    del model
    return kept / 1e6


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--rows", type=int, nargs="+", default=[100_000, 10_000_000])
    sizes = parser.parse_args().rows
    stopwatch = Stopwatch()
    with tempfile.TemporaryDirectory() as folder:
        os.chdir(folder)
        mlflow.set_tracking_uri(f"sqlite:///{folder}/mlflow.db")
        first = one_round(stopwatch, table(100, False, 0), table(100, False, 1))
        print(f"the first fit of a process: +{first[1] * 1000:.0f} ms")
        for rows in sizes:
            for as_frame in (False, True):
                train = table(rows, as_frame, 0)
                test = table(rows // 4, as_frame, 1)
                rounds = [one_round(stopwatch, train, test) for _ in range(ROUNDS)]
                fit, in_fit, evaluation, in_evaluation = (
                    statistics.median(each) * 1000 for each in zip(*rounds, strict=True)
                )
                print(
                    f"{rows:>10,} rows, {type(train[0]).__name__:9}  fit {fit:5.0f} ms +{in_fit:.0f} ms of "
                    f"{max(50, fit * 0.02):.0f} allowed;  evaluation {evaluation:4.0f} ms +{in_evaluation:.0f} ms;  "
                    f"kept {kept_megabytes(train):.1f} MB"
                )


if __name__ == "__main__":
    main()
