"""Chooses the curves of a page, and draws them on one axis of steps."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from dataclasses import replace

import numpy as np

from mlflow_doctor.core.comparison import Comparison
from mlflow_doctor.core.diagnosis import Diagnosis
from mlflow_doctor.core.evidence.loop import LoopCounts
from mlflow_doctor.core.roles import ROLES
from mlflow_doctor.core.run import Run
from mlflow_doctor.core.series import Series
from mlflow_doctor.core.timeline import agrees_on_steps
from mlflow_doctor.render.plot import Plot, plot, shared_span

_MOST_PLOTS = 20
"""This keeps a page under 500 KB whatever was logged."""
_MAIN_ROLES = ("loss", "eval_loss", "eval_score", "train_score")


class Plotter:
    """Draws the plots of one report, until the page has no room for more."""

    def __init__(self, run: Run | None) -> None:
        run = run or Run()
        loss = run.series("loss")
        by_name = {series.name: series for series in [*run.curves, loss, run.series("eval_loss")]}
        self._curves = {name: series for name, series in by_name.items() if len(series) > 1}
        self._main = [run.series(role).name for role in _MAIN_ROLES if len(run.series(role)) > 1]
        self._measured = {series.name: series for series in run.evidence.series()}
        self._plotted: list[str] = []

        self._span: tuple[int, int] | None = None
        if self._curves:
            longest = self._curves.get(loss.name) or max(self._curves.values(), key=len)
            self._span = shared_span(longest, self._curves.values())

        self.counts_optimizer_steps = True
        """False if a loop was watched, and its steps are not known to be those of the curves."""
        if LoopCounts in run.evidence and loss.times is not None:
            agreements = [agrees_on_steps(series, loss) for series in self._measured.values() if series.role]
            self.counts_optimizer_steps = bool(agreements) and all(agreements)

    def cited_by(self, found: Diagnosis) -> list[str]:
        """Return the names of the curves in a finding's evidence."""
        return list(dict.fromkeys(item.metric for item in found.evidence if item.metric in self._curves))

    def main_curves(self) -> list[str]:
        """Return the names of the losses and scores that are not drawn yet."""
        return [name for name in self._main if name not in self._plotted]

    def other_curves(self) -> list[str]:
        """Return the names of all curves that are not drawn yet, in the order of their roles."""
        order: dict[str | None, int] = {role: position for position, role in enumerate(ROLES)}
        others = [name for name in self._curves if name not in self._plotted]
        return sorted(others, key=lambda name: order.get(self._curves[name].role, len(order)))

    def draw(self, names: Iterable[str], mark: int | None = None) -> list[Plot]:
        """Return the plots of the run's curves of these names."""
        return self.draw_series([self._curves[name] for name in names], mark)

    def draw_series(self, curves: Sequence[Series], mark: int | None = None) -> list[Plot]:
        room = max(0, _MOST_PLOTS - len(self._plotted))
        drawn = [series for series in curves if len(series)][:room]
        self._plotted += [series.name for series in drawn]
        return [self._with_origin(plot(series, mark=mark, span=self._span), series) for series in drawn]

    def _with_origin(self, drawn: Plot, series: Series) -> Plot:
        """Return the plot with a remark, if its curve is one that we measured and nobody logged."""
        measured = self._measured.get(series.name)
        if measured is None:
            return drawn
        remark = "measured by mlflow-doctor"
        if not np.array_equal(measured.steps, series.steps):
            remark += ", and drawn at the next step of the loss"
        return replace(drawn, remarks=[remark, *drawn.remarks])


def comparison_plots(comparison: Comparison) -> list[Plot]:
    """Return the curves that both runs have. The one that the summary names is first, then others of its verdict."""
    measures = sorted(
        comparison.measures,
        key=lambda measure: (f" {measure.name} " not in comparison.summary, measure.verdict != comparison.verdict),
    )
    pairs = [measure.curves for measure in measures if measure.has_curves]
    if not pairs:
        return []
    curves = [series for pair in pairs for series in pair]
    span = shared_span(max(curves, key=len), curves)
    return [plot(ours, mark=comparison.parts_at_step, span=span, baseline=theirs) for ours, theirs in pairs]
