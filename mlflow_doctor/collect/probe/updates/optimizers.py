"""What we remember of each optimizer and its schedulers."""

from __future__ import annotations

import time
import weakref
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

from mlflow_doctor.collect.probe.facts import MOST_NAMES, rounded, spread
from mlflow_doctor.collect.probe.modules.census import Census
from mlflow_doctor.collect.probe.modules.models import Parameter
from mlflow_doctor.collect.probe.tensors import checksum, readable, sample
from mlflow_doctor.collect.probe.updates.schedulers import Schedulers
from mlflow_doctor.core import loop

_MOST_OPTIMIZERS = 16
_WITNESSES = 8
STRAY_CALLS = 2
"""How often the scheduler of an optimizer that has retired is followed. Once may only end its last epoch."""
_RETIRED_AFTER = 8


@dataclass
class Wait:
    """From the second backward after a step, for as long as the next step does not come."""

    facts: loop.Waiting
    records: list[Parameter]
    checksum: int
    backwards_then: int
    discarded_then: int
    epochs_then: int


class Optimizer:
    def __init__(self, optimizer: Any, backwards: int) -> None:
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
        self.rate_changed = self.rate_rising = False
        self.schedulers = Schedulers()
        self.stray_calls = 0
        """Of its schedulers, while it did not step."""
        self.stands_in_for = ""
        """The subject of the optimizer that trained its parameters while its own scheduler stepped."""
        self.epochs_then = 0
        """The epochs that the run had been through before its first step."""
        self.witnesses: list[Parameter] = []
        """A few of its parameters, which are looked at between samples too."""
        self.wait: Wait | None = None
        self._rates: list[float] = []
        self._weights: int | None = None

    def groups(self) -> list[dict[str, Any]]:
        return getattr(self.reference(), "param_groups", [])

    def tensors(self) -> list[Any]:
        return [tensor for group in self.groups() for tensor in group["params"]]

    def read_rates(self) -> list[float]:
        """One for each group. An optimizer that finds its own rate, as Adafactor can, gives NaN."""
        rates = [float("nan") if group.get("lr") is None else float(group["lr"]) for group in self.groups()]
        known = [rate for rate in rates if rate == rate]
        rate = max(known, default=0.0)
        began_from = max((float(group.get("initial_lr") or 0) for group in self.groups()), default=0.0)
        self.base_rate = self.base_rate or began_from or rate
        self.rate_changed |= bool(self._rates) and known != self._rates
        self.rate_rising = (bool(self._rates) and rate > self.peak_rate) or max(rate, self.peak_rate) < began_from / 2
        self._rates, self.rate, self.peak_rate = known, rate, max(rate, self.peak_rate)
        return rates

    def is_idle(self, step: int) -> bool:
        return not self.subject or step - self.last_step >= _RETIRED_AFTER

    def wants_scheduler_calls(self, step: int) -> bool:
        is_in_doubt = bool(self.schedulers) and self.is_idle(step) and self.stray_calls < STRAY_CALLS
        return (is_in_doubt and self.reference() is not None) or not all(each.steps for each in self.schedulers)

    def has_rate(self) -> bool:
        return bool(self._rates)

    def has_same_weights(self) -> bool:
        """As when we last asked, or True the first time."""
        earlier, self._weights = self._weights, _checksum(self.witnesses)
        return earlier in (None, self._weights)

    def note_waiting(
        self, reached: Sequence[Parameter], backwards: int, discarded: int, epochs: int, line: str
    ) -> None:
        """A backward is about to reach these parameters. That matters if it is not the first since our last step."""
        fed = [each for each in reached if each.optimizer is self] if backwards - self.backwards_then > 1 else []
        if not fed:
            return
        if self.wait is None:
            names = [record.name for record in fed[:MOST_NAMES]]
            facts = loop.Waiting(
                backwards=0, discarded=0, epochs=0, since=time.time(), weights_moved=False, training=False,
                names=names, location=line,
            )  # fmt: skip
            records = spread(fed, 2 * _WITNESSES)
            self.wait = Wait(facts, records, _checksum(records), self.backwards_then, discarded, epochs)
            return
        wait = self.wait
        wait.facts["weights_moved"] |= _checksum(wait.records) != wait.checksum
        wait.facts["training"] = any(getattr(each.owner and each.owner(), "training", True) for each in fed)
        wait.facts["backwards"] = backwards - wait.backwards_then
        wait.facts["discarded"], wait.facts["epochs"] = discarded - wait.discarded_then, epochs - wait.epochs_then

    def _waiting(self) -> loop.Waiting | None:
        """Nothing, if another optimizer has since stepped the same parameters."""
        wait = self.wait
        if wait is None or not wait.facts["backwards"] or any(each.optimizer is not self for each in wait.records):
            return None
        return wait.facts.copy()

    def export(self) -> loop.Optimizer:
        return loop.Optimizer(
            name=self.name,
            standard=self.is_standard,
            steps=self.steps,
            last_step=self.last_step,
            skipped=self.skipped,
            location=self.location,
            rate=rounded(self.rate),
            base_rate=rounded(self.base_rate),
            peak_rate=rounded(self.peak_rate),
            rate_changed=self.rate_changed,
            rate_rising=self.rate_rising,
            schedulers=self.schedulers.export(),
            subject=self.subject,
            epochs_before=self.epochs_then,
            waiting=self._waiting(),
        )


class Optimizers:
    """One of them leads: its steps are the loop's steps."""

    def __init__(self) -> None:
        self.all: list[Optimizer] = []
        self.leader: Optimizer | None = None
        self._followers: list[Optimizer] = []
        self._by_id: dict[int, Optimizer] = {}

    def __iter__(self) -> Iterator[Optimizer]:
        return iter(self.all)

    def of(self, optimizer: Any, backwards: int) -> Optimizer:
        known = self._by_id.get(id(optimizer))
        if known is None or known.reference() is not optimizer:
            if len(self.all) >= _MOST_OPTIMIZERS:
                self.all.remove(min(self.all, key=lambda each: (each.reference() is not None, each.last_step)))
            self._by_id = {id(each.reference()): each for each in self.all}
            self._by_id[id(optimizer)] = known = Optimizer(optimizer, backwards)
            self.all.append(known)
        return known

    def find_idle(self, census: Census, reached: Sequence[Parameter], backwards: int) -> None:
        """Take in the optimizers that hold these parameters, and have not shown themselves by stepping."""
        unheld = [record for record in reached if record.optimizer is None]
        for optimizer in census.optimizers() if unheld else ():
            held = {id(tensor) for group in optimizer.param_groups for tensor in group["params"]}
            for record in unheld:
                if id(record.tensor()) in held:
                    record.optimizer = self.of(optimizer, backwards - 1)

    def name_for_facts(self, optimizer: Optimizer) -> None:
        """The first name that no living optimizer has, so that each fold or stage of a run is asked the same."""
        taken = {each.subject for each in self.all if each.reference() is not None}
        names = (f"optimizer {number}" for number in range(1, _MOST_OPTIMIZERS + 2))
        optimizer.subject = next(name for name in names if name not in taken)

    def leads(self, optimizer: Optimizer) -> bool:
        """Called once for each step. One that steps twice while the leader does not takes over."""
        leader = self.leader
        if leader is optimizer and not self._followers:
            return True
        # A step may be counted late, when both are gone.
        is_vacant = leader is None or (leader.reference() is None and optimizer.reference() is not None)
        if is_vacant or optimizer in self._followers or len(self._followers) > 8:
            self.leader = optimizer
        self._followers = [] if self.leader is optimizer else [*self._followers, optimizer]
        return self.leader is optimizer


def innermost(optimizer: Any) -> Any:
    """The optimizer inside the wrappers of Accelerate and Lightning, or None."""
    for _ in range(4):
        fields = getattr(optimizer, "__dict__", {})
        if "param_groups" in fields:
            return optimizer
        optimizer = fields.get("optimizer") or fields.get("_optimizer")
    return None


def _checksum(records: Sequence[Parameter]) -> int:
    return checksum(sample([values for each in records if (values := readable(each.tensor())) is not None]))
