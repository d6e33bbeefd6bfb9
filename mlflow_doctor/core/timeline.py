"""Puts points, as they arrived, on one axis of steps that never go back."""

import math
from collections.abc import Iterable
from dataclasses import replace
from itertools import pairwise

import numpy as np

from mlflow_doctor.core.series import Floats, Ints, Series, median, noise

# Fewer points than this after a step back are strays, such as a closing test pass logged without a step.
_SHORTEST_RESTART = 3
# MLflow keeps times in milliseconds, so two events this close may have happened in either order.
CLOCK_SLACK = 0.002
# This many steps back decide what all of them mean.
_MOST_VOTES = 20
# An epoch is seldom evaluated this many times on its way.
_EVALUATIONS_OF_A_RUN = 3
# A level is read from so few points, since a quick learner leaves its first loss within a few steps.
_EDGE_POINTS = 3
# A change of less than this many standard errors, by the noise of this many points, is no jump.
_JUMP_SIGMAS = 3
_NOISE_POINTS = 30
# Nor is one of less than this share of the level. A running mean is calm at its end, and noisy when it begins again.
_LEAST_JUMP = 0.1


def has_no_steps(series: Series) -> bool:
    """Return whether a series was logged without steps. MLflow then gives step 0 to every point."""
    return len(series) > 1 and not series.steps[-1] and not series.steps.any()


def steps_back(series: Series) -> Ints:
    """Return the positions at which the step is lower than the one before."""
    return np.flatnonzero(series.steps[1:] < series.steps[:-1]) + 1


def beginnings(loss: Series) -> Ints:
    """Return the positions at which the step goes back to its start, and not only to a checkpoint."""
    steps = loss.steps
    cuts = steps_back(loss)
    if not len(cuts) or _was_logged_by_threads(loss):
        return cuts[:0]
    cuts = cuts[np.diff(cuts, append=len(loss)) >= _SHORTEST_RESTART]
    is_stray = steps[cuts + 1] > steps[cuts - 1]
    # A count from 1 that is logged less often than before begins at its new interval.
    is_first_interval = (steps[cuts] == steps[cuts + 1] - steps[cuts]) & (steps[0] > 0)
    return cuts[((steps[cuts] <= steps[0]) | is_first_interval) & ~is_stray]


def _was_logged_by_threads(series: Series) -> bool:
    """Return whether a series whose steps go back has no step twice."""
    return len(np.unique(series.steps)) == len(series)


def counts_per_epoch(curve: Series, evaluations: Iterable[Series] = ()) -> bool:
    """Return whether the step begins again with each epoch, as `step=batch_index` does, rather than with each run.

    A new run goes back to the level of an untrained model. A new epoch goes on where the last one ended. A model that
    has learned nothing does both. That was a whole run if it had several `evaluations`, and the next stretch learns.
    """
    cuts = steps_back(curve)
    if not len(cuts) or (curve.steps[cuts] > curve.steps[0]).any():
        return False
    was_evaluated = any(_points_during(series, curve[: cuts[0]]) >= _EVALUATIONS_OF_A_RUN for series in evaluations)
    stretches = np.split(curve.values, cuts[: _MOST_VOTES + 1])[: _MOST_VOTES + 1]
    votes = [_goes_on(before, after, stretches[0], was_evaluated) for before, after in pairwise(stretches)]
    return votes.count(True) >= votes.count(False)


def _points_during(series: Series, stretch: Series) -> int:
    if series.times is None or stretch.times is None:
        return 0
    return int(((stretch.times[0] < series.times) & (series.times < stretch.times[-1])).sum())


def _goes_on(before: Floats, after: Floats, first: Floats, was_evaluated: bool) -> bool | None:
    """Return whether a stretch begins where the one before it ended, not where the first began. None if both hold."""
    width = max(1, min(len(first) // 10, len(after), _EDGE_POINTS))
    if not np.isfinite([*first[:width], *before[-_NOISE_POINTS:], *after[:width]]).all():
        return False
    start = median(first[:width])
    end = median(before[-width:])
    again = median(after[:width])
    scatter = _JUMP_SIGMAS * noise(before[-_NOISE_POINTS:]) / math.sqrt(width)
    gap = abs(again - end)
    allowed = max(abs(again - start) / 2, scatter)
    if not was_evaluated:
        return gap <= max(allowed, _LEAST_JUMP * abs(end))
    if gap > allowed:
        return False
    clear_change = max(scatter, _LEAST_JUMP * abs(end))
    had_learned = abs(end - start) > clear_change
    if had_learned:
        return True
    learns_now = abs(median(after[-width:]) - start) > 2 * clear_change
    if learns_now:
        return False
    return None


def in_order(series: Series, per_epoch: bool) -> Series:
    """Return the series with steps that never decrease. After a restart, the newer points replace the older."""
    if has_no_steps(series):
        return replace(series, steps=np.arange(len(series), dtype=np.int64))
    if (series.steps[1:] > series.steps[:-1]).all():
        return series
    cuts = steps_back(series)
    if len(cuts) and per_epoch:
        offsets = np.zeros(len(series), np.int64)
        offsets[cuts] = series.steps[cuts - 1] - series.steps[cuts] + 1
        series = replace(series, steps=series.steps + offsets.cumsum())
    elif len(cuts) and _was_logged_by_threads(series):
        series = series[np.argsort(series.steps, kind="stable")]
    elif len(cuts):
        series = without_superseded(series)
    repeated = (series.steps[1:] == series.steps[:-1]) & (series.values[1:] == series.values[:-1])
    if repeated.any():
        return series[np.concatenate(([True], ~repeated))]
    return series


def without_superseded(series: Series) -> Series:
    """Return the series without strays, and without the points whose steps were logged again after a restart."""
    cuts = steps_back(series)
    lengths = np.diff(cuts, prepend=0, append=len(series))
    if lengths.max() < _SHORTEST_RESTART:
        return series[np.argsort(series.steps, kind="stable")]
    stretch = np.repeat(np.arange(len(lengths)), lengths)
    # A stray may be followed at once by the old count going on, so it is told by its neighbours too.
    stray = lengths[stretch] < _SHORTEST_RESTART
    inner = cuts[cuts < len(series) - 1]
    stray[inner] |= series.steps[inner + 1] > series.steps[inner - 1]
    series = series[~stray]
    cuts = steps_back(series)
    lowest_later_start = np.full(len(series), np.iinfo(np.int64).max)
    lowest_later_start[cuts - 1] = series.steps[cuts]
    return series[series.steps < np.minimum.accumulate(lowest_later_start[::-1])[::-1]]


def describe_restarts(loss: Series, per_epoch: bool) -> str | None:
    """Return what `in_order` did to the loss, for the report's notes."""
    if has_no_steps(loss):
        return f"{loss.name} was logged without a step, so the steps here count its points, from 0."
    cuts = steps_back(loss)
    if not len(cuts):
        return None
    if per_epoch:
        return f"The step of {loss.name} begins again while the loss goes on, as with each epoch, so steps count on."
    kept = in_order(loss, per_epoch)
    if len(kept) > len(loss) - _SHORTEST_RESTART:
        return None
    new_runs = int((loss.steps[cuts] <= loss.steps[0]).sum())
    if new_runs:
        return f"The step of {loss.name} begins again, so this looks like {new_runs + 1} runs. The last was judged."
    return (
        f"Training restarted from step {loss.steps[cuts[-1]]}. Points that were logged again replace the earlier ones."
    )


def agrees_on_steps(series: Series, loss: Series) -> bool:
    """Return whether each point's step lies between those of the losses that were logged just before and after it.

    That is so if both count optimizer steps, from 0 or from 1. It is not if the loss counts epochs, or goes on from a
    checkpoint. Without times, nothing speaks against it.
    """
    if series.times is None or loss.times is None:
        return True
    logged_at = np.maximum.accumulate(loss.times)
    bounds = np.concatenate(([-np.inf], loss.steps, [np.inf]))
    before = bounds[np.searchsorted(logged_at, series.times - CLOCK_SLACK)]
    after = bounds[np.searchsorted(logged_at, series.times + CLOCK_SLACK) + 1]
    return bool(((before - 1 <= series.steps) & (series.steps <= after + 1)).all())


def on_steps_of(series: Series, loss: Series) -> Series:
    """Return a series that has times but no steps of the user's, with each point at the step of the next loss."""
    if series.times is None or loss.times is None or len(loss) < 2 or loss.times[0] == loss.times[-1]:
        return series
    following = np.searchsorted(np.maximum.accumulate(loss.times), np.maximum.accumulate(series.times))
    return replace(series, steps=loss.steps[np.minimum(following, len(loss) - 1)])
