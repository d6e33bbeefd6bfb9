"""Whether one run's loss, scores and speed are better or worse than another's, beyond noise.

Two runs cannot show how much seeds differ. So a gap counts only if it is beyond the scatter of the curves, and also
a real share of the result.
"""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import pairwise
from typing import Any

import numpy as np

from mlflow_doctor.analysis.compare.differences import may_differ_in_speed
from mlflow_doctor.analysis.compare.profile import RunProfile
from mlflow_doctor.analysis.curves.levels import scatter
from mlflow_doctor.core.comparison import Measure, Verdict
from mlflow_doctor.core.roles import is_of_validation, words_of
from mlflow_doctor.core.scores import score_direction
from mlflow_doctor.core.series import Floats, Series

_END_SHARE = 1 / 10
"""A result is the mean of this last share of a curve's points."""
_SIGMAS = 3
"""A gap must be this many standard errors."""
_LEVEL_SHARE, _LEARNED_SHARE = 0.15, 0.03
"""Seeds of a small training differ by up to these shares of the final level, and of the way from the first."""
_FLOOR_SHARE, _LEVEL_SHARE_ON_FLOOR = 1 / 6, 0.05
"""A loss that keeps this share of its first level is mostly what no model can learn, as a language model's is.
Seeds then differ far less."""
_POINTS_FOR_FLOOR = 100
"""With fewer points, the first may be the mean of a whole epoch, and far below the first level."""
_LAG_SHARE = 1 / 4
"""Seeds differ in when the loss falls, so a run may be behind by what it gains in this share of its points."""
_SCORE_POINTS = 0.02
"""The least gap in a score that lies between 0 and 1."""
_FEWEST_EXAMPLES, _MOST_EXAMPLES = 100, 2000
"""The sizes of evaluation set that are tried, to explain a score such as 0.935 as a count of right answers."""
_SLOWER, _SLOWER_IF_SHORT, _SHORT_SECONDS = 1.5, 2.0, 60
"""A slow run takes this many times as long. A busy neighbour on a shared machine can last all of a short run."""
_SLOWER_IF_UNEXPLAINED = 4.0
"""That neighbour is the likelier cause if nothing that bears on speed differs, unless a short run is this slow."""
_LEAST_SECONDS = 1.0
"""It must also take this much longer."""
_STRETCHES = 24
"""Speed is measured over this many stretches of a run, so that one pause does not count."""
_MOST_SCORES = 4
_DENSE_POINTS = 20
"""With fewer points than this, the third is no longer near the start."""
_MOST_BINS, _POINTS_PER_BIN = 50, 4
"""The step at which curves part is looked for among this many bins, of this many points where the curves are dense."""
_APART_SHARE = 0.8
"""From that step on, the curves must be apart in this share of the bins."""
_IDENTICAL = 0.01
"""Curves that are this close at every point come from one seed, so the exact step can be named."""


@dataclass(frozen=True)
class _End:
    level: float
    points: int
    error: float
    learned: float
    lag: float
    relapse: float = 0.0
    """How far it is from its best, as when it overfits. Seeds differ by up to half of that."""


def measures(run: RunProfile, baseline: RunProfile, tolerance: float | None) -> Iterator[Measure]:
    """`tolerance` is a share of the baseline's result, and stands in for all that is assumed about seeds."""
    pairs = [
        (role, series, baseline.losses[role], -1) for role, series in run.losses.items() if role in baseline.losses
    ]
    names = sorted(run.scores.keys() & baseline.scores.keys(), key=list(run.scores).index)
    names = [name for name in names if is_of_validation(name)] or names
    pairs += [
        ("score", run.scores[name], baseline.scores[name], score_direction(words_of(name)) or 1)
        for name in names[:_MOST_SCORES]
    ]
    training = [each.losses.get("loss") for each in (run, baseline)]
    for kind, ours, theirs, direction in pairs:
        if not (run.finished and baseline.finished):
            if min(len(ours), len(theirs)) < 2:
                continue
            last = min(ours.steps[-1], theirs.steps[-1])
            ours, theirs = ours.between(-math.inf, last), theirs.between(-math.inf, last)
        if ours and theirs:
            yield _measure(kind, ours, theirs, direction, tolerance, training)
    if speed := _speed(run, baseline):
        yield speed


def _measure(
    kind: Any, ours: Series, theirs: Series, direction: int, tolerance: float | None, training: Sequence[Series | None]
) -> Measure:
    only_last = min(len(ours), len(theirs)) == 1
    ends = our, their = [_end(each.tail(1) if only_last else each, direction) for each in (ours, theirs)]
    finite = [end for end in ends if math.isfinite(end.level)] or ends
    # If the runs are alike, so is their scatter. If not, the wilder one must not hide the gap.
    limit = _SIGMAS * math.sqrt(2) * min(end.error for end in finite)
    if tolerance is not None:
        limit = max(limit, tolerance * abs(their.level))
    elif kind == "score" and direction > 0 and (scale := _scale(ours, theirs)):
        limit = max(limit, scale * _share_tolerance(ours, theirs, scale), min(end.lag for end in finite))
    else:
        limit = max(limit, _seed_margin(kind, finite, training), min(end.lag for end in finite))
    gain = direction * (our.level - their.level)
    if len(finite) == 1:
        gain = math.inf if finite[0] is our else -math.inf
    verdict: Verdict = "better" if gain > limit else "worse" if gain < -limit else "same"
    basis = "last value" if max(our.points, their.points) == 1 else "mean of the last tenth"
    return Measure(kind, ours.name, verdict, our.level, their.level, limit, basis, () if only_last else (ours, theirs))


def _seed_margin(kind: str, ends: Sequence[_End], training: Sequence[Series | None]) -> float:
    level, learned = min(abs(end.level) for end in ends), min(end.learned for end in ends)
    # The first evaluation comes after some training, so the training loss shows where the model began.
    start = min(map(_start, training))
    if kind == "eval_loss":
        learned = max(learned, start - max(end.level for end in ends))
    margin = max(_LEVEL_SHARE * level, _LEARNED_SHARE * learned)
    shows_start = all(each and len(each) >= _POINTS_FOR_FLOOR for each in training)
    if kind != "score" and shows_start and min(end.level for end in ends) >= _FLOOR_SHARE * start > 0:
        return min(margin, _LEVEL_SHARE_ON_FLOOR * level + min(end.relapse for end in ends) / 2)
    return margin


def _end(series: Series, direction: int) -> _End:
    if not math.isfinite(series.values[-1]):
        return _End(float(series.values[-1]), 1, 0.0, 0.0, 0.0)
    values = series.finite().values
    count = max(1, int(len(values) * _END_SHARE))
    level, lag = float(values[-count:].mean()), int(len(values) * _LAG_SHARE)
    earlier = float(values[: len(values) - lag][-count:].mean())
    spread = scatter(values[-max(count, len(values) // 3, 4) :])
    learned, gained = direction * (level - _start(series)), direction * (level - earlier)
    best = (direction * np.convolve(values, np.ones(count) / count, "valid")).max()
    error = spread / math.sqrt(count)
    return _End(level, count, error, max(0.0, learned), max(0.0, gained), float(best - direction * level))


def _start(series: Series | None) -> float:
    """The median of the first points, since the very first may be far off after a bad initialisation."""
    points = series.finite() if series else None
    return points.head(2 if len(points) < _DENSE_POINTS else 3).median() if points else -math.inf


def _scale(ours: Series, theirs: Series) -> int | None:
    """1 for a score between 0 and 1, and 100 for an accuracy in percent."""
    values = np.concatenate([ours.finite().values, theirs.finite().values])
    if not len(values) or values.min() < 0:
        return None
    return 1 if values.max() <= 1 else 100 if values.max() <= 100 and "acc" in ours.name.lower() else None


def _share_tolerance(ours: Series, theirs: Series, scale: int) -> float:
    """A share of a small evaluation set varies as a count of right answers does."""
    shares = np.concatenate([ours.finite().values[-10:], theirs.finite().values[-10:]]) / scale
    counts = np.arange(_FEWEST_EXAMPLES, _MOST_EXAMPLES + 1)[:, None]
    fits = np.flatnonzero((np.abs(shares * counts - np.round(shares * counts)) < 1e-3).all(axis=1))
    share = float(np.clip((shares[-1] + np.nan_to_num(ours.values[-1]) / scale) / 2, 0, 1))
    sampling = math.sqrt(2 * share * (1 - share) / counts[fits[0], 0]) if len(fits) else 0.0
    return max(_SCORE_POINTS, (_SIGMAS - 1) * sampling)


def _speed(run: RunProfile, baseline: RunProfile) -> Measure | None:
    ours, theirs, basis = _paces(run.clock), _paces(baseline.clock), "median, from the timestamps"
    if not (len(ours) and len(theirs)):
        if not (run.step_time and baseline.step_time):
            return None
        ours, theirs, basis = _step_times(run.step_time), _step_times(baseline.step_time), "median, as logged"
        if not (len(ours) and len(theirs)):
            return None
    paces = [float(np.median(each)) for each in (ours, theirs)]
    steps = [int(np.ptp(each.clock.steps)) + 1 if each.clock else len(each.step_time) for each in (run, baseline)]
    if not (run.finished and baseline.finished):
        steps = [min(steps)] * 2

    ratio = _SLOWER
    if min(paces) * min(steps) < _SHORT_SECONDS:
        ratio = _SLOWER_IF_SHORT if may_differ_in_speed(run, baseline) else _SLOWER_IF_UNEXPLAINED

    def is_slower(slow: int, fast: int) -> bool:
        # A larger batch makes each step slower and the run no longer, so both must hold.
        total, other = paces[slow] * steps[slow], paces[fast] * steps[fast]
        # Other work on the machine only ever adds time, so the quickest stretches must differ too.
        throughout = np.quantile((ours, theirs)[slow], 0.1) > ratio * np.quantile((ours, theirs)[fast], 0.1)
        is_longer = total > max(ratio * other, other + _LEAST_SECONDS)
        return bool(throughout and is_longer and paces[slow] > ratio * paces[fast])

    verdict: Verdict = "worse" if is_slower(0, 1) else "better" if is_slower(1, 0) else "same"
    limit = max((ratio - 1) * min(paces), _LEAST_SECONDS / max(steps))
    return Measure("speed", "time per step", verdict, paces[0], paces[1], limit, basis)


def _paces(series: Series) -> Floats:
    """Seconds for each step. There are none if the points were sent in bursts, whose timestamps say nothing."""
    if series.times is None or len(series) < 4:
        return np.empty(0)
    edges = series[np.unique(np.linspace(0, len(series) - 1, _STRETCHES + 1).astype(int))]
    assert edges.times is not None
    seconds, steps = np.diff(edges.times), np.diff(edges.steps)
    return seconds / steps if (seconds > 0).all() and (steps > 0).all() else np.empty(0)


def _step_times(series: Series) -> Floats:
    values = series.blocks(_STRETCHES).values
    return values[values > 0] / (1000 if "ms" in series.name.lower() else 1)


def parting_step(measure: Measure) -> int | None:
    """The step from which the curves stay apart. None if they agree for as long as both last."""
    if not measure.curves:
        return None
    first, last = max(each.steps[0] for each in measure.curves), min(each.steps[-1] for each in measure.curves)
    ours, theirs = (each.between(first, last) for each in measure.curves)
    points = min(len(ours), len(theirs))
    if not points:
        return None
    bins = min(_MOST_BINS, points if points < _MOST_BINS else points // _POINTS_PER_BIN)
    side = -1 if measure.value < measure.baseline else 1
    starts, apart = [], []
    for begin, end in pairwise(np.linspace(first, last + 1, bins + 1)):
        here, there = (each.between(begin, math.ceil(end) - 1) for each in (ours, theirs))
        if here and there:
            error = min(here.noise(), there.noise()) * math.sqrt(2 / min(len(here), len(there)))
            levels = here.values.mean(), there.values.mean()
            limit = max(_SIGMAS * error, min(measure.tolerance, _LEVEL_SHARE * min(map(abs, levels))))
            starts.append(int(max(here.steps[0], there.steps[0])))
            apart.append(np.isfinite(levels).sum() == 1 or side * (levels[0] - levels[1]) > limit)
    at = next((at for at in range(len(apart)) if apart[at] and np.mean(apart[at:]) >= _APART_SHARE), None)
    may_be_chance = at == len(apart) - 1 and points >= _MOST_BINS and math.isfinite(measure.value + measure.baseline)
    if at is None or may_be_chance:
        return None
    if np.array_equal(ours.steps, theirs.steps):
        differ = ours.steps[~np.isclose(ours.values, theirs.values, rtol=_IDENTICAL, atol=0)]
        if len(differ) and differ[0] > first and differ[0] >= starts[max(0, at - 2)]:
            return int(differ[0])
    return starts[at]
