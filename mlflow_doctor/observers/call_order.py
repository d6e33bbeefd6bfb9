"""Observes the order and the count of the calls in a step, which lasts from one first backward to the next."""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import Literal, NamedTuple

from mlflow_doctor import events
from mlflow_doctor.core.evidence.facts import A, Question
from mlflow_doctor.core.evidence.questions import BACKWARDS, CLIP, SCHEDULER, SCHEDULER_ORDER, UNSCALE, ZERO
from mlflow_doctor.observing import LoopObserver, OptimizerRecord, listen

_MOST_CALLS = 64
_Call = Literal["zero", "unscale", "clip", "step", "scheduler"]


class _Clip(NamedTuple):
    limit: float | None
    location: str


@dataclass
class _Step:
    is_complete: bool
    """Whether every call of it has been seen."""
    calls: list[_Call] = field(default_factory=list)
    """Those since the latest backward, after the step's earlier clippings and scheduler steps."""
    optimizers: list[OptimizerRecord] = field(default_factory=list)
    """Those that have stepped."""
    number: int = 0
    backwards: int = 0
    clip: _Clip | None = None
    scaled_clip: _Clip | None = None
    """A clipping of gradients that were still scaled, with its limit divided by the scale."""

    def add(self, call: _Call) -> None:
        if len(self.calls) < _MOST_CALLS:
            self.calls.append(call)

    def before_update(self) -> list[_Call]:
        return self.calls[: self.calls.index("step")]


class CallOrder(LoopObserver):
    """Counts where zeroing, clipping, unscaling and the scheduler come in each sampled step."""

    measures = (BACKWARDS, CLIP, UNSCALE, ZERO, SCHEDULER, SCHEDULER_ORDER)

    def __init__(self) -> None:
        self._step = _Step(is_complete=False)

    @listen(events.BackwardStarted)
    def backward(self, event: events.BackwardStarted) -> None:
        if self.loop.backwards_in_step == 1:
            if self._step.is_complete and "step" in self._step.calls:
                self._count_step(self._step)
            # Inside a compiled function, calls such as clipping become part of a graph and are not seen.
            self._step = _Step(is_complete=not self.loop.inside_compiled)
        earlier = self._step.calls
        self._step.calls = [call for call in earlier if call == "scheduler"]
        if "clip" in earlier:  # Between two backward passes of a step, clipping acts on the gradients of the first.
            self._step.calls.insert(0, "clip")

    @listen(events.GradientsZeroed)
    def zero(self, event: events.GradientsZeroed) -> None:
        self._step.add("zero")

    @listen(events.GradientsClipped)
    def clip(self, event: events.GradientsClipped) -> None:
        self._step.add("clip")
        self._step.clip = _Clip(event.limit, self.loop.user_line())

    @listen(events.GradientsUnscaled)
    @listen(events.GradientsReady)  # A fused optimizer unscales the gradients itself, within its step.
    def unscale(self, event: events.GradientsUnscaled | events.GradientsReady) -> None:
        step = self._step
        if event.scale is None or step.optimizers:
            return
        if step.clip is not None and "unscale" not in step.calls:
            step.scaled_clip = _Clip(_over_scale(step.clip.limit, float(event.scale)), step.clip.location)
        step.add("unscale")

    @listen(events.StepFinished)
    def step(self, event: events.StepFinished) -> None:
        step = self._step
        if not step.optimizers:
            step.number = self.loop.step
            step.backwards = self.loop.backwards_in_step
        if len(step.optimizers) < _MOST_CALLS:
            step.optimizers.append(self.loop.optimizer(event.optimizer))
        step.add("step")

    @listen(events.SchedulerStepped)
    def scheduler(self, event: events.SchedulerStepped) -> None:
        optimizer = self.loop.optimizer(event.optimizer)
        stepped = self._step.optimizers
        if not stepped or not optimizer.subject or optimizer is stepped[0]:
            self._step.add("scheduler")

    @listen(events.SamplingInterrupted)
    def drop(self, event: events.SamplingInterrupted) -> None:
        self._step = _Step(is_complete=False)

    def _count_step(self, step: _Step) -> None:
        if step.backwards == 1:
            self._answer(step, BACKWARDS, "one")
        else:
            self._answer(step, BACKWARDS, "several")
        if "zero" in step.before_update():
            self._answer(step, ZERO, "between")
        else:
            self._answer(step, ZERO, "outside")
        self._count_clipping(step)
        self._count_scheduler(step)

    def _count_clipping(self, step: _Step) -> None:
        if step.clip is None:
            self._answer(step, CLIP, "never")
            return
        if "clip" in step.calls and "step" in step.calls[step.calls.index("clip") :]:
            self._answer(step, CLIP, "before", step.clip)
        else:
            self._answer(step, CLIP, "misplaced", step.clip)
        if step.scaled_clip is not None:
            self._answer(step, UNSCALE, "late", step.scaled_clip)
        elif "clip" in step.before_update() and "unscale" in step.before_update():
            self._answer(step, UNSCALE, "first", _Clip(None, step.clip.location))

    def _count_scheduler(self, step: _Step) -> None:
        calls = step.calls.count("scheduler")
        is_whole_epoch = self.loop.feeding is not None and step.backwards == self.loop.feeding.length
        if not any(optimizer.schedulers for optimizer in step.optimizers):
            self._answer(step, SCHEDULER, "absent")
        elif calls == self.loop.world_size > 1:
            self._answer(step, SCHEDULER, "once for each process")
        elif calls > 1:
            self._answer(step, SCHEDULER, "several")
        elif calls == 0:
            self._answer(step, SCHEDULER, "not")
        elif not is_whole_epoch:  # That could be once a step or once an epoch.
            self._answer(step, SCHEDULER, "once")

        if "scheduler" in step.before_update():
            self._answer(step, SCHEDULER_ORDER, "before")
        elif calls:
            self._answer(step, SCHEDULER_ORDER, "after")

    def _answer(self, step: _Step, question: Question[A], answer: A, clip: _Clip | None = None) -> None:
        """Count an answer about the step's first optimizer, at its line or else at that of the clipping."""
        optimizer = step.optimizers[0]
        limit, location = clip or _Clip(None, optimizer.location)
        self.count(question, answer, optimizer.subject, step=step.number, location=location, measure=limit)


def _over_scale(limit: float | None, scale: float) -> float | None:
    if not limit or not scale:
        return None
    return limit / scale
