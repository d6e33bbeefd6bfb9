"""Puts the records of a traced command's processes together."""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import dataclass, field
from pathlib import Path
from typing import TypeVar

from mlflow_doctor.dry_run.trace.records import (
    Checkpoint,
    Closing,
    Evaluation,
    Execution,
    Load,
    Metric,
    Role,
    Settings,
    Source,
    Stop,
    Update,
    Weight,
)
from mlflow_doctor.dry_run.trace.stream import read_records

Record = TypeVar("Record")


@dataclass
class Trace:
    """One run. The weights, the updates and the evaluations are those of the first rank."""

    weights: list[Weight] = field(default_factory=list)
    updates: list[Update] = field(default_factory=list)
    other_ranks: list[list[Update]] = field(default_factory=list)
    evaluations: list[Evaluation] = field(default_factory=list)
    metrics: list[Metric] = field(default_factory=list)
    executions: list[tuple[Role, Execution]] = field(default_factory=list)
    """The executions of all processes, in the order of time."""
    sources: dict[str, Source] = field(default_factory=dict)
    settings: list[Settings] = field(default_factory=list)
    closing_step: int | None = None
    """From this step on, each epoch was cut short."""
    checkpoint: Checkpoint | None = None
    load_line: str = ""
    """Where the script last loaded a state dict before it trained."""
    stop: Stop | None = None
    has_ended: bool = False
    """Whether the script came to its own end, and was not stopped."""

    @property
    def steps(self) -> int:
        if not self.updates:
            return 0
        return self.updates[-1].step + 1

    def on_every_rank(self, number: int) -> list[Update]:
        """Return each rank's part of one update."""
        return [updates[number] for updates in [self.updates, *self.other_ranks] if number < len(updates)]

    def loss(self, number: int) -> float:
        """Return the loss whose gradient one update used: summed over its backward passes, and averaged over ranks."""
        parts = self.on_every_rank(number)
        return sum(backward.loss for part in parts for backward in part.backwards) / len(parts)

    def split(self, number: int) -> list[int]:
        """Return how many backward passes each rank made for one update."""
        return [len(part.backwards) for part in self.on_every_rank(number)]


def read_trace(folder: Path) -> Trace:
    trace = Trace()
    trainers = []
    for records in read_records(folder):
        role = Role()
        for record in records:
            if isinstance(record, Role):
                role = record
            elif isinstance(record, Execution):
                trace.executions.append((role, record))
        trace.sources |= {each.path: each for each in _all(Source, records) if each.path not in trace.sources}
        trace.settings += _all(Settings, records)
        if _all(Update, records):
            trainers.append((role.rank, records))
        if role.rank == 0:
            trace.metrics += _all(Metric, records)
    trace.executions.sort(key=lambda each: each[1].time)
    if not trainers:
        return trace

    trainers.sort(key=lambda each: each[0])
    first, *others = [records for _, records in trainers]
    trace.weights = _all(Weight, first)
    trace.updates = _rounds(_all(Update, first))
    trace.other_ranks = [_rounds(_all(Update, records)) for records in others]
    trace.evaluations = _all(Evaluation, first)
    trace.closing_step = next((each.step for each in _all(Closing, first) if each.cuts_epochs), None)
    trace.load_line = next((each.line for each in reversed(_all(Load, first))), "")
    trace.stop = next(iter(_all(Stop, first)), None)
    trace.checkpoint = next(iter(_all(Checkpoint, first)), None)
    return trace


def _all(kind: type[Record], records: Iterable[object]) -> list[Record]:
    return [each for each in records if isinstance(each, kind)]


def _rounds(updates: list[Update]) -> list[Update]:
    """Join the steps of optimizers that follow one another with no backward pass between them."""
    rounds: list[Update] = []
    for update in updates:
        if update.backwards or not rounds:
            rounds.append(update)
            continue
        joined = rounds[-1]
        joined.weights |= update.weights
        joined.optimizer_lines += update.optimizer_lines
        if joined.state and update.state:
            joined.state.weights |= update.state.weights
            joined.state.optimizer |= update.state.optimizer

    # Whatever changes a weight between two steps, such as a clamp, belongs to the earlier update.
    following: dict[int, list[float]] = {}
    for update in reversed(rounds):
        for number, change in update.weights.items():
            change.after_all = following.get(number)
            following[number] = change.before
    return rounds
