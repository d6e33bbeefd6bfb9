"""Samples arrays, CPU tensors, lists, frames and sparse matrices, at a cost that does not grow with their length.

None of their libraries is imported to recognise them, and nothing else is touched: an iterator would be used up.
"""

from __future__ import annotations

import decimal
import math
import numbers
import sys
from dataclasses import replace
from typing import Any

import numpy as np

from mlflow_doctor.collect.rows import frames
from mlflow_doctor.collect.rows.sample import Sample, hashed, positions_among
from mlflow_doctor.collect.rows.slices import Slice, slice_of

_MOST_ROWS = 20_000
_MOST_CELLS = 300_000
_MOST_COLUMNS = 192
_COST_OF_TEXT = 5
"""A cell of text takes about as long to read as this many numbers."""
_MOST_SPARSE_ROWS = 4000
_TEXT_BITS = (1 << 52) - 1
"""A float holds this much of a hash exactly."""
_FEWEST_WORDS_OF_PROSE = 6
_LOG_CHANCE_OF_PROSE = -50.0
_NUMBERS = "biuf"


def _is_a(data: object, module: str, name: str) -> bool:
    return isinstance(data, getattr(sys.modules.get(module), name, ()))


def _is_sparse(data: object) -> bool:
    return _is_a(data, "scipy.sparse", "spmatrix") or _is_a(data, "scipy.sparse", "sparray")


def _is_cpu_tensor(data: Any) -> bool:
    if not _is_a(data, "torch", "Tensor"):
        return False
    return bool(data.is_cpu and data.ndim and data.layout == sys.modules["torch"].strided and not data.is_nested)


def length(data: Any) -> int:
    """Return the number of rows, or 0 for what cannot be read."""
    if isinstance(data, list | tuple):
        return len(data)
    if (isinstance(data, np.ndarray) and data.ndim) or _is_sparse(data) or _is_cpu_tensor(data):
        return int(data.shape[0])
    frame = frames.frame_of(data)
    if frame is None:
        return 0
    return frame.rows


def as_slice(data: Any) -> Slice | None:
    """Return where the rows lie in the array or the pandas frame that they were cut from, if they share its memory."""
    if _is_a(data, "pandas", "DataFrame") and data.size:
        first = data.iloc[:, 0]
        if isinstance(first.dtype, np.dtype):
            data = first.to_numpy()
    if not isinstance(data, np.ndarray) or not data.size:
        return None
    return slice_of(data)


def read(data: Any, labels: object = None, header: tuple[object, ...] = ()) -> Sample | None:
    """Return a sample of the rows, or None if they cannot be read.

    With a `header`, a frame that has those columns is read in that order.
    """
    if not length(data):
        return None
    frame = frames.frame_of(data)
    if frame is not None and frame.header:
        sample = _from_frame(frame, header)
    elif _is_sparse(data):
        sample = _from_sparse(data)
    else:
        sample = _from_array(data)
    if sample is None:
        return None
    return replace(sample, labels=read_column(labels, sample))


def read_column(data: Any, beside: Sample) -> np.ndarray | None:
    """Return the one value that each row of the sample has in `data`, or None if it has not just one."""
    values = read_values(data, beside)
    if values is None or values.shape[1] != 1:
        return None
    return values[:, 0]


def read_values(data: Any, beside: Sample) -> np.ndarray | None:
    """Return the labels or the predictions of the sample's rows, as a table."""
    if length(data) != beside.rows or _is_sparse(data):
        return None
    taken = _take(data, beside.positions)
    if taken is None:
        return None
    return as_numbers(taken.reshape(len(beside), -1))


def _take(data: Any, positions: np.ndarray) -> np.ndarray | None:
    if isinstance(data, np.ndarray):
        return np.asarray(data[positions])
    if _is_cpu_tensor(data):
        return np.asarray(data.detach()[positions.tolist()].numpy())
    frame = frames.frame_of(data)
    if frame is not None:
        return frame.take(positions)
    chosen = [data[position] for position in positions]
    if isinstance(chosen[0], str | numbers.Number | np.generic):
        return np.fromiter(chosen, object, len(chosen))
    if isinstance(chosen[0], list | tuple | np.ndarray) and len(set(map(length, chosen))) == 1:
        return np.array(chosen, object if isinstance(chosen[0], list | tuple) else None)
    return None


def as_numbers(values: np.ndarray) -> np.ndarray:
    """Return the cells as floats, with a hash for each text."""
    if values.dtype.kind in _NUMBERS:
        return values.astype(np.float64)
    if values.dtype.kind in "mM":
        return np.where(np.isnat(values), np.nan, values.astype(f"{values.dtype.kind}8[us]").astype(np.float64))
    cells = values.ravel().tolist()
    return np.fromiter(map(_as_number, cells), np.float64, len(cells)).reshape(values.shape)


def _as_number(cell: object) -> float:
    if isinstance(cell, str | bytes):
        return hash(cell) & _TEXT_BITS
    if isinstance(cell, numbers.Real | np.bool_ | decimal.Decimal):
        return float(cell)
    return math.nan


def _has_text(values: np.ndarray) -> bool:
    return values.dtype.kind in "OSU" and any(isinstance(cell, str | bytes) for cell in values.tolist())


def _chosen_columns(width: int) -> list[int]:
    """Return all the columns, or else three blocks of them. Neighbours stay together, for the sake of windows."""
    if width <= _MOST_COLUMNS:
        return list(range(width))
    block = _MOST_COLUMNS // 3
    starts = (0, (width - block) // 2, width - block)
    return [start + offset for start in starts for offset in range(block)]


def _positions(rows: int, cost_of_row: int) -> np.ndarray:
    return positions_among(rows, min(_MOST_ROWS, _MOST_CELLS // max(1, cost_of_row)))


def _from_frame(frame: frames.Frame, header: tuple[object, ...]) -> Sample | None:
    own_header = frame.header
    order = list(range(len(own_header)))
    places = {name: place for place, name in enumerate(own_header)}
    if header and len(places) == len(own_header) and all(name in places for name in header):
        order = [places[name] for name in header]
    chosen = [order[column] for column in _chosen_columns(len(order))]
    texts = frame.count_texts(chosen)
    positions = _positions(frame.rows, len(chosen) - texts + _COST_OF_TEXT * texts)
    columns = frame.take_columns(chosen, positions)
    names = [repr(str(own_header[column])) for column in chosen]
    sample = _from_columns(columns, names, positions, rows=frame.rows, width=len(order))
    times = {name: as_numbers(values) for name, values in zip(names, columns, strict=True) if values.dtype.kind == "M"}
    dates = frame.dates_of_index(positions)
    if dates is not None:
        times["the index"] = as_numbers(dates)
    return replace(sample, header=own_header, times=times)


def _from_array(data: Any) -> Sample | None:
    first = _take(data, np.zeros(1, int))
    if first is None or not first.size:
        return None
    chosen = _chosen_columns(first.size)
    cost = len(chosen)
    if first.dtype.kind not in _NUMBERS:
        cost *= _COST_OF_TEXT
    # A wide row is copied whole before its columns are chosen.
    positions = _positions(length(data), max(cost, first.size // _COST_OF_TEXT))
    taken = _take(data, positions)
    if taken is None or not len(positions):
        return None
    table = taken.reshape(len(positions), -1)
    columns = [table[:, column] for column in chosen]
    names = [f"column {column}" for column in chosen]
    return _from_columns(columns, names, positions, rows=length(data), width=first.size)


def _from_columns(columns: list[np.ndarray], names: list[str], positions: np.ndarray, rows: int, width: int) -> Sample:
    texts = frozenset(place for place, values in enumerate(columns) if _has_text(values))
    cells = np.array([as_numbers(values) for values in columns]).T
    log_chances = None
    if texts and len(columns) == 1:
        is_prose = [isinstance(cell, str) and cell.count(" ") + 1 >= _FEWEST_WORDS_OF_PROSE for cell in columns[0]]
        log_chances = np.where(is_prose, _LOG_CHANCE_OF_PROSE, 0.0)
    return Sample(rows, width, positions, cells, names, texts=texts, log_chances=log_chances)


def _from_sparse(matrix: Any) -> Sample | None:
    """Return each row as one hash. A format that cannot be indexed by row is read only if it is small."""
    if matrix.ndim != 2 or not matrix.nnz or (matrix.format != "csr" and matrix.nnz > _MOST_CELLS):
        return None
    rows, width = matrix.shape
    most = min(_MOST_SPARSE_ROWS, max(1, _MOST_CELLS * rows // matrix.nnz))
    positions = positions_among(rows, most)
    taken = matrix.tocsr()[positions].tocoo()
    entries = hashed(taken.data.astype(np.float64)) * (hashed(taken.col.astype(np.float64)) | np.uint64(1))
    hashes = np.zeros(len(positions), np.uint64)
    np.add.at(hashes, taken.row, entries)
    _, column_of_entry, filled = np.unique(taken.col, return_inverse=True, return_counts=True)
    log_chances = np.bincount(taken.row, np.log(filled[column_of_entry] / len(positions)), len(positions))
    cells = (hashes & np.uint64(_TEXT_BITS)).astype(np.float64)[:, None]
    return Sample(rows, width, positions, cells, ["the row"], texts=frozenset({0}), log_chances=log_chances)
