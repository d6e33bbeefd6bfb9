"""A stream is the lines of one print statement, whichever of its fields each of them has."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np

from mlflow_doctor.collect.logs.console.columns import Columns, Selection
from mlflow_doctor.collect.logs.console.lines import RANK, TOTAL, UNNAMED, Layout, counter_name
from mlflow_doctor.collect.logs.console.scanning import Rows
from mlflow_doctor.core.roles import recognise
from mlflow_doctor.core.series import Floats

_MOST_STREAMS, _MOST_LAYOUTS, _MOST_COLUMNS = 40, 200, 200
_FEWEST_EVALUATIONS = 2
"""One short pass may be anything, such as a second training on less data."""
_LONGEST_EVALUATION = 0.5
"""As a share of a pass of training, whose own length may vary a little."""


@dataclass(frozen=True, eq=False)
class Stream:
    layout: Layout
    """The commonest of its layouts."""
    order: Floats
    """The place of each row among all lines and redraws of the file."""
    lines: Floats
    columns: Columns
    stride: int = 1

    def __len__(self) -> int:
        return len(self.order)

    def __getitem__(self, rows: Selection) -> Stream:
        return replace(self, order=self.order[rows], lines=self.lines[rows], columns=self.columns.take(rows))

    @cached_property
    def roles(self) -> dict[str, str | None]:
        """Of each field that is not a counter."""
        return {name: recognise(name, {}).role for name in self.columns if name[0] != "#"}


def streams_of(rows: Mapping[Layout, Rows]) -> list[Stream]:
    """The longest first."""
    parts = [_stream(layout, each) for layout, each in rows.items() if layout.kind == "fields"]
    parts = sorted([*parts, *_under_headers(rows)], key=lambda part: (not any(part.roles.values()), -len(part)))
    groups: list[list[Stream]] = []
    for part in parts[:_MOST_LAYOUTS]:
        if group := next((group for group in groups if _belongs(part, group[0])), None):
            group.append(part)
        else:
            groups.append([part])
    joined = (_of_first_rank(_joined(group)) for group in groups if sum(map(len, group)) > 1)
    found = [part for stream in joined for part in _apart_from_evaluations(stream)]
    return sorted(found[:_MOST_STREAMS], key=len, reverse=True)


def _stream(layout: Layout, rows: Rows) -> Stream:
    order, lines, *values = rows.whole().T
    columns = Columns(len(order), dict(zip(layout.names, values, strict=True)))
    return Stream(layout, order, lines, columns, rows.stride)


def _under_headers(rows: Mapping[Layout, Rows]) -> Iterator[Stream]:
    """A row of bare numbers takes its names from the nearest header above it."""
    headers = [layout for layout in rows if layout.kind == "header"]
    if not headers:
        return
    places = np.concatenate([rows[header].whole()[:, 0] for header in headers])
    owners = np.repeat(np.arange(len(headers)), [rows[header].kept for header in headers])[places.argsort()]
    places.sort()
    for layout in (layout for layout in rows if layout.kind == "row"):
        stream, (width, _, label) = _stream(layout, rows[layout]), layout.label.partition(" ")
        above = np.append(owners, -1)[places.searchsorted(stream.order) - 1]
        for owner in np.unique(above[above >= 0]):
            cells = headers[owner].names
            cells = cells if len(cells) == int(width) else tuple(" ".join(cells).split())
            if len(cells) == int(width):
                part = stream[above == owner]
                names = {position: _column_name(cells[int(position)]) for position in part.columns}
                yield replace(part, layout=layout._replace(label=label), columns=part.columns.renamed(names))


def _column_name(cell: str) -> str:
    name = (cell if "(" in cell else cell.rstrip(")")).lstrip("#") or "number"
    return counter_name(name, True) or name


def _belongs(part: Stream, first: Stream) -> bool:
    """A field may come and go, as Keras's `val_loss` does, and Megatron's loss once it is NaN."""
    counters = [{name for name in each.columns if name[0] == "#"} - {RANK, TOTAL} for each in (part, first)]
    if counters[0] != counters[1] or part.layout[2:] != first.layout[2:]:
        return False
    if part.layout.redraw == "step" and f"{UNNAMED}0" in counters[0] and not (part.roles and first.roles):
        return not part.roles and not first.roles
    shared, fewer = len(part.roles.keys() & first.roles.keys()), min(len(part.roles), len(first.roles))
    return 2 * shared > fewer or not (part.roles or first.roles)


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
    )


def _apart_from_evaluations(stream: Stream) -> list[Stream]:
    """A loop may print its evaluations in the same words. They are shorter passes, each between two of training."""
    totals = stream.columns.get(TOTAL)
    if totals is None or stream.layout.label or not any(stream.roles.values()):
        return [stream]
    is_short = (totals > 0) & (totals <= _LONGEST_EVALUATION * totals.max())
    counters = (stream.columns[name] for name in stream.columns if name.startswith(UNNAMED))
    follows_itself = any((np.diff(values) < 0)[is_short[1:] & is_short[:-1]].any() for values in counters)
    passes = (is_short[1:] > is_short[:-1]).sum()
    if follows_itself or not _FEWEST_EVALUATIONS <= passes < is_short.sum() or np.ptp(totals[is_short]):
        return [stream]
    short = stream[is_short]
    names = {name: name for name in short.columns} | {field: f"val/{field}" for field in short.roles}
    columns = short.columns.renamed(names)
    return [stream[~is_short], replace(short, layout=short.layout._replace(label="val"), columns=columns)]


def _of_first_rank(stream: Stream) -> Stream:
    if RANK not in stream.columns:
        return stream
    row_ranks = stream.columns[RANK]
    ranks, counts = np.unique(row_ranks, return_counts=True)
    usual = ranks[2 * counts >= counts.max()]
    # In a pipeline only the last stage has the loss, and the others print a constant in its place.
    losses = [name for name, role in stream.roles.items() if role == "loss"][:1]
    varied = (rank for rank in usual for loss in losses if np.ptp(stream.columns[loss][row_ranks == rank]) != 0)
    first = next(varied, usual[0])
    columns = stream.columns.renamed({name: name for name in stream.columns if name != RANK})
    return replace(stream, columns=columns)[row_ranks == first]
