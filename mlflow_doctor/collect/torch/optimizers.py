"""What we remember of each optimizer and its schedulers."""

from __future__ import annotations

import weakref
from collections.abc import Iterator, Sequence
from typing import Any

from mlflow_doctor.collect.loop.location import user_line
from mlflow_doctor.collect.loop.values import spread
from mlflow_doctor.collect.torch.compat import innermost_optimizer
from mlflow_doctor.collect.torch.models import Parameter
from mlflow_doctor.collect.torch.registry import ModelRegistry
from mlflow_doctor.collect.torch.schedulers import Schedulers

_MOST_OPTIMIZERS = 16
_FEW_PARAMETERS = 6
_MOST_FOLLOWERS = 8


class OptimizerRecord:
    def __init__(self, optimizer: Any, number: int, backwards: int) -> None:
        self.number = number
        self.reference = weakref.ref(optimizer)
        self.name = type(optimizer).__name__
        self.is_standard = str(getattr(type(optimizer).step, "__module__", "")).startswith("torch.optim")
        self.subject = ""
        """Its name in facts, given at its first step."""
        self.steps = self.last_step = self.skipped = 0
        self.backwards_then = backwards
        """The number of backward passes that there had been at its latest step."""
        self.location = ""
        self.rate = self.base_rate = self.peak_rate = 0.0
        self.final_rate: float | None = None
        self.rate_changed = self.rate_rising = False
        self.schedulers = Schedulers()
        self.epochs_before = 0
        """The epochs that the run had been through before its first step."""
        self.parameters: list[tuple[Parameter, int]] = []
        """Those that are followed, each with the position of its group, as of the latest sampled step."""
        self.follows_all = True
        self.few_parameters: list[Parameter] = []
        """These are checked between samples too."""
        self.rates: list[float] = []
        """One for each group. An optimizer that finds its own rate, as Adafactor can, has NaN."""
        self._known_rates: list[float] = []

    def groups(self) -> list[dict[str, Any]]:
        return getattr(self.reference(), "param_groups", [])

    def count_step(self, step: int, backwards: int) -> None:
        self.steps, self.last_step, self.skipped, self.backwards_then = self.steps + 1, step, 0, backwards

    def read_rates(self) -> None:
        self.rates = [float("nan") if group.get("lr") is None else float(group["lr"]) for group in self.groups()]
        known = [rate for rate in self.rates if rate == rate]
        rate = max(known, default=0.0)
        began_from = max((float(group.get("initial_lr") or 0) for group in self.groups()), default=0.0)
        self.base_rate = self.base_rate or began_from or rate
        self.rate_changed |= bool(self._known_rates) and known != self._known_rates
        self.rate_rising = (bool(self._known_rates) and rate > self.peak_rate) or max(
            rate, self.peak_rate
        ) < began_from / 2
        self._known_rates, self.rate, self.peak_rate = known, rate, max(rate, self.peak_rate)

    def read_final_rate(self) -> None:
        self.final_rate = max((float(group.get("lr") or 0) for group in self.groups()), default=0.0)

    def has_rate(self) -> bool:
        return bool(self._known_rates)

    def records(self) -> list[Parameter]:
        return [record for record, _ in self.parameters]

    def list_parameters(self, registry: ModelRegistry) -> None:
        """Some may be new since the last time."""
        held = [(tensor, position) for position, group in enumerate(self.groups()) for tensor in group["params"]]
        if not registry.has_scanned or not all(registry.find(tensor) for tensor, _ in held):
            registry.meet([tensor for tensor, _ in held], at_step=True)
        found = [(record, position) for tensor, position in held if (record := registry.find(tensor))]
        for record, _ in found:
            record.optimizer = self
        self.parameters = [pair for pair in found if pair[0].is_followed]
        self.follows_all = len(self.parameters) == len(held)
        self.few_parameters = spread([each for each in self.records() if each.is_trainable()], _FEW_PARAMETERS)


class Optimizers:
    """One of them leads: its steps are the loop's steps."""

    def __init__(self) -> None:
        self._made = 0
        self.all: list[OptimizerRecord] = []
        self.leader: OptimizerRecord | None = None
        self._followers: list[OptimizerRecord] = []
        self._by_id: dict[int, OptimizerRecord] = {}

    def __iter__(self) -> Iterator[OptimizerRecord]:
        return iter(self.all)

    def of(self, optimizer: Any, backwards: int) -> OptimizerRecord:
        known = self._by_id.get(id(optimizer))
        if known is None or known.reference() is not optimizer:
            if len(self.all) >= _MOST_OPTIMIZERS:
                self.all.remove(min(self.all, key=lambda each: (each.reference() is not None, each.last_step)))
            self._by_id = {id(each.reference()): each for each in self.all}
            self._by_id[id(optimizer)] = known = OptimizerRecord(optimizer, self._made, backwards)
            self._made += 1
            self.all.append(known)
        return known

    def find_idle(self, registry: ModelRegistry, reached: Sequence[Parameter], backwards: int) -> None:
        """Take in the optimizers that hold these parameters, and have not shown themselves by stepping."""
        unheld = [record for record in reached if record.optimizer is None]
        for optimizer in registry.instances.optimizers() if unheld else ():
            held = {id(tensor) for group in optimizer.param_groups for tensor in group["params"]}
            for record in unheld:
                if id(record.tensor()) in held:
                    record.optimizer = self.of(optimizer, backwards - 1)

    def introduce(self, known: OptimizerRecord, registry: ModelRegistry, epochs: int) -> None:
        """Called at an optimizer's first step."""
        # It takes the first name that no living optimizer has, so that each fold or stage is asked the same questions.
        taken = {each.subject for each in self.all if each.reference() is not None}
        names = (f"optimizer {number}" for number in range(1, _MOST_OPTIMIZERS + 2))
        known.subject = next(name for name in names if name not in taken)
        known.location, known.epochs_before = known.location or user_line(), epochs
        known.list_parameters(registry)
        for scheduler in registry.instances.schedulers():
            if innermost_optimizer(vars(scheduler).get("optimizer")) is known.reference():
                known.schedulers.of(scheduler)

    def sole_leader(self) -> OptimizerRecord | None:
        """The leader, if no other optimizer has stepped since it did."""
        return None if self._followers else self.leader

    def leads(self, optimizer: OptimizerRecord) -> bool:
        """Called once for each step. One that steps twice while the leader does not takes over."""
        leader = self.leader
        is_vacant = leader is None or leader.reference() is None
        if is_vacant or optimizer in self._followers or len(self._followers) > _MOST_FOLLOWERS:
            self.leader = optimizer
        self._followers = [] if self.leader is optimizer else [*self._followers, optimizer]
        return self.leader is optimizer
