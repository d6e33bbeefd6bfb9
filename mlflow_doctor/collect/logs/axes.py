"""Finds the step and the time of each row, and so turns a table into series.

The step is a column such as `global_step`, `step`, `iteration`, `iter` or `batch`, and of several the one that least
often goes back. Failing these it is a whole-numbered `epoch`, and then the row's number. A row with no step takes the
one before it, and a step that begins again with each epoch is counted on. Of several runs that were appended to one
file, the last is judged. A `phase`, `split`, `mode` or `stage` column parts the rows, so that the `loss` of a `val` row
becomes `val/loss`.

`timestamp`, `wall_time` and ISO dates give each point its time. So does a `time` or `elapsed` column that keeps rising.
Any other `time` column is a step time.
"""

from collections.abc import Iterator, Mapping, Sequence

import numpy as np

from mlflow_doctor.collect.logs import names
from mlflow_doctor.collect.logs.table import Table
from mlflow_doctor.core.errors import InputError
from mlflow_doctor.core.roles import recognise, words_of
from mlflow_doctor.core.series import Floats, Ints, Series
from mlflow_doctor.core.text import listed

Cells = tuple[Ints, Floats]
"""The rows in which a column has a number, and those numbers."""

_LARGEST_STEP = 2.0**53
_YEAR_2001 = 1e9
_LATEST_TIME = 100 * _YEAR_2001
"""A later time is in milliseconds, or finer."""
_MOST_COLUMNS_SHOWN = 12
_LEAST_COVERAGE = 0.5

# A clock rises at least twice, and in a third of its rows, and ten times as often as it falls.
_FEWEST_RISES = 2
_MOST_ROWS_PER_RISE = 3
_FEWEST_RISES_PER_FALL = 10


def to_series(table: Table) -> list[Series]:
    """Return a series for each metric of a table. Raises InputError if it has no numbers."""
    columns = table.numeric()
    if not columns:
        raise InputError(_why_empty(table))
    axes = {name: cells for name, cells in columns.items() if names.is_axis(name)}
    metrics = {name: cells for name, cells in columns.items() if names.plain(name) not in names.STEPS}
    metrics = dict(_by_metric_name(table, metrics))
    metrics = dict(_by_split(table, metrics))

    curve = _main_rows(metrics, table.length)
    steps = _steps(axes, curve, table)
    clocks = _clocks(columns, curve)
    times = None
    if clocks:
        best_clock = next(iter(clocks.values()))
        times = _times(best_clock, table.length)

    series = []
    for name, (rows, values) in metrics.items():
        without_split = name.partition("/")[2]
        if name not in clocks and without_split not in clocks:
            own_times = None if times is None else times[rows]
            series.append(Series(name, steps[rows], values, own_times))
    return series


def _why_empty(table: Table) -> str:
    lacking = "numbers" if table.length else "rows of data"
    message = f"{table.path} has no {lacking}."
    if table.columns:
        quoted = [repr(name) for name in table.columns]
        message += f" Its columns are {listed(quoted, _MOST_COLUMNS_SHOWN)}."
    return message


def _by_metric_name(table: Table, columns: dict[str, Cells]) -> Iterator[tuple[str, Cells]]:
    """Unfold a long table, such as MLflow and TensorBoard export, which has one `value` column for all metrics."""
    labels = next((rows for name, rows in table.labels.items() if names.plain(name) in names.METRIC_NAMES), None)
    for name, cells in columns.items():
        if names.plain(name) != "value":
            yield name, cells
        elif labels:
            for label, rows in labels.items():
                yield label.strip(), _within(cells, np.asarray(rows))
        else:
            yield table.path.stem.rpartition("tag-")[2], cells


def _by_split(table: Table, columns: dict[str, Cells]) -> Iterator[tuple[str, Cells]]:
    """Part validation rows from training rows where a column such as `phase` is all that tells them apart."""
    held_out = _held_out_rows(table)
    for name, cells in columns.items():
        if held_out and names.EVAL_SPLITS.isdisjoint(words_of(name)) and not names.is_axis(name):
            for label, rows in held_out.items():
                part = _within(cells, rows)
                if len(part[0]):
                    yield f"{label}/{name}", part
                    cells = _within(cells, rows, invert=True)
        if len(cells[0]):
            yield name, cells


def _held_out_rows(table: Table) -> dict[str, Ints]:
    """Return the rows of each split other than training, by its label."""
    held_out: dict[str, Ints] = {}
    for name, labels in table.labels.items():
        if names.plain(name) not in names.SPLITS:
            continue
        for label, rows in labels.items():
            if label.strip().lower() in names.EVAL_SPLITS:
                held_out[label.strip()] = np.asarray(rows)
    return held_out


def _within(cells: Cells, rows: Ints, invert: bool = False) -> Cells:
    own_rows, values = cells
    mask = np.isin(own_rows, rows, invert=invert)
    return own_rows[mask], values[mask]


def _main_rows(metrics: Mapping[str, Cells], length: int) -> Ints:
    """Return the rows of the training loss. An axis has to cover these, though not every row."""
    candidates = [rows for name, (rows, _) in metrics.items() if recognise(name, {}).role == "loss"]
    if not candidates:
        candidates = [rows for rows, _ in metrics.values()]
    return max(candidates, key=len, default=np.arange(length))


def _covers(rows: Ints, curve: Ints) -> bool:
    return bool(np.isin(curve, rows).mean() > _LEAST_COVERAGE)


def _best_counter(axes: Mapping[str, Cells], kinds: Sequence[str], curve: Ints, length: int) -> Ints | None:
    """Return for each row the column of these kinds that counts in whole numbers, and least often goes back."""
    usable = []
    for name, (rows, values) in axes.items():
        kind = names.plain(name)
        if kind not in kinds:
            continue
        is_sane = np.abs(values) < _LARGEST_STEP
        rows = rows[is_sane]
        values = values[is_sane]
        changes = len(curve) == 1 or (values != values[:1]).any()  # A constant `batch` is a batch size.
        if changes and (values == np.floor(values)).all() and _covers(rows, curve):
            falls = int((values[1:] < values[:-1]).sum())
            rank = (falls, kinds.index(kind))
            usable.append((rank, (rows, values)))
    if not usable:
        return None
    _, best = min(usable, key=lambda each: each[0])
    return _filled(best, length).astype(np.int64)


def _steps(axes: Mapping[str, Cells], curve: Ints, table: Table) -> Ints:
    """Return the step of each row: that of a step column, or else the epoch, or else the row's number."""
    steps = _best_counter(axes, names.STEPS, curve, table.length)
    epochs = _best_counter(axes, names.EPOCHS, curve, table.length)
    if steps is not None and epochs is not None:
        unrolled = _across_epochs(steps, epochs, curve)
        if unrolled is not None:
            table.notes.append("The step begins again with each epoch, so steps were counted on across epochs.")
            return unrolled
    if steps is not None:
        return steps
    if epochs is not None:
        return epochs
    if axes:
        table.notes.append(f"{listed(list(axes))} does not count up in whole numbers, so steps are row numbers.")
    return np.arange(1, table.length + 1, dtype=np.int64)


def _across_epochs(steps: Ints, epochs: Ints, curve: Ints) -> Ints | None:
    """Return steps that go on counting, if these begin again when the epoch goes up and at no other time."""
    cuts = np.flatnonzero(steps[curve[1:]] < steps[curve[:-1]])
    before = curve[cuts]
    after = curve[cuts + 1]
    if not len(cuts) or (epochs[after] <= epochs[before]).any():
        return None
    offsets = np.zeros(len(steps), np.int64)
    offsets[after] = steps[before] + (steps[after] == 0)
    return steps + offsets.cumsum()


def _filled(cells: Cells, length: int) -> Floats:
    """Return a value for every row. A row without one, such as a validation row, takes the last one before it."""
    rows, values = cells
    if len(rows) == length:
        return values
    latest = rows.searchsorted(np.arange(length), "right") - 1
    return values[np.maximum(latest, 0)]


def _clocks(columns: Mapping[str, Cells], curve: Ints) -> dict[str, Cells]:
    """Return the columns that tell the time, those with dates first."""

    def is_elapsed_time(name: str) -> bool:
        _, values = columns[name]
        return bool(values[0] < _YEAR_2001)

    return {name: columns[name] for name in sorted(columns, key=is_elapsed_time) if _is_clock(name, columns, curve)}


def _is_clock(name: str, columns: Mapping[str, Cells], curve: Ints) -> bool:
    """Return whether a column tells the time. A `time` that only rises is a clock, and any other a step time."""
    rows, values = columns[name]
    if names.plain(name) not in names.CLOCKS or not np.isfinite(values).all() or not _covers(rows, curve):
        return False
    if values[0] > _YEAR_2001:
        return True
    rises = (values[1:] > values[:-1]).sum()
    falls = (values[1:] < values[:-1]).sum()
    rises_often = rises >= max(_FEWEST_RISES, len(values) / _MOST_ROWS_PER_RISE)
    return bool(rises_often and falls <= rises / _FEWEST_RISES_PER_FALL)


def _times(clock: Cells, length: int) -> Floats:
    """Return the time of each row in seconds."""
    times = _filled(clock, length)
    if times[0] > _YEAR_2001:
        while times[0] > _LATEST_TIME:
            times = times / 1000
        return times
    # Elapsed time starts again after a restart.
    gaps = np.diff(times, prepend=0.0)
    return np.where(gaps < 0, times, gaps).cumsum()
