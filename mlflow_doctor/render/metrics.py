"""A run's metrics as the rows of a table, each with its curve in a line of text."""

from __future__ import annotations

import math

import numpy as np

from mlflow_doctor.core.report import Report
from mlflow_doctor.core.series import Series
from mlflow_doctor.core.text import number, printable

HEADINGS = ("metric", "role", ">points", ">min", ">mean", ">max", ">last", "")
_BARS = "▁▂▃▄▅▆▇█"
_LOG_RATIO = 30
"""A sparkline whose highest bar is more than this many times its lowest gets a log scale."""
_TELLING_ROLES = ("loss", "eval_loss", "eval_score")


def metric_rows(report: Report, with_curves: bool) -> list[list[str]]:
    """Return a row for each metric. First come those that the findings speak of, and then those that tell most."""
    curves: dict[str, Series] = {}
    if report.run and with_curves:
        curves = {series.name: series for series in report.run.curves}
    cited = {item.metric for found in report.diagnoses for item in found.evidence}

    def rank(name: str) -> tuple[bool, bool, bool]:
        role = report.metrics[name].role
        return name not in cited, role not in _TELLING_ROLES, role is None

    rows = []
    for name in sorted(report.metrics, key=rank):
        summary = report.metrics[name]
        cells = [printable(name), summary.role or ""]
        if summary.only_last:
            cells += ["", "", "", ""]
        else:
            cells += [f"{summary.count:,}", number(summary.min), number(summary.mean), number(summary.max)]
        cells.append(number(summary.last))
        if name in curves:
            cells.append(sparkline(curves[name]))
        rows.append(cells)
    return rows


def sparkline(series: Series, width: int = 24) -> str:
    """Return one bar for each stretch of the series, at its highest point, and `!` where it is not finite."""
    edges = np.unique(np.linspace(0, len(series), width, endpoint=False).astype(int))
    with np.errstate(all="ignore"):
        peaks = np.maximum.reduceat(np.where(np.isfinite(series.values), series.values, np.nan), edges)
        finite = peaks[np.isfinite(peaks)]
        if not len(finite):
            return "!" * len(peaks)
        if finite.min() > 0 and finite.max() > _LOG_RATIO * finite.min():
            peaks = np.log(peaks)
            finite = np.log(finite)
        # Everything is halved, so that the distance between two huge values is still finite.
        low = finite.min() / 2
        span = np.ptp(finite / 2) or 1.0
        return "".join(_bar((peak / 2 - low) / span) for peak in peaks)


def _bar(height: float) -> str:
    if math.isnan(height):
        return "!"
    return _BARS[round(height * (len(_BARS) - 1))]
