"""The rule accumulation-not-averaged."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass

from mlflow_doctor.core.detector import Detector
from mlflow_doctor.core.diagnosis import Diagnosis, Evidence, Severity
from mlflow_doctor.core.errors import NotChecked
from mlflow_doctor.core.evidence.facts import Tally
from mlflow_doctor.core.evidence.loop import LoopCounts
from mlflow_doctor.core.evidence.questions import BATCH_WEIGHT
from mlflow_doctor.core.run import Run
from mlflow_doctor.rules.loop import reading

_TOLERANCE = 0.05
"""A small auxiliary term may be added to the mean loss."""


@dataclass
class AccumulationNotAveraged(Detector):
    """The Trainer adds up the losses of accumulated batches, where it should average them.

    If `forward` takes `**kwargs`, the Trainer expects a loss that is divided by `num_items_in_batch`, and does not
    divide it again. A plain mean then makes the logged loss and the gradient as many times too large as there are
    batches in a step.

    Fires when the Trainer calls backward on each batch's whole mean loss. A plain loop is quiet, since a sum may be
    meant there.

    Bad:

        def forward(self, input_ids, labels=None, **kwargs):
            return self.lm(input_ids=input_ids, labels=labels)

    Mended:

        def forward(self, input_ids, labels=None, **kwargs):
            return self.lm(input_ids=input_ids, labels=labels, **kwargs)
    """

    rule = "accumulation-not-averaged"
    needs = ("loop",)
    explains = (*reading.POOR_LEARNING, *reading.INSTABILITY)

    steps: int = 3
    """How many sampled steps must show it."""

    def detect(self, run: Run) -> Iterator[Diagnosis]:
        loop = run.evidence[LoopCounts]
        if loop.framework not in ("trainer", "trl"):
            raise NotChecked("the loop is not a Hugging Face Trainer's")
        found = reading.facts(run, BATCH_WEIGHT, "no loss of torch's was seen in a step of several batches")
        for _, tally in reading.persistent(found, "measured", self.steps):
            if not _is_undivided(tally, loop.world_size):
                continue
            batches = tally.details["batches"]
            yield self.diagnose(
                Severity.WARNING,
                f"The losses of {batches} accumulated batches are added up, and not averaged",
                explanation=f"The logged loss and the gradient are {batches} times too large.",
                confidence=0.9,
                step=tally.first,
                location=tally.location,
                evidence=[
                    Evidence("loss", f"backward was given a batch's undivided mean on {tally.count} sampled steps")
                ],
                suggestions=[
                    "In forward or compute_loss, sum the loss and divide it by num_items_in_batch.",
                    "Or set trainer.model_accepts_loss_kwargs = False, so that the Trainer divides it.",
                ],
            )


def _is_undivided(tally: Tally, world_size: int) -> bool:
    """Return whether backward was given the whole mean loss of each batch."""
    weights = [each for each in (tally.low, tally.high) if each is not None]
    if not weights:
        return False
    # The Trainer multiplies by the number of processes, since DDP averages over them.
    return _are_near(weights, 1) or _are_near(weights, world_size)


def _are_near(weights: list[float], whole: int) -> bool:
    return all(abs(each / whole - 1) <= _TOLERANCE for each in weights)
