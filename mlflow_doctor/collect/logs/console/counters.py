"""Puts the rows of a stream on steps, and finds where a new training begins."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from itertools import pairwise

import numpy as np
from numpy.typing import NDArray

from mlflow_doctor.collect.logs import names
from mlflow_doctor.collect.logs.console.columns import ABSENT
from mlflow_doctor.collect.logs.console.lines import EPOCH, STEP, TOTAL, UNNAMED
from mlflow_doctor.collect.logs.console.streams import Stream
from mlflow_doctor.core import timeline
from mlflow_doctor.core.series import Floats, Ints, Series

FEWEST_ROWS = 3
_LARGEST_STEP = 2.0**40
_FEWEST_PASSES = 3
"""With fewer passes over the data, each redraw of a running mean is a point."""


@dataclass(frozen=True, eq=False)
class Counted:
    """A stream with the step and the epoch of each row, where they are known."""

    stream: Stream
    step: Floats | None
    epoch: Floats | None
    step_name: str = ""

    def __len__(self) -> int:
        return len(self.stream)

    def __getitem__(self, rows: slice | Ints) -> Counted:
        step, epoch = (None if each is None else each[rows] for each in (self.step, self.epoch))
        return replace(self, stream=self.stream[rows], step=step, epoch=epoch)


def own_counters(stream: Stream) -> Counted:
    counters = {name: stream.columns[name] for name in stream.columns if name[0] == "#"}
    steps = [name for name in counters if name.startswith(STEP)]
    steps.sort(key=lambda name: (*names.STEPS, plain := names.plain(name[len(STEP) :])).index(plain))
    unnamed = [name for name in counters if name.startswith(UNNAMED) and _counts(counters[name])]
    epoch = counters.get(EPOCH)
    if epoch is None and len(unnamed) + bool(steps) > 1:  # as in `[3][100/500]`
        epoch = counters[unnamed.pop(0)]
    usable = [name for name in (*steps, *unnamed) if _counts(counters[name]) and _is_whole(counters[name])]
    name = min(usable, key=lambda name: int((np.diff(counters[name]) < 0).sum()), default="")
    shown = repr(name.removeprefix(STEP)) if name in steps else "a counter with no name"
    return Counted(stream, counters.get(name), epoch if epoch is not None and _counts(epoch) else None, shown)


def _counts(values: Floats) -> bool:
    """A number that falls about as often as it rises is no counter."""
    changes = np.diff(values)
    rises, falls = int((changes > 0).sum()), int((changes < 0).sum())
    return bool(rises > 1.5 * falls and (np.abs(values) < _LARGEST_STEP).all())


def _is_whole(values: Floats) -> bool:
    return bool((values == np.floor(values)).all())


def counted(stream: Stream, others: Sequence[Stream]) -> Counted:
    """One row for each step. A missing counter is taken from other lines, such as `Epoch 3/10` or a progress bar."""
    found = own_counters(stream)
    around = [own_counters(each) for each in others if each is not stream and not each.layout.label]
    around.sort(key=lambda each: any(each.stream.roles.values()))
    if found.epoch is None:
        epochs = (_beside(stream, each.stream, each.epoch) for each in around if each.epoch is not None)
        found = replace(found, epoch=next(filter(_counts, epochs), None))
    if found.step is None and stream.layout.redraw != "mean":
        bars = (_outermost(each, stream) for each in around if each.step is not None)
        steps = (_beside(stream, each.stream, each.step) for each in bars if each.step is not None)
        step = next((each for each in steps if _counts(each) and _moves_with(each, stream)), None)
        found = replace(found, step=step, step_name="a counter in the lines between")
    return _one_row_a_step(found)


def _outermost(bars: Counted, stream: Stream) -> Counted:
    """Evaluation and loading draw bars too. That of training is the one most often seen just above the stream."""
    if TOTAL not in bars.stream.columns:
        return bars
    totals, counts = np.unique(_beside(stream, bars.stream, bars.stream.columns[TOTAL]), return_counts=True)
    return bars[np.flatnonzero(bars.stream.columns[TOTAL] == totals[counts.argmax()])]


def _beside(stream: Stream, other: Stream, values: Floats) -> Floats:
    """The value in the last line above each row, or in the next below if those lines close what they count."""
    positions = other.order.searchsorted(stream.order)
    closes = other.order[0] > stream.order[0] and other.order[-1] > stream.order[-1]
    return values[np.clip(positions - (not closes), 0, len(values) - 1)]


def _moves_with(step: Floats, stream: Stream) -> bool:
    """Buffered output arrives in bursts, long after the progress bar that it belongs to."""
    is_new = _differs(stream)[1:]
    return bool((np.diff(step) != 0)[is_new].all())


def _differs(stream: Stream, ignored: str = UNNAMED) -> Ints:
    """Whether each row differs from the one before, in the columns whose names do not begin with `ignored`."""
    same = np.ones(len(stream) - 1, bool)
    for name, values in stream.columns.items():
        if not name.startswith(ignored):
            same &= values[1:] == values[:-1]
    return np.append(True, ~same)


def _one_row_a_step(found: Counted) -> Counted:
    stream, nothing = found.stream, np.zeros(len(found))
    step, epoch = (np.diff(nothing if each is None else each) for each in (found.step, found.epoch))
    if stream.layout.redraw == "mean" or _is_running_sum(stream, step < 0):
        total = stream.columns.get(TOTAL, nothing)  # It is unknown until the first pass over a generator ends.
        is_other_pass = (total[1:] != total[:-1]) & (total[:-1] != ABSENT)
        ends = np.flatnonzero(np.append((step < 0) | (epoch != 0) | is_other_pass, True))
        if found.epoch is not None:  # A second pass in one epoch is an evaluation.
            ends = ends[np.append(True, np.diff(found.epoch[ends]) != 0)]
        if len(ends) >= _FEWEST_PASSES:
            return replace(found[ends], step=None)
    if found.step is not None:
        moves = (step != 0) | (epoch != 0)
        if stream.layout.redraw:  # A bar is redrawn with the step's values last.
            found = found[np.flatnonzero(np.append(moves, True))]
            return found[np.flatnonzero((found.step != 0) | _differs(found.stream, "#"))]  # At 0 they are left over.
        return _first_of_each(found, np.flatnonzero(np.append(True, moves)))
    firsts = np.flatnonzero(_differs(stream))
    is_repeated = len(firsts) >= FEWEST_ROWS and np.median(np.diff(firsts)) > 1
    return found[firsts] if is_repeated else found


def _is_running_sum(stream: Stream, restarts: NDArray[np.bool_]) -> bool:
    """Whether the loss is added up over each pass, so that it only rises until the next begins."""
    name = next((name for name, role in stream.roles.items() if role == "loss"), None)
    if name is None or not _FEWEST_PASSES - 1 <= restarts.sum() < len(stream) / FEWEST_ROWS:
        return False
    changes = np.diff(stream.columns[name])
    return bool((changes < 0).any() and ((changes < 0) == restarts)[np.isfinite(changes)].all())


def _first_of_each(found: Counted, firsts: Ints) -> Counted:
    """Every rank may print the same step, and a further line may add fields to it, such as those of an evaluation."""

    def first_present(values: Floats) -> Floats:
        present = np.minimum.reduceat(np.where(values == ABSENT, len(values), np.arange(len(values))), firsts)
        return np.append(values, ABSENT)[present]

    if len(firsts) == len(found):
        return found
    kept = found[firsts]
    columns = found.stream.columns.reduced(len(firsts), first_present)
    return replace(kept, stream=replace(kept.stream, columns=columns))


def trainings(found: Counted, curve: str) -> Iterator[tuple[Counted, Ints]]:
    """Each training, with steps that only rise. `curve` names the field that tells a new epoch from a new training."""
    per_epoch = _step_counts_per_epoch(found, curve)
    progress = found.epoch if per_epoch or found.step is None else found.step
    if progress is None:
        yield found, _steps(found, per_epoch)
        return
    backs = np.flatnonzero(np.diff(progress) < 0) + 1
    begins, interval = [0], np.median(np.abs(np.diff(progress)))
    for back, end in pairwise([*backs.tolist(), len(found)]):
        # A resumed run goes back only to its checkpoint. A lone row, such as the best round, is printed again.
        is_long = end - back >= FEWEST_ROWS and back - begins[-1] >= FEWEST_ROWS
        if is_long and progress[back] <= progress[begins[-1]] + interval / 2:
            begins.append(back)
    for begin, end in pairwise([*begins, len(found)]):
        rows = Series("", _dense(progress[begin:end]), np.arange(begin, end, dtype=np.float64))
        part = found[timeline.without_superseded(rows).values.astype(np.int64)]
        if part.step is not None and not per_epoch:
            part = part[np.unique(part.step, return_index=True)[1]]
        yield part, _steps(part, per_epoch)


def _dense(values: Floats) -> Ints:
    return np.unique(values, return_inverse=True)[1].astype(np.int64)


def _step_counts_per_epoch(found: Counted, curve: str) -> bool:
    if found.step is None:
        return False
    backs = np.diff(found.step) < 0
    if found.epoch is not None:
        epoch = np.diff(found.epoch)
        return bool((backs & (epoch >= 0)).sum() >= max(1, (np.diff(np.floor(found.epoch)) > 0).sum() / 2))
    values = found.stream.columns[curve]
    return timeline.counts_per_epoch(Series(curve, found.step.astype(np.int64), values)[values != ABSENT])


def _steps(found: Counted, per_epoch: bool) -> Ints:
    if found.step is not None and not per_epoch:
        return found.step.astype(np.int64)
    if found.step is not None:
        gaps = np.diff(found.step)
        usual = np.median(gaps[gaps > 0]) if (gaps > 0).any() else 1
        return np.cumsum(np.append(found.step[0], np.where(gaps > 0, gaps, usual))).astype(np.int64)
    if found.epoch is not None and _is_whole(found.epoch) and (np.diff(found.epoch) > 0).all():
        return found.epoch.astype(np.int64)
    return np.arange(1, len(found) + 1)
