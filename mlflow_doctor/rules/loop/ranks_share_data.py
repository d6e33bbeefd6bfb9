"""The rule ranks-share-data."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass

from mlflow_doctor.core.detector import Detector
from mlflow_doctor.core.diagnosis import Diagnosis, Evidence, Severity
from mlflow_doctor.core.errors import NotChecked
from mlflow_doctor.core.evidence.loop import LoopCounts
from mlflow_doctor.core.evidence.questions import (
    RANK_BATCHES,
    Match,
    detail,
)
from mlflow_doctor.core.run import Run
from mlflow_doctor.rules.loop import reading


@dataclass
class RanksShareData(Detector):
    """Data-parallel ranks train on the same batches.

    The average of equal gradients is that gradient, so the extra devices add nothing.

    Fires when ranks in one DDP or FSDP group have the same batch on nearly every compared step. Tensor-parallel
    ranks, which are meant to share a batch, are quiet. Every rank must import mlflow.

    Use a `DistributedSampler`, or shard the dataset by rank.

    Bad:

        loader = DataLoader(dataset, batch_size=32, shuffle=True)
        for epoch in range(epochs):
            train_one_epoch()

    Mended:

        loader = DataLoader(dataset, batch_size=32, sampler=DistributedSampler(dataset))
        for epoch in range(epochs):
            loader.sampler.set_epoch(epoch)
            train_one_epoch()
    """

    rule = "ranks-share-data"
    needs = ("loop",)
    explains = ("worse-than-reference", "invariant-violated")

    steps: int = 5
    """How many comparisons must find the same batch."""

    def detect(self, run: Run) -> Iterator[Diagnosis]:
        loop = run.evidence[LoopCounts]
        if loop.world_size < 2:
            raise NotChecked("the run has one process")
        found = reading.facts(run, RANK_BATCHES, "no batches of data-parallel ranks could be compared", "ranks")
        shared = next(reading.persistent(found, Match.SAME, self.steps), None)
        if shared is None:
            return
        fact, tally = shared
        seen = f"the same on {detail(RANK_BATCHES, tally)} in {tally.count} of {fact.total} comparisons"
        yield self.diagnose(
            Severity.WARNING,
            "Data-parallel ranks train on the same batches",
            explanation="They compute the same gradient, so the run costs more devices and learns what one would.",
            confidence=0.95,
            step=reading.onset(tally),
            location=tally.location,
            evidence=[Evidence("batch", seen)],
            suggestions=[
                "Give the DataLoader a DistributedSampler, and call its set_epoch() before each epoch.",
                "For an iterable dataset or random indices, shard or seed by rank.",
            ],
        )
