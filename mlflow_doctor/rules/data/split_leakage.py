from collections.abc import Iterator
from dataclasses import dataclass

from mlflow_doctor.core.detector import Detector
from mlflow_doctor.core.diagnosis import Diagnosis, Evidence, Severity
from mlflow_doctor.core.errors import NotChecked
from mlflow_doctor.core.evidence.data import Data, Overlap
from mlflow_doctor.core.evidence.rows import Evaluation, Fit, HeldOutLoader
from mlflow_doctor.core.run import Run
from mlflow_doctor.rules.data.shared import BY_CHANCE, percent
from mlflow_doctor.rules.rows import leaks, reading

_CRITICAL_SHARE = 0.5
"""In a preflight, it is critical from this share of the evaluation rows."""


@dataclass
class SplitLeakage(Detector):
    """Rows of the evaluation set are also in the training set.

    The model is then graded on what it has memorised, so its score is too good, and overfitting stays hidden.

    The count is of evaluation rows whose input, without case and spacing, is in the training set. It is a
    warning from 0.5% of them, and in a preflight critical from half. Where the inputs take so few values that
    different examples look the same, it is info.

    In datasets and in the rows that a fitted model is scored on, it also finds near copies, overlapping windows, a
    shuffled series, and a column such as a customer's id whose values are on both sides, each with one label. A store
    or a product that recurs with many labels is quiet.

    A fit's score of its training rows counts only if it stands in for a held-out one. Cross-validation, a last refit on
    all rows, and a leak into a validation beside a sound test are quiet. In a PyTorch loop, it finds the rows of a
    held-out DataLoader that were read in the first epoch.

    Remove duplicates first, and split after.

    Groups and near copies are looked for in a sample of up to 20,000 rows, which must cover a good part of the table.
    In a dataset whose label was guessed by its place, a series or near copies are info.

    Bad:

        train, test = train_test_split(oversample(df))

    Mended:

        train, test = train_test_split(df)
        train = oversample(train)
    """

    rule = "split-leakage"
    needs = (Data,)
    or_needs = (Evaluation, HeldOutLoader)
    uses = ("eval_loss", "eval_score", "train_score", Fit)

    max_share: float = 0.005
    """The share of evaluation rows from which it is a warning."""

    def detect(self, run: Run) -> Iterator[Diagnosis]:
        has_other_rows = bool(run.derive(reading.scored) or leaks.compared_loaders(run))
        in_datasets = list(reading.unless_unchecked(self._in_datasets(run), has_other_rows))
        yield from in_datasets
        if all(found.severity is Severity.INFO for found in in_datasets):
            yield from leaks.in_fits(self, run)
            yield from leaks.in_loaders(self, run)

    def _in_datasets(self, run: Run) -> Iterator[Diagnosis]:
        data = run.evidence.get(Data)
        if data is None:
            raise NotChecked("no evaluated rows could be compared with the training rows")
        if not data.overlaps:
            raise NotChecked("there was no evaluation set with the training set's inputs to compare with")
        for found in data.overlaps:
            if found.shared:
                yield self._finding(found, data.asked)
            if self._severity(found, data.asked) is Severity.INFO:
                yield from leaks.in_datasets(self, found)

    def _finding(self, found: Overlap, asked: bool) -> Diagnosis:
        share = percent(found.shared, found.rows)
        pairs = "; ".join(f"row {held_out} is training row {train}" for held_out, train in found.examples)
        explanation = "The model is graded on rows that it has seen, so its score will be too good."
        if _are_equal_by_chance(found):
            explanation = BY_CHANCE
        return self.diagnose(
            self._severity(found, asked),
            f"{found.train} also holds {found.shared:,} of the {found.rows:,} rows of {found.held_out} ({share})",
            explanation=explanation,
            confidence=0.95,
            count=found.shared,
            location=found.location,
            evidence=[Evidence(found.held_out, pairs)],
            suggestions=[
                "Remove duplicate inputs from all the data, then split it again.",
                "To keep the evaluation set as it is: train = train[~train[column].isin(held_out[column])]",
            ],
            subject=f"{found.train} {found.held_out}",
        )

    def _severity(self, found: Overlap, asked: bool) -> Severity:
        if _are_equal_by_chance(found) or found.shared < self.max_share * found.rows:
            return Severity.INFO
        if asked and found.shared >= _CRITICAL_SHARE * found.rows:
            return Severity.CRITICAL
        return Severity.WARNING


def _are_equal_by_chance(found: Overlap) -> bool:
    """Return whether the inputs take few values, and the equal rows are not the rare ones that only a copy explains."""
    return found.repeats_expected and not (found.copies is not None and reading.are_copies(found.copies))
