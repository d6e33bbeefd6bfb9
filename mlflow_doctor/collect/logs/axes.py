"""Finds the step and the time of each row, and so turns a table into series."""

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


def to_series(table: Table) -> list[Series]:
    columns = table.numeric()
    if not columns:
        seen = f" Its columns are {listed([*map(repr, table.columns)], 12)}." if table.columns else ""
        raise InputError(f"{table.path} has no {'numbers' if table.length else 'rows of data'}.{seen}")
    axes = {name: columns[name] for name in columns if names.is_axis(name)}
    metrics = {name: cells for name, cells in columns.items() if names.plain(name) not in names.STEPS}
    metrics = dict(_by_split(table, dict(_by_metric_name(table, metrics))))
    curve = _main_rows(metrics, table.length)
    steps = _steps(axes, curve, table)
    clocks = _clocks(columns, curve)
    times = _times(next(iter(clocks.values())), table.length) if clocks else None
    return [
        Series(name, steps[rows], values, None if times is None else times[rows])
        for name, (rows, values) in metrics.items()
        if name not in clocks and name.partition("/")[2] not in clocks
    ]


def _by_metric_name(table: Table, columns: dict[str, Cells]) -> Iterator[tuple[str, Cells]]:
    """Unfolds a long table, such as MLflow and TensorBoard export, which has one `value` column for all metrics."""
    labels = next((rows for name, rows in table.labels.items() if names.plain(name) in names.METRIC_NAMES), None)
    for name, cells in columns.items():
        if names.plain(name) != "value":
            yield name, cells
        elif labels:
            yield from ((label.strip(), _within(cells, np.asarray(rows))) for label, rows in labels.items())
        else:
            yield table.path.stem.rpartition("tag-")[2], cells


def _by_split(table: Table, columns: dict[str, Cells]) -> Iterator[tuple[str, Cells]]:
    """Parts validation rows from training rows where a column such as `phase` is all that tells them apart."""
    held_out = {
        label.strip(): np.asarray(rows)
        for name, labels in table.labels.items()
        if names.plain(name) in names.SPLITS
        for label, rows in labels.items()
        if label.strip().lower() in names.EVAL_SPLITS
    }
    for name, cells in columns.items():
        if held_out and names.EVAL_SPLITS.isdisjoint(words_of(name)) and not names.is_axis(name):
            for label, rows in held_out.items():
                if len((part := _within(cells, rows))[0]):
                    yield f"{label}/{name}", part
                    cells = _within(cells, rows, invert=True)
        if len(cells[0]):
            yield name, cells


def _within(cells: Cells, rows: Ints, invert: bool = False) -> Cells:
    mask = np.isin(cells[0], rows, invert=invert)
    return cells[0][mask], cells[1][mask]


def _main_rows(metrics: Mapping[str, Cells], length: int) -> Ints:
    """The rows of the training loss. An axis has to cover these, though not every row."""
    losses = [rows for name, (rows, _) in metrics.items() if recognise(name, {}).role == "loss"]
    return max(losses or [rows for rows, _ in metrics.values()], key=len, default=np.arange(length))


def _covers(cells: Cells, curve: Ints) -> bool:
    return bool(np.isin(curve, cells[0]).mean() > 0.5)


def _counters(axes: Mapping[str, Cells], kinds: Sequence[str], curve: Ints) -> list[Cells]:
    """The columns of these kinds that count in whole numbers, the one that least often goes back first."""
    usable = []
    for name, (rows, values) in axes.items():
        if names.plain(name) in kinds:
            sane = np.abs(values) < _LARGEST_STEP
            rows, values = rows[sane], values[sane]
            changes = len(curve) == 1 or (values != values[:1]).any()  # a constant `batch` is a batch size
            if changes and (values == np.floor(values)).all() and _covers((rows, values), curve):
                rank = int((values[1:] < values[:-1]).sum()), kinds.index(names.plain(name))
                usable.append((rank, (rows, values)))
    return [cells for _, cells in sorted(usable, key=lambda each: each[0])]


def _steps(axes: Mapping[str, Cells], curve: Ints, table: Table) -> Ints:
    steps = [_filled(cells, table.length).astype(np.int64) for cells in _counters(axes, names.STEPS, curve)[:1]]
    epochs = [_filled(cells, table.length).astype(np.int64) for cells in _counters(axes, names.EPOCHS, curve)[:1]]
    if steps and epochs and (unrolled := _across_epochs(steps[0], epochs[0], curve)) is not None:
        table.notes.append("The step begins again with each epoch, so steps were counted on across epochs.")
        return unrolled
    if steps or epochs:
        return (steps or epochs)[0]
    if axes:
        table.notes.append(f"{listed(list(axes))} does not count up in whole numbers, so steps are row numbers.")
    return np.arange(1, table.length + 1, dtype=np.int64)


def _across_epochs(steps: Ints, epochs: Ints, curve: Ints) -> Ints | None:
    """Steps that go on counting, if these begin again when the epoch goes up and at no other time."""
    cuts = np.flatnonzero(steps[curve[1:]] < steps[curve[:-1]])
    before, after = curve[cuts], curve[cuts + 1]
    if not len(cuts) or (epochs[after] <= epochs[before]).any():
        return None
    offsets = np.zeros(len(steps), np.int64)
    offsets[after] = steps[before] + (steps[after] == 0)
    return steps + offsets.cumsum()


def _filled(cells: Cells, length: int) -> Floats:
    """A value for every row. A row without one, such as a validation row, takes the last one before it."""
    rows, values = cells
    if len(rows) == length:
        return values
    return values[np.maximum(rows.searchsorted(np.arange(length), "right") - 1, 0)]


def _clocks(columns: Mapping[str, Cells], curve: Ints) -> dict[str, Cells]:
    """The columns that tell the time, best first. A `time` that only rises is a clock, and any other a step time."""
    found = {}
    for name in sorted(columns, key=lambda name: columns[name][1][0] < _YEAR_2001):
        values = columns[name][1]
        if names.plain(name) in names.CLOCKS and np.isfinite(values).all() and _covers(columns[name], curve):
            rises, falls = (values[1:] > values[:-1]).sum(), (values[1:] < values[:-1]).sum()
            if values[0] > _YEAR_2001 or (rises >= max(2, len(values) / 3) and falls <= rises / 10):
                found[name] = columns[name]
    return found


def _times(clock: Cells, length: int) -> Floats:
    times = _filled(clock, length)
    if times[0] > _YEAR_2001:
        while times[0] > 100 * _YEAR_2001:  # milliseconds, or finer
            times = times / 1000
        return times
    gaps = np.diff(times, prepend=0.0)
    return np.where(gaps < 0, times, gaps).cumsum()  # elapsed time starts again after a restart
