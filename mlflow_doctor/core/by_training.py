"""Parts the curves of a run in which the step begins again, as it does for each fold or each `Trainer.train()`.

A run whose steps count on through several trainings is parted later, by `analysis.curves.trainings`.
"""

from __future__ import annotations

from collections.abc import Iterable, Mapping, Sequence
from itertools import pairwise

import numpy as np

from mlflow_doctor.core import timeline
from mlflow_doctor.core.curves import Curves
from mlflow_doctor.core.series import Ints, Series

_MOST_EARLIER = 60
"""Only the latest of the earlier trainings are kept, since each is judged again at every check."""


def last_training(
    logged: Sequence[Series], roles: Mapping[str, Sequence[str]] | None = None, measured: Sequence[Series] = ()
) -> Curves:
    """Return the curves of the run's last training, with those before it as their `earlier`."""
    whole = Curves(logged, roles, measured)
    lead = whole.raw_lead
    if lead is None:
        return whole
    starts = timeline.beginnings(lead)
    if not len(starts):
        return whole
    if whole.counts_per_epoch and not _epoch_begins_again(logged, times=len(starts)):
        return whole

    logged_parts = [_parts(series, lead, starts) for series in logged]
    measured_parts = [_measured_parts(series, lead, starts) for series in measured]

    def training(index: int) -> Curves:
        return Curves(_column(logged_parts, index), roles, _column(measured_parts, index))

    last = training(len(starts))
    kept = range(len(starts))[-_MOST_EARLIER:]
    last.earlier = {index + 1: training(index) for index in kept}
    return last


def _column(parts: Iterable[list[Series]], index: int) -> list[Series]:
    return [each[index] for each in parts]


def _epoch_begins_again(logged: Sequence[Series], times: int) -> bool:
    """Return whether a logged epoch goes back as often as the step, which then does not count an epoch's batches."""
    epochs = (series.values for series in logged if series.name.lower() == "epoch")
    return any((values[1:] < values[:-1]).sum() >= times for values in epochs)


def _parts(series: Series, lead: Series, starts: Ints) -> list[Series]:
    """Return the points of a series in each training. `starts` are the positions at which `lead` begins again."""
    if _is_of_the_machine(series):
        return [series] * (len(starts) + 1)
    cuts = _cuts(series, lead, starts)
    return [series[first:end] for first, end in pairwise([0, *cuts, len(series)])]


def _measured_parts(series: Series, lead: Series, starts: Ints) -> list[Series]:
    """Do as `_parts`, but leave out what was measured between two trainings' points, which may be of either."""
    if series.times is None or lead.times is None or _is_of_the_machine(series):
        return _parts(series, lead, starts)
    endings = np.searchsorted(np.maximum.accumulate(series.times), lead.times[starts - 1] + timeline.CLOCK_SLACK)
    firsts = [0, *_cuts(series, lead, starts)]
    return [series[first:end] for first, end in zip(firsts, [*endings, len(series)], strict=True)]


def _is_of_the_machine(series: Series) -> bool:
    """Return whether these are MLflow's system metrics. Memory that leaks from one fold to the next shows in them."""
    return series.name.startswith("system/")


def _cuts(series: Series, lead: Series, starts: Ints) -> Ints:
    """Return the position in a series at which each later training begins."""
    if series is lead:
        return starts
    own = timeline.steps_back(series)
    if len(own) == len(starts) == len(timeline.steps_back(lead)):
        return own
    if series.times is None or lead.times is None:
        return np.zeros_like(starts)  # Nothing tells whose the points are, so the last training has them all.
    began = np.maximum.accumulate(lead.times)[starts] - timeline.CLOCK_SLACK
    return np.searchsorted(np.maximum.accumulate(series.times), began)
