"""Follows the script's first steps, records the first of them, and takes over after the last."""

from __future__ import annotations

import atexit
import functools
import os
import sys
import time
from collections.abc import Callable
from typing import Any, NoReturn

import torch

from mlflow_doctor.collect.torch import compat
from mlflow_doctor.collect.torch.collector import LoopCollector
from mlflow_doctor.core.collector import RunContext
from mlflow_doctor.core.config import Config
from mlflow_doctor.core.errors import NotChecked, describe
from mlflow_doctor.dry_run.check.cost import planned_steps
from mlflow_doctor.dry_run.check.ending import experiment_and_exit
from mlflow_doctor.dry_run.check.observer import StepObserver
from mlflow_doctor.dry_run.experiments import origins
from mlflow_doctor.dry_run.experiments.recording import Recording
from mlflow_doctor.dry_run.experiments.replay import Replay
from mlflow_doctor.dry_run.experiments.state import FirstState, is_sharded
from mlflow_doctor.dry_run.workspace import Workspace
from mlflow_doctor.engine.notices import say_failed
from mlflow_doctor.engine.probe import loop_observers

USUAL_STEPS, FEWEST_STEPS, TRAINING_SECONDS = 50, 12, 10.0
"""Without --steps, a slow script takes only as many of the usual steps as fit in that time."""
_LONGEST_STEP = 512
"""In backward passes. If gradients are kept for longer, no step is coming."""
_SECONDS_BETWEEN_UPDATES = 0.2


class FirstSteps:
    def __init__(self, workspace: Workspace) -> None:
        self._workspace, self._plan = workspace, workspace.read("plan")
        self._recording = Recording()
        self._first_state: FirstState | str = "no backward pass was recorded"
        self._is_recording, self._reports, self._is_over = True, False, False
        self._updated_at = 0.0
        self._exit_status: object = None
        self._planned: int | None = None

    def install(self) -> None:
        self._open_probe()
        origins.install()
        self._recording.start()
        # A function mode cannot be removed from inside a call that it is handling, as it does `Tensor.backward`.
        torch.Tensor.backward = self._after_recording(torch.Tensor.backward, lambda: None)
        torch.autograd.backward = self._after_recording(torch.autograd.backward, self._after_backward)
        compat.script_as_backward(torch.autograd.backward)
        sys.exit = self._exit
        if hasattr(os, "register_at_fork"):
            os.register_at_fork(after_in_child=self._after_fork)

    def _open_probe(self) -> None:
        observer = self._observer = StepObserver()
        config = Config().updated(self._plan["settings"])
        self._probe = LoopCollector(RunContext("", config), lambda run: [*loop_observers(run), observer], say_failed)
        self._probe.start()

    def _after_fork(self) -> None:
        """A forked process may be a rank."""
        self._reports = False
        if self._is_recording:
            self._open_probe()

    def _after_recording(self, backward: Callable[..., Any], then: Callable[[], None]) -> Callable[..., Any]:
        @functools.wraps(backward)
        def wrapper(*args: Any, **kwargs: Any) -> Any:
            if self._is_over or compat.is_in_backward():
                return backward(*args, **kwargs)
            if self._is_recording:
                self._stop_recording(args[0] if args else kwargs.get("tensors"))
            result = backward(*args, **kwargs)
            then()
            return result

        return wrapper

    def _stop_recording(self, loss: Any) -> None:
        self._is_recording = False
        self._recording.stop(loss)
        rank = (
            torch.distributed.get_rank()
            if torch.distributed.is_available() and torch.distributed.is_initialized()
            else 0
        )
        self._reports = int(os.environ.get("LOCAL_RANK", rank)) <= 0 and self._workspace.claim()
        if not self._reports:
            return
        atexit.register(self._at_exit)
        try:
            models = [call.function for call in self._recording.calls if call.is_model]
            self._first_state = "the weights are sharded between ranks" if is_sharded(models) else FirstState(models)
        except Exception as error:
            self._first_state = f"the model could not be copied: {describe(error)}"

    def _after_backward(self) -> None:
        observer = self._observer
        if not self._reports or not observer.times:
            return
        loop, now, asked = observer.loop, time.monotonic(), self._plan["steps"]
        steps, wanted = observer.steps, asked or USUAL_STEPS
        if now - self._updated_at > _SECONDS_BETWEEN_UPDATES:
            self._updated_at, self._planned = now, self._planned or planned_steps(observer)
            self._workspace.write("progress", {"activity": f"step {steps + 1} of {wanted}", "steps": steps})
        is_slow = not asked and steps >= FEWEST_STEPS and now - observer.times[0] > TRAINING_SECONDS
        if steps >= wanted or is_slow or loop.backwards_in_step > max(wanted, _LONGEST_STEP):
            self._planned = self._planned or planned_steps(observer)
            self._take_over("stopped")

    def _exit(self, status: object = None) -> NoReturn:
        """Hydra and Click turn a crash into such a call, and `atexit` is not told the status."""
        self._exit_status = status
        raise SystemExit(status)

    def _at_exit(self) -> None:
        if self._reports and self._observer.times:
            self._take_over("crash" if hasattr(sys, "last_value") or self._exit_status else "ended")

    def _take_over(self, ending: str) -> None:
        self._is_over = True

        def make_replay() -> Replay:
            if ending == "crash" or isinstance(self._first_state, str):
                raise NotChecked("the script crashed" if ending == "crash" else self._first_state)
            training = self._observer.training()
            for optimizer in training.optimizers:  # This leaves room for the experiments on a full GPU.
                optimizer.zero_grad()
                optimizer.state.clear()
            return Replay(self._recording, self._first_state, training)

        experiment_and_exit(self._workspace, self._probe, self._observer, make_replay, ending, self._planned)
