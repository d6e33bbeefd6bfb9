"""What `split-leakage` finds in the rows of fits."""

from __future__ import annotations

import math
from collections.abc import Iterator
from typing import NamedTuple

from mlflow_doctor.core.detector import Detector
from mlflow_doctor.core.diagnosis import Diagnosis, Evidence, Severity
from mlflow_doctor.core.evidence.data import Overlap as DatasetOverlap
from mlflow_doctor.core.evidence.rows import Copies, Evaluation, HeldOutLoader, Relatives, Windows
from mlflow_doctor.core.roles import is_of_validation, words_of
from mlflow_doctor.core.run import Run
from mlflow_doctor.rules.rows import reading
from mlflow_doctor.rules.rows.reading import Overlap, Use

_MOST = 0.5
"""A split is unsound as a whole if at least this share of its evaluated rows is tied to training rows."""
_LARGEST_GROUP = 50
"""A value with more rows than this is a store or a product, which is meant to recur."""
_GROUP_ERROR = 0.4
"""A class is a group's own if the error within the group is below this share of the control's."""
_GROUP_ERROR_OF_NUMBERS = 0.05
"""A store has a level of its own too, so a number must be nearly constant in the group."""
_CONTROL_ERROR_OF_NAMES = 0.6
"""The next name says nothing of a label. Where the next value errs less than this, the column is a measurement."""
_TIME_ERROR = 0.2
"""The next row in time gives the label away if its error is below this share of a blind guess's."""
_NEAR_SHARE = 0.25
"""Unrelated rows have a near copy in a few cases out of a hundred. This share is far above that."""
_NEAR_ERROR = 0.4
"""A near copy's error must be below this share of the control's."""
_LEAST_CONTROL_ERROR = 0.2
"""If unrelated rows tell the label as well as this, the task is easy and the relatives add little."""
_SAME_SCORE = 0.02
"""Two scores of the same rows differ by less than this share."""
_WHY = "The model is graded on what it may have memorised, so its score says little of new rows."
_KEEP_GROUPS = "Split by group: GroupShuffleSplit or GroupKFold."
_SPLIT_BY_TIME = "Split by time: train_test_split(..., shuffle=False), or TimeSeriesSplit."


class _Tie(NamedTuple):
    """One way in which evaluated rows are tied to training rows, in the words of a finding."""

    subject: str
    problem: str
    seen: Evidence
    advice: str


def in_fits(rule: Detector, run: Run) -> Iterator[Diagnosis]:
    """Yield the first leak of each kind."""
    evaluations = run.derive(reading.scored)
    found: dict[str, Diagnosis] = {}
    for use in evaluations:
        # Beside a sound test, an unsound validation misleads only the choice among models.
        others = [each for each in evaluations if each.fit is use.fit or use.evaluation.source == "folds"]
        if use.fit.is_baseline or any(each.evaluation.source != "eval_set" and _is_sound(each) for each in others):
            continue
        finding = _graded_on_training(rule, run, use) or _leak(rule, use)
        if finding:
            found.setdefault(finding.subject, finding)
    yield from found.values()


def compared_loaders(run: Run) -> list[HeldOutLoader]:
    return [each for each in run.evidence.all(HeldOutLoader) if each.copies is not None]


def in_loaders(rule: Detector, run: Run) -> Iterator[Diagnosis]:
    """Yield a finding if no held-out DataLoader is clear of training rows. Beside one that is, the others are meant."""
    loaders = run.evidence.all(HeldOutLoader)
    if not loaders or not all(each.copies is not None and reading.are_copies(each.copies) for each in loaders):
        return
    found = loaders[0]
    assert found.copies is not None
    # Until the first evaluation is over, a sound loader may yet follow this one.
    evaluations = max(len(run.series("eval_loss")), len(run.series("eval_score")))
    if evaluations < (1 if run.finished else 2):
        return
    if reading.may_be_share(found.copies, 1.0) and _scores_differ(run):
        return
    share = reading.share_of_copies(found.copies)
    yield rule.diagnose(
        Severity.WARNING,
        f"{share:.0%} of the validation's rows are training rows",
        explanation=_WHY,
        confidence=0.9,
        step=found.step,
        location=found.location,
        evidence=[
            Evidence(
                "DataLoader",
                f"{found.copies.equal:,} of {found.copies.compared:,} rows equal one that was read in the first epoch",
            )
        ],
        suggestions=["Check that the two datasets are cut from different rows, and oversample only after the split."],
        subject="loaders",
    )


def _scores_differ(run: Run) -> bool:
    """Return whether the two scores differ. Then the loader may be for the training score alone."""
    training, validation = run.series("train_score"), run.series("eval_score")
    if not training or not validation:
        return False
    return not math.isclose(training.values[-1], validation.values[-1], rel_tol=_SAME_SCORE)


def in_datasets(rule: Detector, overlap: DatasetOverlap) -> Iterator[Diagnosis]:
    """Yield a finding if the held-out rows of two datasets are tied to the training rows, without being copies."""
    tie = _tie_of(overlap, overlap.columns)
    if tie is None:
        return
    # Whatever the label is, a group that has a value of its own is on both sides.
    is_in_doubt = overlap.is_label_guessed and tie.subject in ("time", "distance")
    yield rule.diagnose(
        Severity.INFO if is_in_doubt else Severity.WARNING,
        tie.problem,
        explanation=_WHY,
        confidence=0.85,
        location=overlap.location,
        evidence=[tie.seen, Evidence("datasets", f"{overlap.held_out}, beside {overlap.train}")],
        suggestions=[tie.advice],
        subject=f"{overlap.train} {overlap.held_out} {tie.subject}",
    )


def _of_group(found: Relatives) -> Evidence:
    return Evidence(found.column, f"about {found.group_size:.0f} training rows a value, whose label {_errs(found)}")


def _errs(found: Relatives) -> str:
    return f"errs {found.error:.0%} as much as a blind guess"


def _is_sound(use: Use) -> bool:
    return use.is_held_out and _tie_of(use.evaluation, use.fit.columns) is None


def _graded_on_training(rule: Detector, run: Run, use: Use) -> Diagnosis | None:
    """Return a finding if a score of the training rows stands in for one of held-out rows."""
    evaluation = use.evaluation
    if use.overlap in (Overlap.HELD_OUT, Overlap.SOME_COPIES) or evaluation.copies is None or not reading.is_over(run):
        return None
    if any(each.is_held_out for each in run.derive(reading.uses)) or reading.was_cut_short(run):
        return None
    names = reading.logged_as(run, evaluation)
    is_called_training = any({"train", "training"} & set(words_of(name)) for name in names)
    is_called_held_out = evaluation.source == "evaluate" or any(map(is_of_validation, names))
    is_plain_slip = use.overlap is Overlap.PART_OF_TRAINING or (use.overlap is Overlap.INCLUDES_TRAINING and names)
    if not is_called_held_out and (is_called_training or not is_plain_slip):
        return None
    evidence = [Evidence(name, "holds the score of these rows") for name in names[:1]]
    advice = "Split first, fit on the training rows alone, and score the others."
    return _copies(rule, use, evaluation.copies, advice, evidence)


def _leak(rule: Detector, use: Use) -> Diagnosis | None:
    evaluation = use.evaluation
    if use.overlap is Overlap.SOME_COPIES and evaluation.copies is not None:
        return _copies(rule, use, evaluation.copies, "Remove duplicates before the split, and oversample after it.", [])
    if not use.is_held_out:
        return None
    tie = _tie_of(evaluation, use.fit.columns)
    if tie is None:
        return None
    return _finding(rule, use, tie)


def _tie_of(compared: Evaluation | DatasetOverlap, columns: int) -> _Tie | None:
    """Return the first way in which held-out rows are tied to training rows, whether of a fit or of a dataset."""
    windows = compared.windows
    if windows is not None and _do_overlap(windows, compared.rows, columns):
        return _Tie(
            subject="windows",
            problem=f"{windows.share:.0%} of the evaluated rows are windows that overlap training rows",
            seen=Evidence("inputs", "the same values follow each other in a training row, in other columns"),
            advice=_SPLIT_BY_TIME,
        )
    return next(map(_of_relatives, filter(_is_tie, compared.relatives)), None)


def _do_overlap(windows: Windows, rows: int, columns: int) -> bool:
    # After a split by time, the first windows still reach back into the training rows.
    is_beyond_the_edge = windows.share * rows > 2 * columns
    return is_beyond_the_edge and windows.share - windows.by_chance >= _MOST


def _is_tie(found: Relatives) -> bool:
    if found.by == "time":
        return found.share >= _MOST and found.error <= _TIME_ERROR
    if found.by == "distance":
        is_telling = found.control_error >= _LEAST_CONTROL_ERROR and found.error <= _NEAR_ERROR * found.control_error
        return found.share >= _NEAR_SHARE and is_telling
    if found.control_error < _CONTROL_ERROR_OF_NAMES:
        return False
    limit = _GROUP_ERROR if found.of_classes else _GROUP_ERROR_OF_NUMBERS
    return found.share >= _MOST and found.group_size <= _LARGEST_GROUP and found.error <= limit * found.control_error


def _copies(rule: Detector, use: Use, copies: Copies, advice: str, more: list[Evidence]) -> Diagnosis:
    share = reading.share_of_copies(copies)
    rows = use.evaluation.rows
    if use.evaluation.source == "folds":
        problem = f"{share:.0%} of the last rows of a cross-validation are copies of rows in other folds"
    elif copies.is_training_set:
        problem = f"All {rows:,} evaluated rows were trained on"
    elif copies.coverage < 1 or copies.compared < rows:
        problem = f"About {share:.0%} of the {rows:,} evaluated rows were trained on, going by a sample"
    else:
        problem = f"{copies.equal:,} of the {rows:,} evaluated rows ({share:.0%}) were trained on"
    pairs = "; ".join(f"row {evaluated} is training row {trained}" for evaluated, trained in copies.examples)
    return _finding(rule, use, _Tie("copies", problem, Evidence("by position", pairs), advice), *more)


def _of_relatives(found: Relatives) -> _Tie:
    if found.by == "group":
        problem = f"{found.share:.0%} of the evaluated rows share their value of {found.column} with training rows"
        seen = _of_group(found)
        advice = _KEEP_GROUPS
    elif found.by == "time":
        problem = f"A series was shuffled: by {found.column}, {found.share:.0%} of the evaluated rows lie amid training"
        seen = Evidence(found.column, f"the label of the next training row {_errs(found)}")
        advice = _SPLIT_BY_TIME
    else:
        problem = f"{found.share:.0%} of the evaluated rows have a near copy among the training rows"
        seen = Evidence("inputs", f"the label of the near copy {_errs(found)}")
        advice = "Keep the rows of one subject or one stretch of time on one side, and augment only after the split."
    return _Tie(found.by, problem, seen, advice)


def _finding(rule: Detector, use: Use, tie: _Tie, *more: Evidence) -> Diagnosis:
    return rule.diagnose(
        Severity.WARNING,
        tie.problem,
        explanation=_WHY,
        confidence=0.9,
        location=use.evaluation.location,
        evidence=[tie.seen, *more, Evidence("model", f"{reading.whose(use)} on {use.fit.rows:,} rows")],
        suggestions=[tie.advice],
        subject=tie.subject,
    )
