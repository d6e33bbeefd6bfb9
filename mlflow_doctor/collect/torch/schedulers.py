"""What we remember of the schedulers of one optimizer."""

from __future__ import annotations

import weakref
from collections.abc import Iterator
from dataclasses import dataclass
from functools import partial
from typing import Any

from mlflow_doctor.collect.torch.compat import is_being_built
from mlflow_doctor.core.evidence.updates import SchedulerSteps

_MOST_SCHEDULERS = 8
_HORIZONS = ("total_steps", "T_max", "total_iters", "num_training_steps")
_WARM_UPS = ("num_warmup_steps", "warmup_steps")


@dataclass(eq=False)
class Scheduler:
    reference: weakref.ref[Any]
    name: str
    horizon: int | None
    warm_up: int | None
    position: int
    """When we met it."""
    steps: int = 0
    first_after: int = 0
    pace: tuple[int, int] = (0, 0)

    def current_position(self) -> int:
        return _position(scheduler) if (scheduler := self.reference()) is not None else 0


class Schedulers:
    def __init__(self) -> None:
        self.steps_before_first = 0
        """Theirs, before the optimizer's own first step."""
        self._all: list[Scheduler] = []
        self._latest: tuple[int, Scheduler | None] = -1, None
        """The scheduler that stepped first after that many backward passes."""

    def __iter__(self) -> Iterator[Scheduler]:
        return iter(self._all)

    def __bool__(self) -> bool:
        return bool(self._all)

    def of(self, scheduler: Any) -> Scheduler:
        known = next((each for each in self._all if each.reference() is scheduler), None)
        if known is None:
            name = type(scheduler).__name__
            known = Scheduler(
                weakref.ref(scheduler),
                name,
                _setting(scheduler, _HORIZONS),
                _setting(scheduler, _WARM_UPS),
                _position(scheduler),
            )
            self._all = [*self._all[1 - _MOST_SCHEDULERS :], known]
        return known

    def most_steps(self) -> int:
        return max((each.steps for each in self._all), default=0)

    def poll(self, optimizer_steps: int) -> None:
        """The calls of a scheduler with a `step` of its own are never seen."""
        for each in self._all:
            if (scheduler := each.reference()) is not None:
                each.pace = max(0, _position(scheduler) - each.position), optimizer_steps
                each.steps = max(each.steps, each.pace[0])

    def note_step(self, scheduler: Any, backwards: int, optimizer_steps: int) -> bool:
        """Returns whether this is a call of the user's. Chained schedulers each take a step for one such call."""
        known = self.of(scheduler)
        if is_being_built(scheduler):
            return False
        known.first_after = known.first_after if known.steps else optimizer_steps
        known.steps += 1
        self.steps_before_first += not optimizer_steps
        if self._latest[0] == backwards and self._latest[1] is not known:
            return False
        self._latest = backwards, known
        return True

    def export(self) -> list[SchedulerSteps]:
        return [
            SchedulerSteps(each.name, each.steps, each.horizon, each.first_after, each.pace, each.warm_up)
            for each in self._all
        ]


def _setting(scheduler: Any, names: tuple[str, ...]) -> int | None:
    fields = vars(scheduler)
    for function in fields.get("lr_lambdas", ())[:1]:  # Hugging Face's schedules keep their settings here.
        fields = function.keywords if type(function) is partial else {}
    return next((each for each in map(fields.get, names) if isinstance(each, int)), None)


def _position(scheduler: Any) -> int:
    position = vars(scheduler).get("last_epoch")
    return max(0, position) if isinstance(position, int) else 0
