"""The rule repeated-batch."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass

from mlflow_doctor.core.detector import Detector
from mlflow_doctor.core.diagnosis import Diagnosis, Evidence, Severity
from mlflow_doctor.core.run import Run
from mlflow_doctor.rules.loop import reading


@dataclass
class RepeatedBatch(Detector):
    """Every step trains on the same batch, though there is more data.

    The training loss falls beautifully, because the model memorises a few examples.

    Fires only with proof of more data: a DataLoader with other batches, or a much larger tensor or NumPy array that
    the batch comes from. Full-batch training is quiet, also on a held-out split or a pool that is kept, as in active
    learning; such a pool is info if it has the size of a batch. Reusing each batch a number of times, as PPO and
    GRPO do, is quiet too.

    Check that the loop uses its loop variable, and that no iterator or seed is made anew on each step.
    """

    rule = "repeated-batch"
    needs = ("loop",)
    explains = ("overfitting", "loss-collapse", "gradient-vanishing", "plateau", "worse-than-reference")

    steps: int = 18
    """How many steps in a row must have the same batch. Half as many do, if that was the whole run."""

    def detect(self, run: Run) -> Iterator[Diagnosis]:
        loop = reading.observations(run)
        repeats = loop["repeats"]
        if repeats is None or not loop["steps"]:
            reading.skip(loop, "no batch of an optimizer step could be read", "graph", "batches")
        length = repeats["last"] - repeats["first"] + 1
        was_whole_run = run.finished and not repeats["longest_before"] and loop["steps"] < self.steps + 2
        needed = self.steps // 2 if was_whole_run else max(self.steps, 5 * repeats["longest_before"])
        if length >= needed and repeats["samples"] >= min(6, needed) and repeats["more_data"]:
            seen = f"the same in all {repeats['samples']} samples from step {repeats['first']} to {repeats['last']}"
            yield self.diagnose(
                Severity.INFO if repeats.get("may_be_meant") else Severity.WARNING,
                "Every step trains on the same batch",
                explanation=f"The examples never change, although {repeats['more_data']}.",
                confidence=0.9,
                step=repeats["first"],
                evidence=[Evidence("batch", seen), *reading.located(repeats["location"], "backward is called here")],
                suggestions=[
                    "Check that the loop uses the batch it has just fetched, and that its index advances.",
                    "Move iter(loader), and any seeding, out of the loop.",
                ],
            )
