"""What `not-learning` and `target-leak` find in fits."""

from __future__ import annotations

from collections.abc import Iterator

from mlflow_doctor.core.detector import Detector
from mlflow_doctor.core.diagnosis import Diagnosis, Evidence, Severity
from mlflow_doctor.core.evidence.loop import LoopCounts
from mlflow_doctor.core.evidence.rows import Fit, LabelInInput, Predictor, Quality
from mlflow_doctor.core.run import Run
from mlflow_doctor.core.text import listed
from mlflow_doctor.rules.rows import reading
from mlflow_doctor.rules.rows.reading import Use

_FEWEST_ROWS = 50
"""On fewer held-out rows, a sound model may well look blind."""
_FEWEST_OF_A_CLASS = 5
"""With fewer rows of one of two classes, their recall is luck."""
_DEVIATIONS = 2.5
"""A score beats chance if it is this many standard deviations above it."""
_PLAIN_GAIN = 0.12
"""So does one that is this far above it, however noisy."""
_LEAST_R2 = 0.01
"""A regression must account for more of the variance than this."""
_ALMOST_PERFECT = 0.97
"""A model that can read its label has an accuracy, an AUC or an R² above this."""
_RUNNER_UP = 0.5
"""If a second column accounts for this share of the label, the task is easy, or the columns are lags of a series."""
_FEWEST_COLUMNS = 4
"""Among fewer columns of measurements, one may well part the classes alone."""
_FEWEST_ROWS_FOR_A_LEAK = 200
"""Smaller tables are mostly toys, which are often that easy."""


def measured(run: Run) -> list[tuple[Use, Quality]]:
    """Return the evaluations that are large enough to tell whether a model has learned."""
    if LoopCounts in run.evidence:  # Beside a network's training, a fit is a probe of its features.
        return []
    found = []
    for use in run.derive(reading.scored):
        quality = use.evaluation.quality
        if quality is None or use.fit.is_baseline or use.overlap is reading.Overlap.TRAINING_SET:
            continue
        if _has_learned(quality) or _can_tell(quality):
            found.append((use, quality))
    return found


def _can_tell(quality: Quality) -> bool:
    if quality.classes is not None and (quality.classes == 1 or (quality.rarest or 0) < _FEWEST_OF_A_CLASS):
        return quality.rows >= _FEWEST_ROWS and quality.classes > 2
    return quality.rows >= _FEWEST_ROWS


def _has_learned(quality: Quality) -> bool:
    if quality.auc is not None and _beats(quality.auc - 1 / 2, quality.auc_noise):
        return True
    if quality.mean_recall is not None and quality.classes and quality.classes > 1:
        return _beats(quality.mean_recall - 1 / quality.classes, quality.recall_noise)
    return quality.r2 is not None and quality.r2 > _LEAST_R2


def _beats(gain: float, noise: float | None) -> bool:
    return gain > _PLAIN_GAIN or bool(noise and gain > _DEVIATIONS * noise)


def no_model_learned(rule: Detector, run: Run) -> Iterator[Diagnosis]:
    """Yield a finding if no model of the run beats a blind guess. One bad setting among several is how tuning goes."""
    evaluations = run.derive(measured)
    if not evaluations or not reading.is_over(run) or any(_has_learned(quality) for _, quality in evaluations):
        return
    use, quality = evaluations[-1]
    if quality.answers == 1:
        problem = f"The model gives one answer for all {quality.rows:,} held-out rows that were compared"
    elif quality.r2 is not None:
        problem = "The model is no better on held-out rows than the mean of the labels"
    else:
        problem = "The model is no better on held-out rows than a guess"
    yield rule.diagnose(
        Severity.INFO if reading.was_cut_short(run) else Severity.WARNING,
        problem,
        explanation="It has found nothing in the features that holds for new rows.",
        confidence=0.85,
        location=use.fit.location,
        evidence=[Evidence(use.fit.model, f"{_scores(quality)}{reading.at(use.evaluation.location)}")],
        suggestions=[
            "Check that features and labels are in the same row order, and that the features bear on the label.",
            "Score the training rows too. If they are no better, loosen the regularisation.",
        ],
        subject="fit",
    )


def _scores(quality: Quality) -> str:
    scores = []
    if quality.accuracy is not None:
        scores.append(f"accuracy {quality.accuracy:.1%}, where the largest class has {quality.majority:.1%}")
    if quality.auc is not None:
        scores.append(f"AUC {quality.auc:.2f}")
    if quality.r2 is not None:
        scores.append(f"R² {quality.r2:.2f}")
    return f"{'; '.join(scores)}, on {quality.rows:,} rows"


def label_among_inputs(rule: Detector, run: Run, explained: float) -> Iterator[Diagnosis]:
    """Yield a finding for the first fit or loop in which one input accounts for that share of the label."""
    for fit in run.evidence.all(Fit):
        columns = [each for each in fit.predictors if each.share >= explained]
        if not columns or fit.is_baseline or not _stands_out(fit, columns):
            continue
        if fit.may_drop_columns and not _is_almost_perfect(run, fit):
            continue
        yield _read_off(rule, columns, fit.location)
        return
    for found in run.evidence.all(LabelInInput):
        if found.best is None or found.best.share < explained or not found.has_measurements:
            continue
        if found.is_spatial or found.best.has_few_values:  # A toy table's label is often a threshold on one column.
            yield _read_off(rule, [found.best], found.location)


def _read_off(rule: Detector, columns: list[Predictor], location: str) -> Diagnosis:
    names = listed([each.column for each in columns])
    return rule.diagnose(
        Severity.WARNING,
        f"The label can be read off {names}",
        confidence=0.85,
        explanation="The model will use that input alone, and fail where it does not hold the answer.",
        location=location,
        evidence=[Evidence(each.column, f"accounts for {each.share:.1%} of the label") for each in columns],
        suggestions=[f"Check where the label comes from. Leave {names} out, unless it is known before the label is."],
        subject="inputs",
    )


def _stands_out(fit: Fit, columns: list[Predictor]) -> bool:
    """Return whether the columns are more than the best features of an easy task."""
    if fit.rows < _FEWEST_ROWS_FOR_A_LEAK or fit.columns < 2 or fit.labels_drift:
        return False
    if fit.is_classifier and any(each.has_few_values for each in columns):
        return True
    has_runner_up = sum(each.share >= _RUNNER_UP for each in fit.predictors) > 1
    is_the_label = not fit.is_classifier and columns[0].share == 1
    return fit.columns >= _FEWEST_COLUMNS and (is_the_label or not has_runner_up)


def _is_almost_perfect(run: Run, fit: Fit) -> bool:
    qualities = [use.evaluation.quality for use in run.derive(reading.uses) if use.fit is fit and use.is_held_out]
    scores = [score for each in qualities if each for score in (each.mean_recall, each.auc, each.r2)]
    return any(score is not None and score >= _ALMOST_PERFECT for score in scores)
