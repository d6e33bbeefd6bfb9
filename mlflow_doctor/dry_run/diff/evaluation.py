"""Compares what two runs that train alike make of their models: the outputs in eval mode, and the scores."""

from __future__ import annotations

import math
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

from mlflow_doctor.collect.logs.console.printed import printed_numbers
from mlflow_doctor.core.evidence.differences import Parting, Side, Stage
from mlflow_doctor.core.evidence.experiments import Place
from mlflow_doctor.core.roles import recognise
from mlflow_doctor.dry_run.diff.explaining import finite, parting_of_operations
from mlflow_doctor.dry_run.diff.operations import Graph, departures
from mlflow_doctor.dry_run.diff.outcomes import MARGIN
from mlflow_doctor.dry_run.trace.reading import Trace
from mlflow_doctor.dry_run.trace.records import Evaluation, Metric

_OF_EVALUATION = ("eval_loss", "eval_score", "train_score")
_SUMMING_ERROR = 1e-4
_ONE_FLIPPED_SAMPLE = 0.02
"""Rounding may flip a prediction, which moves a score in a jump."""


def printed_metrics(output: Path, step: int) -> list[Metric]:
    """Return the scores in what a script printed. Their steps are not known, so all are given this one."""
    return [Metric(name, value, step, "") for name, value in printed_numbers(output)]


@dataclass
class Evaluations:
    """Compares the evaluations of two runs: those that were made by `last_step`, and that the baseline repeats."""

    baseline: Trace
    run: Trace
    last_step: int
    again: Trace | None = None
    """A second run of the baseline, nudged or not. Without it, every difference counts."""
    rounding: float = 0.0
    """What rounding has done to the training by then."""

    def count(self) -> int:
        return len(list(self._calls())) + len(list(self._scores()))

    def first_difference(self) -> Parting | None:
        partings = [self._of_calls(ours, candidates) for ours, candidates in self._calls()]
        partings += [self._of_scores(ours, theirs, third) for ours, theirs, third in self._scores()]
        found = [each for each in partings if each is not None]
        return min(found, key=lambda each: each.step, default=None)

    def _calls(self) -> Iterator[tuple[Evaluation, list[Evaluation]]]:
        """Yield each of the baseline's calls, with the run's calls of that step whose output has its shape."""
        for ours in self.baseline.evaluations:
            theirs = [each for each in self.run.evaluations if each.step == ours.step <= self.last_step]
            alike = [each for each in theirs if each.graph[-1].shape == ours.graph[-1].shape]
            if alike:
                yield ours, alike

    def _of_calls(self, ours: Evaluation, candidates: list[Evaluation]) -> Parting | None:
        repeats = [ours]
        if self.again:
            repeats = [each for each in self.again.evaluations if each.step == ours.step]
        baseline = _graph_of(ours, self.rounding)
        if all(departures(baseline, _graph_of(each, self.rounding), baseline.roots) for each in repeats):
            return None

        found = None
        for theirs in candidates:
            run = _graph_of(theirs, self.rounding)
            lost = departures(baseline, run, baseline.roots)
            new = departures(run, baseline, run.roots)
            if not lost or not new:  # A last operation, such as a softmax, may have moved into the model or out of it.
                return None
            found = found or parting_of_operations(ours.step, baseline, lost, run, new)
        if found is not None:
            found.stage = Stage.EVALUATION
        return found

    def _scores(self) -> Iterator[tuple[Metric, Metric, Metric]]:
        ours = _by_occurrence(self.baseline)
        theirs = _by_occurrence(self.run)
        third = _by_occurrence(self.again or self.baseline)
        for key, metric in ours.items():
            if key in theirs and key in third and metric.step <= self.last_step:
                yield metric, theirs[key], third[key]

    def _of_scores(self, ours: Metric, theirs: Metric, third: Metric) -> Parting | None:
        is_repeated = ours.value == third.value or (math.isnan(ours.value) and math.isnan(third.value))
        if not is_repeated and not self.rounding:
            return None
        size = max(abs(ours.value), abs(theirs.value))
        rounding = _SUMMING_ERROR * size
        if self.rounding:
            rounding = max(MARGIN * abs(ours.value - third.value), _ONE_FLIPPED_SAMPLE * size)
        are_both_nan = math.isnan(ours.value) and math.isnan(theirs.value)
        if abs(ours.value - theirs.value) <= rounding or are_both_nan:
            return None
        return Parting(
            ours.step,
            Stage.EVALUATION,
            run=Side(Place([theirs.line] if theirs.line else []), value=theirs.value),
            baseline=Side(Place([ours.line] if ours.line else []), value=ours.value),
            subject=ours.name,
            difference=finite(abs(ours.value - theirs.value) / size),
        )


def _graph_of(evaluation: Evaluation, rounding: float) -> Graph:
    return Graph.of(evaluation.graph, [len(evaluation.graph) - 1], usual_rounding=max(rounding, 1e-5))


def _by_occurrence(trace: Trace) -> dict[tuple[str, int, int], Metric]:
    counts: defaultdict[tuple[str, int], int] = defaultdict(int)
    found = {}
    for metric in trace.metrics:
        if recognise(metric.name, {}).role in _OF_EVALUATION:
            counts[metric.name, metric.step] += 1
            found[metric.name, metric.step, counts[metric.name, metric.step]] = metric
    return found
