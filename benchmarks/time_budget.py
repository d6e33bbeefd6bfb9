"""The time budget against planted delays, against other tools, and among many ranks.

python -m benchmarks.time_budget shares     real delays in each phase, in a plain loop, the Trainer and Lightning
python -m benchmarks.time_budget tools      the answer and the cost of this, torch.profiler and traceml-ai
python -m benchmarks.time_budget ranks      the statuses of 1,024 simulated ranks, through a real TCPStore
"""

import os
import resource
import shutil
import subprocess
import sys
import tempfile
import time
from collections import defaultdict
from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from functools import partial
from importlib import import_module
from pathlib import Path
from typing import Any

os.environ["MLFLOW_DISABLE_TELEMETRY"] = "true"

import numpy as np
import torch
import torch.distributed as dist
from torch.utils.data import DataLoader

from mlflow_doctor.collect.loop.statuses import RankStatuses, Status
from mlflow_doctor.core.evidence.store import EvidenceStore
from mlflow_doctor.core.evidence.time import PHASES, Frame, Position, TimeBudget

jobs: Any = import_module("tests.collect.loop.jobs")

DELAYS = {
    "data": 0.05, "forward": 0.03, "backward": 0.06, "optimizer": 0.02, "evaluation": 0.1, "checkpoint": 0.25,
    "other": 0.015,
}  # fmt: skip
RANKS = 1024


class Delays:
    """Sleeps, and keeps the time that each sleep really took."""

    def __init__(self, planned: dict[str, float]) -> None:
        self.planned = planned
        self.spent: dict[str, float] = defaultdict(float)

    def __call__(self, phase: str) -> None:
        if phase in self.planned:
            self.time(phase, partial(time.sleep, self.planned[phase]))

    def time(self, phase: str, call: Callable[[], object]) -> None:
        began = time.perf_counter()
        call()
        self.spent[phase] += time.perf_counter() - began


def in_percent(seconds: dict[str, float], total: float = 0.0) -> dict[str, float]:
    return {
        phase: round(100 * seconds[phase] / (total or sum(seconds.values())), 1)
        for phase in PHASES
        if seconds.get(phase)
    }


def shares() -> None:
    import mlflow

    for job in (jobs.plain, jobs.trainer, jobs.lightning):
        delays = Delays(DELAYS)
        with mlflow.start_run() as run:
            job(delays, partial(delays.time, "logging", partial(mlflow.log_metric, "count", 1)), ".", epochs=6)
        stored = mlflow.artifacts.load_dict(f"{run.info.artifact_uri}/doctor/evidence.json")
        budget = EvidenceStore.from_dict(stored["evidence"])[TimeBudget]
        truth, found = in_percent(delays.spent), in_percent(budget.whole.seconds)
        worst = max(abs(truth[phase] - found.get(phase, 0)) for phase in truth)
        print(f"{job.__name__}: planted {truth}\n  found {found}\n  largest error {worst:.1f} points")


def one_tool(tool: str, is_planted: bool) -> None:
    """With delays it prints the tool's answer. Without, it prints the microseconds of a step."""
    delays, steps = Delays(DELAYS if is_planted else {}), 60 if is_planted else 8000
    model = jobs.Model(delays)
    optimizer, loader = jobs.optimizer_for(model, delays), DataLoader(jobs.Samples(delays, "data", steps), jobs.BATCH)
    whole: Any = nullcontext()
    each_step: Callable[[], AbstractContextManager[Any]] = nullcontext
    if tool == "mlflow-doctor":
        whole = import_module("mlflow_doctor").Doctor(probe=True)
    elif tool == "torch.profiler":
        whole = torch.profiler.profile()
    elif tool == "traceml-ai":
        traceml = import_module("traceml_ai")
        traceml.init(mode="auto")
        each_step = partial(traceml.trace_step, model)
    ends = [time.perf_counter()]
    with whole:
        for batch in loader:
            with each_step():
                optimizer.zero_grad()
                model(**batch)["loss"].backward()
                optimizer.step()
                delays("other")
            ends.append(time.perf_counter())
    if not is_planted:
        # The quickest stretch of 100 steps is the one that other work on the machine disturbed least.
        Path("step").write_text(f"{1e6 * np.median(np.diff(ends).reshape(-1, 100), axis=1).min():.0f}")
    elif tool == "mlflow-doctor":
        print(tool, in_percent(whole.report().run.measurements(TimeBudget)[0].whole.seconds))
    elif tool == "torch.profiler":
        names = {"data": "enumerate(DataLoader)", "backward": "autograd::engine::", "optimizer": "Optimizer.step"}
        events = whole.key_averages()
        spent = {
            phase: sum(each.cpu_time_total for each in events if each.key.startswith(name)) / 1e6
            for phase, name in names.items()
        }
        print(tool, in_percent(spent, ends[-1] - ends[0]))
    elif tool == "nothing":
        print("planted", in_percent(delays.spent))


def tools() -> None:
    launchers = {tool: [sys.executable, __file__] for tool in ("nothing", "mlflow-doctor", "torch.profiler")}
    if traceml := shutil.which("traceml"):
        launchers["traceml-ai"] = [traceml, "run", __file__, "--args"]
    environment = {**os.environ, "PYTHONPATH": str(Path(__file__).parent.parent)}
    for tool, launcher in launchers.items():
        run = partial(subprocess.run, env=environment, check=True, capture_output=True, text=True)
        printed = run([*launcher, "one-tool", tool, "planted"]).stdout.splitlines()
        print(*(line[:64] if "|" in line else line for line in printed if "%" in line or "{" in line), sep="\n")
        medians = []
        for _ in range(2):
            run([*launcher, "one-tool", tool, "bare"])
            medians.append(int(Path("step").read_text()))
        print(f"  with {tool}, the median step of a tiny loop takes {min(medians)} µs", flush=True)


def ranks() -> None:
    """Each rank has a connection of its own. The store's server is in this process too."""
    resource.setrlimit(resource.RLIMIT_NOFILE, (4 * RANKS, resource.getrlimit(resource.RLIMIT_NOFILE)[1]))
    server = dist.TCPStore("127.0.0.1", 0, is_master=True, wait_for_workers=False)
    everyone = [RankStatuses(rank, RANKS, partial(lambda store: store, server.clone())) for rank in range(RANKS)]
    stack = [Frame("torch.nn.modules.module", "_call_impl", line) for line in range(30)]
    for number, (name, frames) in enumerate((("first", []), ("stepping", []), ("stuck, with stacks", stack)), 1):
        times = []
        for each in everyone[::-1]:
            late = 0.3 * (each.rank == 777)
            seconds = {"data": late * 100 * number, "forward": 10.0 * number, "backward": (0.5 - late) * 100 * number}
            position = Position("a", 100 * number, 1, "backward", stack=frames)
            status, began = (
                Status(f"node{each.rank // 8}", number, position, 100 * number, seconds),
                time.perf_counter(),
            )
            each.share(status, 30.0 * number, reads=not each.rank)
            if not each.rank:
                paces, _ = each.paces(), frames and each.groups(30.0 * number)
            times.append(time.perf_counter() - began)
        print(
            f"{name}: a rank writes in {1e6 * np.median(times[:-1]):.0f} µs; rank 0 reads in {1e3 * times[-1]:.0f} ms"
        )
    assert paces is not None
    slow = max(paces.slowest, key=lambda each: each.stretch.per_step("data"))
    print(f"of {paces.ranks:,} ranks, rank {slow.rank} on {slow.host} waits longest for data; 777 was planted")


if __name__ == "__main__":
    torch.set_num_threads(1)
    if sys.argv[1:2] == ["one-tool"]:
        one_tool(sys.argv[2], sys.argv[3] == "planted")
    elif command := {"shares": shares, "tools": tools, "ranks": ranks}.get(" ".join(sys.argv[1:])):
        with tempfile.TemporaryDirectory() as folder:
            os.environ["MLFLOW_TRACKING_URI"] = f"sqlite:///{folder}/mlflow.db"
            os.chdir(folder)
            command()
    else:
        sys.exit(__doc__)
