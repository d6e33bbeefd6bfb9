"""The rule worse-than-reference."""

from __future__ import annotations

import math
from collections.abc import Iterator
from dataclasses import dataclass, replace
from itertools import pairwise

import numpy as np

from mlflow_doctor.analysis.curves.scores import Score, score_of
from mlflow_doctor.analysis.curves.setup import setup
from mlflow_doctor.analysis.curves.splits import SCORES
from mlflow_doctor.analysis.invariants.references import COMPARED_ROLES, GoodRun, References
from mlflow_doctor.core.detector import Detector
from mlflow_doctor.core.diagnosis import Diagnosis, Evidence, Severity
from mlflow_doctor.core.errors import NotChecked
from mlflow_doctor.core.run import Run
from mlflow_doctor.core.scores import OTHER, REWARD
from mlflow_doctor.core.series import Series
from mlflow_doctor.core.text import listed, number
from mlflow_doctor.rules.reference.differences import (
    Changes,
    differing_hyperparameters,
    differing_packages,
    differing_params,
    is_trial,
)

_FEWEST_POINTS = {"loss": 16, "train_score": 16, "eval_loss": 4, "eval_score": 4}
"""Each quarter needs a point, and several of a noisy training loss."""
_QUARTERS = 4
"""The last quarter gives the result, and the one before it shows whether the gap is closing."""
_START_SHARE = 1 / 50
"""The reference's first level is that of this share of its points."""
_LEAST_LEARNED_SHARE, _LEARNED_SHARE_IF_NEGATIVE = 0.03, 0.25
"""A ratio means nothing near or below zero, so the gap must also be this share of what the reference learned."""
_LEAST_SCORE_GAP, _CLEAR_SCORE_GAP = 0.03, 0.08
"""Seeds move a share by a few points. The first gap counts where it is also `ratio` times the errors."""
_CLOSING_SCORE_GAP = 0.1
"""The noise of a score that is logged once is unknown, so it must be this much worse."""
_SIGMAS, _LEARNED_SIGMAS = 5, 10
"""The gap must be this many standard errors, and so must the fall of a reference that is below zero."""
_CATCHING_UP_SHARE = 1 / 3
"""A run that closed this share of its gap in the last quarter may only be slower."""
_MOST_SHOWN, _LONGEST_VALUE = 8, 80
"""This many differences are listed, with this many characters of each value."""


@dataclass(frozen=True)
class Comparison:
    """Of the last quarter of the steps that both curves cover."""

    good: GoodRun
    metric: str
    first_step: int
    last_step: int
    level: float
    good_level: float
    is_worse: bool
    is_catching_up: bool
    is_held_out: bool
    is_behind: bool = False
    """The gap is at least half of what `is_worse` takes."""

    @property
    def is_median(self) -> bool:
        return self.first_step < self.last_step


@dataclass
class WorseThanReference(Detector):
    """The loss or the score ends clearly worse than that of the reference runs, at the same steps.

    A run with shuffled labels or a saturated model still learns something, so its curve alone looks healthy. Only
    comparison with a good run shows how much is missing.

    Fires when a loss or a score stays well behind that of every reference, by more than the noise of either. It is
    only info for a trial of a sweep (a nested run, or one that Optuna, Ray Tune or a W&B sweep has marked), for a run
    that is merely slower and is catching up, and when only training is worse, as it is with more regularisation.

    Start with the params and package versions that the diagnosis lists as different.

    Bad:

        optimizer = torch.optim.AdamW(model.parameters(), weight_decay=10)  # the reference had 0.01

    Mended:

        optimizer = torch.optim.AdamW(model.parameters(), weight_decay=0.01)
    """

    rule = "worse-than-reference"
    needs = ("references",)
    uses = COMPARED_ROLES

    ratio: float = 1.4
    """How many times the reference's loss this run's must be."""

    def detect(self, run: Run) -> Iterator[Diagnosis]:
        references: References = run.references
        by_role = [self._compare_all(run, role, references["runs"]) for role in COMPARED_ROLES]
        if not any(by_role):
            reason = "no reference has enough points of the same loss or score at the same steps"
            raise NotChecked(reason if references["runs"] else "an invariants file holds no curves")
        worse = [found for found in by_role if found and all(each.is_worse for each in found)]
        if worse:
            held_out = [each for found in by_role for each in found if each.is_held_out]
            is_validated = not all(each.is_behind for each in held_out)
            yield self._report(run, worse, only_training=is_validated and not worse[0][0].is_held_out)

    def _compare_all(self, run: Run, role: str, goods: list[GoodRun]) -> list[Comparison]:
        ours = run.series(role)
        # Returns differ too much from seed to seed, and the level of such a loss says nothing of progress.
        is_score = role in SCORES
        if score_of(ours).kind in (REWARD, OTHER) if is_score else run.derive(setup).meaningless_level:
            return []
        found = (self._compare(ours.finite(), good, role, run.finished) for good in goods if role in good["curves"])
        return [each for each in found if each is not None]

    def _compare(self, ours: Series, good: GoodRun, role: str, finished: bool) -> Comparison | None:
        curve = good["curves"][role]
        theirs = Series(curve["name"], np.array(curve["steps"], np.int64), np.array(curve["values"], np.float64))
        if not len(ours) or not len(theirs):
            return None
        if role not in SCORES:
            return self._compare_curves(ours, theirs, good, role, finished)
        our_score, their_score = score_of(ours), score_of(theirs)
        if our_score.kind is not their_score.kind:
            return None
        if max(len(ours), len(theirs)) == 1:
            return _compare_closing(our_score, their_score, good) if finished and ours.name == theirs.name else None
        ours, theirs = (
            replace(each.points, values=each.shortfall(each.points.values)) for each in (our_score, their_score)
        )
        found = self._compare_curves(ours, theirs, good, role, finished, our_score.kind.is_share)
        return found and replace(
            found, level=our_score.from_shortfall(found.level), good_level=our_score.from_shortfall(found.good_level)
        )

    def _compare_curves(
        self, ours: Series, theirs: Series, good: GoodRun, role: str, finished: bool, is_share: bool = False
    ) -> Comparison | None:
        """Lower is better in both."""
        first, last = int(max(ours.steps[0], theirs.steps[0])), int(min(ours.steps[-1], theirs.steps[-1]))
        if min(len(ours.between(first, last)), len(theirs.between(first, last))) < _FEWEST_POINTS[role]:
            return None
        if not finished and 2 * last < theirs.steps[0] + theirs.steps[-1]:  # early on, seeds differ a great deal
            return None
        cuts = np.linspace(first, last, _QUARTERS + 1)
        *_, our_third, our_last = (ours.between(*span) for span in pairwise(cuts))
        *_, their_third, their_last = (theirs.between(*span) for span in pairwise(cuts))
        level, good_level = our_last.median(), their_last.median()
        gap, earlier_gap = level - good_level, our_third.median() - their_third.median()
        error = math.hypot(*(each.noise() / math.sqrt(max(1, len(each))) for each in (our_last, their_last)))
        learned = theirs.head(max(1, int(len(theirs) * _START_SHARE))).median() - good_level
        if is_share:
            least = min(max((self.ratio - 1) * good_level, _LEAST_SCORE_GAP), _CLEAR_SCORE_GAP)
        elif good_level > 0:
            least = max((self.ratio - 1) * good_level, _LEAST_LEARNED_SHARE * learned)
        else:
            least = _LEARNED_SHARE_IF_NEGATIVE * learned if learned > _LEARNED_SIGMAS * error else math.inf
        # Seeds differ in when the loss falls. A run that has only reached the reference's halfway loss is just late.
        halfway = theirs.between((cuts[1] + cuts[2]) / 2, (cuts[2] + cuts[-2]) / 2).median()
        is_worse = gap > max(least, _SIGMAS * error) and earlier_gap > least / 2 and level > halfway
        is_catching_up = our_third.median() - level > gap * _CATCHING_UP_SHARE
        is_held_out = role.startswith("eval")
        return Comparison(
            good,
            ours.name,
            int(cuts[-2]),
            last,
            level,
            good_level,
            is_worse,
            is_catching_up,
            is_held_out,
            gap > least / 2,
        )

    def _report(self, run: Run, worse: list[list[Comparison]], only_training: bool) -> Diagnosis:
        def closest(found: list[Comparison]) -> Comparison:
            return min(
                found,
                key=lambda each: (len(differing_hyperparameters(run, each.good)), abs(each.level - each.good_level)),
            )

        shown = [closest(found) for found in worse]
        main = shown[0]
        tuned = differing_hyperparameters(run, main.good)
        params, packages = differing_params(run, main.good), differing_packages(run, main.good)
        is_late = all(each.is_catching_up for each in shown)
        differ = f"{listed(list(tuned))} {'differs' if len(tuned) == 1 else 'differ'} from the reference"
        is_excused = is_late or bool(tuned and (is_trial(run) or only_training))
        if tuned and is_trial(run):
            explanation = f"That is to be expected in a sweep, where {differ}."
        elif is_late:
            explanation = "It is still improving, so the run may only be slower."
        elif tuned:
            explanation = f"{'Validation is no worse' if only_training else 'This is beyond the noise'}, and {differ}."
        else:
            explanation = "No known hyperparameter differs, so suspect the data, the code or the environment."
        evidence = [
            Evidence(
                each.metric,
                f"{number(each.level)} against {number(each.good_level)} in {each.good['name']}, "
                + (f"as medians of steps {each.first_step} to {each.last_step}" if each.is_median else "at the end"),
            )
            for each in shown
        ]
        level = "around " * main.is_median + number(main.level)
        suggestions = [f"Go back to the reference's {listed(list(tuned))}."] * bool(tuned and not is_excused)
        suggestions += [f"Try the reference's version of {listed(list(packages))}."] * bool(packages)
        return self.diagnose(
            Severity.INFO if is_excused else Severity.WARNING,
            f"{main.metric} is {level}, where {main.good['name']} had {number(main.good_level)}",
            explanation=explanation,
            confidence=0.6 if is_excused else 0.85,
            step=main.last_step,
            evidence=[*evidence, *_as_evidence(tuned | params), *_as_evidence(packages)],
            suggestions=[*suggestions, "Compare a few batches, with their labels, and the code with the reference's."],
        )


def _compare_closing(ours: Score, theirs: Score, good: GoodRun) -> Comparison | None:
    if not ours.kind.is_share:
        return None
    step, is_worse = int(ours.points.steps[0]), theirs.now - ours.now >= _CLOSING_SCORE_GAP
    name = ours.points.name
    return Comparison(good, name, step, step, ours.now * ours.scale, theirs.now * ours.scale, is_worse, False, True)


def _as_evidence(changes: Changes) -> list[Evidence]:
    return [
        Evidence(name, f"was {then[:_LONGEST_VALUE]}, is {now[:_LONGEST_VALUE]}")
        for name, (then, now) in list(changes.items())[:_MOST_SHOWN]
    ]
