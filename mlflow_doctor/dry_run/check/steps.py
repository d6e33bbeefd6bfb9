"""Follows the script's first steps, records some of them, and takes over after the last."""

from __future__ import annotations

import atexit
import os
import sys
import time
from typing import NoReturn

import torch

from mlflow_doctor.collect.loop.sampler import OPENING_STEPS
from mlflow_doctor.collect.torch.patches.wrappers import wrap
from mlflow_doctor.core.collector import RunContext
from mlflow_doctor.core.config import Config
from mlflow_doctor.core.evidence.process import How
from mlflow_doctor.dry_run.check.cost import planned_steps
from mlflow_doctor.dry_run.check.ending import experiment_and_exit
from mlflow_doctor.dry_run.check.gradient_reads import GradientReads
from mlflow_doctor.dry_run.check.observer import StepObserver
from mlflow_doctor.dry_run.experiments.bench import Bench
from mlflow_doctor.dry_run.experiments.custom_functions import allow_intercepting
from mlflow_doctor.dry_run.experiments.origins import Origins
from mlflow_doctor.dry_run.script.backward import BackwardHooks, local_rank
from mlflow_doctor.dry_run.workspace import Workspace
from mlflow_doctor.engine.probe import loop_collector

USUAL_STEPS = 50
FEWEST_STEPS = 12
TRAINING_SECONDS = 10.0
"""Without --steps, a slow script takes only as many of the usual steps as fit in this time."""
_STEPS_OF_SECOND_EPOCH = 12
"""Many mistakes begin only after the first evaluation, as when nothing calls `train()` again."""
_LONGEST_STEP = 512
"""The most backward passes in one step. If gradients are kept for longer, no step is coming."""
_SECONDS_BETWEEN_UPDATES = 0.2


class FirstSteps:
    """Follows the first steps in each process that imports torch. The first to train on the first rank reports."""

    def __init__(self, workspace: Workspace) -> None:
        self.origins = Origins()
        self._workspace = workspace
        self._plan = workspace.read("plan")
        self._bench: Bench | None = None
        """The bench of the experiments. Only the process that reports has one."""
        self._has_trained = False
        self._backward_hooks = BackwardHooks(self._before_backward, self._after_backward)
        self._updated_at = 0.0
        self._exit_status: object = None
        self._planned: int | None = None
        self._wanted_steps: int = self._plan["steps"] or USUAL_STEPS

    def install(self) -> None:
        self._open_probe()
        self.origins.watch_torch()
        allow_intercepting()
        self._backward_hooks.install()
        wrap(torch.amp.GradScaler, "scale", after=self._after_scale)
        sys.exit = self._exit
        if hasattr(os, "register_at_fork"):
            os.register_at_fork(after_in_child=self._after_fork)

    def _open_probe(self) -> None:
        observer = self._observer = StepObserver(self._note_step)
        config = Config().updated(self._plan["settings"])
        self._gradient_reads = GradientReads()
        self._probe = loop_collector(RunContext("", config), extra_observers=[observer, self._gradient_reads])
        self._probe.start()

    def _after_fork(self) -> None:
        """Start afresh in a process that is forked before any training, as a rank may be. A later one is a worker."""
        if self._bench is not None:
            self._bench.stop_recording()
            self._bench = None
        if not self._has_trained:
            self._open_probe()

    def _after_scale(self, scaled: object, scaler: torch.amp.GradScaler, /, *args: object, **kwargs: object) -> None:
        self._observer.note_scaler(scaler)

    def _before_backward(self, loss: object) -> None:
        if not self._has_trained:
            self._has_trained = True
            if local_rank() <= 0 and self._workspace.claim():
                self._bench = Bench(self.origins)
                atexit.register(self._at_exit)
        if self._bench is not None:
            self._bench.before_backward(loss)

    def _note_step(self, optimizer: torch.optim.Optimizer) -> None:
        if self._bench is not None:
            self._bench.note_step(optimizer)

    def _after_backward(self) -> None:
        if self._bench is None or not self._observer.times:
            return
        steps = self._observer.steps
        if time.monotonic() - self._updated_at > _SECONDS_BETWEEN_UPDATES:
            self._updated_at = time.monotonic()
            self._planned = self._planned or planned_steps(self._observer)
            self._workspace.write("progress", {"activity": f"step {steps + 1} of {self._wanted_steps}"})
        if steps == USUAL_STEPS - OPENING_STEPS:
            self._observer.loop.request_samples()  # The verdict should rest on the latest steps.
        if steps == USUAL_STEPS and not self._plan["steps"]:
            self._wanted_steps = max(self._wanted_steps, self._steps_into_second_epoch())
        if self._has_seen_enough():
            self._planned = self._planned or planned_steps(self._observer)
            self._take_over("stopped")
        self._bench.after_backward()

    def _steps_into_second_epoch(self) -> int:
        """Return the steps that would see the second epoch begin, or 0 if they are unknown or take too long."""
        steps_an_epoch = self._observer.steps_an_epoch
        seconds_a_step = self._observer.seconds_a_step
        if steps_an_epoch is None or seconds_a_step is None:
            return 0
        steps = steps_an_epoch + _STEPS_OF_SECOND_EPOCH
        times = self._observer.times
        if times[-1] - times[0] + (steps - USUAL_STEPS) * seconds_a_step > TRAINING_SECONDS:
            return 0
        return steps

    def _has_seen_enough(self) -> bool:
        steps = self._observer.steps
        wanted = self._wanted_steps
        seconds = time.monotonic() - self._observer.times[0]
        is_slow = not self._plan["steps"] and FEWEST_STEPS <= steps <= USUAL_STEPS and seconds > TRAINING_SECONDS
        never_steps = self._observer.loop.backwards_in_step > max(wanted, _LONGEST_STEP)
        return steps >= wanted or is_slow or never_steps

    def _exit(self, status: object = None) -> NoReturn:
        """Note the status and exit. Hydra and Click turn a crash into such a call, and `atexit` is not told of it."""
        self._exit_status = status
        raise SystemExit(status)

    def _at_exit(self) -> None:
        if self._bench is not None and self._observer.times:
            has_crashed = hasattr(sys, "last_value") or self._exit_status
            self._take_over("crash" if has_crashed else "ended")

    def _take_over(self, ending: How) -> None:
        assert self._bench is not None
        self._backward_hooks.is_inside = True  # From here on, a backward pass is an experiment's.
        self._bench.stop_recording()
        self._gradient_reads.stop_watching()
        experiment_and_exit(self._workspace, self._probe, self._observer, self._bench, ending, self._planned)
