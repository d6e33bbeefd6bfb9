"""The answer to "is this run worse than that one?".

The first of these that is beyond noise decides: a validation score, the validation loss, a training score, the training
loss, and the speed. Beside a validation loss, training results count only if one is NaN, since regularisation worsens
them on purpose.
"""

from __future__ import annotations

import math
from collections.abc import Container, Sequence

import numpy as np

from mlflow_doctor.analysis.compare.differences import changed_hyperparameters, changed_settings, differences
from mlflow_doctor.analysis.compare.parting import parting_step
from mlflow_doctor.analysis.compare.results import results
from mlflow_doctor.analysis.compare.settling import next_step
from mlflow_doctor.analysis.compare.speed import speed
from mlflow_doctor.core.comparison import Comparison, Measure, Verdict
from mlflow_doctor.core.evidence.references import RunProfile
from mlflow_doctor.core.evidence.time import PHASE_NAMES, PHASES
from mlflow_doctor.core.roles import is_of_validation
from mlflow_doctor.core.text import listed


def compare(
    run: RunProfile, baseline: RunProfile, tolerance: float | None = None, direct_rules: Container[str] = ()
) -> Comparison:
    """Compare a run with a baseline. `direct_rules` are the rules that judge evidence other than curves."""
    with np.errstate(all="ignore"):  # Curves hold NaN and infinity.
        measures = [*results(run, baseline, tolerance), *speed(run, baseline)]
        decisive = deciding(measures)
        step = _parting_step(measures, decisive)
    verdict: Verdict = "unknown"
    if decisive:
        verdict = decisive.verdict
    elif measures and not _lost_in_both(measures):
        verdict = "same"
    about_speed = decisive is not None and decisive.kind == "speed"
    found = differences(run, baseline, about_speed, direct_rules)
    settling = None
    if not about_speed:  # `diff` compares values, and not times.
        settling = next_step(run, baseline)
    return Comparison(
        run=run.name,
        baseline=baseline.name,
        verdict=verdict,
        summary=_summary(run, baseline, measures, decisive),
        parts_at_step=step,
        measures=measures,
        differences=found.causes,
        harmless=found.harmless,
        next_step=settling,
    )


def nearest_first(run: RunProfile, references: Sequence[RunProfile]) -> list[RunProfile]:
    """Return the references in the order of how like the run they were set up."""

    def distance(reference: RunProfile) -> tuple[int, int]:
        return len(changed_hyperparameters(run, reference)), len(changed_settings(run, reference))

    return sorted(references, key=distance)


def against_references(
    run: RunProfile, references: Sequence[RunProfile], direct_rules: Container[str] = ()
) -> Comparison | None:
    """Return the comparison with the nearest reference, if the run is worse than every one."""
    comparisons = [compare(run, each, direct_rules=direct_rules) for each in nearest_first(run, references)]
    comparisons = [each for each in comparisons if each.verdict != "unknown"]
    if comparisons and all(each.verdict == "worse" for each in comparisons):
        return comparisons[0]
    return None


def is_held_out(measure: Measure) -> bool:
    return measure.kind == "eval_loss" or (measure.kind == "score" and is_of_validation(measure.name))


def deciding(measures: Sequence[Measure]) -> Measure | None:
    """Return the measure that gives the verdict, or None if all that count are within noise.

    Held-out results count first, and speed last. A score outweighs a loss, which regularisation may raise.
    """
    counted = [each for each in measures if each.verdict in ("better", "worse")]
    if _lost_in_both(measures):  # Neither of two broken runs is the better for its speed.
        counted = [each for each in counted if each.kind != "speed"]
    if any(each.kind == "eval_loss" for each in measures):
        counted = [each for each in counted if not _is_finite_training_result(each)]
    return min(counted, key=_precedence, default=None)


def _lost_in_both(measures: Sequence[Measure]) -> list[str]:
    """Return the names of the results that end as NaN or infinity in both runs."""
    return [each.name for each in measures if each.verdict == "unknown"]


def _is_finite_training_result(measure: Measure) -> bool:
    is_of_training = measure.kind != "speed" and not is_held_out(measure)
    return is_of_training and math.isfinite(measure.value) and math.isfinite(measure.baseline)


def _precedence(measure: Measure) -> tuple[bool, ...]:
    return not is_held_out(measure), measure.kind == "speed", measure.kind != "score", measure.verdict != "worse"


def _parting_step(measures: Sequence[Measure], decisive: Measure | None) -> int | None:
    if decisive is None or decisive.kind == "speed":
        return None
    alike = [each for each in measures if each.verdict == decisive.verdict]
    alike.sort(key=lambda each: each.kind != "loss")  # The training loss has the most points, so it tells best.
    return next((step for step in map(parting_step, alike) if step is not None), None)


def _summary(run: RunProfile, baseline: RunProfile, measures: Sequence[Measure], decisive: Measure | None) -> str:
    if not measures:
        return f"{run.name} and {baseline.name} have no loss, score or speed in common"
    lost = _lost_in_both(measures)
    if lost and decisive is None:
        return f"{run.name} and {baseline.name} both end with no finite {listed(lost)}, so neither is the better"
    other = baseline.name
    if not (run.finished and baseline.finished):
        other += " so far"
    if decisive is None:
        return f"{run.name} is within noise of {other}"
    verdict = decisive.verdict
    values = f"{decisive.shown(decisive.value)} against {decisive.shown(decisive.baseline)}"
    if decisive.kind != "speed":
        if decisive.is_last_value:
            return f"{run.name} is {verdict} than {other}: {decisive.name} is {values}"
        return f"{run.name} is {verdict} than {other}: {decisive.name} ends around {values}"
    pace = f"{decisive.name} is typically {values}"
    if verdict == "worse":
        return f"{run.name} is slower than {other}: {pace}{_phase_that_differs(slow=run, fast=baseline)}"
    return f"{run.name} is faster than {other}: {pace}{_phase_that_differs(slow=baseline, fast=run)}"


def _phase_that_differs(slow: RunProfile, fast: RunProfile) -> str:
    if slow.budget is None or fast.budget is None:
        return ""
    gaps = {phase: slow.budget.per_step(phase) - fast.budget.per_step(phase) for phase in PHASES}
    phase = max(gaps, key=gaps.__getitem__)
    if 2 * gaps[phase] > sum(gaps.values()) > 0:
        return f", and most of the difference is in {PHASE_NAMES[phase]}"
    return ""
