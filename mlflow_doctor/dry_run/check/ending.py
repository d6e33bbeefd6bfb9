"""Runs the experiments in the script's process, hands in the evidence, and never returns to the script."""

from __future__ import annotations

import contextlib
import os
import signal
import sys
import time
import traceback
import warnings
from typing import Any, NoReturn

import torch

from mlflow_doctor.collect.machine.snapshot import with_job_now
from mlflow_doctor.core.collector import Collector
from mlflow_doctor.core.errors import NotChecked, describe
from mlflow_doctor.core.evidence.experiments import TrainingCost
from mlflow_doctor.core.evidence.loop import LoopCounts
from mlflow_doctor.core.evidence.machine import Machine
from mlflow_doctor.core.evidence.measurement import decode
from mlflow_doctor.core.evidence.process import Ending, How
from mlflow_doctor.core.evidence.store import EvidenceStore, encoded
from mlflow_doctor.dry_run.check.cost import cost_of
from mlflow_doctor.dry_run.check.observer import StepObserver
from mlflow_doctor.dry_run.experiments.bench import Bench, CannotReplay
from mlflow_doctor.dry_run.experiments.builtin import EXPERIMENTS
from mlflow_doctor.dry_run.experiments.collectives import keep_collectives_local
from mlflow_doctor.dry_run.experiments.replay import Replay
from mlflow_doctor.dry_run.experiments.running import Outcome, run_experiment
from mlflow_doctor.dry_run.workspace import Workspace
from mlflow_doctor.engine.notices import harmless
from mlflow_doctor.engine.registry import registry
from mlflow_doctor.tracking.scratch import end_runs

_SHORTEST_BUDGET = 30.0
_LONGEST_BUDGET = 300.0
_STEPS_IN_THE_BUDGET = 400
_WAIT_TO_BE_KILLED = 10.0
"""The seconds to wait at the end. If this process left first, a launcher or a shell script would carry on."""


def experiment_and_exit(
    workspace: Workspace,
    probe: Collector,
    observer: StepObserver,
    bench: Bench,
    ending: How,
    planned_steps: int | None,
) -> NoReturn:
    try:
        _reset_signal_handlers()
        probe.stop()
        plan = workspace.read("plan")
        params: dict[str, str] = {}
        evidence = EvidenceStore(probe.collect(wait=True))
        if LoopCounts not in evidence:
            raise NotChecked(evidence.why_missing(LoopCounts.kind) or "the probe saw no training")
        if "mlflow" in sys.modules:
            with harmless("ending the script's MLflow runs"):
                params = end_runs()
        cost = cost_of(observer, planned_steps, params)
        evidence.put("check", [with_job_now(decode(Machine, plan["machine"])), Ending(ending), cost])
        result = {"evidence": evidence.to_dict(), "params": params, "losses": list(observer.losses.items())}
        workspace.write("result", result)
        _finish_device_work()
        bench.steps.batch_size = observer.batch_size
        bench.steps.clip = observer.clip
        bench.steps.backwards_a_step = min(observer.loop.step_lengths)
        _run_experiments(workspace, bench, _budget(plan, cost), has_crashed=ending == "crash")
        workspace.write("progress", {"activity": "done", "has_crashed": ending == "crash"})
    except BaseException as error:
        traceback.print_exc()
        workspace.write("failure", {"error": describe(error), "python": sys.executable})
    finally:
        with contextlib.suppress(BaseException):
            time.sleep(_WAIT_TO_BE_KILLED)
        os._exit(0)


def _reset_signal_handlers() -> None:
    with contextlib.suppress(ValueError):  # Only the main thread may.
        for number in signal.valid_signals():
            if callable(signal.getsignal(number)):
                signal.signal(number, signal.SIG_IGN)
        if hasattr(signal, "SIGCHLD"):  # To ignore this one would keep us from waiting for a child.
            signal.signal(signal.SIGCHLD, signal.SIG_DFL)


def _finish_device_work() -> None:
    """Wait for the GPU before the other ranks are paused. A collective of NCCL's that is still queued needs them."""
    if torch.cuda.is_initialized():
        torch.cuda.synchronize()


def _run_experiments(workspace: Workspace, bench: Bench, budget: float, has_crashed: bool) -> None:
    """Hand in each outcome by itself, so that an experiment that hangs or runs out of memory costs no earlier one."""
    warnings.simplefilter("ignore")
    keep_collectives_local()
    bench.steps.deadline = time.monotonic() + budget
    experiments = [each for offered in registry().call("doctor_experiments") for each in offered]
    experiments += [experiment() for experiment in EXPERIMENTS]

    replays: list[list[Replay]] = []
    for_all: Outcome | None = None
    try:
        if has_crashed:
            raise CannotReplay("the script crashed")
        replays = bench.replays()
    except NotChecked as error:
        for_all = Outcome(not_applicable=str(error))
    except CannotReplay as error:
        for_all = Outcome(unfinished=str(error))

    for number, experiment in enumerate(experiments):
        activity = f"experiment {number + 1} of {len(experiments)}"
        # A pass that began within the budget may finish after it.
        workspace.write("progress", {"activity": activity, "alone": os.getpid(), "seconds": 2 * budget + 30})
        outcome = for_all or run_experiment(experiment, replays)
        message = {
            "kinds": [kind.kind for kind in experiment.measures],
            "measurements": [encoded(each) for each in outcome.measurements],
            "not_applicable": outcome.not_applicable,
            "unfinished": outcome.unfinished,
        }
        workspace.add("outcomes", message)


def _budget(plan: dict[str, Any], cost: TrainingCost) -> float:
    """Return the seconds for the experiments. Unless the user set them, they grow with the time that a step takes."""
    if plan["budget"] is not None:
        return float(plan["budget"])
    return min(max(_SHORTEST_BUDGET, _STEPS_IN_THE_BUDGET * (cost.seconds_a_step or 0)), _LONGEST_BUDGET)
