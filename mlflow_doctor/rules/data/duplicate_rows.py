from collections.abc import Iterator
from dataclasses import dataclass

from mlflow_doctor.core.detector import Detector
from mlflow_doctor.core.diagnosis import Diagnosis, Evidence, Severity
from mlflow_doctor.core.evidence.data import Data, DatasetProfile
from mlflow_doctor.core.run import Run
from mlflow_doctor.core.text import counted
from mlflow_doctor.rules.data.shared import BY_CHANCE, groups, percent

_BALANCED = 0.95
"""Oversampling brings the smallest class to at least this share of the largest."""
_LEAST_ADDED = 0.2
"""Nobody oversamples to add less than this share of a class."""


@dataclass
class DuplicateRows(Detector):
    """The dataset holds the same row more than once.

    Copies are trained on more often than the rest, so the model memorises them, and a random split puts them
    on both sides.

    The count is of surplus copies, exact or differing only in case or spacing, whatever their row ids. It is a
    warning from 1% of the rows. Where the inputs take so few values that equal rows arise by chance, it is info. So
    is a training set whose classes were evened out by oversampling, if the split has been made.

    Drop the copies before you split the data.

    Bad:

        df = pd.concat([last_export, this_export])  # the two overlap

    Mended:

        df = pd.concat([last_export, this_export]).drop_duplicates()
    """

    rule = "duplicate-rows"
    needs = (Data,)

    max_share: float = 0.01
    """The share of surplus copies from which it is a warning."""

    def detect(self, run: Run) -> Iterator[Diagnosis]:
        data = run.evidence[Data]
        is_split = bool(data.overlaps) or not data.asked
        for dataset in data.datasets:
            surplus = dataset.duplicates.exact + dataset.duplicates.near
            if surplus:
                yield self._finding(dataset, surplus, is_split)

    def _finding(self, dataset: DatasetProfile, surplus: int, is_split: bool) -> Diagnosis:
        found = dataset.duplicates
        total = dataset.rows
        is_many = surplus >= self.max_share * total and not dataset.repeats_expected
        explanation = "Copies get more weight in training, and a random split puts them on both sides."
        if dataset.repeats_expected:
            explanation = BY_CHANCE
        elif is_split and _is_oversampled(dataset):
            is_many = False
            explanation = "The copies even out the classes, so they look like oversampling."
        return self.diagnose(
            Severity.WARNING if is_many else Severity.INFO,
            f"{dataset.name} has {counted(surplus, 'duplicate row')} in {total:,} ({percent(surplus, total)})",
            explanation=explanation,
            confidence=0.99,
            count=surplus,
            evidence=[
                Evidence("surplus copies", f"{found.exact:,} exact, {found.near:,} differing only in case or spacing"),
                Evidence("for example", groups(found.examples)),
            ],
            suggestions=[f"Before splitting: {_code_to_drop(dataset)}"],
            subject=dataset.name,
            location=dataset.location,
        )


def _is_oversampled(dataset: DatasetProfile) -> bool:
    """Return whether the classes of a training set are even, and one of them has got there with no copies."""
    classes = dataset.classes
    if dataset.held_out or not classes or dataset.duplicates.classes is None:
        return False
    surplus = dataset.duplicates.exact + dataset.duplicates.near
    are_even = classes[-1].count >= _BALANCED * classes[0].count
    were_uneven = surplus > _LEAST_ADDED * classes[0].count
    return dataset.duplicates.classes < len(classes) and are_even and were_uneven


def _code_to_drop(dataset: DatasetProfile) -> str:
    """Return a line of pandas that drops the copies, comparing the rows as they were compared here."""
    frame = "df"
    if dataset.inputs_from == "user":
        compared = list(dataset.inputs)
        if dataset.label:
            compared.append(dataset.label)
        frame += f"[{compared!r}]"
    elif dataset.ignored:
        frame += f".drop(columns={dataset.ignored!r})"
    if dataset.duplicates.near:
        frame += '.map(lambda cell: " ".join(str(cell).lower().split()))'
    return f"df = df[~{frame}.duplicated()]"
