"""A stream is the lines of one print statement, whichever of its fields each of them has."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace
from functools import cached_property
from typing import NamedTuple

import numpy as np

from mlflow_doctor.collect.logs.console.columns import ABSENT, Columns, Selection
from mlflow_doctor.collect.logs.console.lines import (
    RANK,
    SPLITS,
    STEP,
    TOTAL,
    UNNAMED,
    Layout,
    counter_name,
    is_counter,
)
from mlflow_doctor.collect.logs.console.scanning import Rows
from mlflow_doctor.core.roles import recognise, words_of
from mlflow_doctor.core.series import Floats, median

_MOST_STREAMS = 40
_MOST_LAYOUTS = 200
_MOST_COLUMNS = 200
_NO_HEADER = -1
_FEWEST_EVALUATIONS = 2
"""One short pass may be anything, such as a second training on less data."""
_LONGEST_EVALUATION = 0.5
"""As a share of a pass of training, whose own length may vary a little."""
_LAST_ROWS = 20
_FAR_ABOVE = 3
"""Ranks train one model, so the medians of their last losses do not differ by this factor."""


class _Trouble(NamedTuple):
    """How badly a curve has gone on one rank. The worst sorts last."""

    not_finite: int
    last_level: float


@dataclass(frozen=True, eq=False)
class Stream:
    """The numbers that one print statement printed, with a row for each of its lines."""

    layout: Layout
    """The commonest of its layouts."""
    order: Floats
    """The place of each row among all lines and redraws of the file."""
    lines: Floats
    columns: Columns
    stride: int = 1
    has_lost_outliers: bool = False
    """Whether thinning has dropped lines that stood out from those around them."""
    odd_rank: int | None = None
    """The rank that these rows are of, if it was chosen because it did far worse than the first."""

    def __len__(self) -> int:
        return len(self.order)

    def __getitem__(self, rows: Selection) -> Stream:
        return replace(self, order=self.order[rows], lines=self.lines[rows], columns=self.columns.take(rows))

    @cached_property
    def roles(self) -> dict[str, str | None]:
        """The role of each field that is not a counter."""
        return {name: recognise(name, {}).role for name in self.columns if not is_counter(name)}

    @property
    def has_roles(self) -> bool:
        """Whether any field's name says what it is."""
        return any(self.roles.values())

    def fields_with_role(self, role: str | None) -> list[str]:
        return [name for name, its_role in self.roles.items() if its_role == role]


def streams_of(rows: Mapping[Layout, Rows]) -> tuple[list[Stream], int]:
    """Return the streams of a file, the longest first, and how many lines with a loss were too varied to keep."""
    parts = [_stream(layout, each) for layout, each in rows.items() if layout.kind == "fields"]
    parts.extend(_under_headers(rows))
    parts.sort(key=lambda part: (not part.has_roles, -len(part)))
    found: list[Stream] = []
    for group in _grouped(parts[:_MOST_LAYOUTS]):
        if sum(map(len, group)) > 1:
            stream = _of_one_rank(_joined(group))
            found.extend(_apart_from_evaluations(stream))
    # A script that names its validation in the fields goes back to training with no title.
    if not any(each.fields_with_role("eval_loss") or each.fields_with_role("eval_score") for each in found):
        found = [part for stream in found for part in _apart_by_titles(stream, rows)]
    dropped = [*parts[_MOST_LAYOUTS:], *found[_MOST_STREAMS:]]
    lines_dropped = sum(len(each) for each in dropped if each.fields_with_role("loss"))
    return sorted(found[:_MOST_STREAMS], key=len, reverse=True), lines_dropped


def _stream(layout: Layout, rows: Rows) -> Stream:
    order, lines, *values = rows.whole().T
    columns = Columns(len(order), dict(zip(layout.names, values, strict=True)))
    return Stream(
        layout=layout,
        order=order,
        lines=lines,
        columns=columns,
        stride=rows.stride,
        has_lost_outliers=bool(rows.lost_outliers),
    )


def _under_headers(rows: Mapping[Layout, Rows]) -> Iterator[Stream]:
    """Yield the rows of bare numbers, each with the names of the nearest header above it."""
    headers = [layout for layout in rows if layout.kind == "header"]
    if not headers:
        return
    places = np.concatenate([rows[header].whole()[:, 0] for header in headers])
    counts = [rows[header].kept for header in headers]
    owners = np.repeat(np.arange(len(headers)), counts)[places.argsort()]
    places.sort()
    for layout, its_rows in rows.items():
        if layout.kind != "row":
            continue
        stream = _stream(layout, its_rows)
        width, _, label = layout.label.partition(" ")
        above = np.append(owners, _NO_HEADER)[places.searchsorted(stream.order) - 1]
        for owner in np.unique(above[above != _NO_HEADER]):
            cells = _cells_of(headers[owner], int(width))
            if cells is None:
                continue
            part = stream[above == owner]
            names = {position: _column_name(cells[int(position)]) for position in part.columns}
            yield replace(part, layout=layout._replace(label=label), columns=part.columns.renamed(names))


def _cells_of(header: Layout, width: int) -> tuple[str, ...] | None:
    """Return a header's cells, or else its words, if they are as many as the cells of a row."""
    if len(header.names) == width:
        return header.names
    words = tuple(" ".join(header.names).split())
    if len(words) == width:
        return words
    return None


def _column_name(cell: str) -> str:
    if "(" not in cell:
        cell = cell.rstrip(")")
    name = cell.lstrip("#") or "number"
    return counter_name(name, is_whole=True) or name


def _grouped(parts: list[Stream]) -> list[list[Stream]]:
    """Group the parts that one print statement made."""
    groups: list[list[Stream]] = []
    for part in parts:
        for group in groups:
            if _belongs(part, group[0]):
                group.append(part)
                break
        else:
            groups.append([part])
    return groups


def _belongs(part: Stream, first: Stream) -> bool:
    """Return whether two parts come from one print statement.

    A field may come and go, as Keras's `val_loss` does, and Megatron's loss once it is NaN.
    """
    counters = _counters_of(part)
    is_drawn_alike = part.layout.redraw == first.layout.redraw and part.layout.label == first.layout.label
    if counters != _counters_of(first) or not is_drawn_alike:
        return False
    if not part.roles and not first.roles:
        return True
    shared = len(part.roles.keys() & first.roles.keys())
    fewer = min(len(part.roles), len(first.roles))
    return 2 * shared > fewer


def _counters_of(stream: Stream) -> set[str]:
    return set(filter(is_counter, stream.columns)) - {RANK, TOTAL}


def _joined(parts: list[Stream]) -> Stream:
    if len(parts) == 1:
        return parts[0]
    names = list(dict.fromkeys(name for part in parts for name in part.columns))[:_MOST_COLUMNS]
    order = np.concatenate([part.order for part in parts])
    lines = np.concatenate([part.lines for part in parts])
    as_in_file = order.argsort()
    return Stream(
        layout=parts[0].layout,
        order=order[as_in_file],
        lines=lines[as_in_file],
        columns=Columns.merged([part.columns for part in parts], names, as_in_file),
        stride=max(part.stride for part in parts),
        has_lost_outliers=any(part.has_lost_outliers for part in parts),
    )


def _apart_from_evaluations(stream: Stream) -> list[Stream]:
    """Split a stream in two, if a loop prints its evaluations in the same words as its training.

    Evaluations are shorter passes, each between two of training.
    """
    totals = stream.columns.get(TOTAL)
    if totals is None or stream.layout.label or not stream.has_roles:
        return [stream]
    is_short = (totals > 0) & (totals <= _LONGEST_EVALUATION * totals.max())
    stays_short = is_short[1:] & is_short[:-1]
    counters = (stream.columns[name] for name in stream.columns if name.startswith(UNNAMED))
    follows_itself = any((np.diff(values) < 0)[stays_short].any() for values in counters)
    passes = (is_short[1:] > is_short[:-1]).sum()
    if follows_itself or not _FEWEST_EVALUATIONS <= passes < is_short.sum():
        return [stream]
    differ_in_length = np.ptp(totals[is_short]) != 0
    if differ_in_length:
        return [stream]
    return [stream[~is_short], _as_validation(stream[is_short])]


def _apart_by_titles(stream: Stream, rows: Mapping[Layout, Rows]) -> list[Stream]:
    """Split a stream in two, if its lines stand under titles such as `Training` and `Validation` in turn."""
    places = {layout.label: each.whole()[:, 0] for layout, each in rows.items() if layout.kind == "title"}
    if len(places) < 2 or min(map(len, places.values())) < _FEWEST_EVALUATIONS or not stream.has_roles:
        return [stream]
    steps = (stream.columns[name] for name in stream.columns if name.startswith(STEP))
    counts_on = any((np.diff(values) > 0).all() for values in steps)
    last_titles = {split: np.append(-1, each)[each.searchsorted(stream.order)] for split, each in places.items()}
    is_validation = last_titles["val"] > last_titles["train"]
    has_curve = stream.fields_with_role("loss") or stream.fields_with_role("train_score")
    names_its_split = any(not SPLITS.isdisjoint(words_of(name)) for name in stream.roles)
    if counts_on or names_its_split or not has_curve or is_validation.all() or not is_validation.any():
        return [stream]
    return [stream[~is_validation], _as_validation(stream[is_validation])]


def _as_validation(stream: Stream) -> Stream:
    names = {name: name for name in stream.columns}
    names |= {field: f"val/{field}" for field in stream.roles}
    return replace(stream, layout=stream.layout._replace(label="val"), columns=stream.columns.renamed(names))


def _of_one_rank(stream: Stream) -> Stream:
    """Return the rows of one rank, without the column of ranks. It is the first, unless another did far worse."""
    if RANK not in stream.columns:
        return stream
    row_ranks = stream.columns[RANK]
    rank = _first_rank(stream, row_ranks)
    odd_rank = _worst_rank(stream, row_ranks, rank)
    if odd_rank is not None:
        rank = odd_rank
    columns = stream.columns.renamed({name: name for name in stream.columns if name != RANK})
    return replace(stream, columns=columns, odd_rank=odd_rank)[row_ranks == rank]


def _worst_rank(stream: Stream, row_ranks: Floats, first: float) -> int | None:
    """Return a rank whose loss or gradient is more often not finite than the first rank's, or ends far above it."""
    ranks, counts = np.unique(row_ranks[row_ranks != ABSENT], return_counts=True)
    ranks = ranks[2 * counts >= counts.max(initial=0)]
    for role in ("loss", "eval_loss", "grad_norm"):
        for field in stream.fields_with_role(role)[:1]:
            values = stream.columns[field]
            ours = _trouble(values[row_ranks == first])
            troubles = {int(rank): _trouble(values[row_ranks == rank]) for rank in ranks}
            worst = max(troubles, key=troubles.__getitem__, default=None)
            if worst is None:
                continue
            is_far_above = role == "loss" and troubles[worst].last_level > _FAR_ABOVE * ours.last_level > 0
            if troubles[worst].not_finite > ours.not_finite or is_far_above:
                return worst
    return None


def _trouble(values: Floats) -> _Trouble:
    values = values[values != ABSENT]
    finite = values[np.isfinite(values)]
    return _Trouble(not_finite=len(values) - len(finite), last_level=median(finite[-_LAST_ROWS:]))


def _first_rank(stream: Stream, row_ranks: Floats) -> float:
    """Return the lowest of the ranks that print often, and preferably one whose loss varies.

    In a pipeline only the last stage has the loss, and the others print a constant in its place.
    """
    ranks, counts = np.unique(row_ranks, return_counts=True)
    usual = ranks[2 * counts >= counts.max()]
    losses = stream.fields_with_role("loss")
    if losses:
        loss = stream.columns[losses[0]]
        for rank in usual:
            if np.ptp(loss[row_ranks == rank]) != 0:
                return float(rank)
    return float(usual[0])
