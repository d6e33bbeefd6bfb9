from collections.abc import Iterator
from dataclasses import dataclass

from mlflow_doctor.core.detector import Detector
from mlflow_doctor.core.diagnosis import Diagnosis, Evidence, Severity
from mlflow_doctor.core.errors import NotChecked
from mlflow_doctor.core.evidence.data import Conflicts, Data, DatasetProfile
from mlflow_doctor.core.run import Run
from mlflow_doctor.core.text import counted
from mlflow_doctor.rules.data.shared import BY_CHANCE, NO_CLASSES, groups, percent

_MOST_NAMED = 5
"""More input columns than this are not spelled out in the advice."""


@dataclass
class ConflictingLabels(Detector):
    """The same input appears with different labels.

    No model can get both right, so these rows put a floor under the loss. They often point to a bad join or
    to labels that were shifted by a row.

    The count is of distinct inputs, compared without case and spacing. It is a warning when their rows are 0.5%
    of the dataset. Where the inputs take so few values that different examples look the same, it is info.

    Look at the rows named, and keep one label for each input.

    Bad:

        df = pd.concat([first_annotator, second_annotator])

    Mended:

        df = pd.concat([first_annotator, second_annotator]).drop_duplicates()
        df = df[df.groupby("text")["label"].transform("nunique") == 1]
    """

    rule = "conflicting-labels"
    needs = (Data,)

    max_share: float = 0.005
    """The share of rows in conflict from which it is a warning."""

    def detect(self, run: Run) -> Iterator[Diagnosis]:
        datasets = run.evidence[Data].datasets
        if not any(dataset.conflicts for dataset in datasets):
            raise NotChecked(NO_CLASSES)
        for dataset in datasets:
            if dataset.conflicts and dataset.conflicts.inputs:
                yield self._finding(dataset, dataset.conflicts)

    def _finding(self, dataset: DatasetProfile, found: Conflicts) -> Diagnosis:
        is_many = found.rows >= self.max_share * dataset.rows and not dataset.repeats_expected
        explanation = "No model can get both right, so these rows put a floor under the loss."
        if dataset.repeats_expected:
            explanation = BY_CHANCE
        return self.diagnose(
            Severity.WARNING if is_many else Severity.INFO,
            f"{dataset.name} has {counted(found.inputs, 'input')} with more than one {dataset.label!r}",
            explanation=explanation,
            confidence=0.95,
            count=found.inputs,
            evidence=[
                Evidence(
                    dataset.label or "",
                    f"{found.rows:,} rows are in conflict ({percent(found.rows, dataset.rows)})",
                ),
                Evidence("for example", groups(found.examples)),
            ],
            suggestions=[f"Relabel them, or drop them: {_code_to_drop(dataset)}"],
            subject=dataset.name,
            location=dataset.location,
        )


def _code_to_drop(dataset: DatasetProfile) -> str:
    keys = repr(dataset.inputs)
    if len(dataset.inputs) > _MOST_NAMED:
        keys = "input_columns"
    return f"df = df[df.groupby({keys})[{dataset.label!r}].transform('nunique') == 1]"
