"""The fields of a stream, stored so that one which few lines have takes little memory."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from mlflow_doctor.core.series import Floats, Ints

ABSENT = float(np.finfo(np.float64).min)
"""The value of a field in a line that lacks it. NaN would not do, since a log may print that."""

Selection = slice | Ints | NDArray[np.bool_]
"""Some of the rows, none of them twice."""


class _Rare(NamedTuple):
    """A field that most rows lack: the rows that have it, in order, and its values there."""

    rows: Ints
    values: Floats


class Columns(Mapping[str, Floats]):
    """Gives a value for each row by a field's name. A rare field is filled out only while it is being looked at.

    A multi-task run may print one of hundreds of scores on each line, and full columns would take fields times lines.
    """

    def __init__(self, length: int, stored: Mapping[str, Floats | _Rare]) -> None:
        self._length = length
        self._stored = stored

    def __len__(self) -> int:
        return len(self._stored)

    def __iter__(self) -> Iterator[str]:
        return iter(self._stored)

    def __contains__(self, name: object) -> bool:
        return name in self._stored

    def __getitem__(self, name: str) -> Floats:
        column = self._stored[name]
        if not isinstance(column, _Rare):
            return column
        values = np.full(self._length, ABSENT)
        values[column.rows] = column.values
        return values

    @classmethod
    def merged(cls, parts: Sequence[Columns], names: Iterable[str], order: Ints) -> Columns:
        """Return these fields of all the parts. `order` rearranges their rows, counted one part after another."""
        places = np.argsort(order)
        starts = np.cumsum([0, *(part._length for part in parts)])
        stored = {}
        for name in names:
            values = np.full(len(order), ABSENT)
            for part, start in zip(parts, starts, strict=False):
                if name in part:
                    values[places[start : start + part._length]] = part[name]
            stored[name] = _compact(values)
        return cls(len(order), stored)

    def take(self, selection: Selection) -> Columns:
        """Return these rows of each field."""
        if isinstance(selection, slice):
            rows = np.arange(*selection.indices(self._length))
        elif selection.dtype == bool:
            rows = np.flatnonzero(selection)
        else:
            rows = np.asarray(selection, np.int64)
        places = np.argsort(rows, kind="stable")
        ascending = rows[places]
        stored: dict[str, Floats | _Rare] = {}
        for name, column in self._stored.items():
            if isinstance(column, _Rare):
                stored[name] = _take_rare(column, ascending, places)
            else:
                stored[name] = column[selection]
        return Columns(len(rows), stored)

    def renamed(self, new_names: Mapping[str, str]) -> Columns:
        """Return only these fields, under their new names."""
        return Columns(self._length, {new: self._stored[old] for old, new in new_names.items()})

    def reduced(self, length: int, reduce: Callable[[Floats], Floats]) -> Columns:
        """Return what `reduce` makes of each field, which has `length` rows."""
        return Columns(length, {name: _compact(reduce(self[name])) for name in self})


def _compact(values: Floats) -> Floats | _Rare:
    rows = np.flatnonzero(values != ABSENT)
    if 2 * len(rows) >= len(values):
        return values
    return _Rare(rows, values[rows])


def _take_rare(column: _Rare, ascending: Ints, places: Ints) -> _Rare:
    """Return the cells that are in the `ascending` rows. `places` gives each of those rows its new number."""
    if not len(ascending):
        return _Rare(ascending, column.values[:0])
    span = slice(*column.rows.searchsorted([ascending[0], ascending[-1] + 1]))
    positions = ascending.searchsorted(column.rows[span])
    is_taken = ascending[positions] == column.rows[span]
    rows = places[positions[is_taken]]
    order = np.argsort(rows, kind="stable")
    return _Rare(rows[order], column.values[span][is_taken][order])
