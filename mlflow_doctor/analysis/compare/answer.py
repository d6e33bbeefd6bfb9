"""The answer to "is this run worse than that one?"."""

from __future__ import annotations

from collections.abc import Container, Sequence

import numpy as np

from mlflow_doctor.analysis.compare.differences import differences
from mlflow_doctor.analysis.compare.profile import RunProfile
from mlflow_doctor.analysis.compare.results import measures, parting_step
from mlflow_doctor.core.comparison import Comparison, Measure, Verdict
from mlflow_doctor.core.evidence.time import PHASE_NAMES, PHASES, Stretch
from mlflow_doctor.core.roles import is_of_validation


def compare(
    run: RunProfile, baseline: RunProfile, tolerance: float | None = None, direct_rules: Container[str] = ()
) -> Comparison:
    with np.errstate(all="ignore"):  # Curves hold NaN and infinity.
        found = list(measures(run, baseline, tolerance))
        deciding = _deciding(found)
        # The training loss has the most points, so it places the step best.
        alike = [each for each in found if deciding and each.verdict == deciding.verdict and deciding.kind != "speed"]
        steps = (parting_step(each) for each in sorted(alike, key=lambda each: each.kind != "loss"))
        step = next((step for step in steps if step is not None), None)
    verdict: Verdict = deciding.verdict if deciding else "same" if found else "unknown"
    about_speed = deciding is not None and deciding.kind == "speed"
    summary = _summary(run, baseline, verdict, deciding)
    return Comparison(
        run.name, baseline.name, verdict, summary, step, found, differences(run, baseline, about_speed, direct_rules)
    )


def against_references(
    run: RunProfile, references: Sequence[RunProfile], direct_rules: Container[str]
) -> Comparison | None:
    """The comparison with the most similar reference, if the run is worse than every one."""
    found = [
        each
        for each in (compare(run, reference, None, direct_rules) for reference in references)
        if each.verdict != "unknown"
    ]
    is_worse = bool(found) and all(each.verdict == "worse" for each in found)
    return min(found, key=lambda each: len(each.differences)) if is_worse else None


def _deciding(found: Sequence[Measure]) -> Measure | None:
    """Held-out results count first, and speed last. A score outweighs a loss, which regularisation may raise."""
    has_held_out_loss = any(each.kind == "eval_loss" for each in found)

    def precedence(each: Measure) -> int | None:
        if each.kind == "score" and is_of_validation(each.name):
            return 0
        if each.kind in ("score", "loss") and has_held_out_loss and np.isfinite([each.value, each.baseline]).all():
            return None
        return ("eval_loss", "score", "loss", "speed").index(each.kind) + 1

    counted = [each for each in found if each.verdict != "same" and precedence(each) is not None]
    return min(counted, key=lambda each: (precedence(each), each.verdict != "worse"), default=None)


def _summary(run: RunProfile, baseline: RunProfile, verdict: Verdict, deciding: Measure | None) -> str:
    so_far = "" if run.finished and baseline.finished else " so far"
    if verdict == "unknown":
        return f"{run.name} and {baseline.name} have no loss, score or speed in common"
    if deciding is None:
        return f"{run.name} is within noise of {baseline.name}{so_far}"
    word = {"worse": "slower", "better": "faster"}[verdict] if deciding.kind == "speed" else verdict
    verb = "is" if deciding.basis == "last value" else "is typically" if deciding.kind == "speed" else "ends around"
    values = f"{deciding.shown(deciding.value)} against {deciding.shown(deciding.baseline)}"
    phase = _phase_that_differs(run.budget, baseline.budget, verdict) if deciding.kind == "speed" else ""
    return f"{run.name} is {word} than {baseline.name}{so_far}: {deciding.name} {verb} {values}{phase}"


def _phase_that_differs(ours: Stretch | None, theirs: Stretch | None, verdict: Verdict) -> str:
    if ours is None or theirs is None:
        return ""
    slow, fast = (ours, theirs) if verdict == "worse" else (theirs, ours)
    gaps = {phase: slow.per_step(phase) - fast.per_step(phase) for phase in PHASES}
    phase = max(gaps, key=gaps.__getitem__)
    return f", and most of the difference is in {PHASE_NAMES[phase]}" * (2 * gaps[phase] > sum(gaps.values()) > 0)
