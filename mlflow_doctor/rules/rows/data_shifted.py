"""The rule data-shifted."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass

from mlflow_doctor.core.detector import Detector
from mlflow_doctor.core.diagnosis import Diagnosis, Evidence, Severity, worst
from mlflow_doctor.core.errors import NotChecked
from mlflow_doctor.core.evidence.rows import Evaluation, MovedColumn
from mlflow_doctor.core.run import Run
from mlflow_doctor.core.text import listed
from mlflow_doctor.rules.rows import mismatches, reading
from mlflow_doctor.rules.rows.reading import Use

_FEWEST_ROWS = 50
"""A smaller sample may well miss the tail of a column."""
_FAR = 0.6
"""From this gap between the two distributions, most of a column's values lie where few did in training."""
_SHOWN = 3
"""The columns that a finding describes."""


@dataclass
class DataShifted(Detector):
    """A column of the evaluated rows is spread quite otherwise than in training.

    It is a warning when the column's spread has changed fivefold, as with another unit, or when a column of many values
    has become constant or empty. A column that has only moved is info. So is a test on another domain, where the model
    was also scored on rows like those of training. A column that already moved from row to row in training, as under
    a split by time, is quiet, and so are samples of under 50 rows.

    Bad:

        train["amount"] = train["cents"] / 100
        test["amount"] = test["cents"]

    Mended:

        train, test = prepare(train), prepare(test)
    """

    rule = "data-shifted"
    needs = (Evaluation,)
    explains = ("not-learning",)

    def detect(self, run: Run) -> Iterator[Diagnosis]:
        uses = [use for use in run.derive(reading.scored) if use.evaluation.shift and not use.fit.is_baseline]
        uses = [use for use in uses if use.evaluation.rows >= _FEWEST_ROWS]
        if not uses:
            raise NotChecked(f"no numeric columns of {_FEWEST_ROWS} or more held-out rows were scored")
        yield from worst(self._finding(run, use) for use in uses if not mismatches.is_mismatch(run, use))

    def _finding(self, run: Run, use: Use) -> Diagnosis | None:
        assert use.evaluation.shift is not None
        steady = [each for each in use.evaluation.shift.columns if not each.drifts]
        broken = [each for each in steady if _is_broken(each)]
        columns = broken or [each for each in steady if each.distance >= _FAR]
        if not columns:
            return None
        severity = Severity.INFO
        if broken and not mismatches.has_unmoved_test(run, use):
            severity = Severity.WARNING
        return self.diagnose(
            severity,
            f"The evaluated rows differ from the training rows in {listed([each.name for each in columns])}",
            explanation="The model is scored on values that it has hardly seen.",
            confidence=0.8,
            location=use.evaluation.location,
            evidence=[*map(mismatches.described, columns[:_SHOWN]), Evidence("model", reading.whose(use))],
            suggestions=["Check that both sides have that column from the same source, and in the same unit."],
        )


def _is_broken(column: MovedColumn) -> bool:
    return mismatches.is_scaled(column) or (column.is_blank and column.distance >= 1 / 2)
