"""One way to take some rows of a frame or a series, whichever library it is of.

Those of pandas are read directly, since they have an index and names of any type. Narwhals reads the others, such as
those of Polars and Arrow, and imports none of their libraries.
"""

from __future__ import annotations

import sys
from collections.abc import Sequence
from typing import Any, Protocol

import numpy as np


class Frame(Protocol):
    """A frame, or a series, which has no header."""

    rows: int

    @property
    def header(self) -> tuple[object, ...]: ...

    def take(self, positions: np.ndarray) -> np.ndarray:
        """Return these rows as one array."""

    def take_columns(self, columns: Sequence[int], positions: np.ndarray) -> list[np.ndarray]:
        """Return these rows of each of these columns."""

    def count_texts(self, columns: Sequence[int]) -> int:
        """Return how many of these columns become Python's objects, which are slow to read."""

    def dates_of_index(self, positions: np.ndarray) -> np.ndarray | None:
        """Return the dates of these rows, if the frame is indexed by date."""


def frame_of(data: Any) -> Frame | None:
    """Return a frame or a series that is in memory, or None for anything else, such as a query or a stream."""
    pandas = sys.modules.get("pandas")
    if pandas is not None and isinstance(data, pandas.DataFrame | pandas.Series):
        return _PandasFrame(data)
    if not hasattr(type(data), "__arrow_c_stream__"):
        return None
    import narwhals

    wrapped: Any = narwhals.from_native(data, pass_through=True, eager_only=True, allow_series=True)
    if not isinstance(wrapped, narwhals.DataFrame | narwhals.Series):
        return None
    return _OtherFrame(wrapped)


class _PandasFrame:
    def __init__(self, data: Any) -> None:
        self._data = data
        self.rows = len(data)

    @property
    def header(self) -> tuple[object, ...]:
        if self._data.ndim == 1:
            return ()
        return tuple(self._data.columns)

    def take(self, positions: np.ndarray) -> np.ndarray:
        return np.asarray(self._data.iloc[positions])

    def take_columns(self, columns: Sequence[int], positions: np.ndarray) -> list[np.ndarray]:
        return [_plain(self._data.iloc[:, column].array.take(positions)) for column in columns]

    def count_texts(self, columns: Sequence[int]) -> int:
        dtypes = self._data.dtypes.to_numpy()
        return sum(dtypes[column].kind == "O" for column in columns)

    def dates_of_index(self, positions: np.ndarray) -> np.ndarray | None:
        if self._data.index.dtype.kind != "M":
            return None
        return _plain(self._data.index.array.take(positions))


def _plain(values: Any) -> np.ndarray:
    """Return a pandas array as NumPy's. Dates with a time zone would otherwise become objects."""
    if getattr(values.dtype, "tz", None) is not None:
        values = values.tz_convert(None)
    return np.asarray(values)


class _OtherFrame:
    def __init__(self, data: Any) -> None:
        self._data = data
        self.rows = len(data)

    @property
    def header(self) -> tuple[object, ...]:
        if len(self._data.shape) == 1:
            return ()
        return tuple(self._data.columns)

    def take(self, positions: np.ndarray) -> np.ndarray:
        return np.asarray(self._data[positions].to_numpy())

    def take_columns(self, columns: Sequence[int], positions: np.ndarray) -> list[np.ndarray]:
        taken = self._data[:, list(columns)][positions]
        return [np.asarray(series.to_numpy()) for series in taken.iter_columns()]

    def count_texts(self, columns: Sequence[int]) -> int:
        dtypes = self._data[:, list(columns)].schema.dtypes()
        return sum(not (dtype.is_numeric() or dtype.is_temporal()) for dtype in dtypes)

    def dates_of_index(self, positions: np.ndarray) -> np.ndarray | None:
        return None
