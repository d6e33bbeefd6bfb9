"""What the probe costs: one training loop in a real MLflow run, with every other step watched.

    python benchmarks/probe.py [--steps N]

For the unwatched steps torch is put back as it was, so both kinds see the same machine and the same memory. Run it
on a quiet machine. The overhead is the sum of three parts:

- recording: the sampled steps and the light checks, timed directly. It includes the median slowing of the steps whose
  forward pass is traced;
- routine: what every step pays. Each wrapped call is timed apart from the forward pass and autograd's engine, whose
  noise is ten times the answer. This is the sum of their median differences;
- judging: the threads that judge the observations, write the results and watch for a hang.

The plain ratio of watched to unwatched time is given too. It is the same quantity, with the machine's noise left in.
Set-up is the first step's time in the recorder, which finds the model.
"""

import argparse
import gc
import os
import tempfile
import threading
import time
import timeit
import tracemalloc
from collections.abc import Callable, Iterator
from itertools import chain, repeat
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
from mlflow_doctor.collect.torch.patches import wrappers
from mlflow_doctor.collect.torch.recording.instances import instances_of
from mlflow_doctor.collect.torch.recording.recorder import Recorder
from mlflow_doctor.engine.probe import PROBE, loop_collector

Task = tuple[nn.Module, Callable[[int], torch.Tensor]]
"""A model, and what makes that many examples for it."""
STEP_SECONDS = 0.022
BATCHES = 201
"""In an epoch. Odd, so that watched and unwatched steps begin as many epochs."""
THREADS = ("mlflow-doctor-check", "mlflow-doctor-write", "mlflow-doctor-watchdog")
TRACED_STEPS = 9


def mlp(width: int = 640) -> Task:
    layers = [nn.Linear(64, width), nn.ReLU(), nn.Linear(width, width), nn.ReLU(), nn.Linear(width, width), nn.ReLU()]
    return nn.Sequential(*layers, nn.Linear(width, 10)), lambda count: torch.randn(count, 64)


def cnn() -> Task:
    blocks = [nn.Sequential(nn.Conv2d(size, 16, 3), nn.BatchNorm2d(16), nn.ReLU()) for size in (3, 16, 16, 16)]
    head = [nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(16, 10)]
    return nn.Sequential(*blocks, *head), lambda count: torch.randn(count, 3, 20, 20)


def transformer() -> Task:
    blocks = [nn.TransformerEncoderLayer(64, 4, 128, batch_first=True) for _ in range(4)]
    model = nn.Sequential(nn.Embedding(500, 64), *blocks, nn.Flatten(), nn.Linear(64 * 24, 10))
    return model, lambda count: torch.randint(500, (count, 24))


def training(build: Callable[[], Task], batch_size: int) -> Iterator[list[float]]:
    """Takes one step each time it is advanced, and yields the seconds of each call in it that has a hook."""
    torch.manual_seed(0)
    model, examples = build()
    inputs = examples(batch_size * BATCHES)
    loader = DataLoader(TensorDataset(inputs, torch.randint(10, (len(inputs),))), batch_size, shuffle=True)
    optimizer = torch.optim.AdamW(model.parameters(), 1e-4)
    scheduler = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, 10_000)
    batches = chain.from_iterable(repeat(loader))
    while True:
        (x, y), fetching = timed(next, batches)
        _, zeroing = timed(optimizer.zero_grad)
        _, backward = timed(F.cross_entropy(model(x), y).backward)
        _, clipping = timed(nn.utils.clip_grad_norm_, model.parameters(), 1.0)
        _, stepping = timed(optimizer.step)
        _, scheduling = timed(scheduler.step)
        yield [fetching, zeroing, backward - Hooks.in_engine, clipping, stepping, scheduling]


def timed(function: Callable[..., Any], *args: Any, **kwargs: Any) -> tuple[Any, float]:
    began = time.perf_counter()  # the CPU clock takes longer to read than most events take
    return function(*args, **kwargs), time.perf_counter() - began


def batch_size_for(build: Callable[[], Task]) -> int:
    """One at which a step takes about `STEP_SECONDS` here."""
    size = 32
    for repeats in (10, 10, 10, 10, 200):
        loop = training(build, size)
        seconds = np.median(timeit.repeat(loop.__next__, timer=time.thread_time, number=1, repeat=repeats))
        size = max(2, round(size * STEP_SECONDS / seconds))
    return size


class Hooks:
    """Times the recorder, and puts torch back as it was for an unwatched step, which the product itself never does."""

    in_engine = 0.0
    """Seconds of the latest backward."""

    def __init__(self) -> None:
        self.inside = 0.0
        self.wrapped = [
            (owner, name, wrapper)
            for owner in (torch.autograd, nn.utils.clip_grad, *instances_of(type))
            for name, wrapper in list(vars(owner).items())
            if type(wrapper) is FunctionType and wrapper.__code__.co_filename == wrappers.__file__
        ]
        step: Any = torch.optim.AdamW.step
        cell = step.__closure__[step.__code__.co_freevars.index("func")]
        self.wrapped.append((cell, "cell_contents", cell.cell_contents))
        tell, engine = Recorder._handle, vars(torch.autograd)["_engine_run_backward"]

        def timed_tell(*details: Any, **named: Any) -> None:
            self.inside += timed(tell, *details, **named)[1]

        def timed_engine(*args: Any, **kwargs: Any) -> Any:
            result, Hooks.in_engine = timed(engine, *args, **kwargs)
            return result

        self.handle = {True: timed_tell, False: tell}
        vars(torch.autograd)["_engine_run_backward"] = timed_engine

    def switch(self, on: bool) -> None:
        for owner, name, wrapper in self.wrapped:
            setattr(owner, name, wrapper if on else wrapper.__wrapped__)  # type: ignore[attr-defined]

    def timed_step(self, loop: Iterator[list[float]], on: bool) -> list[float]:
        """Its time, how much of that was in the recorder, and the time of each call."""
        self.switch(on)
        Recorder._handle = self.handle[on and not is_routine()]  # type: ignore[method-assign, assignment]
        self.inside, began = 0.0, time.thread_time()
        calls = next(loop)
        return [time.thread_time() - began, self.inside, *calls]


def is_routine() -> bool:
    """Whether the next step is only counted. Timing the calls of such a step would cost as much as they do."""
    recorder = vars(PROBE.runs[0])["recorder"]
    if recorder is None:
        return False
    loop = recorder.loop
    return not loop.sampler.has_light_check(loop.step) and not loop.sampler.has_light_check(loop.step - 1)


def time_judging() -> float:
    threads = [each for each in threading.enumerate() if each.name in THREADS]
    return sum(time.clock_gettime(time.pthread_getcpuclockid(each.ident or 0)) for each in threads)


def overhead(loop: Iterator[list[float]], steps: int, hooks: Hooks) -> str:
    next(loop)  # the first step also builds the model
    with mlflow.start_run():
        time.sleep(4)  # the checks of the machine are over by then
        gc.collect()  # or a collection that the imports have made due falls on one kind of step
        set_up = hooks.timed_step(loop, on=True)[1]
        sampler = vars(PROBE.runs[0])["recorder"].loop.sampler
        times: dict[bool, list[list[float]]] = {True: [], False: []}
        began = time_judging()
        for step in range(steps):
            # Two unwatched steps in a row would look like a validation that moves BatchNorm's statistics.
            for on in (False, True) if step < steps // 2 else (True, False):
                times[on].append(hooks.timed_step(loop, on))
            sampler._began += times[False][-1][0]  # or the unwatched steps would add to the budget for samples
        judging = (time_judging() - began) / steps
        hooks.switch(True)
    (watched, inside, *calls), (unwatched, _, *plain_calls) = np.transpose(times[True]), np.transpose(times[False])
    # A routine step costs what its calls took more than unwatched ones.
    routine, usual = np.median(np.sum(np.subtract(calls, plain_calls), axis=0) - inside), unwatched.mean()
    tracing = max(0.0, np.median((watched - inside - unwatched)[:TRACED_STEPS]))
    recording = inside.mean() + tracing * TRACED_STEPS / steps
    cost, sampled = recording + routine + judging, np.median(inside[:TRACED_STEPS]) + tracing
    doubt = np.std(watched - unwatched) / np.sqrt(steps) / usual
    return (
        f"{usual * 1e3:.1f} ms a step, set-up {set_up:.2f} s, overhead {cost / usual:.2%} ({cost * 1e6:.0f} us)\n"
        f"    recording {recording / usual:.2%} ({sampled * 1e3:.1f} ms a sampled step), "
        f"routine {routine / usual:.2%} ({routine * 1e6:.0f} us a step), "
        f"judging {judging / usual:.2%}; plain ratio {(watched.mean() + judging) / usual - 1:.2%} +- {doubt:.2%}"
    )


def memory(width: int, steps: int) -> int:
    """The bytes that the probe's own code holds after that many steps. It keeps no tensor."""
    loop = training(lambda: mlp(width), 2)
    collector = loop_collector(RunContext("", Config()))
    tracemalloc.start()
    collector.start()
    for _ in range(steps):
        next(loop)
    held = tracemalloc.take_snapshot().filter_traces([tracemalloc.Filter(True, "*/mlflow_doctor/collect/*")])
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
            print(f"{build.__name__}: {overhead(training(build, batch_size_for(build)), steps, hooks)}", flush=True)
    for width, length in ((16, 100), (1024, 100), (16, 4000)):
        print(f"memory at width {width}, after {length} steps: {memory(width, length) // 1000} KB")


if __name__ == "__main__":
    main()
