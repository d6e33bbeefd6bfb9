"""Synthetic curves with seeded noise, and the verdicts on them."""

import numpy as np

from mlflow_doctor import Doctor


def noisy(values, noise=0.04, seed=0):
    values = np.asarray(values, float)
    return values * np.random.default_rng(seed).lognormal(0, noise, len(values))


def falling(count=600, start=2.5, floor=0.5, pace=0.15, noise=0.04, seed=0):
    """A healthy loss. `pace` is the share of the run in which it covers two thirds of the way."""
    return noisy(floor + (start - floor) * np.exp(-np.arange(count) / (pace * count)), noise, seed)


def flat(level=1.0, count=600, noise=0.04, seed=0):
    return noisy(np.full(count, level), noise, seed)


def changed(values, where, to):
    values = np.array(values, float)
    values[where] = to
    return values


def every(interval, values):
    """A metric that is logged at the end of each `interval` steps."""
    return {interval * (position + 1) - 1: value for position, value in enumerate(values)}


def follow(metrics, params=None, config=None):
    """Log the metrics point by point. Returns the warnings as (step, diagnosis), and the closing report."""
    doctor = Doctor(config)
    doctor.set_auto_print(False)
    doctor._live.record_params({name: str(value) for name, value in (params or {}).items()})
    rows = {}
    for name, points in metrics.items():
        for step, value in points.items() if isinstance(points, dict) else enumerate(points):
            rows.setdefault(step, {})[name] = value
    news = [(step, found) for step in sorted(rows) for found in doctor.log(step, rows[step])]
    return [(step, found) for step, found in news if found.severity != "info"], doctor.report()
