"""What the probe costs: one training loop in a real MLflow run, with every other step watched.

    python benchmarks/probe.py [--steps N]

For the unwatched steps torch is put back as it was, so both kinds see the same machine and the same memory. Times are
CPU times. The overhead is the sum of three parts:

- in the hooks: timed directly, on every watched step, sampled or not;
- around them: the median of what is left between neighbouring steps, which is the wrappers and the caches they spoil;
- judging: all that other threads did meanwhile.

The plain ratio of watched to unwatched time is given too. It is the same quantity, with the machine's noise left in.
Set-up is the first step's time in the hooks, which finds the model.
"""

import argparse
import os
import sys
import tempfile
import time
import tracemalloc
from collections.abc import Callable, Iterator
from types import FunctionType
from typing import Any

os.environ["MLFLOW_DISABLE_TELEMETRY"] = "true"

import mlflow
import numpy as np
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

from mlflow_doctor import Config, RunContext
from mlflow_doctor.collect.probe import LoopCollector, step_hooks, wrapping
from mlflow_doctor.collect.probe.census import instances_of

Task = tuple[nn.Module, torch.Tensor]
BATCHES = 41
"""In an epoch. Odd, so that watched and unwatched steps begin as many epochs."""


def mlp(width: int = 640) -> Task:
    layers = [nn.Linear(64, width), nn.ReLU(), nn.Linear(width, width), nn.ReLU(), nn.Linear(width, width), nn.ReLU()]
    return nn.Sequential(*layers, nn.Linear(width, 10)), torch.randn(256 * BATCHES, 64)


def cnn() -> Task:
    blocks = [nn.Sequential(nn.Conv2d(size, 16, 3), nn.BatchNorm2d(16), nn.ReLU()) for size in (3, 16, 16, 16)]
    head = [nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(16, 10)]
    return nn.Sequential(*blocks, *head), torch.randn(80 * BATCHES, 3, 20, 20)


def transformer() -> Task:
    blocks = [nn.TransformerEncoderLayer(64, 4, 128, batch_first=True) for _ in range(4)]
    model = nn.Sequential(nn.Embedding(500, 64), *blocks, nn.Flatten(), nn.Linear(64 * 24, 10))
    return model, torch.randint(500, (14 * BATCHES, 24))


def training(build: Callable[[], Task]) -> Iterator[None]:
    """Takes one step each time it is advanced."""
    torch.manual_seed(0)
    model, inputs = build()
    loader = DataLoader(TensorDataset(inputs, torch.randint(10, (len(inputs),))), len(inputs) // BATCHES, shuffle=True)
    optimizer = torch.optim.AdamW(model.parameters(), 1e-4)
    scheduler = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, 10_000)
    while True:
        for x, y in loader:
            optimizer.zero_grad()
            F.cross_entropy(model(x), y).backward()
            nn.utils.clip_grad_norm_(model.parameters(), 1.0)
            optimizer.step()
            scheduler.step()
            yield


class Hooks:
    """Times the hooks, and puts torch back as it was for an unwatched step, which the product itself never does."""

    def __init__(self) -> None:
        self.inside = 0.0
        self.wrapped = [
            (owner, name, wrapper)
            for owner in (torch.autograd, nn.utils.clip_grad, *instances_of(type))
            for name, wrapper in list(vars(owner).items())
            if type(wrapper) is FunctionType and wrapper.__code__.co_filename == wrapping.__file__
        ]
        step: Any = torch.optim.AdamW.step
        cell = step.__closure__[step.__code__.co_freevars.index("func")]
        self.wrapped.append((cell, "cell_contents", cell.cell_contents))
        module = sys.modules["torch.optim.optimizer"]
        self.tables = [
            (each, dict(each)) for each in (module._global_optimizer_pre_hooks, module._global_optimizer_post_hooks)
        ]
        self._tell = wrapping.tell
        wrapping.tell = step_hooks.tell = self.timed_tell  # type: ignore[assignment, attr-defined]

    def timed_tell(self, *details: Any) -> None:
        began = time.thread_time()
        self._tell(*details)
        self.inside += time.thread_time() - began

    def switch(self, on: bool) -> None:
        for owner, name, wrapper in self.wrapped:
            setattr(owner, name, wrapper if on else wrapper.__wrapped__)  # type: ignore[attr-defined]
        for table, hooks in self.tables:
            table.update(hooks) if on else table.clear()

    def timed_step(self, loop: Iterator[None], on: bool) -> tuple[float, float]:
        """Its time, and how much of that was in the hooks."""
        self.switch(on)
        self.inside, began = 0.0, time.thread_time()
        next(loop)
        return time.thread_time() - began, self.inside


def in_other_threads() -> float:
    return time.process_time() - time.thread_time()


def overhead(loop: Iterator[None], steps: int, hooks: Hooks) -> str:
    next(loop)  # the first step also builds the model
    with mlflow.start_run():
        time.sleep(4)  # the checks of the machine are over by then
        _, set_up = hooks.timed_step(loop, on=True)
        times: dict[bool, list[tuple[float, float]]] = {True: [], False: []}
        began = in_other_threads()
        for step in range(steps):
            for on in (step % 2 == 0, step % 2 == 1):
                times[on].append(hooks.timed_step(loop, on))
        judging = (in_other_threads() - began) / steps
        hooks.switch(True)
    (watched, inside), unwatched = np.transpose(times[True]), np.transpose(times[False])[0]
    around, usual = np.median(watched - inside - unwatched), unwatched.mean()
    cost = inside.mean() + around + judging
    doubt = np.std(watched - unwatched) / np.sqrt(steps) / usual
    return (
        f"{usual * 1e3:.1f} ms a step, set-up {set_up:.2f} s, overhead {cost / usual:.2%}\n"
        f"    in the hooks {inside.mean() / usual:.2%} ({np.median(inside) * 1e6:.0f} us unsampled, "
        f"{np.median(inside[:8]) * 1e3:.1f} ms sampled), around them {around / usual:.2%}, "
        f"judging {judging / usual:.2%}; plain ratio {(watched.mean() + judging) / usual - 1:.2%} +- {doubt:.2%}"
    )


def memory(width: int, steps: int) -> int:
    """The bytes that the probe's own code holds after that many steps. It keeps no tensor."""
    loop = training(lambda: (mlp(width)[0], torch.randn(2 * BATCHES, 64)))
    collector = LoopCollector(RunContext("", Config()))
    tracemalloc.start()
    collector.start()
    for _ in range(steps):
        next(loop)
    held = tracemalloc.take_snapshot().filter_traces([tracemalloc.Filter(True, "*/collect/probe/*")])
    tracemalloc.stop()
    collector.stop()
    return sum(trace.size for trace in held.traces)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--steps", type=int, default=1000)
    steps = parser.parse_args().steps
    torch.set_num_threads(1)
    torch.optim.AdamW([torch.ones(1)])  # which gives the class its hooks
    hooks = Hooks()
    with tempfile.TemporaryDirectory() as folder:
        mlflow.set_tracking_uri(f"sqlite:///{folder}/mlflow.db")
        mlflow.set_experiment(experiment_id=mlflow.create_experiment("probe", folder))
        for build in (mlp, cnn, transformer):
            print(f"{build.__name__}: {overhead(training(build), steps, hooks)}", flush=True)
    for width, length in ((16, 100), (1024, 100), (16, 4000)):
        print(f"memory at width {width}, after {length} steps: {memory(width, length) // 1000} KB")


if __name__ == "__main__":
    main()
