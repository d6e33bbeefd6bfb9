"""The rule preprocessing-leak."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass

from mlflow_doctor.core.detector import Detector
from mlflow_doctor.core.diagnosis import Diagnosis, Evidence, Severity
from mlflow_doctor.core.errors import NotChecked
from mlflow_doctor.core.evidence.data import Data
from mlflow_doctor.core.evidence.rows import Evaluation, Fit, MeanOfLabel, Step
from mlflow_doctor.core.run import Run
from mlflow_doctor.rules.rows import reading
from mlflow_doctor.rules.rows.reading import Use

_LARGEST_GROUP = 50
"""Among more rows than this, a row's own label hardly moves the mean."""
_WHY = "What the model is graded on has shaped its inputs, so its score is too good."


@dataclass
class PreprocessingLeak(Detector):
    """A preprocessing step was fitted with the rows that the model is then scored on.

    It is a warning for a step that reads the labels, such as a selector or a target encoder, and for an imputer that
    fills from other rows. So is a column that holds the mean label of small groups over both sides, however it was
    made, in a fit or in two datasets. A step that keeps only statistics of each column, such as a scaler or a mean
    imputer, is info. So is any leak into a validation when the final test is clear of it. A step inside a Pipeline is
    quiet.

    Bad:

        X = SelectKBest(k=20).fit_transform(X, y)
        cross_val_score(model, X, y)

    Mended:

        cross_val_score(make_pipeline(SelectKBest(k=20), model), X, y)
    """

    rule = "preprocessing-leak"
    uses = (Evaluation, Fit, Data)

    def detect(self, run: Run) -> Iterator[Diagnosis]:
        uses = [use for use in run.derive(reading.scored) if use.is_held_out and not use.fit.is_baseline]
        overlaps = [each for data in run.evidence.all(Data) for each in data.overlaps if each.copies is not None]
        if not uses and not overlaps:
            raise NotChecked("no held-out rows were scored, or given as a table")
        found: dict[str, Diagnosis] = {}
        for overlap in overlaps:
            for column in overlap.means_of_label:
                found.setdefault(column.column, self._of_column(column, overlap.location))
        for use in uses:
            for finding in self._findings(run, use, uses):
                known = found.setdefault(finding.subject, finding)
                if finding.severity > known.severity:
                    found[finding.subject] = finding
        yield from found.values()

    def _findings(self, run: Run, use: Use, uses: list[Use]) -> Iterator[Diagnosis]:
        for step in use.evaluation.steps:
            if not step.saw_evaluated or step.replaces is not None:
                continue
            may_be_tested = use.evaluation.source in ("folds", "eval_set") and not reading.is_over(run)
            severity = Severity.INFO
            if step.learns in ("labels", "rows") and not may_be_tested and not _has_clear_test(step, uses):
                severity = Severity.WARNING
            yield self._of_step(severity, use, step)
        for column in use.evaluation.means_of_label:
            yield self._of_column(column, use.evaluation.location)

    def _of_step(self, severity: Severity, use: Use, step: Step) -> Diagnosis:
        what = "rows and labels" if step.learns == "labels" else "rows"
        scored = f"{use.evaluation.rows:,} of them are scored{reading.at(use.evaluation.location)}"
        return self.diagnose(
            severity,
            f"{step.name} was fitted with the {what} that the model is scored on",
            explanation=_WHY,
            confidence=0.9,
            location=step.location,
            evidence=[Evidence(step.name, f"fitted on {step.rows:,} rows, and {scored}")],
            suggestions=[f"Split first, and put {step.name} into a Pipeline with the model."],
            subject=f"{step.name} {step.location}",
        )

    def _of_column(self, found: MeanOfLabel, location: str) -> Diagnosis:
        return self.diagnose(
            Severity.WARNING if found.group_size <= _LARGEST_GROUP else Severity.INFO,
            f"{found.column} holds a mean of the labels that includes those of the evaluated rows",
            explanation=_WHY,
            confidence=0.95,
            location=location,
            evidence=[Evidence(found.column, f"each value is the mean label of about {found.group_size:.0f} rows")],
            suggestions=["Take the means from the training rows alone, as TargetEncoder does inside a Pipeline."],
            subject=found.column,
        )


def _has_clear_test(step: Step, uses: list[Use]) -> bool:
    """Return whether other rows that went through the step were scored, and it was not fitted on those."""
    others = [each for use in uses for each in use.evaluation.steps if not each.saw_evaluated]
    return any((each.name, each.location, each.rows) == (step.name, step.location, step.rows) for each in others)
