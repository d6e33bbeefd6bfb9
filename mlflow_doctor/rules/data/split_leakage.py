from collections.abc import Iterator
from dataclasses import dataclass

from mlflow_doctor.core.detector import Detector
from mlflow_doctor.core.diagnosis import Diagnosis, Evidence, Severity
from mlflow_doctor.core.errors import NotChecked
from mlflow_doctor.core.evidence.data import Data
from mlflow_doctor.core.run import Run
from mlflow_doctor.rules.data.shared import BY_CHANCE, percent


@dataclass
class SplitLeakage(Detector):
    """Rows of the evaluation set are also in the training set.

    The model is then graded on what it has memorised, so its score is too good, and overfitting stays hidden.

    The count is of evaluation rows whose input, without case and spacing, is in the training set. It is a
    warning from 0.5% of them, and in a preflight critical from half. Where the inputs take so few values that
    different examples look the same, it is info.

    Remove duplicates first, and split after.

    Bad:

        train, test = train_test_split(oversample(df))

    Mended:

        train, test = train_test_split(df)
        train = oversample(train)
    """

    rule = "split-leakage"
    needs = (Data,)

    max_share: float = 0.005
    """The share of evaluation rows from which it is a warning."""

    def detect(self, run: Run) -> Iterator[Diagnosis]:
        data = run.evidence[Data]
        if not data.overlaps:
            raise NotChecked("there was no evaluation set with the training set's inputs to compare with")
        for found in data.overlaps:
            shared, total = found.shared, found.rows
            if not shared:
                continue
            severity = Severity.CRITICAL if shared >= total / 2 and data.asked else Severity.WARNING
            pairs = "; ".join(f"row {held_out} is training row {train}" for held_out, train in found.examples)
            yield self.diagnose(
                Severity.INFO if found.repeats_expected or shared < self.max_share * total else severity,
                f"{found.train} also holds {shared:,} of the {total:,} rows of {found.held_out} "
                f"({percent(shared, total)})",
                explanation=BY_CHANCE
                if found.repeats_expected
                else "The model is graded on rows that it has seen, so its score will be too good.",
                confidence=0.95,
                count=shared,
                evidence=[Evidence(found.held_out, pairs)],
                suggestions=[
                    "Remove duplicate inputs from all the data, then split it again.",
                    "To keep the evaluation set as it is: train = train[~train[column].isin(held_out[column])]",
                ],
                subject=f"{found.train} {found.held_out}",
            )
