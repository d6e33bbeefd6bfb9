"""The rule repeated-batch."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass

from mlflow_doctor.core.detector import Detector
from mlflow_doctor.core.diagnosis import Diagnosis, Evidence, Severity
from mlflow_doctor.core.evidence.forward import SameBatch
from mlflow_doctor.core.evidence.loop import LoopCounts
from mlflow_doctor.core.run import Run
from mlflow_doctor.core.series import median
from mlflow_doctor.rules.loop import reading

_SAMPLES = 6
"""Fewer samples may all have fallen on the same batch of a short epoch."""
_LONGER = 5
"""Where batches have been reused before, a stretch must be this many times as long."""
_MORE_AFTER_FIRST_SLICE = 4
"""A tensor must be this many times the size of a batch that is its first slice."""
_MORE = 11
"""For any other slice it must be this many times, since that may be a split, or one of ten folds."""
_MEMORISED = 4
"""A batch has been learned by heart when the validation loss is this many times its own."""
_LAST_POINTS = 5
"""The latest level of the training loss is the median of this many."""


@dataclass
class RepeatedBatch(Detector):
    """Every step trains on the same batch, though there is more data.

    The training loss falls beautifully, because the model memorises a few examples.

    Fires only with proof of more data: a DataLoader that has other batches or never runs out, or a much larger tensor
    that the batch is a slice of. A batch that was copied out of the data is not noticed. Full-batch training is quiet,
    also on a split. Reusing each batch a number of times, as PPO and GRPO do, is quiet too.

    A batch that was fetched or sliced once, before the loop, may be a small training set or a test that the model can
    overfit, and is only info. So is one that a framework is set to repeat, as by Lightning's `overfit_batches`. A slice
    that each step takes anew is info until it has been learned by heart while the validation loss has not even halved.

    Check that the loop uses its loop variable, and that no iterator or seed is made anew on each step.

    Bad:

        for step in range(steps):
            x, y = next(iter(loader))
            train_step(x, y)

    Mended:

        for x, y in loader:
            train_step(x, y)
    """

    rule = "repeated-batch"
    needs = ("loop",)
    explains = ("overfitting", "loss-collapse", "gradient-vanishing", "plateau", "worse-than-reference")

    steps: int = 18
    """How many steps in a row must have the same batch. Half as many do, if that was the whole run."""

    def detect(self, run: Run) -> Iterator[Diagnosis]:
        loop = run.evidence[LoopCounts]
        repeats = run.evidence.get(SameBatch)
        if repeats is None or not loop.steps:
            reading.skip(run, "no batch of an optimizer step could be read", SameBatch.kind, "graph")
        if not self._is_long_enough(run, loop, repeats):
            return
        more = _more_data(repeats)
        if not more:
            return
        seen = f"the same in all {repeats.samples} samples from step {repeats.first} to {repeats.last}"
        severity = Severity.WARNING
        if _may_be_meant(run, loop, repeats):
            severity = Severity.INFO
        yield self.diagnose(
            severity,
            "Every step trains on the same batch",
            explanation=f"The examples never change, although {more}.",
            confidence=0.9,
            step=repeats.first,
            location=repeats.location,
            evidence=[Evidence("batch", seen)],
            suggestions=[_advice(repeats)],
        )

    def _is_long_enough(self, run: Run, loop: LoopCounts, repeats: SameBatch) -> bool:
        was_whole_run = run.finished and not repeats.longest_before and loop.steps < self.steps + 2
        if was_whole_run:
            needed = self.steps // 2
        else:
            needed = max(self.steps, _LONGER * repeats.longest_before)
        length = repeats.last - repeats.first + 1
        return length >= needed and repeats.samples >= min(_SAMPLES, needed)


def _advice(repeats: SameBatch) -> str:
    if not repeats.loader:
        return "Advance the index of the slice on each step."
    if repeats.loader == "moved-on":
        return "Give the model the batch that the loop has just fetched."
    return "Take the batches with `for batch in loader`, in each epoch."


def _may_be_meant(run: Run, loop: LoopCounts, repeats: SameBatch) -> bool:
    """Return whether the loop may have been written for one batch."""
    if loop.framework and repeats.loader in ("not-advanced", "restarted"):
        return True  # A framework leaves its loader early only when it is told to.
    if repeats.first:
        return False  # The loop had other batches at first.
    if repeats.is_kept:
        return True
    return not repeats.loader and not _fails_on_other_data(run)


def _fails_on_other_data(run: Run) -> bool:
    training = run.series("loss").finite().values
    validation = run.series("eval_loss").finite().values
    if not len(training) or not len(validation):
        return False
    is_memorised = validation[-1] > _MEMORISED * median(training[-_LAST_POINTS:])
    has_halved = validation[-1] < training[0] / 2
    return bool(is_memorised and not has_halved)


def _more_data(repeats: SameBatch) -> str | None:
    """Return the proof that there is more data, in words, or None if there is none."""
    if repeats.loader:
        proofs = {
            "used-up": "the DataLoader is used up, and is not started again",
            "moved-on": "the DataLoader went on to other batches, which the model never got",
            "not-advanced": f"the DataLoader has {repeats.loader_length:,} batches",
            "restarted": "the DataLoader has not run out: it is started again for each step",
        }
        return proofs[repeats.loader]
    least_ratio = _MORE
    if repeats.is_first_slice and not repeats.first:
        least_ratio = _MORE_AFTER_FIRST_SLICE
    if repeats.storage_ratio >= least_ratio:
        return f"the batch is a slice of a tensor {repeats.storage_ratio:,} times its size"
    if repeats.source_rows:
        return f"the batch was taken from {repeats.source_rows:,} rows"
    return None
