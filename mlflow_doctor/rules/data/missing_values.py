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
            gaps, total = dataset.missing, dataset.rows
            if not gaps:
                continue
            cells = sum(gap.count for gap in gaps.values())
            label = dataset.label
            names = sorted(gaps, key=lambda name: name != label)
            needed = [name for name in names if name == label or [name] == dataset.inputs]
            fixes = [f"df = df[df[{name!r}].notna() & (df[{name!r}].astype(str).str.strip() != '')]" for name in needed]
            yield self.diagnose(
                Severity.WARNING if self._is_harmful(dataset, data.asked) else Severity.INFO,
                f"{dataset.name} has {counted(cells, 'missing or blank value')}, in {listed([*map(repr, names)])}",
                explanation="A gap becomes NaN or the word 'None', and either is trained on without an error.",
                confidence=0.99,
                count=cells,
                evidence=[Evidence(name, _describe(gaps[name], total)) for name in names[:_MOST_SHOWN]],
                suggestions=[f"Drop those rows: {fix}" for fix in fixes]
                or ["Fill the gaps, as with df.fillna(df.median(numeric_only=True)), unless the model handles them."],
                subject=dataset.name,
            )

    def _is_harmful(self, dataset: DatasetProfile, asked: bool) -> bool:
        shares = {name: gap.count / dataset.rows for name, gap in dataset.missing.items()}
        unlabelled = shares.get(dataset.label or "", 0.0) if dataset.label else 0.0
        if dataset.held_out and unlabelled == 1:  # a test set that comes without answers
            unlabelled = 0.0
        if max(unlabelled, dataset.without_input.count / dataset.rows) >= self.max_share:
            return True
        features = dataset.inputs if asked and dataset.inputs_from != "name" else []
        return any(shares.get(name, 0.0) >= self.max_feature_share for name in features)


def _describe(gap: Gap, total: int) -> str:
    where = f", such as {rows(gap.rows)}" if gap.rows else ""
    return f"{gap.count:,} of {total:,} ({percent(gap.count, total)}){where}"
