"""The rule evaluation-drops-rows."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass

from mlflow_doctor.core.detector import Detector
from mlflow_doctor.core.diagnosis import Diagnosis, Evidence, Severity, worst
from mlflow_doctor.core.errors import NotChecked
from mlflow_doctor.core.evidence.data import Data, DatasetProfile
from mlflow_doctor.core.evidence.rows import Evaluation, EvaluationPass
from mlflow_doctor.core.run import Run
from mlflow_doctor.rules.rows import reading
from mlflow_doctor.rules.rows.reading import Use

_FEWEST_BATCHES = 3
"""A look at one or two batches often ends just before the last one by chance."""
_MOST = 0.5
"""A score on no more than this share of a table is taken on a sample, or on a part that was split off."""
_CAUSES = {
    "drop_last": ("DataLoader", "Give the evaluation's DataLoader drop_last=False."),
    "loader": ("DataLoader", "Read the DataLoader to its end, with a sampler that gives every row."),
    "slices": ("slices", "Loop over range(0, len(x), batch_size), which takes the last rows too."),
}
"""What gave the batches, and the change that mends it."""


@dataclass
class EvaluationDropsRows(Detector):
    """The evaluation leaves rows out.

    The score then depends on the batch size, and cannot be compared with one that was taken on all the rows.

    Fires when an evaluation reads every full batch and not the rest, and that is 1% or more of its rows. The cause may
    be `drop_last=True`, a sampler that cuts the tail, or a loop over `len(x) // batch_size` batches or slices. It is
    info if no score is seen to come of it. It is also info when a fitted model is scored on most of a logged held-out
    dataset but not on all, since a filter may be meant. A quick validation that stops earlier is quiet, and so is the
    share of a distributed sampler.

    Slices are followed only if they are views, and not if each is copied or moved to a device. A sampler that cuts the
    tail is noticed only on a TensorDataset, a Subset or a list, since your `__len__` is never called.

    Bad:

        val_loader = DataLoader(val_set, batch_size=256, drop_last=True)

    Mended:

        val_loader = DataLoader(val_set, batch_size=256)
    """

    rule = "evaluation-drops-rows"
    needs = ("loop",)
    or_needs = (Evaluation,)
    uses = ("eval_loss", "eval_score", EvaluationPass)

    max_share: float = 0.01
    """The share of the rows from which it is reported."""

    def detect(self, run: Run) -> Iterator[Diagnosis]:
        passes = [each for each in run.evidence.all(EvaluationPass) if each.is_over or run.finished]
        tables = [each for data in run.evidence.all(Data) for each in data.datasets if each.held_out]
        scored = [use for use in run.derive(reading.scored) if use.is_held_out and use.evaluation.source != "folds"]
        if not passes and not (tables and scored):
            raise NotChecked("no evaluation in batches was observed")
        findings = [self._of_pass(run, each) for each in passes if self._lacks_its_tail(each)]
        if not passes and len(tables) == 1 and reading.is_over(run):
            findings += self._of_table(tables[0], scored)
        yield from worst(findings)

    def _lacks_its_tail(self, found: EvaluationPass) -> bool:
        left_out = found.total - found.rows
        if not left_out or left_out < self.max_share * found.total:
            return False
        if found.through == "drop_last":
            return True
        are_full = found.rows == found.batches * found.batch_size
        # The last row of a series is only ever a target.
        return are_full and found.batches >= _FEWEST_BATCHES and 1 < left_out < found.batch_size

    def _of_pass(self, run: Run, found: EvaluationPass) -> Diagnosis:
        source, advice = _CAUSES[found.through]
        is_of_loop = found.step is not None
        is_scored = found.is_scored or (is_of_loop and reading.logs_validation(run))
        return self.diagnose(
            Severity.WARNING if is_scored else Severity.INFO,
            _problem(found.rows, found.total),
            explanation="Its scores depend on the batch size.",
            confidence=0.95 if found.through == "drop_last" else 0.85,
            step=found.step,
            location=found.location,
            evidence=[Evidence(source, f"{found.batches:,} x {found.batch_size:,} rows are read, and not the rest")],
            suggestions=[advice],
        )

    def _of_table(self, table: DatasetProfile, scored: list[Use]) -> Iterator[Diagnosis]:
        """Yield a finding if no model was scored on all of the table, in one part or in several."""
        rows_by_fit: dict[int, int] = {}
        for use in scored:
            rows_by_fit[use.fit.number] = rows_by_fit.get(use.fit.number, 0) + use.evaluation.rows
        longest = max(scored, key=lambda use: use.evaluation.rows).evaluation
        if max(rows_by_fit.values()) > (1 - self.max_share) * table.rows or longest.rows <= _MOST * table.rows:
            return
        yield self.diagnose(
            Severity.INFO,
            _problem(longest.rows, table.rows),
            explanation="The score says nothing of the rows that a filter or a join has removed.",
            confidence=0.6,
            location=longest.location,
            evidence=[Evidence(table.name, f"has {table.rows:,} rows, and {longest.rows:,} are scored")],
            suggestions=["Score every held-out row, or log the filtered table as the dataset."],
        )


def _problem(rows: int, total: int) -> str:
    return f"The evaluation leaves out {total - rows:,} of its {total:,} rows ({1 - rows / total:.0%})"
