"""What the probe costs: the same training with it and without, step for step in one process.

    python benchmarks/probe.py [--steps N]

Two copies of each model take turns, a step each, so that both see the same machine. The ratio is of the training
thread's CPU time. Set-up is the extra time of the first step, which finds the model.
A second run measures the time inside the probe's hooks directly, which noise hardly touches.
"""

import argparse
import json
import os
import sys
import time
import tracemalloc
from collections.abc import Callable, Iterator
from types import FunctionType
from typing import Any

os.environ["MLFLOW_DISABLE_TELEMETRY"] = "true"

import mlflow  # noqa: F401  The search for the model takes longer the more is imported.
import numpy as np
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

from mlflow_doctor import Config, RunContext
from mlflow_doctor.collect.probe import LoopCollector, wrapping
from mlflow_doctor.collect.probe import step_hooks as probe_hooks
from mlflow_doctor.collect.probe.census import instances_of

Task = tuple[nn.Module, torch.Tensor]


def mlp(width: int = 640) -> Task:
    layers = [nn.Linear(64, width), nn.ReLU(), nn.Linear(width, width), nn.ReLU(), nn.Linear(width, width), nn.ReLU()]
    return nn.Sequential(*layers, nn.Linear(width, 10)), torch.randn(256 * 20, 64)


def cnn() -> Task:
    blocks = [nn.Sequential(nn.Conv2d(size, 16, 3), nn.BatchNorm2d(16), nn.ReLU()) for size in (3, 16, 16, 16)]
    head = [nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(16, 10)]
    return nn.Sequential(*blocks, *head), torch.randn(80 * 20, 3, 20, 20)


def transformer() -> Task:
    blocks = [nn.TransformerEncoderLayer(64, 4, 128, batch_first=True) for _ in range(4)]
    model = nn.Sequential(nn.Embedding(500, 64), *blocks, nn.Flatten(), nn.Linear(64 * 24, 10))
    return model, torch.randint(500, (14 * 20, 24))


def training(build: Callable[[], Task]) -> Iterator[None]:
    """Takes one step each time it is advanced."""
    torch.manual_seed(0)
    model, inputs = build()
    loader = DataLoader(TensorDataset(inputs, torch.randint(10, (len(inputs),))), len(inputs) // 20, shuffle=True)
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
    """Puts torch back as it was for the other copy's turn, which the product itself never does."""

    def __init__(self) -> None:
        self.wrapped = [
            (owner, name, wrapper)
            for owner in (torch.autograd, nn.utils.clip_grad, *instances_of(type))
            for name, wrapper in list(vars(owner).items())
            if type(wrapper) is FunctionType and wrapper.__code__.co_filename == wrapping.__file__
        ]
        module = sys.modules["torch.optim.optimizer"]
        self.tables = [
            (each, dict(each)) for each in (module._global_optimizer_pre_hooks, module._global_optimizer_post_hooks)
        ]

    def switch(self, on: bool) -> None:
        for owner, name, wrapper in self.wrapped:
            setattr(owner, name, wrapper if on else wrapper.__wrapped__)  # type: ignore[attr-defined]
        for table, hooks in self.tables:
            table.update(hooks) if on else table.clear()


def overhead(build: Callable[[], Task], steps: int, hooks: Hooks) -> str:
    loops = [training(build), training(build)]
    for loop in loops:
        next(loop)  # the first step also builds the model
    collector = LoopCollector(RunContext("", Config()))
    collector.start()
    times: dict[bool, list[float]] = {True: [], False: []}
    for step in range(steps + 1):
        for on in (step % 2 == 0, step % 2 == 1):
            hooks.switch(on)
            began = time.thread_time()
            next(loops[on])
            times[on].append(time.thread_time() - began)
    hooks.switch(True)
    collector.stop()
    seen = collector.collect(wait=True)["loop"]
    on_times, off_times = np.array(times[True][1:]), np.array(times[False][1:])
    doubt = np.std(on_times - off_times) / np.sqrt(steps) / off_times.mean()
    return (
        f"{build.__name__:12} {off_times.mean() * 1e3:.1f} ms a step, set-up {times[True][0] - times[False][0]:.2f} s, "
        f"overhead {on_times.sum() / off_times.sum() - 1:.2%} +- {doubt:.2%}, "
        f"{seen['sampled_steps']} steps sampled, {len(json.dumps(seen)) // 1000} KB stored"
    )


def time_in_hooks(build: Callable[[], Task], steps: int) -> str:
    loop = training(build)
    next(loop)
    collector = LoopCollector(RunContext("", Config()))
    collector.start()
    next(loop)
    inside, tell = [0.0], wrapping.tell

    def timed_tell(*details: Any) -> None:
        began = time.thread_time()
        tell(*details)
        inside[-1] += time.thread_time() - began

    wrapping.tell = probe_hooks.tell = timed_tell  # type: ignore[assignment, attr-defined]
    began = time.thread_time()
    for _ in range(steps):
        next(loop)
        inside.append(0.0)
    total = time.thread_time() - began
    wrapping.tell = probe_hooks.tell = tell  # type: ignore[attr-defined]
    collector.stop()
    idle, sampled = np.median(inside) * 1e6, np.median(inside[:8]) * 1e3
    return (
        f"{'':12} in the hooks {sum(inside) / (total - sum(inside)):.2%}: {idle:.0f} us idle, {sampled:.1f} ms sampled"
    )


def memory(width: int, steps: int) -> int:
    """The bytes that the probe's own code holds after that many steps. It keeps no tensor."""
    loop = training(lambda: (mlp(width)[0], torch.randn(40, 64)))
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
    hooks = Hooks()
    for build in (mlp, cnn, transformer):
        print(overhead(build, steps, hooks), time_in_hooks(build, steps), sep="\n", flush=True)
    for width, length in ((16, 100), (1024, 100), (16, 4000)):
        print(f"memory at width {width}, after {length} steps: {memory(width, length) // 1000} KB")


if __name__ == "__main__":
    main()
