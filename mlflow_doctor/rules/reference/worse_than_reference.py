"""The rule worse-than-reference."""

from __future__ import annotations

import math
from collections.abc import Iterator
from dataclasses import dataclass, replace

import numpy as np

from mlflow_doctor.analysis.compare.answer import compare, deciding, is_held_out, nearest_first
from mlflow_doctor.analysis.compare.differences import changed_hyperparameters, changed_params, changed_settings
from mlflow_doctor.analysis.compare.parting import on_shared_steps
from mlflow_doctor.analysis.compare.profile import COMPARED_ROLES, profile_of
from mlflow_doctor.analysis.curves.scores import score_of
from mlflow_doctor.analysis.curves.setup import setup
from mlflow_doctor.core.comparison import Comparison, Difference, Measure
from mlflow_doctor.core.detector import Detector
from mlflow_doctor.core.diagnosis import Diagnosis, Evidence, Severity
from mlflow_doctor.core.errors import NotChecked
from mlflow_doctor.core.evidence.references import References, RunProfile
from mlflow_doctor.core.roles import words_of
from mlflow_doctor.core.run import Run
from mlflow_doctor.core.scores import OTHER, REWARD
from mlflow_doctor.core.series import Series
from mlflow_doctor.core.text import listed, number

_FEWEST_HELD_OUT_POINTS = 4
"""Each quarter of the run needs a point."""
_FEWEST_TRAINING_POINTS = 16
"""Of a noisy training curve, each needs several."""
_QUARTERS = 4
"""A gap must hold in the last quarter, and the one before it shows whether it is closing."""
_SIGMAS = 5
"""The gap between the medians of the last quarter must be this many standard errors."""
_LEARNED_SHARE_IF_NEGATIVE = 0.25
"""A ratio means nothing below zero, so there the gap must be this share of what the reference learned."""
_LEAST_SCORE_GAP = 0.03
"""Seeds move a share by a few points. This gap counts where it is also `ratio` times the errors."""
_CLEAR_SCORE_GAP = 0.08
"""This one always counts."""
_CLOSING_SCORE_GAP = 0.1
"""The noise of a score that is logged once is unknown, so it must be this much worse."""
_CATCHING_UP_SHARE = 1 / 3
"""A run that closed this share of its gap in the last quarter may only be slower."""
_MOST_SHOWN = 8
"""This many differences are listed."""
_LONGEST_VALUE = 80
"""Each value is cut to this many characters."""
_CONFIDENCE = {Severity.WARNING: 0.85, Severity.INFO: 0.6}
"""A gap that has an excuse is less likely to be a fault."""
_SWEEP_WORDS = frozenset({"trial", "sweep", "optuna", "hyperopt"})


@dataclass(frozen=True)
class _Gap:
    """How serious the gap in one measure is."""

    measure: Measure
    is_wide: bool
    """Whether it is worth interrupting someone for: large, lasting, and there at equal steps."""
    is_closing: bool = False


@dataclass(frozen=True)
class _Standing:
    """How the run stands against one reference."""

    reference: RunProfile
    comparison: Comparison
    gaps: list[_Gap]
    """Those of the measures that have enough points to tell."""

    @property
    def decisive(self) -> list[Measure]:
        """The loss or the score that gives the verdict. Neither speed nor a NaN, which have rules of their own."""
        measure = deciding(self.comparison.measures)
        if measure is None or measure.kind == "speed" or not math.isfinite(measure.value):
            return []
        return [measure]


@dataclass
class WorseThanReference(Detector):
    """The loss or the score ends clearly worse than that of the reference runs, at the same steps.

    A run with shuffled labels or a saturated model still learns something, so its curve alone looks healthy. Only
    comparison with a good run shows how much is missing.

    Fires when `compare` calls the run worse than every reference, and a loss or a score stays well behind. It is only
    info for a narrower gap, for a trial of a sweep (a nested run, or one that Optuna, Ray Tune or a W&B sweep has
    marked), for a run that is merely slower and is catching up, and when only training is worse, as it is with more
    regularisation.

    Start with the params and package versions that the diagnosis lists as different.

    Bad:

        optimizer = torch.optim.AdamW(model.parameters(), weight_decay=10)  # the reference had 0.01

    Mended:

        optimizer = torch.optim.AdamW(model.parameters(), weight_decay=0.01)
    """

    rule = "worse-than-reference"
    needs = (References,)
    uses = COMPARED_ROLES

    ratio: float = 1.4
    """How many times the reference's loss this run's must be."""

    def detect(self, run: Run) -> Iterator[Diagnosis]:
        references = run.evidence[References].runs
        if not references:
            raise NotChecked("an invariants file holds no curves")
        profile = profile_of(run, "This run")
        standings = [self._standing(run, profile, each) for each in nearest_first(profile, references)]
        standings = [each for each in standings if each.comparison.verdict != "unknown"]
        is_worse = bool(standings) and all(each.comparison.verdict == "worse" for each in standings)

        wide = _wide_against_all(standings)
        # Early on, seeds differ a great deal, so a narrow gap counts only at the end.
        has_ended_worse = is_worse and run.finished and all(each.decisive for each in standings)
        if wide:
            yield self._report_wide(run, profile, standings[0].reference, wide, is_worse)
        elif has_ended_worse:
            closest = min(standings, key=lambda each: sum(gap.is_wide for gap in each.gaps))
            explanation = "That is beyond the noise of the curves, but it is no wide and lasting gap at equal steps."
            yield self._report(profile, closest.reference, closest.decisive, Severity.INFO, explanation)
        elif not any(each.gaps for each in standings):
            raise NotChecked("no reference has enough points of the same loss or score at the same steps")

    def _standing(self, run: Run, profile: RunProfile, reference: RunProfile) -> _Standing:
        comparison = compare(profile, reference)
        gaps = []
        for measure in comparison.measures:
            if _shows_progress(run, measure) and (run.finished or _is_past_halfway(measure, reference)):
                gaps.append(self._gap(measure))
        return _Standing(reference, comparison, list(filter(None, gaps)))

    def _gap(self, measure: Measure) -> _Gap | None:
        """Return how serious a measure's gap is, or None if there are too few points to tell."""
        if max(map(len, measure.curves)) == 1:
            return _closing_gap(measure)
        ours, theirs = on_shared_steps(*(_lower_is_better(each, measure) for each in measure.curves))
        fewest = _FEWEST_TRAINING_POINTS
        if is_held_out(measure):
            fewest = _FEWEST_HELD_OUT_POINTS
        if min(len(ours), len(theirs)) < fewest:
            return None

        first = min(ours.steps[0], theirs.steps[0])
        last = max(ours.steps[-1], theirs.steps[-1])
        *_, half, three_quarters, end = np.linspace(first, last, _QUARTERS + 1)
        our_third, their_third = (each.between(half, three_quarters).median() for each in (ours, theirs))
        last_quarters = [each.between(three_quarters, end) for each in (ours, theirs)]
        our_last, their_last = (each.median() for each in last_quarters)
        gap = our_last - their_last
        error = math.hypot(*(each.noise() / math.sqrt(max(1, len(each))) for each in last_quarters))
        least = self._least_gap(measure, level=their_last, learned=theirs.values[0] - their_last)
        # Seeds differ in when the loss falls. A run that has only reached the reference's halfway loss is just late.
        reach = (end - three_quarters) / 2
        is_only_late = our_last <= theirs.between(half - reach, half + reach).median()
        is_lasting = gap > max(least, _SIGMAS * error) and our_third - their_third > least / 2 and not is_only_late
        return _Gap(
            measure,
            is_wide=measure.verdict == "worse" and is_lasting,
            is_closing=our_third - our_last > gap * _CATCHING_UP_SHARE,
        )

    def _least_gap(self, measure: Measure, level: float, learned: float) -> float:
        by_ratio = (self.ratio - 1) * level
        if measure.kind == "score" and score_of(measure.curves[0]).kind.is_share:
            return min(max(by_ratio, _LEAST_SCORE_GAP), _CLEAR_SCORE_GAP)
        if level > 0:
            return by_ratio
        return _LEARNED_SHARE_IF_NEGATIVE * abs(learned)

    def _report_wide(
        self, run: Run, profile: RunProfile, reference: RunProfile, wide: list[_Gap], is_worse: bool
    ) -> Diagnosis:
        tuned = [each.name for each in changed_hyperparameters(profile, reference)]
        differ = f"{listed(tuned)} differ from the reference"
        if len(tuned) == 1:
            differ = f"{tuned[0]} differs from the reference"

        severity = Severity.INFO
        if tuned and _is_trial(run):
            explanation = f"That is to be expected in a sweep, where {differ}."
        elif all(each.is_closing for each in wide):
            explanation = "It is still improving, so the run may only be slower."
        elif not is_worse and tuned:
            explanation = f"Validation is no worse, and {differ}."
        elif not is_worse:
            explanation = "Validation is no worse."
        elif tuned:
            severity = Severity.WARNING
            explanation = f"This is beyond the noise, and {differ}."
        else:
            severity = Severity.WARNING
            explanation = "No known hyperparameter differs, so suspect the data, the code or the environment."
        return self._report(profile, reference, [each.measure for each in wide], severity, explanation)

    def _report(
        self, profile: RunProfile, reference: RunProfile, measures: list[Measure], severity: Severity, explanation: str
    ) -> Diagnosis:
        tuned = changed_hyperparameters(profile, reference)
        params = list(dict.fromkeys([*tuned, *changed_params(profile, reference)]))
        packages = [each for each in changed_settings(profile, reference) if each.kind == "package"]
        files = [each.name for each in changed_settings(profile, reference) if each.kind == "file"]
        suggestions = []
        if tuned and severity is Severity.WARNING:
            suggestions.append(f"Go back to the reference's {listed([each.name for each in tuned])}.")
        if files:
            suggestions.append(f"Look at what has changed in {listed(files)} since the reference.")
        if packages:
            suggestions.append(f"Try the reference's version of {listed([each.name for each in packages])}.")
        suggestions.append("Compare a few batches, with their labels, and the code with the reference's.")

        main = measures[0]
        problem = f"{main.name} is {number(main.value)}, where {reference.name} had {number(main.baseline)}"
        if not main.is_last_value:
            problem += f" ({main.basis})"
        return self.diagnose(
            severity,
            problem,
            explanation=explanation,
            confidence=_CONFIDENCE[severity],
            step=min(each.steps[-1] for each in main.curves),
            evidence=[*(_result(each, reference) for each in measures), *_changes(params), *_changes(packages)],
            suggestions=suggestions,
        )


def _wide_against_all(standings: list[_Standing]) -> list[_Gap]:
    """Return the nearest reference's wide gaps that no other reference contradicts, the held-out ones first."""
    if not standings:
        return []
    narrow = {gap.measure.name for each in standings for gap in each.gaps if not gap.is_wide}
    wide = [gap for gap in standings[0].gaps if gap.measure.name not in narrow]
    return sorted(wide, key=lambda gap: not is_held_out(gap.measure))


def _shows_progress(run: Run, measure: Measure) -> bool:
    """Return whether a measure's level tells how well a run has learned. Returns differ too much from seed to seed."""
    if measure.kind == "speed":
        return False
    if measure.kind == "score":
        return score_of(measure.curves[0]).kind not in (REWARD, OTHER)
    return not run.derive(setup).meaningless_level


def _is_past_halfway(measure: Measure, reference: RunProfile) -> bool:
    """Return whether a running job has come half as far as the reference did."""
    compared = measure.curves[1]
    whole = reference.losses.get(measure.kind) or reference.scores[compared.name]
    return bool(2 * measure.curves[0].steps[-1] >= whole.steps[0] + whole.steps[-1])


def _lower_is_better(series: Series, measure: Measure) -> Series:
    """Return the finite points of a loss, or how far those of a score are from perfect."""
    if measure.kind != "score":
        return series.finite()
    score = score_of(series)
    return replace(score.points, values=score.shortfall(score.points.values))


def _closing_gap(measure: Measure) -> _Gap | None:
    """Return the gap in a result that each run logged once. Only a share has a scale to judge that by."""
    ours, theirs = map(score_of, measure.curves)
    if measure.kind != "score" or not ours.kind.is_share:
        return None
    return _Gap(measure, is_wide=measure.verdict == "worse" and theirs.now - ours.now >= _CLOSING_SCORE_GAP)


def _is_trial(run: Run) -> bool:
    """Return whether the run is one of a sweep, in which most are meant to be worse than the best."""
    is_of_optuna = {"number", "datetime_start"} <= run.tags.keys()
    if run.tags.get("mlflow.parentRunId") or is_of_optuna:
        return True
    return any(_SWEEP_WORDS.intersection(words_of(name)) for name in (run.name, *run.tags, *run.params))


def _result(measure: Measure, reference: RunProfile) -> Evidence:
    values = f"{number(measure.value)} against {number(measure.baseline)}"
    return Evidence(measure.name, f"{values} in {reference.name}, as the {measure.basis}")


def _changes(changes: list[Difference]) -> list[Evidence]:
    return [
        Evidence(each.name, f"was {each.baseline[:_LONGEST_VALUE]}, is {each.value[:_LONGEST_VALUE]}")
        for each in changes[:_MOST_SHOWN]
    ]
