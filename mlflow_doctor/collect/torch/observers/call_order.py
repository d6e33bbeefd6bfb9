"""Observes the order and the count of the calls in a step, which lasts from one first backward to the next."""

from __future__ import annotations

from typing import Any, Literal

from mlflow_doctor.collect.loop import events
from mlflow_doctor.collect.loop.observer import listen
from mlflow_doctor.collect.torch.loop import TorchObserver
from mlflow_doctor.collect.torch.optimizers import OptimizerRecord
from mlflow_doctor.core.evidence.questions import BACKWARDS, CLIP, SCHEDULER, SCHEDULER_ORDER, UNSCALE, ZERO

_MOST_CALLS = 64
_Call = Literal["zero", "unscale", "clip", "step", "scheduler"]


class CallOrder(TorchObserver):
    measures = (BACKWARDS, CLIP, UNSCALE, ZERO, SCHEDULER, SCHEDULER_ORDER)

    def __init__(self) -> None:
        super().__init__()
        self._begin(is_complete=False)

    def _begin(self, is_complete: bool) -> None:
        self._is_complete = is_complete
        """Whether every call of this step has been seen."""
        self._calls: list[_Call] = []
        """Those since the latest backward, after the step's earlier clippings and scheduler steps."""
        self._backwards = self._step = 0
        self._stepped: list[OptimizerRecord] = []
        self._clip: tuple[float | None, str] | None = None
        """The limit and the line of the latest clipping."""
        self._scaled_clip: tuple[float | None, str] | None = None
        """The same for a clipping of scaled gradients, with the limit divided by the scale."""

    def _add(self, call: _Call) -> None:
        if len(self._calls) < _MOST_CALLS:
            self._calls.append(call)

    @listen(events.BackwardStarted)
    def backward(self, event: events.BackwardStarted) -> None:
        if self.loop.backwards_in_step == 1:
            if self._is_complete and self._stepped:
                self._count_step()
            # Inside a compiled function, calls such as clipping become part of a graph and are not seen.
            self._begin(is_complete=not self.loop.inside_compiled)
        # Between two backward passes of a step, clipping acts on the gradients of the first.
        clipped: list[_Call] = ["clip"] if "clip" in self._calls else []
        self._calls = clipped + [call for call in self._calls if call == "scheduler"]

    @listen(events.GradientsZeroed)
    def zero(self, event: events.GradientsZeroed) -> None:
        self._add("zero")

    @listen(events.GradientsClipped)
    def clip(self, event: events.GradientsClipped) -> None:
        self._add("clip")
        self._clip = event.limit, self.loop.user_line()

    @listen(events.GradientsUnscaled)
    @listen(events.GradientsReady)
    def unscale(self, event: Any) -> None:
        """A fused optimizer unscales the gradients itself, within its step."""
        if event.scale is not None and not self._stepped:
            if self._clip is not None and "unscale" not in self._calls:
                limit, line = self._clip
                self._scaled_clip = (limit / scale if limit and (scale := float(event.scale)) else None), line
            self._add("unscale")

    @listen(events.StepFinished)
    def step(self, event: events.StepFinished) -> None:
        if not self._stepped:
            self._step, self._backwards = self.loop.step, self.loop.backwards_in_step
        self._stepped = [*self._stepped[:_MOST_CALLS], self.loop.known(event.optimizer)]
        self._add("step")

    @listen(events.SchedulerStepped)
    def scheduler(self, event: events.SchedulerStepped) -> None:
        known = self.loop.known(event.optimizer)
        if not self._stepped or not known.subject or known is self._stepped[0]:
            self._add("scheduler")

    @listen(events.SamplingInterrupted)
    def drop(self, event: events.SamplingInterrupted) -> None:
        self._begin(is_complete=False)

    def _count_step(self) -> None:
        calls, first = self._calls, self._stepped[0]
        if "step" not in calls:
            return
        about: dict[str, Any] = {"subject": first.subject, "location": first.location, "step": self._step}
        before = calls[: calls.index("step")]
        self.count(BACKWARDS, "one" if self._backwards == 1 else "several", **about)
        self.count(ZERO, "between" if "zero" in before else "outside", **about)
        self._count_clipping(before, about)
        steps = calls.count("scheduler")
        is_epoch = self.loop.loaders.feeding is not None and self._backwards == self.loop.loaders.feeding.length
        if not any(each.schedulers for each in self._stepped):
            self.count(SCHEDULER, "absent", **about)
        elif steps == self.loop.world_size > 1:
            self.count(SCHEDULER, "once for each process", **about)
        elif not (is_epoch and steps == 1):  # That could be once a step or once an epoch.
            self.count(SCHEDULER, "several" if steps > 1 else "once" if steps else "not", **about)
        if steps:
            self.count(SCHEDULER_ORDER, "before" if "scheduler" in before else "after", **about)

    def _count_clipping(self, before: list[_Call], about: dict[str, Any]) -> None:
        if self._clip is None:
            self.count(CLIP, "never", **about)
            return
        calls, (limit, line) = self._calls, self._clip
        about = about | {"location": line}
        is_applied = "clip" in calls and "step" in calls[calls.index("clip") :]
        self.count(CLIP, "before" if is_applied else "misplaced", measure=limit, **about)
        if self._scaled_clip is not None:
            limit, about["location"] = self._scaled_clip
            self.count(UNSCALE, "late", measure=limit, **about)
        elif "clip" in before and "unscale" in before:
            self.count(UNSCALE, "first", **about)
