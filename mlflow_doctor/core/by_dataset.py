"""Parts a metric that was logged under one name for several datasets into a series for each.

That is what MLflow 3's `log_metric(..., dataset=)` does. `loss` on a dataset whose name or context says validation is
judged as `val/loss`. A SQL store forgets the dataset of a point, so a scan parts them only in a run that was watched
live.
"""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace

import numpy as np
from numpy.typing import NDArray

from mlflow_doctor.core.evidence.data import DatasetPoints, LoggedDatasets
from mlflow_doctor.core.evidence.store import EvidenceStore
from mlflow_doctor.core.roles import is_of_validation, words_of
from mlflow_doctor.core.series import Floats, Ints, Series

_FEWEST_POINTS = 3
"""A metric with fewer holds closing scores, which keep their name."""


def split_by_dataset(logged: Iterable[Series], evidence: EvidenceStore) -> list[Series]:
    """Return the series, with the points of other datasets than the training set as series such as `val/loss`."""
    records = evidence.all(DatasetPoints)
    found: list[Series] = []
    for series in logged:
        own = [each for each in records if each.metric == series.name]
        if own and len(series) >= _FEWEST_POINTS:
            found += _parts(series, own, evidence.get(LoggedDatasets))
        else:
            found.append(series)
    return found


def _parts(series: Series, records: Sequence[DatasetPoints], datasets: LoggedDatasets | None) -> Iterator[Series]:
    by_digest: dict[str, list[DatasetPoints]] = {}
    for record in records:  # Each attempt of a resumed run has its own.
        by_digest.setdefault(record.digest, []).append(record)
    rest = np.ones(len(series), bool)
    names = {series.name}
    for digest, own in reversed(by_digest.items()):
        split = _context_of(digest, datasets) or own[0].dataset
        is_own = rest & _among(series, own)
        others = rest & ~is_own
        if is_of_validation(split) and not is_of_validation(series.name):
            name = f"{_held_out_word(split)}/{series.name}"
        elif _run_side_by_side(series.steps[is_own], series.steps[others]) and not _is_of_training(split):
            name = f"{series.name} on {own[0].dataset}"
        else:
            continue
        if name in names:
            name += f" {digest}"
        names.add(name)
        rest = others
        yield replace(series[is_own], name=name)
    yield series[rest]


def _context_of(digest: str, datasets: LoggedDatasets | None) -> str:
    """Return the context under which `log_input` was given this dataset, if that names a split."""
    if datasets is None:
        return ""
    contexts = (context for context, described in datasets.by_context.items() if digest in described)
    return next((each for each in contexts if is_of_validation(each) or _is_of_training(each)), "")


def _is_of_training(split: str) -> bool:
    return any(word.startswith("train") for word in words_of(split))


def _held_out_word(split: str) -> str:
    if "test" in words_of(split):
        return "test"
    return "val"


def _run_side_by_side(steps: Ints, others: Ints) -> bool:
    """Return whether most of these steps have another point too. The chunks of one stream of data take turns."""
    return bool(2 * np.isin(steps, others).sum() > len(steps))


def _among(series: Series, records: Sequence[DatasetPoints]) -> NDArray[np.bool_]:
    """Return which points of a series are in these records. Of two equal points, a record claims one."""
    steps = np.concatenate([np.array(each.steps, np.int64) for each in records])
    values = np.concatenate([np.array(each.values, np.float64) for each in records])
    keys = _keys(series.steps, series.values)
    is_first = np.zeros(len(series), bool)
    is_first[np.unique(keys, return_index=True)[1]] = True
    claimed, counts = np.unique(_keys(steps, values), return_counts=True)
    return np.isin(keys, claimed[counts > 1]) | (np.isin(keys, claimed) & is_first)


def _keys(steps: Ints, values: Floats) -> NDArray[np.complex128]:
    """Return each point as one number that can be sorted. NaN, which equals nothing, is given a finite stand-in."""
    return steps + 1j * np.nan_to_num(values, nan=np.finfo(np.float64).tiny)
