"""The rule non-finite-input."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass

from mlflow_doctor.core.detector import Detector
from mlflow_doctor.core.diagnosis import Diagnosis, Evidence, Severity
from mlflow_doctor.core.errors import NotChecked
from mlflow_doctor.core.evidence.batches import BadRow
from mlflow_doctor.core.run import Run
from mlflow_doctor.rules.loop import reading


@dataclass
class NonFiniteInput(Detector):
    """A row of the data holds NaN or infinity.

    One such row makes its batch's loss NaN, and the step then spreads that to every weight.

    Fires when a loss is not finite and its batch holds such a value. It names the field and the row's index in the
    dataset. A model that masks such values, and so has a finite loss with them, is quiet.

    The row is named also behind a `Subset`, but only in a field of up to 100,000 values.

    Bad:

        dataset = TensorDataset(x, y)

    Mended:

        keep = x.isfinite().all(1)
        dataset = TensorDataset(x[keep], y[keep])
    """

    rule = "non-finite-input"
    needs = ("loop",)
    explains = (*reading.INSTABILITY, *reading.POOR_LEARNING, "missing-optimizer-step", "crashed", "invariant-violated")

    def detect(self, run: Run) -> Iterator[Diagnosis]:
        rows = run.evidence.all(BadRow)
        if not rows:
            reason = reading.why_unobserved(run, BadRow.kind)
            if reason:
                raise NotChecked(reason)
            return
        first = rows[0]
        evidence = [Evidence(each.field, f"{_named(each)}, at optimizer step {each.step}") for each in rows]
        yield self.diagnose(
            Severity.CRITICAL,
            f"For {_named(first)}, there is NaN or infinity in {first.field}",
            explanation="It is stored so, or was made so on its way there. The loss of its batch was not finite.",
            confidence=0.95,
            step=first.step,
            count=len(rows),
            location=first.location,
            evidence=evidence,
            suggestions=[
                "Drop or fill such rows.",
                "If the stored data is finite, look for a division by 0 or a log of 0.",
            ],
        )


def _named(row: BadRow) -> str:
    if row.index is None:
        return f"row {row.position} of a batch"
    return f"row {row.index} of the dataset"
