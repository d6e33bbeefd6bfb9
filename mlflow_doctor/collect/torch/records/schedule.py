"""The learning rates of one optimizer, and the schedulers that set them."""

from __future__ import annotations

import math
import weakref
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from functools import partial
from typing import Any

from torch.optim.lr_scheduler import LRScheduler

from mlflow_doctor.collect.loop.location import user_line
from mlflow_doctor.collect.torch.compat import is_being_built

Groups = Sequence[dict[str, Any]]
"""An optimizer's `param_groups`."""

_MOST_SCHEDULERS = 8
_HORIZONS = ("total_steps", "T_max", "total_iters", "num_training_steps")
_WARM_UPS = ("num_warmup_steps", "warmup_steps")


@dataclass
class Rates:
    """An optimizer's learning rates on sampled steps. A single number is the largest over its groups."""

    by_group: list[float] = field(default_factory=list)
    """An optimizer that finds its own rate, as Adafactor can, has NaN."""
    latest: float = 0.0
    base: float = 0.0
    """What the user set, before any scheduler."""
    peak: float = 0.0
    final: float | None = None
    """When the run ended."""
    has_changed: bool = False
    is_rising: bool = False

    def known(self) -> list[float]:
        return [rate for rate in self.by_group if not math.isnan(rate)]

    def read(self, groups: Groups) -> None:
        earlier = self.known()
        self.by_group = [_rate_of(group) for group in groups]
        self.latest = max(self.known(), default=0.0)
        initial = _largest(groups, "initial_lr")
        self.base = self.base or initial or self.latest
        if earlier and earlier != self.known():
            self.has_changed = True

        has_new_peak = bool(earlier) and self.latest > self.peak
        self.peak = max(self.latest, self.peak)
        self.is_rising = has_new_peak or self.peak < initial / 2

    def read_final(self, groups: Groups) -> None:
        self.final = _largest(groups, "lr")


@dataclass(eq=False)
class SchedulerRecord:
    """One scheduler. `SchedulerSteps` describes the fields that it shares."""

    reference: weakref.ref[LRScheduler]
    name: str
    horizon: int | None
    warm_up: int | None
    first_change: int | None
    first_position: int
    """Where in its schedule it was when we met it."""
    steps: int = 0
    first_after: int = 0
    pace: tuple[int, int] = (0, 0)
    location: str = ""

    def position(self) -> int:
        scheduler = self.reference()
        if scheduler is None:
            return 0
        return _position(scheduler)


class Schedulers:
    """The schedulers of one optimizer. It is false if there is none."""

    def __init__(self) -> None:
        self.steps_before_first = 0
        """The steps that they took before the optimizer's own first step."""
        self._all: list[SchedulerRecord] = []
        self._first_to_step: SchedulerRecord | None = None
        self._backwards = -1
        """That scheduler was the first to step after this many backward passes."""

    def __iter__(self) -> Iterator[SchedulerRecord]:
        return iter(self._all)

    def __bool__(self) -> bool:
        return bool(self._all)

    def record_of(self, scheduler: LRScheduler) -> SchedulerRecord:
        for record in self._all:
            if record.reference() is scheduler:
                return record
        record = SchedulerRecord(
            reference=weakref.ref(scheduler),
            name=type(scheduler).__name__,
            horizon=_setting(scheduler, _HORIZONS),
            warm_up=_setting(scheduler, _WARM_UPS),
            first_change=_first_change(scheduler),
            first_position=_position(scheduler),
        )
        self._all = [*self._all, record][-_MOST_SCHEDULERS:]
        return record

    def poll(self, optimizer_steps: int) -> None:
        """Read how far each has advanced. The calls of a scheduler with a `step` of its own are never seen."""
        for record in self._all:
            if record.reference() is not None:
                advance = max(0, record.position() - record.first_position)
                record.pace = (advance, optimizer_steps)
                record.steps = max(record.steps, advance)

    def note_step(self, scheduler: LRScheduler, backwards: int, optimizer_steps: int) -> bool:
        """Count a step. Return whether it is a call of the user's, for which chained schedulers each take one."""
        record = self.record_of(scheduler)
        if is_being_built(scheduler):
            return False
        if not record.steps:
            record.first_after = optimizer_steps
            record.location = user_line()
        record.steps += 1
        if not optimizer_steps:
            self.steps_before_first += 1
        if self._backwards == backwards and self._first_to_step is not record:
            return False
        self._backwards = backwards
        self._first_to_step = record
        return True


def _rate_of(group: dict[str, Any]) -> float:
    if group.get("lr") is None:
        return math.nan
    return float(group["lr"])


def _largest(groups: Groups, key: str) -> float:
    return max((float(group.get(key) or 0) for group in groups), default=0.0)


def _setting(scheduler: LRScheduler, names: tuple[str, ...]) -> int | None:
    """Return the first of these settings that the scheduler has."""
    settings = vars(scheduler)
    functions = settings.get("lr_lambdas")
    if functions:  # Hugging Face's schedules keep their settings in a partial function.
        if type(functions[0]) is not partial:
            return None
        settings = functions[0].keywords
    for name in names:
        if isinstance(settings.get(name), int):
            return settings[name]
    return None


def _first_change(scheduler: LRScheduler) -> int | None:
    """Return the `step_size` of a StepLR, or the first of the `milestones` of a MultiStepLR."""
    milestones = vars(scheduler).get("milestones")
    if type(milestones) is Counter:
        return min((each for each in milestones if type(each) is int), default=None)
    return _setting(scheduler, ("step_size",))


def _position(scheduler: LRScheduler) -> int:
    position = vars(scheduler).get("last_epoch")
    if not isinstance(position, int):
        return 0
    return max(0, position)
