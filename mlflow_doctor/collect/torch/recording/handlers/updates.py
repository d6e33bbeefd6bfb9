"""Follows an update from `zero_grad` to the scheduler, and keeps the count of steps."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass

from torch import Tensor
from torch.amp import GradScaler
from torch.optim import Optimizer

from mlflow_doctor.collect.loop.sampler import OPENING_STEPS
from mlflow_doctor.collect.loop.values import attributes, is_a
from mlflow_doctor.collect.torch import compat, events
from mlflow_doctor.collect.torch.compat import is_capturing, is_in_backward
from mlflow_doctor.collect.torch.recording.loop import RecordedLoop
from mlflow_doctor.collect.torch.recording.timing import Timing
from mlflow_doctor.collect.torch.records.training import OptimizerRecord
from mlflow_doctor.core.evidence.time import OPTIMIZER, OTHER


@dataclass(slots=True)
class RunningStep:
    """A call of an optimizer's `step` that has not returned."""

    record: OptimizerRecord
    leads: bool
    has_closure: bool
    """With one, backward runs inside the step, as under Lightning and with LBFGS."""
    is_void: bool
    """Whether a GradScaler has told a fused optimizer to change nothing."""
    depth: int = 1
    """It is above 1 within `super().step()`."""


class UpdateCalls:
    """Handles the calls of optimizers, scalers, schedulers and clipping."""

    def __init__(self, loop: RecordedLoop, timing: Timing) -> None:
        self._loop = loop
        self._timing = timing
        self.running: list[RunningStep] = []
        """The steps that have begun and not ended. One optimizer may step another."""
        self.do_schedulers_keep_up = False
        """Whether they step about as often as the only optimizer. Polling then counts their calls well enough."""

    def abandon_steps(self) -> None:
        self.running.clear()
        self._loop.is_in_step = False

    # Gradients

    def zero_grad(self, owner: object = None, /, *args: object, **kwargs: object) -> None:
        self._loop.was_zeroed = True
        if self._loop.dispatcher.wants(events.GradientsZeroed):
            self._loop.emit(events.GradientsZeroed(on_optimizer=is_a(owner, Optimizer)))

    def unscale(self, scaler: GradScaler, /, optimizer: object = None, *args: object, **kwargs: object) -> None:
        if scaler.is_enabled() and not is_capturing():
            self._loop.emit(events.GradientsUnscaled(compat.innermost_optimizer(optimizer), compat.loss_scale(scaler)))

    def clip_by_norm(
        self,
        /,
        parameters: object = None,
        max_norm: object = None,
        total_norm: object = None,
        *args: object,
        **kwargs: object,
    ) -> None:
        if not is_a(total_norm, Tensor):  # An older torch has yet to compute it.
            total_norm = None
        self._clip(max_norm, total_norm)

    def clip_by_value(
        self, /, parameters: object = None, clip_value: object = None, *args: object, **kwargs: object
    ) -> None:
        self._clip(clip_value, norm=None)

    def _clip(self, limit: object, norm: Tensor | None) -> None:
        if not self._loop.dispatcher.wants(events.GradientsClipped) or is_in_backward() or is_capturing():
            return
        event = events.GradientsClipped(None, norm)
        if isinstance(limit, int | float):
            event.limit = float(limit)
        self._loop.emit(event)

    # The step

    def before_step(self, optimizer: Optimizer, args: tuple[object, ...], kwargs: Mapping[str, object]) -> None:
        loop = self._loop
        if is_in_backward():
            loop.unobserved["steps"] = "the optimizer steps inside backward"
            return
        if self.running and compat.steps_on_the_stack() < 2:  # An exception left that step, so we missed its end.
            self.running.clear()
        if self._is_innermost(optimizer):
            self.running[-1].depth += 1
            return

        record = loop.optimizer(optimizer)
        is_void = loop.is_sampled and not is_capturing() and _is_void(optimizer)
        leads = not self.running and not is_void and loop.optimizer_records.leads(record)
        has_closure = any(map(callable, (*args[1:], *kwargs.values())))
        step = RunningStep(record, leads, has_closure, is_void)
        self.running.append(step)
        loop.is_in_step = True
        loop.is_evaluating = False
        loop.timer.begin(OPTIMIZER)
        if loop.forward_tracer.is_wanted and not has_closure:
            loop.forward_tracer.stop()
        is_wanted = not record.subject or loop.dispatcher.wants(events.StepStarted, events.GradientsReady)
        if is_wanted and not is_void and not is_capturing():
            compat.unnoticed(self._start, step, optimizer)

    def _start(self, step: RunningStep, optimizer: Optimizer) -> None:
        loop = self._loop
        if not step.record.subject:
            loop.optimizer_records.introduce(step.record, loop.epochs or 0)
            loop.request_samples()  # This may be another training, which needs its own first samples.
        elif loop.is_sampled:
            loop.optimizer_records.list_parameters(step.record)
        if loop.is_sampled:
            step.record.rates.read(step.record.groups())
        loop.emit(events.StepStarted(optimizer, step.leads))
        if not step.has_closure:
            loop.emit(events.GradientsReady(optimizer, step.leads, attributes(optimizer).get("grad_scale")))

    def after_step(self, optimizer: Optimizer) -> None:
        loop = self._loop
        if not self._is_innermost(optimizer):
            return
        step = self.running[-1]
        step.depth -= 1
        if step.depth:
            return
        self.running.pop()
        loop.is_in_step = bool(self.running)
        if loop.is_in_step:
            loop.timer.mark(OPTIMIZER, OPTIMIZER)
        else:
            loop.timer.mark(OPTIMIZER, OTHER)
        if step.is_void:
            return

        loop.count_step(step.record)
        is_wanted = loop.dispatcher.wants(events.StepFinished, events.GradientsReady)
        if (is_wanted or loop.sampler.has_light_check(loop.step)) and not is_capturing():
            self._finish(step, optimizer)
        loop.ranks.note_step(step.record)
        if step.leads:
            self._timing.end_step(optimizer)
            self._advance()

    def _finish(self, step: RunningStep, optimizer: Optimizer) -> None:
        loop = self._loop
        if step.has_closure:
            loop.emit(events.GradientsReady(optimizer, step.leads, None))
        if loop.sampler.has_light_check(loop.step):
            self._poll_schedulers(step.record)
            loop.emit(events.LightCheck(optimizer))
        loop.emit(events.StepFinished(optimizer, step.leads))
        if loop.is_sampled:
            loop.gradients.forget(step.record.parameters)
            if step.leads:
                loop.gradients.forget([parameter for parameter in loop.parameters() if not parameter.is_stepped()])

    def _advance(self) -> None:
        loop = self._loop
        loop.step += 1
        was_sampled = loop.is_sampled
        has_news = loop.sampler.advance(loop.step)
        if has_news:
            loop.request_check()
        if was_sampled and not loop.is_sampled:
            loop.emit(events.SamplingInterrupted())
        if loop.step < OPENING_STEPS:
            loop.trace_forward()

    def _is_innermost(self, optimizer: Optimizer) -> bool:
        return bool(self.running) and self.running[-1].record.reference() is optimizer

    def after_scaled_step(
        self, result: object, scaler: GradScaler, /, optimizer: object = None, *args: object, **kwargs: object
    ) -> None:
        loop = self._loop
        inner = compat.innermost_optimizer(optimizer)
        if inner is None or not scaler.is_enabled():
            return
        record = loop.optimizer(inner)
        if record.steps and record.backwards_then == loop.backwards:
            return
        # The scaler found a gradient that is not finite. That is routine, and tells nothing of the parameters.
        record.skipped += 1
        record.location = record.location or loop.user_line()
        record.backwards_then = loop.backwards
        loop.is_stepped = True
        loop.emit(events.StepSkipped(inner))
        loop.emit(events.SamplingInterrupted())

    # Schedulers

    def scheduler_step(self, context: object, /, *args: object, **kwargs: object) -> None:
        loop = self._loop
        scheduler = compat.scheduler_in(context)
        optimizer = compat.innermost_optimizer(vars(scheduler).get("optimizer"))
        if optimizer is None:
            return
        record = loop.optimizer(optimizer)
        is_users_call = record.schedulers.note_step(scheduler, loop.backwards, record.steps + record.skipped)
        if is_users_call and loop.dispatcher.wants(events.SchedulerStepped):
            loop.emit(events.SchedulerStepped(scheduler, optimizer))

    def _poll_schedulers(self, record: OptimizerRecord) -> None:
        """Read how far they have come, since they may be gone by the end of the run."""
        record.schedulers.poll(record.steps)
        most_steps = max((scheduler.steps for scheduler in record.schedulers), default=0)
        is_alone = len(self._loop.optimizers()) == 1
        self.do_schedulers_keep_up = is_alone and record.steps <= 2 * most_steps

    def read_final_schedules(self) -> None:
        for record in self._loop.optimizers():
            record.schedulers.poll(record.steps)
            if record.steps and record.groups() and not is_capturing():
                record.rates.read_final(record.groups())


def _is_void(optimizer: Optimizer) -> bool:
    found_inf = attributes(optimizer).get("found_inf")
    return found_inf is not None and bool(found_inf)
