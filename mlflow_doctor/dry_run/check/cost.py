"""The time and the memory that a step takes, and how many steps the script means to take."""

from __future__ import annotations

import contextlib
import math
import sys
import traceback
from collections.abc import Mapping
from types import FrameType
from typing import Any

import psutil
import torch
from torch.optim.lr_scheduler import LRScheduler

from mlflow_doctor.core.evidence.experiments import TrainingCost
from mlflow_doctor.core.run import Run
from mlflow_doctor.dry_run.check.observer import StepObserver


def cost_of(observer: StepObserver, planned: int | None, params: Mapping[str, str]) -> TrainingCost:
    memory, device = _peak_memory()
    if not planned or planned < observer.steps:  # The script has gone on past a schedule that was only a cycle.
        planned = _from_params(observer, Run(params=params))
    return TrainingCost(observer.steps, observer.seconds_a_step, memory, device, planned, observer.loop.saw_compiled)


def _peak_memory() -> tuple[int, str]:
    """Return the most bytes that were in use, and on which kind of device."""
    if torch.cuda.is_initialized():
        return torch.cuda.max_memory_allocated(), "GPU"
    if sys.platform == "win32":
        return psutil.Process().memory_info().peak_wset, "CPU"
    import resource

    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
    if sys.platform == "darwin":
        return peak, "CPU"
    return peak * 1024, "CPU"


def planned_steps(observer: StepObserver) -> int | None:
    """Return the steps that the script means to take, by its framework or by a schedule that moves with each step."""
    with contextlib.suppress(AttributeError, KeyError, TypeError):  # Another release may keep it elsewhere.
        for frame, _ in traceback.walk_stack(None):
            steps = _from_framework(frame)
            if steps:
                return int(steps) if math.isfinite(steps) else None
    for scheduler in observer.schedulers:
        if getattr(scheduler, "last_epoch", 0) >= observer.steps > 1:
            length = _from_scheduler(scheduler) or 0
            # A shorter schedule is a cycle, or was meant to count epochs.
            if length >= max(observer.steps, observer.steps_an_epoch or 0):
                return length
    return None


def _from_scheduler(scheduler: LRScheduler) -> int | None:
    """Return the length that the scheduler, or one of its functions, was given."""
    given = [vars(scheduler)]
    given += [getattr(function, "keywords", {}) for function in getattr(scheduler, "lr_lambdas", ())]
    for settings in given:
        for key in ("total_steps", "T_max", "num_training_steps"):
            if settings.get(key):
                return settings[key]
    return None


def _from_framework(frame: FrameType) -> Any:
    module = str(frame.f_globals.get("__name__"))
    function = frame.f_code.co_name
    if (module, function) == ("transformers.trainer", "train"):
        return frame.f_locals["self"].state.max_steps
    if module.endswith(("lightning.pytorch.trainer.trainer", "lightning.trainer.trainer")) and function == "fit":
        return frame.f_locals["self"].estimated_stepping_batches
    if module.startswith("keras.") and function == "fit":
        settings = frame.f_locals["self"].history.params
        return settings["epochs"] * settings["steps"]
    return None


def _from_params(observer: StepObserver, run: Run) -> int | None:
    steps = run.number("max_steps", "max_iters", "total_steps", "num_steps", "steps")
    if steps and steps > 0:
        return int(steps)
    epochs = run.number("epochs", "num_epochs", "max_epochs", "n_epochs")
    if epochs and epochs > 0 and observer.steps_an_epoch:
        return int(epochs * observer.steps_an_epoch)
    return None
