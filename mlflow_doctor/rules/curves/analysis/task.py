"""What the model is asked to predict, as far as anything but the curves tells. All such facts enter in `task`."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

from mlflow_doctor.core.dataset import Class
from mlflow_doctor.core.run import Run
from mlflow_doctor.rules.curves.analysis.setup import setup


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
    counts, epochs = [each["count"] for each in _training_classes(run)], run.series("epoch").finite().values
    return Task(choices, among, counts, has_fresh_batches=bool(len(epochs) and epochs.max() <= 1))


def _training_classes(run: Run) -> list[Class]:
    datasets = (run.observed("data") or {}).get("datasets", ())
    return next((each["classes"] for each in datasets if each["classes"] and not each["held_out"]), [])
