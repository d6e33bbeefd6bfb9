"""Draws the losses of two dry runs that should be equal, one over the other."""

from __future__ import annotations

from dataclasses import dataclass, replace

import numpy as np

from mlflow_doctor.core.evidence.differences import Losses, LossPair, Resume, RunComparison
from mlflow_doctor.core.evidence.store import EvidenceStore
from mlflow_doctor.core.series import Series
from mlflow_doctor.render.plot import OPTIMIZER_STEP, Plot, plot, shared_span


@dataclass(frozen=True)
class Pair:
    """Two runs' losses, with the names that their finding gives them."""

    losses: LossPair
    run: str
    baseline: str

    def plots(self, mark: int | None = None) -> list[Plot]:
        """Return both curves in one plot, and then their gap, since a small one hides under the width of a line."""
        ours = _series(self.losses.run)
        theirs = _series(self.losses.baseline)
        steps, in_ours, in_theirs = np.intersect1d(ours.steps, theirs.steps, return_indices=True)
        if not len(steps):
            return []
        remarks = ["read at backward()"]
        if self.losses.is_in_parts:
            remarks.append("summed over a step's passes, and averaged over ranks")
        is_same = np.array_equal(ours.values[in_ours], theirs.values[in_theirs], equal_nan=True)
        if is_same:
            remarks.append("the two losses are the same")
        both = plot(ours, mark, baseline=theirs, unit=OPTIMIZER_STEP)
        both = replace(both, remarks=[*remarks, *both.remarks], legend=[self.run, self.baseline])
        if is_same or len(steps) == 1:
            return [both]
        with np.errstate(invalid="ignore"):
            gap = Series("the gap", steps, ours.values[in_ours] - theirs.values[in_theirs])
        between = plot(gap, mark, span=shared_span(theirs, [ours]), unit=OPTIMIZER_STEP)
        return [both, replace(between, remarks=[f"{self.run} minus {self.baseline}", *between.remarks])]


def pairs_in(evidence: EvidenceStore) -> dict[str, Pair]:
    """Return the pairs of a `diff` or a `check --resume`, each by the rule whose finding it shows."""
    pairs = {}
    compared = evidence.get(RunComparison)
    if compared and compared.losses:
        pairs["runs-differ"] = Pair(compared.losses, "this run", "the baseline")
    if compared and compared.losses_from_itself:
        pairs["run-not-repeatable"] = Pair(compared.losses_from_itself, "its second run", "its first run")
    resume = evidence.get(Resume)
    if resume and resume.losses:
        pairs["resume-differs"] = Pair(resume.losses, "the resumed run", "the unbroken run")
    return pairs


def _series(losses: Losses) -> Series:
    return Series("loss", np.array(losses.steps, np.int64), np.array(losses.values, np.float64))
