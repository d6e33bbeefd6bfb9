"""What `preprocessing-mismatch` finds in the rows of fits."""

from __future__ import annotations

import math
from collections.abc import Iterator

from mlflow_doctor.core.detector import Detector
from mlflow_doctor.core.diagnosis import Diagnosis, Evidence, Severity
from mlflow_doctor.core.evidence.rows import MovedColumn, Shift
from mlflow_doctor.core.run import Run
from mlflow_doctor.core.text import listed, number
from mlflow_doctor.rules.rows import reading
from mlflow_doctor.rules.rows.reading import Use

_FACTOR = 5.0
"""A column whose spread has changed by this factor is in another unit. A trend or another domain does less."""
_SHOWN = 3
"""The columns that a finding describes."""
_FEWEST_COLUMNS_UNSCORED = 3
"""Predictions that nobody scores, for fewer columns than this, are mostly the grid of a plot."""


def compared(run: Run) -> list[Use]:
    """Return the predictions whose rows were compared with the training rows."""
    found = [use for use in run.derive(reading.uses) if not use.fit.is_baseline]
    return [use for use in found if use.evaluation.shift or use.evaluation.steps]


def in_fits(rule: Detector, run: Run) -> Iterator[Diagnosis]:
    """Yield the first mismatch of each kind."""
    found: dict[str, Diagnosis] = {}
    for use in run.derive(compared):
        finding = _refitted(rule, use) or _reordered(rule, use) or _rescaled(rule, run, use)
        if finding:
            found.setdefault(finding.subject, finding)
    yield from found.values()


def is_mismatch(run: Run, use: Use) -> bool:
    is_refitted = any(step.replaces is not None for step in use.evaluation.steps)
    return is_refitted or bool(_misplaced(use)) or _is_rescaled(run, use)


def is_scaled(column: MovedColumn) -> bool:
    return column.factor is not None and not 1 / _FACTOR < column.factor < _FACTOR


def has_unmoved_test(run: Run, use: Use) -> bool:
    """Return whether the model was also scored on rows like those of training, so that these are a test of others."""
    others = [each.evaluation for each in run.derive(reading.scored) if each.fit is use.fit and each.is_held_out]
    return any(each.source != "eval_set" and each.shift and not each.shift.moved for each in others)


def described(column: MovedColumn) -> Evidence:
    return Evidence(column.name, f"{_moments(*column.given)}, but {_moments(*column.trained)} in training")


def _moments(mean: float, deviation: float) -> str:
    if math.isnan(mean):
        return "one value or none"
    return f"mean {number(mean)} and deviation {number(deviation)}"


def _refitted(rule: Detector, use: Use) -> Diagnosis | None:
    step = next((each for each in use.evaluation.steps if each.replaces is not None), None)
    if step is None:
        return None
    return rule.diagnose(
        Severity.WARNING,
        f"{step.name} was fitted again on the {step.rows:,} rows that the model then predicts",
        explanation="They are prepared with other values than the rows that the model learned from.",
        confidence=0.9,
        location=step.location,
        evidence=[Evidence("training rows", f"went through the {step.name} fitted{reading.at(step.replaces or '')}")],
        suggestions=["Call transform here, with the step that was fitted on the training rows, or use a Pipeline."],
        subject="refitted",
    )


def _misplaced(use: Use) -> list[Evidence]:
    shift = use.evaluation.shift
    if shift is None:
        return []
    if shift.misplaced:
        return [Evidence(new, f"is in the place of {old}") for new, old in shift.misplaced]
    # In another order, each column that is out of place takes the place of another that is.
    swapped = [each for each in shift.columns if each.resembles]
    is_permutation = len({each.resembles for each in swapped}) >= 2 and 2 * len(swapped) > len(shift.columns)
    if not is_permutation or all(each.drifts for each in swapped):
        return []
    return [Evidence(each.name, f"is spread as {each.resembles} was in training") for each in swapped]


def _reordered(rule: Detector, use: Use) -> Diagnosis | None:
    evidence = _misplaced(use)
    if not evidence:
        return None
    names = listed([each.metric for each in evidence])
    return rule.diagnose(
        Severity.WARNING,
        f"The columns reach the model in another order than in training: {names}",
        explanation="The model goes by position, so it takes one feature for another.",
        confidence=0.9,
        location=use.evaluation.location,
        evidence=[*evidence[:_SHOWN], Evidence("model", reading.whose(use))],
        suggestions=["Select the columns by the one list that training used: frame[features]."],
        subject="order",
    )


def _is_rescaled(run: Run, use: Use) -> bool:
    shift = use.evaluation.shift
    if shift is None or shift.moved < 2 or 2 * shift.moved < shift.compared:
        return False
    is_scored = use.evaluation.has_labels
    steady = [each for each in shift.columns if not each.drifts]
    if 2 * len(steady) <= len(shift.columns) or (not is_scored and shift.compared < _FEWEST_COLUMNS_UNSCORED):
        return False
    if is_scored and has_unmoved_test(run, use):
        return False
    are_scaled = 2 * sum(map(is_scaled, steady)) > len(steady)
    # Rows from another domain leave the standard scale too, but by an offset, and keep their spread.
    has_other_spread = any(each.factor and not 1 / 2 < each.factor < 2 for each in steady)
    return (is_scored and are_scaled) or (shift.standardised is not None and has_other_spread)


def _rescaled(rule: Detector, run: Run, use: Use) -> Diagnosis | None:
    shift: Shift | None = use.evaluation.shift
    if shift is None or not _is_rescaled(run, use):
        return None
    advice = {
        "training": "The training rows were scaled. Put these through the same step, or use a Pipeline.",
        "given": "These rows are scaled, and the training rows were not. Fit on scaled rows, or use a Pipeline.",
        None: "Prepare both with the same code, and with the training set's statistics.",
    }
    return rule.diagnose(
        Severity.WARNING,
        f"{shift.moved:,} of {shift.compared:,} columns reach the model on another scale than in training",
        explanation="The model is given inputs unlike those that it learned from.",
        confidence=0.85,
        location=use.evaluation.location,
        evidence=[*map(described, shift.columns[:_SHOWN]), Evidence("model", reading.whose(use))],
        suggestions=[advice[shift.standardised]],
        subject="scale",
    )
