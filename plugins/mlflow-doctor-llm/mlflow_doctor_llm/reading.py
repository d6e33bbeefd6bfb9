"""What several rules read from TRL's curves. In a tuple of names, the present spelling comes first."""

import math
from dataclasses import replace

import numpy as np
from numpy.typing import NDArray

from mlflow_doctor import Evidence, NotChecked, Run, Series

# GRPO and RLOO; online DPO and PPO; the PPO trainer that had a `step` method.
REWARD = ("reward", "objective/scores", "env/reward_mean")
# GRPO and RLOO; AsyncGRPO.
_TIED_SHARE, _SPREAD = ("frac_reward_zero_std", "frac_zero_std_groups"), ("reward_std", "reward_group_std")
TIES = (*_TIED_SHARE, *_SPREAD)

_ROUNDING = 1e-6
FEWEST_POINTS = 5
"""Fewer than this have no median that a spike cannot move."""


def first_logged(run: Run, *names: str) -> Series:
    """The finite points of the first of these metrics that has any."""
    for name in names:
        if series := run.series(name).finite():
            return series
    raise NotChecked(f"no metric named {names[0]!r} was logged")


def steps_covered(series: Series) -> float:
    """The Trainer logs the mean since its last log, so the first point stands for some steps too."""
    if len(series) < 2:
        return len(series)
    return float(series.steps[-1] - series.steps[0]) * len(series) / (len(series) - 1)


def recent(series: Series, steps: int) -> Series:
    """The points of the last `steps` steps, and more where logging is sparse."""
    if len(series) < FEWEST_POINTS or steps_covered(series) < steps:
        raise NotChecked(f"{series.name} covers fewer than {steps} steps or {FEWEST_POINTS} points")
    return series.tail(max(FEWEST_POINTS, len(series.between(int(series.steps[-1]) - steps + 1))))


def opening(series: Series) -> Series:
    """The points that stand for the model as it was at the start."""
    return series.head(min(max(3, len(series) // 10), 20))


def last_streak(series: Series, holds: NDArray[np.bool_]) -> Series:
    """The points at the end for which `holds` is true without a break."""
    return series[int(np.flatnonzero(~holds).max(initial=-1)) + 1 :]


def standard_error(series: Series) -> float:
    return float(series.values.std()) / math.sqrt(len(series))


def is_above(high: Series, low: Series, errors: float = 2) -> bool:
    """Whether the mean of one stretch is above that of another by more than this many standard errors."""
    gap = float(high.values.mean() - low.values.mean())
    rounding = _ROUNDING * abs(float(low.values.mean()))
    return gap > errors * math.hypot(standard_error(high), standard_error(low)) + rounding


def reward_rose(reward: Series, since: int) -> bool:
    """Whether the reward from this step on is above that of the start."""
    now = reward.between(since) or reward.tail(1)
    # The opening alone is a few noisy points, and all that came before may hold the rise. Either will do.
    starts = (opening(reward), reward[: len(reward) - len(now)])
    return any(is_above(now, start) for start in starts if start)


def tied_share(run: Run) -> Series:
    """The share of groups whose completions all got the same reward. `reward_std` tells only whether that is all."""
    for name in _TIED_SHARE:
        if share := run.series(name).finite():
            return replace(share, values=share.values.round(6))
    spread = run.series(_SPREAD[0]).finite() or run.series(_SPREAD[1]).finite()
    return replace(spread, values=(spread.values <= _ROUNDING).astype(np.float64))


def reward_evidence(reward: Series, since: int) -> Evidence:
    now = reward.between(since) or reward.tail(1)
    first = opening(reward).values.mean()
    return Evidence(reward.name, f"a mean of {first:.3g} at the start, and of {now.values.mean():.3g} now")
