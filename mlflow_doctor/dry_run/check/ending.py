"""Runs the experiments in the script's process, hands in the evidence, and never returns to the script."""

from __future__ import annotations

import contextlib
import os
import signal
import sys
import time
import traceback
import warnings
from collections.abc import Callable
from typing import Any, NoReturn

import torch

from mlflow_doctor.collect.machine.snapshot import with_job_now
from mlflow_doctor.core.collector import Collector
from mlflow_doctor.core.errors import NotChecked, describe
from mlflow_doctor.core.evidence.measurement import encode
from mlflow_doctor.dry_run.check.cost import cost_of
from mlflow_doctor.dry_run.check.observer import StepObserver
from mlflow_doctor.dry_run.experiments.builtin import EXPERIMENTS
from mlflow_doctor.dry_run.experiments.replay import Replay
from mlflow_doctor.dry_run.workspace import Workspace
from mlflow_doctor.engine.notices import harmless
from mlflow_doctor.engine.registry import registry
from mlflow_doctor.tracking.scratch import end_runs

_WAIT_TO_BE_KILLED = 10.0
"""If this process left first, a launcher or a shell script would carry on."""


def experiment_and_exit(
    workspace: Workspace,
    probe: Collector,
    observer: StepObserver,
    make_replay: Callable[[], Replay],
    ending: str,
    planned_steps: int | None,
) -> NoReturn:
    try:
        _reset_signal_handlers()
        probe.stop()
        plan, evidence, params = workspace.read("plan"), dict(probe.collect(wait=True)), dict[str, str]()
        if "measurements" not in evidence.get("loop", {}):
            raise NotChecked(evidence.get("loop", {}).get("unavailable", "the probe saw no training"))
        if "mlflow" in sys.modules:
            with harmless("ending the script's MLflow runs"):
                params = end_runs()
        evidence["machine"], evidence["ending"] = with_job_now(plan["machine"]), {"kind": ending}
        evidence["experiments"] = encode(cost_of(observer, planned_steps, params))
        result = {"evidence": evidence, "params": params, "losses": sorted(observer.losses.items())}
        workspace.write("result", result)
        _finish_device_work()
        _run_experiments(workspace, make_replay, plan["budget"])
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


def _run_experiments(workspace: Workspace, make_replay: Callable[[], Replay], budget: float) -> None:
    """Each outcome is handed in by itself, so an experiment that hangs or runs out of memory costs no earlier one."""
    deadline, replay = time.monotonic() + budget, None
    warnings.simplefilter("ignore")
    if torch.distributed.is_available():
        torch.distributed.group.WORLD = None  # The other ranks take no part, so a collective must fail and not wait.
    experiments = [each for offered in registry().call("doctor_experiments") for each in offered]
    experiments += [experiment() for experiment in EXPERIMENTS]
    for number, experiment in enumerate(experiments):
        activity = f"experiment {number + 1} of {len(experiments)}"
        # A pass that began within the budget may finish after it.
        workspace.write("progress", {"activity": activity, "alone": os.getpid(), "seconds": 2 * budget + 30})
        outcome: dict[str, Any] = {"measurements": [], "unobserved": {}}
        try:
            replay = replay or make_replay()
            replay.deadline = deadline
            outcome["measurements"] = [[each.kind, encode(each)] for each in experiment.run(replay)]
        except Exception as error:
            reason = (
                describe(error) if isinstance(error, NotChecked) else f"it could not be replayed: {describe(error)}"
            )
            outcome["unobserved"] = {kind.kind: reason for kind in experiment.measures}
        workspace.add("outcomes", outcome)
