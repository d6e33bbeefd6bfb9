"""Keeps the records of a run's optimizers, and decides which of them leads."""

from __future__ import annotations

import itertools
import weakref
from collections.abc import Callable, Sequence

from torch.optim import Optimizer

from mlflow_doctor.collect.loop.location import user_line
from mlflow_doctor.collect.loop.values import spread
from mlflow_doctor.collect.torch.compat import innermost_optimizer
from mlflow_doctor.collect.torch.recording.model_finder import ModelFinder
from mlflow_doctor.collect.torch.records.training import OptimizerRecord, ParameterRecord

_MOST_OPTIMIZERS = 16
_FEW_PARAMETERS = 6
_MOST_FOLLOWERS = 8


class Optimizers:
    """The optimizers of a run. One of them leads: its steps are the loop's steps."""

    def __init__(self, finder: ModelFinder, creation_line: Callable[[object], str]) -> None:
        self.all: list[OptimizerRecord] = []
        self._finder = finder
        self._creation_line = creation_line
        self._numbers = itertools.count()
        self.leader: OptimizerRecord | None = None
        self._followers: list[OptimizerRecord] = []
        """Those that have stepped since the leader did."""

    def record_of(self, optimizer: Optimizer, backwards: int) -> OptimizerRecord:
        for record in self.all:
            if record.reference() is optimizer:
                return record
        if len(self.all) >= _MOST_OPTIMIZERS:
            self.all.remove(min(self.all, key=lambda record: (record.reference() is not None, record.last_step)))
        record = OptimizerRecord(
            reference=weakref.ref(optimizer),
            number=next(self._numbers),
            name=type(optimizer).__name__,
            is_standard=str(getattr(type(optimizer).step, "__module__", "")).startswith("torch.optim"),
            backwards_then=backwards,
            creation_line=self._creation_line(optimizer),
        )
        self.all.append(record)
        return record

    def find_idle(self, reached: Sequence[ParameterRecord], backwards: int) -> None:
        """Take in the optimizers that hold these parameters, and have not shown themselves by stepping."""
        unheld = [parameter for parameter in reached if parameter.optimizer is None]
        if not unheld:
            return
        for optimizer in self._finder.instances.optimizers():
            held = {id(tensor) for group in optimizer.param_groups for tensor in group["params"]}
            for parameter in unheld:
                if id(parameter.tensor()) in held:
                    parameter.optimizer = self.record_of(optimizer, backwards - 1)

    def introduce(self, record: OptimizerRecord, epochs: int) -> None:
        """Complete an optimizer's record, at its first step."""
        # It takes the first name that no living optimizer has, so that each fold or stage is asked the same questions.
        taken = {other.subject for other in self.all if other.reference() is not None}
        names = (f"optimizer {number}" for number in itertools.count(1))
        record.subject = next(name for name in names if name not in taken)
        record.location = record.location or user_line()
        record.epochs_before = epochs
        self.list_parameters(record)
        for scheduler in self._finder.instances.schedulers():
            if innermost_optimizer(vars(scheduler).get("optimizer")) is record.reference():
                record.schedulers.record_of(scheduler)

    def list_parameters(self, record: OptimizerRecord) -> None:
        """List an optimizer's parameters afresh, since some may be new."""
        held = [(tensor, position) for position, group in enumerate(record.groups()) for tensor in group["params"]]
        self._finder.meet([tensor for tensor, _ in held], at_step=True)
        record.parameters = []
        record.group_positions = []
        for tensor, position in held:
            parameter = self._finder.find(tensor)
            if parameter is None:
                continue
            parameter.optimizer = record
            if parameter.is_followed:
                record.parameters.append(parameter)
                record.group_positions.append(position)
        record.follows_all = len(record.parameters) == len(held)
        trainable = [parameter for parameter in record.parameters if parameter.is_trainable()]
        record.few_parameters = spread(trainable, _FEW_PARAMETERS)

    def sole_leader(self) -> OptimizerRecord | None:
        """Return the leader, if no other optimizer has stepped since it did."""
        if self._followers:
            return None
        return self.leader

    def leads(self, record: OptimizerRecord) -> bool:
        """Note a step, and return whether it is the leader's. One that steps twice while that does not takes over."""
        is_vacant = self.leader is None or self.leader.reference() is None
        if is_vacant or record in self._followers or len(self._followers) > _MOST_FOLLOWERS:
            self.leader = record
        if self.leader is record:
            self._followers.clear()
            return True
        self._followers.append(record)
        return False
