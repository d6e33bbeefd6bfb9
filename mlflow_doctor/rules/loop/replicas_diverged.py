"""The rule replicas-diverged."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass

from mlflow_doctor.core.detector import Detector
from mlflow_doctor.core.diagnosis import Diagnosis, Evidence, Severity
from mlflow_doctor.core.errors import NotChecked
from mlflow_doctor.core.evidence.facts import Fact
from mlflow_doctor.core.evidence.loop import LoopCounts
from mlflow_doctor.core.evidence.questions import (
    REPLICAS,
    Match,
    detail,
)
from mlflow_doctor.core.run import Run
from mlflow_doctor.rules.loop import reading


@dataclass
class ReplicasDiverged(Detector):
    """Weights that DistributedDataParallel should keep equal differ between ranks.

    Each rank then trains its own model on its own share of the data, and the checkpoint is only rank 0's.

    Fires when checksums of the replicated weights differ at the same step, several times in a row or from some step
    to the end of the run. Sharded weights are quiet, as are local SGD and parameters that the wrapper is told to
    ignore. Every rank must import mlflow.

    Call the wrapper, not `wrapper.module`, and change weights or gradients in the same way on every rank.

    Up to eight ranks are compared, four times for each doubling of the run and at least every 256 steps.

    Bad:

        loss = criterion(ddp_model.module(x), y)

    Mended:

        loss = criterion(ddp_model(x), y)
    """

    rule = "replicas-diverged"
    needs = ("loop",)
    explains = (*reading.POOR_LEARNING, "invariant-violated")

    steps: int = 3
    """How many comparisons in a row must differ."""

    def detect(self, run: Run) -> Iterator[Diagnosis]:
        loop = run.evidence[LoopCounts]
        if loop.world_size < 2:
            raise NotChecked("the run has one process")
        found = reading.facts(run, REPLICAS, "no weights are under DistributedDataParallel", "ranks", "sharding")
        apart = list(reading.persistent(found, Match.DIFFERENT, self.steps))
        if not apart and run.finished:  # Comparisons grow rare, so a late difference may get no second one.
            apart = [(fact, fact.answers[Match.DIFFERENT]) for fact in found if _parted_for_good(fact)]
        if apart:
            fact, tally = min(apart, key=lambda each: reading.onset(each[1]))
            seen = f"differ between {detail(REPLICAS, tally)} in {tally.count} of {fact.total} comparisons"
            yield self.diagnose(
                Severity.CRITICAL,
                "The model's replicas differ between ranks",
                explanation="The ranks do not apply the same updates, so each trains a model of its own.",
                confidence=0.95,
                step=reading.onset(tally),
                location=tally.location,
                evidence=[Evidence(reading.names(tally), seen)],
                suggestions=[
                    "Run the forward pass through the DDP wrapper, not its .module, and leave no_sync() before a step.",
                    "Load checkpoints, clip gradients and step the scheduler on every rank, not only on rank 0.",
                ],
            )


def _parted_for_good(fact: Fact) -> bool:
    """Return whether the replicas were equal in every comparison up to some step, and in none after it."""
    same = fact.answers.get(Match.SAME)
    different = fact.answers.get(Match.DIFFERENT)
    return bool(same and different and same.count == same.streak and same.first < different.first)
