"""Puts the rows of a stream on steps, and finds where a new training begins."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from itertools import pairwise

import numpy as np
from numpy.typing import NDArray

from mlflow_doctor.collect.logs import names
from mlflow_doctor.collect.logs.console.columns import ABSENT
from mlflow_doctor.collect.logs.console.lines import EPOCH, STEP, TOTAL, UNNAMED, is_counter
from mlflow_doctor.collect.logs.console.streams import Stream
from mlflow_doctor.core import timeline
from mlflow_doctor.core.series import Floats, Ints, Series

FEWEST_ROWS = 3
_LARGEST_STEP = 2.0**40
_FEWEST_RISES_PER_FALL = 1.5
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
        return replace(self, stream=self.stream[rows], step=_take(self.step, rows), epoch=_take(self.epoch, rows))

    @property
    def epoch_or_step(self) -> Floats | None:
        """The epoch of each row or, failing that, its step."""
        if self.epoch is None:
            return self.step
        return self.epoch


def _take(counter: Floats | None, rows: slice | Ints) -> Floats | None:
    if counter is None:
        return None
    return counter[rows]


def own_counters(stream: Stream) -> Counted:
    """Return a stream with the step and the epoch that its own lines print."""
    counters = {name: stream.columns[name] for name in stream.columns if is_counter(name)}
    steps = sorted((name for name in counters if name.startswith(STEP)), key=_rank_of_step)
    unnamed = [name for name in counters if name.startswith(UNNAMED) and _counts(counters[name])]

    epoch = counters.get(EPOCH)
    has_two_counters = len(unnamed) + bool(steps) > 1  # As in `[3][100/500]`.
    if epoch is None and has_two_counters:
        epoch = counters[unnamed.pop(0)]
    if epoch is not None and not _counts(epoch):
        epoch = None

    usable = [name for name in (*steps, *unnamed) if _counts(counters[name]) and _is_whole(counters[name])]
    best = min(usable, key=lambda name: _falls(counters[name]), default="")
    if best in steps:
        step_name = repr(best.removeprefix(STEP))
    else:
        step_name = "a counter with no name"
    return Counted(stream, step=counters.get(best), epoch=epoch, step_name=step_name)


def _rank_of_step(name: str) -> int:
    """Return the place of a step's name among the known ones, which come best first. An unknown name comes last."""
    plain = names.plain(name.removeprefix(STEP))
    if plain in names.STEPS:
        return names.STEPS.index(plain)
    return len(names.STEPS)


def _falls(values: Floats) -> int:
    return int((np.diff(values) < 0).sum())


def _counts(values: Floats) -> bool:
    """Return whether these are a counter's values. A number that falls about as often as it rises is no counter."""
    changes = np.diff(values)
    rises = int((changes > 0).sum())
    falls = int((changes < 0).sum())
    return bool(rises > _FEWEST_RISES_PER_FALL * falls and (np.abs(values) < _LARGEST_STEP).all())


def _is_whole(values: Floats) -> bool:
    return bool((values == np.floor(values)).all())


def counted(stream: Stream, others: Sequence[Stream]) -> Counted:
    """Return a stream with one row for each step.

    A missing counter is taken from other lines, such as `Epoch 3/10` or a progress bar.
    """
    found = own_counters(stream)
    around = [own_counters(each) for each in others if each is not stream and not each.layout.label]
    around.sort(key=lambda each: each.stream.has_roles)
    if found.epoch is None:
        found = replace(found, epoch=_borrowed_epoch(stream, around))
    if found.step is None and stream.layout.redraw != "mean":
        found = replace(found, step=_borrowed_step(stream, around), step_name="a counter in the lines between")
    return _one_row_a_step(found)


def _borrowed_epoch(stream: Stream, around: Sequence[Counted]) -> Floats | None:
    for other in around:
        if other.epoch is None:
            continue
        epoch = _beside(stream, other.stream, other.epoch)
        if _counts(epoch):
            return epoch
    return None


def _borrowed_step(stream: Stream, around: Sequence[Counted]) -> Floats | None:
    bars = (_outermost(each, stream) for each in around if each.step is not None)
    for bar in bars:
        if bar.step is None:
            continue
        step = _beside(stream, bar.stream, bar.step)
        if _counts(step) and _moves_with(step, stream):
            return step
    return None


def _outermost(bars: Counted, stream: Stream) -> Counted:
    """Return the rows of the training's own bar, which is the one most often seen just above the stream.

    Evaluation and loading draw bars too.
    """
    if TOTAL not in bars.stream.columns:
        return bars
    totals = bars.stream.columns[TOTAL]
    seen, counts = np.unique(_beside(stream, bars.stream, totals), return_counts=True)
    commonest = seen[counts.argmax()]
    return bars[np.flatnonzero(totals == commonest)]


def _beside(stream: Stream, other: Stream, values: Floats) -> Floats:
    """Return the value in the last line above each row, or in the next below if those lines close what they count."""
    positions = other.order.searchsorted(stream.order)
    closes = other.order[0] > stream.order[0] and other.order[-1] > stream.order[-1]
    if not closes:
        positions -= 1
    return values[np.clip(positions, 0, len(values) - 1)]


def _moves_with(step: Floats, stream: Stream) -> bool:
    """Return whether the step changes with each new row.

    Buffered output does not: it arrives in bursts, long after the progress bar that it belongs to.
    """
    is_new = _differs(stream)[1:]
    has_moved = np.diff(step) != 0
    return bool(has_moved[is_new].all())


def _differs(stream: Stream, ignored: str = UNNAMED) -> NDArray[np.bool_]:
    """Return whether each row differs from the one before, in the columns whose names do not begin with `ignored`."""
    same = np.ones(len(stream) - 1, bool)
    for name, values in stream.columns.items():
        if not name.startswith(ignored):
            same &= values[1:] == values[:-1]
    return np.append(True, ~same)


def _one_row_a_step(found: Counted) -> Counted:
    """Drop the rows that repeat a step. Of a running mean or sum, only the last row of each pass is kept."""
    stream = found.stream
    step_changes = _changes(found.step, len(found))
    restarts = step_changes < 0
    is_new_epoch = _changes(found.epoch, len(found)) != 0
    if stream.layout.redraw == "mean" or _is_running_sum(stream, restarts):
        ends = _ends_of_passes(found, restarts | is_new_epoch)
        if len(ends) >= _FEWEST_PASSES:
            return replace(found[ends], step=None)
    if found.step is None:
        return _without_repeats(found)
    moves = (step_changes != 0) | is_new_epoch
    if stream.layout.redraw:
        return _last_redraws(found, moves)
    return _first_of_each(found, np.flatnonzero(np.append(True, moves)))


def _changes(counter: Floats | None, length: int) -> Floats:
    """Return a counter's change from each row to the next. One that is unknown never changes."""
    if counter is None:
        return np.diff(np.zeros(length))
    return np.diff(counter)


def _ends_of_passes(found: Counted, begins_again: NDArray[np.bool_]) -> Ints:
    """Return the last row of each pass over the training data."""
    # The total is unknown until the first pass over a generator ends.
    total = found.stream.columns.get(TOTAL, np.zeros(len(found)))
    has_other_total = (total[1:] != total[:-1]) & (total[:-1] != ABSENT)
    ends = np.flatnonzero(np.append(begins_again | has_other_total, True))
    if found.epoch is None:
        return ends
    # A second pass in one epoch is an evaluation.
    is_first_of_epoch = np.append(True, np.diff(found.epoch[ends]) != 0)
    return ends[is_first_of_epoch]


def _without_repeats(found: Counted) -> Counted:
    firsts = np.flatnonzero(_differs(found.stream))
    is_repeated = len(firsts) >= FEWEST_ROWS and np.median(np.diff(firsts)) > 1
    if is_repeated:
        return found[firsts]
    return found


def _last_redraws(found: Counted, moves: NDArray[np.bool_]) -> Counted:
    """Keep the last row of each step, since a bar is redrawn with the step's values last."""
    lasts = found[np.flatnonzero(np.append(moves, True))]
    # At step 0, values that have not changed are left over from the pass before.
    is_fresh = (lasts.step != 0) | _differs(lasts.stream, ignored="#")
    return lasts[np.flatnonzero(is_fresh)]


def _is_running_sum(stream: Stream, restarts: NDArray[np.bool_]) -> bool:
    """Return whether the loss is added up over each pass, so that it only rises until the next begins."""
    losses = stream.fields_with_role("loss")
    if not losses or not _FEWEST_PASSES - 1 <= restarts.sum() < len(stream) / FEWEST_ROWS:
        return False
    changes = np.diff(stream.columns[losses[0]])
    falls = changes < 0
    return bool(falls.any() and (falls == restarts)[np.isfinite(changes)].all())


def _first_of_each(found: Counted, firsts: Ints) -> Counted:
    """Merge the rows of each step into its first row.

    Every rank may print the same step, and a further line may add fields to it, such as those of an evaluation.
    A value that is not finite wins, whichever rank printed it.
    """

    def first_present(values: Floats) -> Floats:
        rows = np.where(values == ABSENT, len(values), np.arange(len(values)))
        present = np.minimum.reduceat(rows, firsts)
        bad_rows = np.where(np.isfinite(values), len(values), np.arange(len(values)))
        bad = np.minimum.reduceat(bad_rows, firsts)
        return np.append(values, ABSENT)[np.where(bad < len(values), bad, present)]

    if len(firsts) == len(found):
        return found
    kept = found[firsts]
    columns = found.stream.columns.reduced(len(firsts), first_present)
    return replace(kept, stream=replace(kept.stream, columns=columns))


def trainings(found: Counted, curve: str) -> Iterator[tuple[Counted, Ints]]:
    """Yield each training, with steps that only rise.

    `curve` names the field that tells a new epoch from a new training.
    """
    per_epoch = _step_counts_per_epoch(found, curve)
    progress: Floats | None = found.step
    if per_epoch or progress is None:
        progress = found.epoch
    if progress is None:
        yield found, _steps(found, per_epoch)
        return
    for begin, end in pairwise([*_beginnings(progress), len(found)]):
        rows = Series("", _dense(progress[begin:end]), np.arange(begin, end, dtype=np.float64))
        part = found[timeline.without_superseded(rows).values.astype(np.int64)]
        if part.step is not None and not per_epoch:
            firsts = np.unique(part.step, return_index=True)[1]
            part = part[firsts]
        yield part, _steps(part, per_epoch)


def _beginnings(progress: Floats) -> list[int]:
    """Return the row at which each training begins."""
    backs = np.flatnonzero(np.diff(progress) < 0) + 1
    interval = np.median(np.abs(np.diff(progress)))
    begins = [0]
    for back, end in pairwise([*backs.tolist(), len(progress)]):
        # A lone row, such as the best round, is printed again. A resumed run goes back only to its checkpoint.
        is_long = end - back >= FEWEST_ROWS and back - begins[-1] >= FEWEST_ROWS
        if is_long and progress[back] <= progress[begins[-1]] + interval / 2:
            begins.append(back)
    return begins


def _dense(values: Floats) -> Ints:
    return np.unique(values, return_inverse=True)[1].astype(np.int64)


def _step_counts_per_epoch(found: Counted, curve: str) -> bool:
    """Return whether the step begins again with each epoch."""
    if found.step is None:
        return False
    if found.epoch is not None:
        restarts = (np.diff(found.step) < 0) & (np.diff(found.epoch) >= 0)
        new_epochs = np.diff(np.floor(found.epoch)) > 0
        return bool(restarts.sum() >= max(1, new_epochs.sum() / 2))
    values = found.stream.columns[curve]
    series = Series(curve, found.step.astype(np.int64), values)
    return timeline.counts_per_epoch(series[values != ABSENT])


def _steps(found: Counted, per_epoch: bool) -> Ints:
    if found.step is not None:
        if per_epoch:
            return _counted_on(found.step)
        return found.step.astype(np.int64)
    if found.epoch is not None and _is_whole(found.epoch) and (np.diff(found.epoch) > 0).all():
        return found.epoch.astype(np.int64)
    return np.arange(1, len(found) + 1)


def _counted_on(step: Floats) -> Ints:
    """Return steps that go on by the usual gap wherever these do not rise."""
    gaps = np.diff(step)
    rises = gaps > 0
    usual = np.median(gaps[rises]) if rises.any() else 1
    gaps = np.where(rises, gaps, usual)
    return np.cumsum(np.append(step[0], gaps)).astype(np.int64)
