from collections.abc import Iterator
from dataclasses import dataclass

from mlflow_doctor.core.detector import Detector
from mlflow_doctor.core.diagnosis import Diagnosis, Evidence, Severity
from mlflow_doctor.core.evidence.data import Data, DatasetProfile, Gap
from mlflow_doctor.core.run import Run
from mlflow_doctor.core.text import counted, listed
from mlflow_doctor.rules.data.shared import percent, rows

_MOST_SHOWN = 5
"""This many columns are listed as evidence."""


@dataclass
class MissingValues(Detector):
    """Cells are missing or blank.

    A missing label becomes NaN, a class of its own or a crash. A row with no input teaches the model to answer
    from nothing.

    Empty cells, spaces only, and NaN, null, NA and N/A all count. It is a warning when 1% of the rows lack
    their label or all their inputs, and, in a preflight, when a feature lacks a fifth of its values. Other gaps
    are info: tree models handle them, and an optional text field is often empty.

    Drop those rows, or fill the gaps.

    Bad:

        df["label"] = df["label"].astype(str)  # a gap becomes the class "nan"

    Mended:

        df = df.dropna(subset=["label"])
    """

    rule = "missing-values"
    needs = (Data,)

    max_share: float = 0.01
    """The share of rows with no label, or no input at all, from which it is a warning."""
    max_feature_share: float = 0.2
    """The share of gaps in one feature from which a preflight warns."""

    def detect(self, run: Run) -> Iterator[Diagnosis]:
        data = run.evidence[Data]
        for dataset in data.datasets:
            if dataset.missing:
                yield self._finding(dataset, data.asked)

    def _finding(self, dataset: DatasetProfile, asked: bool) -> Diagnosis:
        gaps = dataset.missing
        cells = sum(gap.count for gap in gaps.values())
        label_first = sorted(gaps, key=lambda name: name != dataset.label)
        columns = listed([repr(name) for name in label_first])
        return self.diagnose(
            Severity.WARNING if self._is_harmful(dataset, asked) else Severity.INFO,
            f"{dataset.name} has {counted(cells, 'missing or blank value')}, in {columns}",
            explanation="A gap becomes NaN or the word 'None', and either is trained on without an error.",
            confidence=0.99,
            count=cells,
            evidence=[Evidence(name, _describe(gaps[name], dataset.rows)) for name in label_first[:_MOST_SHOWN]],
            suggestions=_suggestions(dataset, label_first),
            subject=dataset.name,
            location=dataset.location,
        )

    def _is_harmful(self, dataset: DatasetProfile, asked: bool) -> bool:
        shares = {name: gap.count / dataset.rows for name, gap in dataset.missing.items()}
        unlabelled = 0.0
        if dataset.label:
            unlabelled = shares.get(dataset.label, 0.0)
        if dataset.held_out and unlabelled == 1:  # A test set may come without answers.
            unlabelled = 0.0
        without_input = dataset.without_input.count / dataset.rows
        if max(unlabelled, without_input) >= self.max_share:
            return True
        inputs_are_text = dataset.inputs_from == "name"
        if not asked or inputs_are_text:
            return False
        return any(shares.get(name, 0.0) >= self.max_feature_share for name in dataset.inputs)


def _suggestions(dataset: DatasetProfile, columns: list[str]) -> list[str]:
    """Advise dropping the rows that lack the label or the only input, and otherwise filling the gaps."""
    needed = [name for name in columns if name == dataset.label or dataset.inputs == [name]]
    if not needed:
        return ["Fill the gaps, as with df.fillna(df.median(numeric_only=True)), unless the model handles them."]
    return [
        f"Drop those rows: df = df[df[{name!r}].notna() & (df[{name!r}].astype(str).str.strip() != '')]"
        for name in needed
    ]


def _describe(gap: Gap, total: int) -> str:
    text = f"{gap.count:,} of {total:,} ({percent(gap.count, total)})"
    if gap.rows:
        text += f", such as {rows(gap.rows)}"
    return text
