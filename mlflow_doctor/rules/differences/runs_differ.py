"""The rule runs-differ."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass

from mlflow_doctor.core.detector import Detector
from mlflow_doctor.core.diagnosis import Diagnosis, Severity
from mlflow_doctor.core.errors import Inconclusive
from mlflow_doctor.core.evidence.differences import Parting, RunComparison, Stage
from mlflow_doctor.core.run import Run
from mlflow_doctor.rules.differences import partings


@dataclass
class RunsDiffer(Detector):
    """Two runs that `mlflow-doctor diff` compared do not train alike, or do not evaluate alike.

    They differ when their gradients or their updates are further apart than rounding explains. The finding names the
    first place that leads to this, and the edit that touches it.

    Renamed and split functions, operations in another order, added logging, and an update that differs only where the
    gradient is rounding noise are quiet.

    If the two are not exactly equal, the baseline runs again with each layer's result moved as one rounding error would
    move it. How far that takes it is the tolerance. The operations of both sides are then matched by their results, and
    the first without a match gives the line. Both must draw the same random numbers for the same things.

    Bad:

        heads = hidden.view(batch, n_heads, length, -1)

    Mended:

        heads = hidden.view(batch, length, n_heads, -1).transpose(1, 2)
    """

    rule = "runs-differ"
    needs = (RunComparison,)

    def detect(self, run: Run) -> Iterator[Diagnosis]:
        found = run.evidence[RunComparison]
        if found.parting is not None:
            yield self.diagnose(
                Severity.WARNING,
                f"The runs part {partings.where(found.parting)}",
                step=found.parting.step,
                location=partings.location(found.parting),
                confidence=0.95,
                evidence=partings.evidence(found.parting, "this run", "the baseline"),
                suggestions=[_advice(found, found.parting)],
            )
        elif found.from_itself is not None and not found.equal_steps:
            raise Inconclusive("the baseline does not repeat itself")
        elif not found.equal_steps:
            raise Inconclusive("rounding alone moves the first gradients as far as any change could")


def _advice(found: RunComparison, parting: Parting) -> str:
    if parting.is_random and found.is_split_differently:
        return "Batches of other sizes draw other random numbers. Set dropout to 0 on both sides, and compare again."
    if found.is_split_differently and parting.run.operation == "batch_norm":
        return "BatchNorm takes its statistics from each part of the batch alone. Freeze it, or use SyncBatchNorm."
    if found.is_split_differently and parting.stage is Stage.LOSS:
        return "Weigh each part's loss by its share of the step's samples or tokens."
    if parting.is_random:
        return "If this operation is unchanged, look for something before it that now draws random numbers."
    if parting.edits:
        return "If the edit was not meant to change the training, undo it."
    return "If that is not meant, compare the settings and the libraries that reach this line."
