"""The rule suspected-mistake."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass

from mlflow_doctor.core.detector import Detector
from mlflow_doctor.core.diagnosis import Diagnosis, Evidence, Severity
from mlflow_doctor.core.evidence.review import FixTrial, Review, Suspicion
from mlflow_doctor.core.run import Run
from mlflow_doctor.core.text import counted, listed, number
from mlflow_doctor.rules.differences import partings

_CONFIDENCES = {"high": 0.8, "medium": 0.6, "low": 0.3}
"""What each of the reviewer's words is shown as."""
_NOTICEABLE = 0.05
"""A loss that differs by less than this share has not changed its pace."""


@dataclass
class SuspectedMistake(Detector):
    """A language model that read the code which ran takes a line for a mistake.

    This is an opinion, so it is never more than a warning, and only info if the model says that it is unsure. A finding
    whose file, line or quoted code is not in the listing is dropped.

    Bad:

        gain = 1 / math.log2(rank + 1)  # rank counts from 0

    Mended:

        gain = 1 / math.log2(rank + 2)
    """

    rule = "suspected-mistake"
    needs = (Review,)

    def detect(self, run: Run) -> Iterator[Diagnosis]:
        review = run.evidence[Review]
        for suspicion in review.suspicions:
            yield self._diagnose(review.reviewer, suspicion)

    def _diagnose(self, reviewer: str, suspicion: Suspicion) -> Diagnosis:
        evidence = [Evidence(reviewer, f"a language model's opinion, with {suspicion.confidence} confidence")]
        if suspicion.trial is not None:
            evidence += [Evidence("with the fix", each) for each in _outcomes(suspicion.trial)]
        return self.diagnose(
            Severity.INFO if suspicion.confidence == "low" else Severity.WARNING,
            f"A model suspects: {suspicion.problem}",
            location=suspicion.place,
            subject=suspicion.place,
            explanation=suspicion.why,
            confidence=_CONFIDENCES[suspicion.confidence],
            evidence=evidence,
            suggestions=[f"Change it to: {suspicion.fix}"] if suspicion.fix else [],
        )


def _no_change(trial: FixTrial) -> str:
    compared = []
    if trial.equal_steps:
        compared.append(counted(trial.equal_steps, "step"))
    if trial.evaluations:
        compared.append(counted(trial.evaluations, "evaluation"))
    if not compared:
        return "it runs, and gives no loss or score to compare"
    return f"nothing changed in {listed(compared)}"


def _outcomes(trial: FixTrial) -> Iterator[str]:
    if trial.failure:
        yield trial.failure
        return
    parting = trial.parting
    if parting is None:
        yield _no_change(trial)
    elif parting.subject and parting.run.value is not None and parting.baseline.value is not None:
        values = f"{parting.run.value:.4g} and not {parting.baseline.value:.4g}"
        yield f"the training is the same, and {parting.subject} is {values}"
    else:
        yield f"the run changes at step {parting.step}, {partings.where(parting)}"
    if trial.findings_gone:
        yield f"{listed(trial.findings_gone)} went away"
    if trial.losses and parting is not None:
        fixed, original = trial.losses
        if abs(fixed - original) > _NOTICEABLE * abs(original):
            pace = "faster" if fixed < original else "more slowly"
            yield f"the loss falls {pace}: its mean over the last steps is {number(fixed)} and not {number(original)}"
