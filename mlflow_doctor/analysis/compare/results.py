"""Whether one run's losses and scores are better or worse than another's, beyond noise.

Two runs cannot show how much seeds differ. So a gap counts only if it is beyond the scatter of the curves, and also
a real share of the result.
"""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from mlflow_doctor.analysis.curves.levels import scatter
from mlflow_doctor.analysis.curves.scores import score_of
from mlflow_doctor.core.comparison import LAST_VALUE, Measure, MeasureKind, Verdict
from mlflow_doctor.core.evidence.references import RunProfile
from mlflow_doctor.core.roles import is_of_validation, words_of
from mlflow_doctor.core.scores import OTHER, RANKING, score_direction
from mlflow_doctor.core.series import Series

SIGMAS = 3
"""A gap must be this many standard errors."""
LEVEL_SHARE = 0.15
"""Seeds of a small training differ by up to this share of the final level."""
_LEARNED_SHARE = 0.03
"""They also differ by up to this share of the way from the first level."""
_END_SHARE = 1 / 10
"""A result is the mean of this last share of a curve's points."""
_FLOOR_SHARE = 1 / 6
"""A loss that keeps this share of its first level is mostly what no model can learn, as a language model's is."""
_LEVEL_SHARE_ON_FLOOR = 0.05
"""Seeds then differ far less: a fall from 10 to 3 ends within about 0.15 of that."""
_POINTS_FOR_FLOOR = 100
"""With fewer points, the first may be the mean of a whole epoch, and far below the first level."""
_LAG_SHARE = 1 / 4
"""Seeds differ in when the loss falls, so a run may be behind by what it gains in this share of its points."""
_SCORE_POINTS = 0.02
"""The least gap in a score that lies between 0 and 1."""
_EVALUATION_SIZES = np.arange(100, 2001)
"""The sizes of evaluation set that are tried, to explain a score such as 0.935 as a count of right answers."""
_MOST_SCORES = 4
_DENSE_POINTS = 20
"""With fewer points than this, the third is no longer near the start."""


class _Pair(NamedTuple):
    """One loss or score in both runs."""

    kind: MeasureKind
    ours: Series
    theirs: Series
    direction: int
    """1 if higher is better, and -1 if lower is."""


@dataclass(frozen=True)
class _End:
    """How a curve ends."""

    level: float
    points: int = 1
    error: float = 0.0
    learned: float = 0.0
    lag: float = 0.0
    """What it gained in its last quarter."""
    relapse: float = 0.0
    """How far it is from its best, as when it overfits. Seeds differ by up to half of that."""


def results(run: RunProfile, baseline: RunProfile, tolerance: float | None) -> Iterator[Measure]:
    """Yield a measure for each loss and score that both runs have. A running job is taken at the steps of both.

    `tolerance` is a share of the baseline's result, and stands in for all that is assumed about seeds.
    """
    training = [run.losses.get("loss"), baseline.losses.get("loss")]
    for pair in [*_losses(run, baseline), *_scores(run, baseline)]:
        if not (run.finished and baseline.finished):
            if min(len(pair.ours), len(pair.theirs)) < 2:
                continue
            last = min(pair.ours.steps[-1], pair.theirs.steps[-1])
            pair = pair._replace(ours=pair.ours.between(-math.inf, last), theirs=pair.theirs.between(-math.inf, last))
        if pair.ours and pair.theirs:
            yield _measure(pair, tolerance, training)


def _losses(run: RunProfile, baseline: RunProfile) -> Iterator[_Pair]:
    kind: MeasureKind
    for kind in ("eval_loss", "loss"):
        if kind in run.losses and kind in baseline.losses:
            yield _Pair(kind, run.losses[kind], baseline.losses[kind], direction=-1)


def _scores(run: RunProfile, baseline: RunProfile) -> list[_Pair]:
    pairs = []
    for name, ours in run.scores.items():
        theirs = baseline.scores.get(name) or _under_another_name(ours, run, baseline)
        if theirs:
            pairs.append(_Pair("score", ours, theirs, direction=score_direction(words_of(name)) or 1))
    held_out = [each for each in pairs if is_of_validation(each.ours.name)]
    return (held_out or pairs)[:_MOST_SCORES]


def _under_another_name(ours: Series, run: RunProfile, baseline: RunProfile) -> Series | None:
    """Return the baseline's main score of the same role, kind and unit, as `eval_accuracy` is for `val_acc`."""
    our_main, their_main = (_main_score(each, ours.role) for each in (run, baseline))
    if ours is not our_main or their_main is None or their_main.name in run.scores:
        return None
    our_score = score_of(ours)
    their_score = score_of(their_main)
    if our_score.kind in (OTHER, RANKING):  # Each of these kinds holds several measures.
        return None
    if our_score.kind is not their_score.kind or our_score.scale != their_score.scale:
        return None
    return their_main


def _main_score(run: RunProfile, role: str | None) -> Series | None:
    return next((each for each in run.scores.values() if role and each.role == role), None)


def _measure(pair: _Pair, tolerance: float | None, training: Sequence[Series | None]) -> Measure:
    curves = (pair.ours, pair.theirs)
    if min(map(len, curves)) == 1:
        curves = (pair.ours.tail(1), pair.theirs.tail(1))
    our_end, their_end = (_end(each, pair.direction) for each in curves)
    ends = [end for end in (our_end, their_end) if math.isfinite(end.level)] or [our_end, their_end]

    # If the runs are alike, so is their scatter. If not, the wilder one must not hide the gap.
    noise = SIGMAS * math.sqrt(2) * min(end.error for end in ends)
    if tolerance is None:
        limit = max(noise, _margin(pair, ends, training), min(end.lag for end in ends))
    else:
        limit = max(noise, tolerance * abs(their_end.level))

    basis = "mean of the last tenth"
    if max(our_end.points, their_end.points) == 1:
        basis = LAST_VALUE
    return Measure(
        kind=pair.kind,
        name=pair.ours.name,
        verdict=_verdict(pair.direction * our_end.level, pair.direction * their_end.level, limit),
        value=our_end.level,
        baseline=their_end.level,
        tolerance=limit,
        basis=basis,
        curves=(pair.ours, pair.theirs),
    )


def _verdict(ours: float, theirs: float, limit: float) -> Verdict:
    """Compare two results of which the higher is the better. A finite one beats one that is not."""
    if math.isfinite(ours) and not math.isfinite(theirs):
        return "better"
    if math.isfinite(theirs) and not math.isfinite(ours):
        return "worse"
    if not math.isfinite(ours):
        return "unknown"
    if ours - theirs > limit:
        return "better"
    if theirs - ours > limit:
        return "worse"
    return "same"


def _margin(pair: _Pair, ends: Sequence[_End], training: Sequence[Series | None]) -> float:
    """Return by how much two seeds of one training are taken to differ."""
    scale = _scale(pair)
    if scale:
        return scale * _share_tolerance(pair.ours, pair.theirs, scale)
    level = min(abs(end.level) for end in ends)
    learned = min(end.learned for end in ends)
    # The first evaluation comes after some training, so the training loss shows where the model began.
    start = min(map(_start, training))
    if pair.kind == "eval_loss":
        learned = max(learned, start - max(end.level for end in ends))
    margin = max(LEVEL_SHARE * level, _LEARNED_SHARE * learned)
    shows_start = all(each and len(each) >= _POINTS_FOR_FLOOR for each in training)
    is_on_floor = shows_start and min(end.level for end in ends) >= _FLOOR_SHARE * start > 0
    if is_on_floor and pair.kind != "score":
        return min(margin, _LEVEL_SHARE_ON_FLOOR * level + min(end.relapse for end in ends) / 2)
    return margin


def _end(series: Series, direction: int) -> _End:
    if not math.isfinite(series.values[-1]):
        return _End(float(series.values[-1]))
    values = series.finite().values
    count = max(1, int(len(values) * _END_SHARE))
    level = float(values[-count:].mean())
    before_last_quarter = values[: len(values) - int(len(values) * _LAG_SHARE)]
    earlier = float(before_last_quarter[-count:].mean())
    spread = scatter(values[-max(count, len(values) // 3, 4) :])
    # The sums run from the end, so that a huge early value cannot swallow the digits of the later ones.
    sums = np.concatenate(([0.0], values[::-1].cumsum()))
    best = np.nanmax(direction * (sums[count:] - sums[:-count]) / count)
    return _End(
        level=level,
        points=count,
        error=spread / math.sqrt(count),
        learned=max(0.0, direction * (level - _start(series))),
        lag=max(0.0, direction * (level - earlier)),
        relapse=float(best - direction * level),
    )


def _start(series: Series | None) -> float:
    """Return the median of the first points, since the very first may be far off after a bad initialisation."""
    if series is None or not series.finite():
        return -math.inf
    points = series.finite()
    if len(points) < _DENSE_POINTS:
        return points.head(2).median()
    return points.head(3).median()


def _scale(pair: _Pair) -> int | None:
    """Return 1 for a score between 0 and 1, 100 for an accuracy in percent, and None for anything else."""
    values = np.concatenate([pair.ours.finite().values, pair.theirs.finite().values])
    if pair.direction < 0 or not len(values) or values.min() < 0:
        return None
    if values.max() <= 1:
        return 1
    if values.max() <= 100 and "acc" in pair.ours.name.lower():
        return 100
    return None


def _share_tolerance(ours: Series, theirs: Series, scale: int) -> float:
    """Return the margin of a share. That of a small evaluation set varies as a count of right answers does."""
    shares = np.concatenate([ours.finite().values[-10:], theirs.finite().values[-10:]]) / scale
    right_answers = shares * _EVALUATION_SIZES[:, None]
    sizes_that_fit = _EVALUATION_SIZES[(np.abs(right_answers - np.round(right_answers)) < 1e-3).all(axis=1)]
    if not len(sizes_that_fit):
        return _SCORE_POINTS
    share = float(np.clip((shares[-1] + np.nan_to_num(ours.values[-1]) / scale) / 2, 0, 1))
    sampling = math.sqrt(2 * share * (1 - share) / sizes_that_fit[0])
    return max(_SCORE_POINTS, (SIGMAS - 1) * sampling)
