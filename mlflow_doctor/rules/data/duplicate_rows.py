from collections.abc import Iterator
from dataclasses import dataclass

from mlflow_doctor.core.detector import Detector
from mlflow_doctor.core.diagnosis import Diagnosis, Evidence, Severity
from mlflow_doctor.core.evidence.data import Data, DatasetProfile
from mlflow_doctor.core.run import Run
from mlflow_doctor.core.text import counted
from mlflow_doctor.rules.data.shared import BY_CHANCE, groups, percent


@dataclass
class DuplicateRows(Detector):
    """The dataset holds the same row more than once.

    Copies are trained on more often than the rest, so the model memorises them, and a random split puts them
    on both sides.

    The count is of surplus copies, exact or differing only in case or spacing, whatever their row ids. It is a
    warning from 1% of the rows. Where the inputs take so few values that equal rows arise by chance, it is info.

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
        for dataset in run.evidence[Data].datasets:
            surplus = dataset.duplicates.exact + dataset.duplicates.near
            if surplus:
                yield self._finding(dataset, surplus)

    def _finding(self, dataset: DatasetProfile, surplus: int) -> Diagnosis:
        found = dataset.duplicates
        total = dataset.rows
        is_many = surplus >= self.max_share * total and not dataset.repeats_expected
        explanation = "Copies get more weight in training, and a random split puts them on both sides."
        if dataset.repeats_expected:
            explanation = BY_CHANCE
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
        )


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
