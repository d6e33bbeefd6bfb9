"""What the model is asked to predict, as far as anything but the curves tells. All such facts enter in `task`."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, replace

from mlflow_doctor.analysis.curves.setup import setup
from mlflow_doctor.core.evidence.batches import ClassLabels, TokenBatches
from mlflow_doctor.core.evidence.data import Data, LabelClass
from mlflow_doctor.core.evidence.loop import LoopCounts
from mlflow_doctor.core.run import Run

_DISTINCT_PHRASES, _EVENNESS_OF_TEXT = 0.7, 0.9
"""Text seldom repeats six tokens, and has common and rare ones. A toy task draws its tokens evenly."""
_ROWS_A_CLASS = 50
"""With so many shuffled rows counted for each class, a class that has not come is missing or very rare."""


@dataclass(frozen=True)
class Task:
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
    choices = run.derive(setup).choices
    among = "tokens" if choices == run.number("vocab_size") else "classes"
    counts, epochs = [each.count for each in _training_classes(run)], run.series("epoch").finite().values
    told = Task(choices, among, counts, has_fresh_batches=bool(len(epochs) and epochs.max() <= 1))
    return _with_loop(told, run)


def _with_loop(told: Task, run: Run) -> Task:
    if (text := run.evidence.get(TokenBatches)) and text.offsets.get(1):
        is_varied = text.distinct_phrases >= _DISTINCT_PHRASES and text.evenness <= _EVENNESS_OF_TEXT
        sees_the_future = text.is_causal is False and text.rows > 0
        return replace(
            told,
            predicts_varied_text=is_varied or sees_the_future,
            has_fresh_batches=not run.evidence[LoopCounts].epochs,
        )
    if (labels := run.evidence.get(ClassLabels)) and labels.classes != labels.batch_size and len(labels.counts) > 1:
        is_counted = labels.is_whole_epoch or (
            labels.came_back and sum(labels.counts) >= _ROWS_A_CLASS * labels.classes
        )
        unseen = labels.held_out_unseen / labels.held_out if is_counted and labels.held_out else 0
        counts = told.label_counts or (labels.counts if is_counted else ())
        return replace(told, choices=told.choices or labels.classes, label_counts=counts, unseen_label_share=unseen)
    return told


def _training_classes(run: Run) -> list[LabelClass]:
    datasets = [each for data in run.evidence.all(Data) for each in data.datasets]
    return next((each.classes for each in datasets if each.classes and not each.held_out), [])
