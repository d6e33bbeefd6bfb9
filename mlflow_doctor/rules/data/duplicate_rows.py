from collections.abc import Iterator
from dataclasses import dataclass

from mlflow_doctor.core.detector import Detector
from mlflow_doctor.core.diagnosis import Diagnosis, Evidence, Severity
from mlflow_doctor.core.evidence.data import Data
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
            found, total = dataset.duplicates, dataset.rows
            if not (surplus := found.exact + found.near):
                continue
            is_many = surplus >= self.max_share * total and not dataset.repeats_expected
            ids = f".drop(columns={dataset.ignored!r})" if dataset.ignored else ""
            compared = [*dataset.inputs, *filter(None, [dataset.label])]
            frame = f"df[{compared!r}]" if dataset.inputs_from == "user" else f"df{ids}"
            if found.near:
                frame += '.map(lambda cell: " ".join(str(cell).lower().split()))'
            yield self.diagnose(
                Severity.WARNING if is_many else Severity.INFO,
                f"{dataset.name} has {counted(surplus, 'duplicate row')} in {total:,} ({percent(surplus, total)})",
                explanation=BY_CHANCE
                if dataset.repeats_expected
                else "Copies get more weight in training, and a random split puts them on both sides.",
                confidence=0.99,
                count=surplus,
                evidence=[
                    Evidence(
                        "surplus copies",
                        f"{found.exact:,} exact, {found.near:,} differing only in case or spacing",
                    ),
                    Evidence("for example", groups(found.examples)),
                ],
                suggestions=[f"Before splitting: df = df[~{frame}.duplicated()]"],
                subject=dataset.name,
            )
