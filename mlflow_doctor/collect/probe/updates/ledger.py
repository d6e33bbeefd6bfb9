"""What each sampled step does to each parameter."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from mlflow_doctor.collect.probe.facts import FactBook
from mlflow_doctor.collect.probe.modules.models import Parameter
from mlflow_doctor.collect.probe.tensors import Mark, bits, checksum, norms, readable, sample
from mlflow_doctor.core.loop import State
from mlflow_doctor.core.series import Floats

_AUDITED = 8
"""Of the parameters that steps have been moving, how many are checked on each sampled step, in turn."""


@dataclass(slots=True)
class Reading:
    """One parameter during one step."""

    record: Parameter
    rate: float
    trainable: bool
    before: Floats | None = None
    norm: float | None = None
    """None without a gradient."""
    pushed: int = 0
    erased: bool = False
    is_trusted: bool = False
    """Steps have been moving it, so this time its weights are not read."""


class Ledger:
    def __init__(self, book: FactBook) -> None:
        self._book = book
        self._uncleared: dict[Parameter, Mark] = {}
        """Gradients that a step has used, and that nothing has cleared since."""
        self._added_to: set[Parameter] = set()
        self._followed: set[Parameter] = set()
        self._before_backward: dict[Parameter, Mark | None] = {}
        self._turn = 0
        self._audits_all = False
        self.rescaled = False
        """Whether gradients have been clipped or unscaled since the latest backward."""

    def forget_uncleared(self) -> None:
        self._uncleared, self._added_to, self._followed, self._before_backward = {}, set(), set(), {}

    def reset(self, records: Sequence[Parameter]) -> None:
        self.forget_uncleared()
        for record in records:
            record.received = record.norm_before_clipping = None

    def before_backward(self, records: Sequence[Parameter]) -> None:
        self._before_backward = {
            record: None if (gradient := record.gradient()) is None else Mark(gradient) for record in records
        }
        same = [record for record, mark in self._uncleared.items() if mark.is_untouched(record.gradient())]
        # `grad.data.zero_()` leaves no trace but the values.
        left = [record for record, norm in zip(same, gradient_norms(same), strict=True) if norm]
        self._uncleared = {record: self._uncleared[record] for record in left}

    def after_backward(self) -> None:
        for record, before in self._before_backward.items():
            gradient = record.gradient()
            if gradient is not None and (before is None or not before.is_untouched(gradient)):
                record.received = Mark(gradient)
                if record in self._uncleared and self._uncleared[record].is_same(gradient):
                    self._uncleared[record] = record.received
                    self._added_to.add(record)
        self._before_backward, self.rescaled = {}, False

    def before_clipping(self, records: Sequence[Parameter]) -> None:
        self.rescaled = True
        fresh = [record for record in records if record.received and record.norm_before_clipping is None]
        for record, norm in zip(fresh, gradient_norms(fresh), strict=True):
            record.norm_before_clipping = norm

    def read_weights(self, readings: Sequence[Reading]) -> None:
        moving = [] if self._audits_all else [each for each in readings if each.trainable and _is_moving(each.record)]
        turns, self._turn = -(-len(moving) // _AUDITED), self._turn + 1
        for position, reading in enumerate(moving):
            reading.is_trusted = (position + self._turn) % turns > 0
        for reading, row in _weights([each for each in readings if each.trainable and not each.is_trusted]):
            reading.before = row

    def read_gradients(self, readings: Sequence[Reading], zeroed: bool) -> None:
        """`zeroed` says whether `zero_grad` has been called since the latest backward."""
        unread, dense = [], []
        for reading in readings:
            if reading.is_trusted and not zeroed and reading.record.norm_before_clipping:
                reading.norm = reading.record.norm_before_clipping
            elif reading.trainable:
                unread.append(reading)
        for reading, norm in zip(unread, gradient_norms([each.record for each in unread]), strict=True):
            gradient, received = reading.record.gradient(), reading.record.received
            reading.norm = norm
            if received is not None and not norm:
                changed = not received.is_untouched(gradient) and (zeroed or not self.rescaled)
                reading.erased = gradient is None or (norm == 0 and changed)
            # Which elements are pushed matters only while there is doubt that they move.
            if norm and not _is_moving(reading.record) and (values := readable(gradient)) is not None:
                dense.append((reading, values))
        for (reading, _), mask in zip(dense, bits(sample([values for _, values in dense]) != 0), strict=True):
            reading.pushed = mask

    def settle(self, readings: Sequence[Reading]) -> None:
        """Compare the weights with what they were before the step."""
        measured = _weights([each for each in readings if each.before is not None])
        self._audits_all = False
        if measured:
            before, after = np.array([each.before for each, _ in measured]), np.array([row for _, row in measured])
            sizes = np.abs(after - before).sum(1) / (np.abs(before).sum(1) + np.abs(after).sum(1) + 1e-300) * 2
            for (reading, row), changed, size in zip(measured, bits(after != before), sizes.tolist(), strict=True):
                record = reading.record
                moved_between = record.checksum not in (None, checksum(np.asarray(reading.before)))
                state = _outcome(reading, bool(changed), moved_between)
                self._audits_all |= _is_moving(record) and state in ("unknown", "zero-gradient", "erased")
                if state in ("updated", "unmoved"):
                    record.pushed, record.moved = record.pushed | reading.pushed | changed, record.moved | changed
                record.checksum, record.update_size, record.gradient_norm = checksum(row), size, reading.norm or 0.0
                record.ever_updated |= state in ("updated", "moved-elsewhere") or (moved_between and bool(reading.norm))
                self._enter(record, state)
        for reading in readings:
            if reading.is_trusted:
                reading.record.checksum, reading.record.gradient_norm = None, reading.norm or 0.0
                self._enter(reading.record, _outcome(reading, bool(reading.norm and reading.rate), False))
            elif reading.before is None:
                self._enter(reading.record, "unknown" if reading.trainable else "frozen")

    def settle_outsiders(self, records: Sequence[Parameter]) -> None:
        """The parameters that no optimizer has stepped."""
        readings = [Reading(record, 0.0, bool(getattr(record.tensor(), "requires_grad", False))) for record in records]
        watched = [each for each in readings if each.trainable and each.record.received]
        rows = {reading.record: checksum(row) for reading, row in _weights(watched)}
        for reading in readings:
            record = reading.record
            state: State = "frozen" if not reading.trainable else "unknown" if record.received else "unused"
            if record in rows:
                record.ever_updated |= record.checksum not in (None, rows[record])
                record.checksum = rows[record]
                state = "no-optimizer" if record.optimizer is None else "not-stepped"
                state = "moved-elsewhere" if record.ever_updated else state
            self._enter(record, state)

    def settle_at_end(self, records: Sequence[Parameter]) -> None:
        """An optimizer that updates only now and then may have done so since the last sample."""
        stuck = [Reading(each, 0.0, True) for each in records if each.state == "unmoved" and not each.ever_updated]
        for reading, row in _weights(stuck):
            reading.record.ever_updated = reading.record.checksum not in (None, checksum(row))

    def _enter(self, record: Parameter, state: State) -> None:
        if state != record.state:
            record.was_frozen |= record.state == "frozen"
            record.state, record.streak, record.since = state, 0, self._book.step
            record.ran = record.scored = False
        record.streak += 1
        record.training = bool(getattr(record.owner and record.owner(), "training", True))
        record.received = record.norm_before_clipping = None

    def note_carrying(self, records: Sequence[Parameter], subject: str, location: str) -> None:
        """Whether the step that these parameters just took used the gradient of the one before it again."""
        followed = [record for record in records if record in self._followed and record.received]
        carried = [
            record.name
            for record in followed
            if record in self._added_to
            and record in self._uncleared
            and self._uncleared[record].is_same(record.gradient())
        ]
        if carried:
            detail = f"{len(carried)} of {len(followed)} parameter tensors"
            self._book.note("gradients", "carried over", subject, names=carried, location=location, detail=detail)
        elif followed:
            self._book.note("gradients", "cleared", subject)

    def follow_gradients(self, records: Sequence[Parameter]) -> None:
        self._added_to.difference_update(records)
        self._followed.update(records)
        for record in records:
            if (gradient := record.gradient()) is None:
                self._uncleared.pop(record, None)
            else:
                self._uncleared[record] = Mark(gradient)


def _is_moving(record: Parameter) -> bool:
    """And in a precision whose rounding will not stop it."""
    return record.state == "updated" and record.dtype in ("float32", "float64")


def _outcome(reading: Reading, changed: bool, moved_between: bool) -> State:
    if reading.erased and not (changed and reading.norm is None):  # an optimizer may use its gradients up
        return "erased"
    if not reading.norm:
        # A gradient that `zero_grad` keeps as zeros outlives its parameter's place in the graph.
        is_absent = reading.norm is None or reading.record.received is None
        if is_absent and (moved_between or (changed and reading.norm is None)):
            return "moved-elsewhere"
        return "no-gradient" if is_absent else "zero-gradient"
    if changed:
        return "updated"
    if reading.rate == 0:
        return "zero-rate"
    return "unmoved" if reading.pushed and math.isfinite(reading.norm) else "unknown"


def _weights(readings: Sequence[Reading]) -> list[tuple[Reading, Floats]]:
    tensors = [(each, values) for each in readings if (values := readable(each.record.tensor())) is not None]
    return list(zip((each for each, _ in tensors), sample([values for _, values in tensors]), strict=True))


def gradient_norms(records: Sequence[Parameter]) -> list[float | None]:
    """None where there is no gradient, and 0 where there is nothing to read, as in an empty shard."""
    found: list[float | None] = []
    dense: dict[int, Any] = {}
    for position, record in enumerate(records):
        gradient = record.gradient()
        found.append(None if gradient is None else 0.0)
        if gradient is not None:
            values = readable(gradient._values() if gradient.is_sparse else gradient)
            if values is not None:
                dense[position] = values
    for position, norm in zip(dense, norms(list(dense.values())), strict=True):
        found[position] = norm
    return found
