"""CPU time and memory of `Doctor.log`, beside trainpulse if that is installed.

python benchmarks/logging_cost.py
"""

from __future__ import annotations

import random
import time
import tracemalloc
from collections.abc import Callable
from importlib.util import find_spec

from mlflow_doctor import Doctor

Log = Callable[..., object]


def ours() -> Log:
    return Doctor().log


def trainpulse() -> Log:
    from trainpulse import Monitor

    record = Monitor().log

    def log(step: int, loss: float, grad_norm: float, lr: float) -> None:
        record("loss", step, loss)
        record("grad_norm", step, grad_norm)
        record("learning_rate", step, lr)

    return log


def healthy_rows(steps: int) -> list[tuple[float, float]]:
    noise = random.Random(1).lognormvariate
    return [((0.8 + 3 / (1 + step / 300) ** 0.4) * noise(0, 0.06), 2 * noise(0, 0.25)) for step in range(steps)]


def microseconds(log: Log, rows: list[tuple[float, float]]) -> float:
    began = time.process_time()
    for step, (loss, grad_norm) in enumerate(rows):
        log(step, loss=loss, grad_norm=grad_norm, lr=3e-4)
    return (time.process_time() - began) / len(rows) * 1e6


if __name__ == "__main__":
    short, long = healthy_rows(100_000), healthy_rows(1_000_000)
    rounds = [(ours, short), (ours, long), *[(trainpulse, short)] * bool(find_spec("trainpulse"))]
    best = [
        min(times)
        for times in zip(*([microseconds(tool(), rows) for tool, rows in rounds] for _ in range(3)), strict=True)
    ]
    print(f"100,000 steps of three metrics: {best[0]:.1f} us a step")
    print(f"ten times the steps: {best[1] / best[0]:.2f} of that a step")
    print(
        f"against trainpulse: {best[0] / best[2]:.2f} of its {best[2]:.1f} us"
        if best[2:]
        else "trainpulse is not installed"
    )
    log = ours()
    tracemalloc.start()
    microseconds(log, short)
    print(f"memory: {tracemalloc.get_traced_memory()[0] / (3 * len(short)):.1f} bytes a kept point")
