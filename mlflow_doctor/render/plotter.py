"""Chooses the curves of a page, and draws those that count the same steps on one axis."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from dataclasses import replace

import numpy as np

from mlflow_doctor.analysis.compare.parting import parting_step
from mlflow_doctor.core.comparison import Comparison
from mlflow_doctor.core.diagnosis import Diagnosis
from mlflow_doctor.core.evidence.experiments import TrainingCost
from mlflow_doctor.core.evidence.loop import LoopCounts
from mlflow_doctor.core.roles import ROLES
from mlflow_doctor.core.run import Run
from mlflow_doctor.core.section import Section
from mlflow_doctor.core.series import Series
from mlflow_doctor.core.timeline import agrees_on_steps
from mlflow_doctor.render.pairs import pairs_in
from mlflow_doctor.render.plot import OPTIMIZER_STEP, STEP, Plot, counts_like, plot, shared_span
from mlflow_doctor.render.time_sections import TIME_BUDGET

_MOST_PLOTS = 20
"""This keeps a page under 500 KB whatever was logged."""
_MAIN_ROLES = ("loss", "eval_loss", "eval_score", "train_score")
_DATED_BY_THE_LOSS = ("crashed", "state-not-restored")
"""These name a line as the rules of the loop do, but give a step that was logged."""


class Plotter:
    """Draws the plots of one report, until the page has no room for more.

    A page can have two counts: the steps that the user logged, and the optimizer's. Where they are not known to agree,
    what we measured has an axis of its own, and no step of one count is marked on the other.
    """

    def __init__(self, run: Run | None) -> None:
        run = run or Run()
        loss = run.series("loss")
        self._measured = {series.name: series for series in run.evidence.series()}
        by_name = {series.name: series for series in [*run.curves, loss, run.series("eval_loss")]}
        self._curves = {name: _as_measured(series) for name, series in by_name.items() if len(series) > 1}
        self._moved = {name for name, series in by_name.items() if series.own_steps is not None}
        self._main = [run.series(role).name for role in _MAIN_ROLES if len(run.series(role)) > 1]
        self._earlier = run.curves.earlier
        self._without_steps = run.curves.without_steps
        self._is_check = TrainingCost in run.evidence
        self._pairs = pairs_in(run.evidence)
        self._plotted: list[str] = []

        self._loop_unit = STEP
        """What the page calls the steps of the loop."""
        if self._is_check or self._moved or _has_two_counts(run):
            self._loop_unit = OPTIMIZER_STEP

        self._spans: dict[str, tuple[int, int]] = {}
        for unit in (STEP, OPTIMIZER_STEP):
            curves = {name: series for name, series in self._curves.items() if self._unit_of(name) == unit}
            if curves:
                longest = curves.get(loss.name) or max(curves.values(), key=len)
                self._spans[unit] = shared_span(longest, curves.values())

    def _unit_of(self, name: str) -> str:
        if self._is_check or (name in self._measured and self._measured[name].role):
            return self._loop_unit
        return STEP

    def unit_of_step(self, found: Diagnosis) -> str | None:
        """Return what a finding's step counts, or None if the page has two counts and it could be either."""
        if self._loop_unit == STEP or self._is_check:
            return self._loop_unit
        if found.rule in _DATED_BY_THE_LOSS:
            return STEP
        cited = self.cited_by(found)
        if found.location and not cited:
            return OPTIMIZER_STEP
        if found.location or not cited:
            return None
        if cited[0] in self._moved:  # The rules saw this curve on the steps of the loss.
            return STEP
        return self._unit_of(cited[0])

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

    def draw(self, names: Iterable[str], marked: Diagnosis | None = None) -> list[Plot]:
        """Return the plots of the run's curves of these names, with a mark at the step of a finding."""
        if marked and marked.earlier_training:
            return self._draw_earlier(names, marked.earlier_training, marked.step)
        plots = []
        for series in self._take_room([self._curves[name] for name in names]):
            unit = self._unit_of(series.name)
            mark = None
            if marked and self.unit_of_step(marked) == unit:
                mark = marked.step
            plots.append(self._plot(series, unit, mark))
        return plots

    def _draw_earlier(self, names: Iterable[str], number: int, mark: int | None) -> list[Plot]:
        by_name = {series.name: series for series in self._earlier.get(number, ())}
        curves = [replace(by_name[name], name=f"{name} in training {number}") for name in names if name in by_name]
        return [plot(series, mark) for series in self._take_room(curves)]

    def draw_section(self, section: Section) -> list[Plot]:
        unit = self._loop_unit if section.title == TIME_BUDGET else STEP
        return [self._plot(series, unit) for series in self._take_room(section.plots)]

    def draw_pair_of(self, found: Diagnosis) -> list[Plot]:
        """Return the losses of the two dry runs that a finding is about, or nothing for any other finding."""
        if found.rule not in self._pairs:
            return []
        return self._pairs[found.rule].plots(found.step)

    def draw_pairs(self) -> list[Plot]:
        """Return the losses of two dry runs that do not part, in one plot."""
        return [drawn for pair in self._pairs.values() for drawn in pair.plots()[:1]]

    def _take_room(self, curves: Sequence[Series]) -> list[Series]:
        room = max(0, _MOST_PLOTS - len(self._plotted))
        drawn = [series for series in curves if len(series)][:room]
        self._plotted += [series.name for series in drawn]
        return drawn

    def _plot(self, series: Series, unit: str, mark: int | None = None) -> Plot:
        drawn = plot(series, mark, self._spans.get(unit), unit=unit)
        return replace(drawn, remarks=[*self._origin_of(series.name), *drawn.remarks])

    def _origin_of(self, name: str) -> list[str]:
        """Return a remark if the user will not find a curve's points among what they logged."""
        if name in self._measured:
            return ["measured by mlflow-doctor"]
        if self._is_check:
            return ["as given to backward()"]
        if name in self._without_steps:
            return ["logged without a step, so its steps were assigned by mlflow-doctor"]
        return []


def _as_measured(series: Series) -> Series:
    """Return a curve at its own steps. The rules may have been given it on those of the loss."""
    if series.own_steps is None:
        return series
    return replace(series, steps=series.own_steps, own_steps=None)


def _has_two_counts(run: Run) -> bool:
    """Return whether a loop was watched, and its steps are not known to be those of the main curve."""
    logged = next(filter(None, map(run.series, _MAIN_ROLES)), None)
    if LoopCounts not in run.evidence or logged is None or logged.times is None:
        return False
    agreements = [agrees_on_steps(series, logged) for series in run.evidence.series() if series.role]
    return not agreements or not all(agreements)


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
    return [plot(ours, _parting_on(ours, comparison), span, baseline=theirs) for ours, theirs in pairs]


def _parting_on(series: Series, comparison: Comparison) -> int | None:
    """Return the step at which the runs part, unless it was found on a curve that counts something else."""
    step = comparison.parts_at_step
    if step is None:
        return None
    with np.errstate(all="ignore"):
        parting = [each.curves[0] for each in comparison.measures if parting_step(each) == step]
    if any(counts_like(series, int(each.steps[-1])) for each in parting):
        return step
    return None
