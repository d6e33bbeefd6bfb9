"""Traces the script's backward passes and updates, and ends the trace."""

from __future__ import annotations

import atexit
import functools
import os
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.optim import Optimizer
from torch.optim.optimizer import register_optimizer_step_post_hook, register_optimizer_step_pre_hook
from torch.utils.weak import WeakIdKeyDictionary

from mlflow_doctor.collect.loop.location import user_line
from mlflow_doctor.dry_run.script.backward import BackwardHooks
from mlflow_doctor.dry_run.script.epochs import Epochs
from mlflow_doctor.dry_run.trace.checkpoints import CheckpointWatcher, state_of
from mlflow_doctor.dry_run.trace.ending import Ending
from mlflow_doctor.dry_run.trace.fingerprint import Fingerprint
from mlflow_doctor.dry_run.trace.lines import LineTracer, role_of_this_process
from mlflow_doctor.dry_run.trace.mode import TraceMode
from mlflow_doctor.dry_run.trace.operations import tensors_in
from mlflow_doctor.dry_run.trace.places import Places
from mlflow_doctor.dry_run.trace.plan import TracePlan
from mlflow_doctor.dry_run.trace.records import Backward, Load, Update, WeightUpdate
from mlflow_doctor.dry_run.trace.stream import TraceWriter
from mlflow_doctor.dry_run.trace.tensors import fingerprint, sample
from mlflow_doctor.dry_run.trace.weights import Weights, whole
from mlflow_doctor.dry_run.workspace import Workspace

_HOW_IT_RUNS = ("params", "param_names", "foreach", "fused", "capturable", "differentiable", "initial_lr")
"""Entries of an optimizer's group that do not change what it computes."""


class TrainingTracer:
    """Writes an Update for each step of an optimizer. With no optimizer, one ends when the weights have changed."""

    def __init__(self, workspace: Workspace, writer: TraceWriter, lines: LineTracer) -> None:
        self._plan = TracePlan(**workspace.read("plan")["trace"])
        self._writer = writer
        self._lines = lines
        self._places = Places()
        self._weights = Weights(writer, self._places)
        self._mode = TraceMode(writer, self._places, self._weights)
        self._epochs = Epochs(self._mode.paused)
        self._checkpoints = CheckpointWatcher()
        self._ending = Ending(workspace, writer, self._plan, self._epochs)

        self._step = 0
        self._first_optimizer: Optimizer | None = None
        self._backwards: list[Backward] = []
        self._gradients_after_backward: dict[Tensor, Fingerprint | None] = {}
        self._weight_nodes: list[tuple[Tensor, int]] = []
        self._open: tuple[Update, dict[Tensor, int]] | None = None
        """The update that has begun, with the numbers of its weights."""
        self._steps_running = 0
        self._built_at = WeakIdKeyDictionary()
        self._schedulers: list[str] = []
        self._scaler: torch.amp.GradScaler | None = None

    def install(self) -> None:
        BackwardHooks(self._before_backward, self._after_backward).install()
        register_optimizer_step_pre_hook(self._before_step)
        register_optimizer_step_post_hook(self._after_step)
        _after(Optimizer, "__init__", self._note_built)
        _after(torch.optim.lr_scheduler.LRScheduler, "__init__", self._note_scheduler)
        _after(torch.amp.GradScaler, "scale", lambda scaler: setattr(self, "_scaler", scaler))
        _after(torch.nn.Module, "load_state_dict", self._note_load)
        self._epochs.install()
        if self._plan.stops_at_checkpoint:
            self._checkpoints.install()
        self._begin_step()
        self._mode.__enter__()
        atexit.register(self._mode.end_evaluation)
        if hasattr(os, "register_at_fork"):
            os.register_at_fork(after_in_child=self._after_fork)

    def _after_fork(self) -> None:
        """Pause in a process that is forked after training has begun, which is a worker and not a rank."""
        self._mode.is_paused = bool(self._step or self._backwards)

    def _note_built(self, optimizer: Optimizer) -> None:
        self._built_at.setdefault(optimizer, []).append(user_line())
        self._begin_step()

    def _note_scheduler(self, scheduler: torch.optim.lr_scheduler.LRScheduler) -> None:
        self._note_built(scheduler.optimizer)
        self._schedulers.append(type(scheduler).__name__)

    def _note_load(self, model: torch.nn.Module) -> None:
        if not self._step:
            self._writer.write(Load(user_line()))

    def _begin_step(self) -> None:
        self._lines.step = self._mode.step = self._step
        if self._plan.awaits_optimizer and not self._built_at:
            return
        self._mode.is_detailed = self._step in self._plan.detailed_steps
        if self._step >= self._plan.first_nudged_step:
            self._mode.nudge = self._plan.nudge

    def _before_backward(self, given: object) -> None:
        self._mode.end_evaluation()
        self._mode.is_paused = True
        self._lines.training_has_begun()
        self._end_update_by_hand()
        self._ending.before_backward(self._step)

        loss = next(tensors_in(given), None)
        scale = self._scaler.get_scale() if self._scaler else 1.0
        value = float("nan")
        if loss is not None:
            value = float(whole(loss).detach().sum()) / scale
        backward = Backward(value, self._places.here())
        if self._mode.graph is not None and loss is not None:
            backward.node = self._mode.graph.number_of(loss)
            self._weight_nodes = self._mode.graph.weights()
        self._backwards.append(backward)
        self._epochs.note_backward()

    def _after_backward(self) -> None:
        used = self._weights.used()
        if self._mode.is_detailed:
            scale = self._scaler.get_scale() if self._scaler else 1.0
            gradients = {each: fingerprint(whole(each.grad)) for each in used if each.grad is not None}
            self._gradients_after_backward = {
                each: found and found.scaled(1 / scale) for each, found in gradients.items()
            }
        if self._steps_running and self._open is not None:  # The optimizer has called its closure.
            self._take_gradients(*self._open)
        elif not self._built_at:
            self._begin_update([each for each in used if each.grad is not None], None)
        self._mode.is_paused = bool(self._steps_running)

    def _before_step(self, optimizer: Optimizer, args: Any, kwargs: Any) -> None:
        self._steps_running += 1
        if self._steps_running == 1:  # An optimizer may call its base class's step, or another optimizer's.
            self._mode.end_evaluation()
            self._mode.is_paused = True
            self._begin_update([each for group in optimizer.param_groups for each in group["params"]], optimizer)
            has_closure = any(map(callable, [*args[1:], *kwargs.values()]))
            self._mode.is_paused = not has_closure

    def _after_step(self, optimizer: Optimizer, args: Any, kwargs: Any) -> None:
        self._steps_running = max(0, self._steps_running - 1)
        if self._steps_running or self._open is None:
            return
        self._first_optimizer = self._first_optimizer or optimizer
        self._mode.is_paused = True
        self._end_update(is_a_step=optimizer is self._first_optimizer)
        self._mode.is_paused = False

    def _begin_update(self, weights: list[Tensor], optimizer: Optimizer | None) -> None:
        self._weights.numbers_of(each for each in self._weights.used() if each.is_leaf)
        numbers = self._weights.numbers_of(weights)
        settings = _settings_by_weight(optimizer) if optimizer else {}
        changes = {
            number: WeightUpdate(None, [], sample(whole(weight)), settings=settings.get(weight, {}))
            for weight, number in numbers.items()
        }
        update = Update(self._step, [], changes, self._places.here(), schedulers=list(self._schedulers))
        if optimizer is not None:
            update.optimizer_lines = list(self._built_at.get(optimizer, []))
        self._open = update, numbers
        self._take_gradients(update, numbers)

        has_checkpoint = self._checkpoints.has_written(weights, self._step, self._plan, self._writer)
        if has_checkpoint or self._step in self._plan.steps_with_state:
            update.state = state_of(numbers, optimizer, self._weights.models, self._places, self._scaler)
            self._ending.has_checkpoint = has_checkpoint

    def _take_gradients(self, update: Update, numbers: dict[Tensor, int]) -> None:
        for weight, number in numbers.items():
            if weight.grad is not None:
                gradient = whole(weight.grad)
                update.weights[number].gradient = fingerprint(gradient)
                update.weights[number].gradient_sample = sample(gradient)
            update.weights[number].gradient_after_backward = self._gradients_after_backward.get(weight)

    def _end_update_by_hand(self) -> None:
        """End the last update if its weights have been changed by something other than one of torch's optimizers."""
        if self._open is None or self._steps_running:
            return
        update, numbers = self._open
        if any(sample(whole(weight)) != update.weights[number].before for weight, number in numbers.items()):
            self._end_update(is_a_step=True)

    def _end_update(self, is_a_step: bool) -> None:
        assert self._open is not None
        update, numbers = self._open
        self._open = None
        for weight, number in numbers.items():
            update.weights[number].after = sample(whole(weight))
        update.backwards = self._backwards
        self._backwards = []
        update.rounding_error = self._mode.rounding_error
        self._describe_batch(update)

        graph = self._mode.take_graph() if update.backwards else None
        if graph is not None:
            update.graph = graph.nodes
            update.weight_nodes = {numbers[each]: node for each, node in self._weight_nodes if each in numbers}
        self._writer.write(role_of_this_process())
        self._writer.write(update)
        self._epochs.note_step()
        if is_a_step:
            self._step += 1
            self._begin_step()
            self._ending.after_step(self._step)

    def _describe_batch(self, update: Update) -> None:
        epoch = self._epochs.current
        batch = next(tensors_in(_as_list(self._epochs.last_batch)), None)
        if epoch is not None and epoch.has_fed_backward and batch is not None:
            update.batch = fingerprint(batch)
            update.batch_number = epoch.batches


def _as_list(batch: Any) -> Any:
    if hasattr(batch, "values") and not isinstance(batch, Tensor):
        return list(batch.values())
    return batch


def _settings_by_weight(optimizer: Optimizer) -> dict[Tensor, dict[str, str]]:
    found = {}
    for group in optimizer.param_groups:
        settings = {"optimizer": type(optimizer).__name__}
        for name, value in group.items():
            if name in _HOW_IT_RUNS:
                continue
            if isinstance(value, float | Tensor):
                settings[name] = f"{float(value):.6g}"
            elif isinstance(value, bool | int | tuple):
                settings[name] = str(value)
        for weight in group["params"]:
            found[weight] = {**settings, "dtype": str(weight.dtype).removeprefix("torch.")}
    return found


def _after(owner: type, name: str, note: Callable[[Any], None]) -> None:
    """Call `note` with the instance after each call of one of its methods."""
    method = getattr(owner, name)

    @functools.wraps(method)
    def noted(instance: Any, *args: Any, **kwargs: Any) -> Any:
        result = method(instance, *args, **kwargs)
        note(instance)
        return result

    setattr(owner, name, noted)
