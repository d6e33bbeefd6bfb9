"""What the model is asked to predict, as far as anything but the curves tells. All such facts enter in `task`."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, replace

from mlflow_doctor.analysis.curves.setup import setup
from mlflow_doctor.core.evidence.batches import ClassLabels, TokenBatches
from mlflow_doctor.core.evidence.data import Data, LabelClass
from mlflow_doctor.core.evidence.loop import LoopCounts
from mlflow_doctor.core.run import Run

_DISTINCT_PHRASES = 0.7
"""Text seldom repeats six tokens, so at least this share of its phrases is distinct."""
_EVENNESS_OF_TEXT = 0.9
"""Text has common and rare tokens, so it is no more even than this. A toy task draws its tokens evenly."""
_ROWS_A_CLASS = 50
"""With so many shuffled rows counted for each class, a class that has not come is missing or very rare."""


@dataclass(frozen=True)
class Task:
    """What the model is asked to predict."""

    choices: float | None = None
    """The number of answers that the loss chooses among."""
    among: str = "classes"
    """What those are: "classes", "tokens" or "rows of a batch"."""
    label_counts: Sequence[float] = ()
    """How often each label occurs in training."""
    is_cross_entropy: bool = False
    """The logged loss is known to be a mean cross-entropy over those choices."""
    predicts_varied_text: bool = False
    """The target is the next token of text that no model could foretell."""
    has_fresh_batches: bool = False
    """Training has not gone over the same data again."""
    unseen_label_share: float = 0
    """The share of the evaluation rows whose label training never has, if the model is a classifier."""


def task(run: Run) -> Task:
    """Return the task, as the params, the data and the watched loop tell it."""
    choices = run.derive(setup).choices
    epochs = run.series("epoch").finite().values
    is_vocabulary = choices is not None and choices == run.number("vocab_size")
    told = Task(
        choices=choices,
        among="tokens" if is_vocabulary else "classes",
        label_counts=[each.count for each in _training_classes(run)],
        has_fresh_batches=bool(len(epochs) and epochs.max() <= 1),
    )
    text = run.evidence.get(TokenBatches)
    if text and text.offsets.get(1):
        return _with_text(told, text, run.evidence[LoopCounts])
    labels = run.evidence.get(ClassLabels)
    if labels and labels.classes != labels.batch_size and len(labels.counts) > 1:
        return _with_labels(told, labels)
    return told


def _with_text(told: Task, text: TokenBatches, loop: LoopCounts) -> Task:
    is_varied = text.distinct_phrases >= _DISTINCT_PHRASES and text.evenness <= _EVENNESS_OF_TEXT
    sees_the_future = text.is_causal is False and text.rows > 0
    return replace(told, predicts_varied_text=is_varied or sees_the_future, has_fresh_batches=not loop.epochs)


def _with_labels(told: Task, labels: ClassLabels) -> Task:
    has_enough_shuffled_rows = labels.came_back and sum(labels.counts) >= _ROWS_A_CLASS * labels.classes
    counts: Sequence[float] = ()
    unseen: float = 0
    if labels.is_whole_epoch or has_enough_shuffled_rows:
        counts = labels.counts
        if labels.held_out:
            unseen = labels.held_out_unseen / labels.held_out
    return replace(
        told,
        choices=told.choices or labels.classes,
        label_counts=told.label_counts or counts,
        unseen_label_share=unseen,
    )


def _training_classes(run: Run) -> list[LabelClass]:
    datasets = [each for data in run.evidence.all(Data) for each in data.datasets]
    return next((each.classes for each in datasets if each.classes and not each.held_out), [])
