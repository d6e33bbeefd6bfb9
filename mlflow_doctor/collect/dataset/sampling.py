"""Draws from a dataset the same kind of sample as from the rows of a fit, so that one set of measures serves both."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace

import numpy as np

from mlflow_doctor.collect.dataset.columns import Column, Plan
from mlflow_doctor.collect.rows.predictors import find_predictors
from mlflow_doctor.collect.rows.reading import as_numbers
from mlflow_doctor.collect.rows.relatives import MANY_VALUES
from mlflow_doctor.collect.rows.sample import Sample

Draw = Callable[[Sequence[Column], int], list[np.ndarray]]
"""Given columns and a number of rows, returns for about so many rows their hashes, and then each column."""

_MOST_ROWS = 20_000
_MOST_CELLS = 400_000
_MOST_GROUPINGS = 8
_MOST_COMPARED = 40
"""With no more columns than this, the sample has rows enough to find the groups of a large dataset."""


@dataclass(frozen=True)
class _Drawn:
    """A sample, with what only the search for predictors needs."""

    sample: Sample
    ranks: dict[int, np.ndarray]
    """The place of each cell in alphabetical order, for the columns of text."""
    row_hashes: np.ndarray


class DatasetSampler:
    """Samples one dataset. It is read once more for that, or twice if it has very many columns."""

    def __init__(self, plan: Plan, rows: int, draw: Draw) -> None:
        self._plan = plan
        self._rows = rows
        self._draw = draw
        self._features = [column for column in plan.inputs if not column.is_prose]
        self._compared = _columns_to_compare(plan, self._features)
        self._drawn: dict[tuple[Column, ...], _Drawn | None] = {}

    def sample(self) -> Sample | None:
        """Return the rows to compare with those across the split, or None if the dataset holds only prose."""
        drawn = self._of(self._compared)
        if drawn is None:
            return None
        return drawn.sample

    def predictors(self) -> dict[str, float]:
        """Return the inputs that account for much of the label, best first, each with its share."""
        label = self._plan.label
        if label is None or label.is_prose or len(self._plan.inputs) < 2:
            return {}
        columns = self._features
        if set(columns) <= set(self._compared):
            columns = self._compared
        drawn = self._of(columns)
        if drawn is None:
            return {}
        cells = drawn.sample.cells.copy()
        # A file name or a code may give the label away by how it begins.
        for place, ranks in drawn.ranks.items():
            cells[:, place] = ranks
        places = [place for place, column in enumerate(columns) if column in self._plan.inputs]
        # The hash keeps rows apart that differ only in their prose or their label. It predicts nothing.
        cells = np.column_stack([cells[:, places], drawn.row_hashes])
        names = [columns[place].name for place in places]
        sample = replace(drawn.sample, cells=cells, names=[*names, ""])
        return {each.column: each.share for each in find_predictors(sample, label.can_be_classes, _MOST_CELLS)}

    def _of(self, columns: Sequence[Column]) -> _Drawn | None:
        key = tuple(columns)
        if columns and key not in self._drawn:
            self._drawn[key] = self._read(columns)
        return self._drawn.get(key)

    def _read(self, columns: Sequence[Column]) -> _Drawn | None:
        label = self._plan.label
        wanted = list(columns)
        if label is not None and not label.is_prose:
            wanted.append(label)
        arrays = self._draw(wanted, min(_MOST_ROWS, _MOST_CELLS // len(columns)))
        if not arrays or not len(arrays[0]):
            return None
        row_hashes, *values = arrays
        ranks = {}
        for place, texts in enumerate(values):
            if texts.dtype.kind == "O":
                values[place], ranks[place] = _hashes_and_ranks(texts)

        labels = None
        kept = np.ones(len(row_hashes), bool)
        if len(wanted) > len(columns) and np.isfinite(values[-1]).any():
            kept = np.isfinite(values[-1])
            labels = values[-1][kept]
        cells = np.array(values[: len(columns)]).T[kept]
        ranks = {place: each[kept] for place, each in ranks.items() if place < len(columns)}
        names = [repr(column.name) for column in columns]
        sample = Sample(
            rows=max(len(cells), round(self._rows * kept.mean())),
            width=len(self._plan.inputs),
            positions=np.arange(len(cells)),
            cells=cells,
            names=names,
            texts=frozenset(ranks),
            times={names[place]: cells[:, place] for place, column in enumerate(columns) if column.is_date},
            labels=labels,
        )
        return _Drawn(sample, ranks, row_hashes[kept])


def _hashes_and_ranks(texts: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return a column of text as two kinds of numbers. An empty text is a missing cell."""
    distinct, ranks = np.unique(texts, return_inverse=True)
    hashes = np.where(distinct == "", np.nan, as_numbers(distinct))
    return hashes[ranks], ranks


def _columns_to_compare(plan: Plan, features: Sequence[Column]) -> list[Column]:
    """Return the columns that could name a group, such as a customer, and then the first features, all in order."""
    groupings = [column for column in (*plan.inputs, *plan.ids) if _may_name_groups(column)]
    groupings.sort(key=lambda column: -column.distinct)
    chosen = list(dict.fromkeys([*groupings[:_MOST_GROUPINGS], *features]))[:_MOST_COMPARED]
    return [column for column in plan.columns if column in chosen]


def _may_name_groups(column: Column) -> bool:
    return MANY_VALUES <= column.distinct < len(column.sample) and not column.is_prose
