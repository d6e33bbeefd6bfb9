"""The rule evaluation-drops-rows."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass

from mlflow_doctor.core.detector import Detector
from mlflow_doctor.core.diagnosis import Diagnosis, Evidence, Severity
from mlflow_doctor.core.errors import NotChecked
from mlflow_doctor.core.evidence.rows import HeldOutLoader
from mlflow_doctor.core.run import Run
from mlflow_doctor.rules.rows import reading


@dataclass
class EvaluationDropsRows(Detector):
    """The evaluation leaves out the rows of its last batch.

    The score then depends on the batch size, and cannot be compared with one that was taken on all the rows.

    Fires when a held-out DataLoader with `drop_last=True` is read to its end, and 1% or more of its rows are left out.
    It is info if the run logs no validation metric. A quick validation on a few batches is quiet, and so is the padding
    of a distributed sampler.

    Bad:

        val_loader = DataLoader(val_set, batch_size=256, drop_last=True)

    Mended:

        val_loader = DataLoader(val_set, batch_size=256)
    """

    rule = "evaluation-drops-rows"
    needs = ("loop",)
    uses = ("eval_loss", "eval_score", HeldOutLoader)

    max_share: float = 0.01
    """The share of the rows from which it is reported."""

    def detect(self, run: Run) -> Iterator[Diagnosis]:
        loaders = run.evidence.all(HeldOutLoader)
        if not loaders:
            raise NotChecked("no evaluation on a DataLoader of its own was observed")
        for found in loaders:
            total = (found.rows or 0) + found.dropped
            if not found.rows or found.dropped < self.max_share * total:
                continue
            yield self.diagnose(
                Severity.WARNING if reading.logs_validation(run) else Severity.INFO,
                f"The evaluation leaves out {found.dropped:,} of its {total:,} rows ({found.dropped / total:.0%})",
                explanation="Its scores depend on the batch size.",
                confidence=0.95,
                step=found.step,
                location=found.location,
                evidence=[Evidence("DataLoader", "has drop_last=True, and its last batch is not full")],
                suggestions=["Give the evaluation's DataLoader drop_last=False."],
            )
            return
