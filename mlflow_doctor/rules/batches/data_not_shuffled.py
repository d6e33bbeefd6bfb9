"""The rule data-not-shuffled."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass

from mlflow_doctor.core.detector import Detector
from mlflow_doctor.core.diagnosis import Diagnosis, Evidence, Severity
from mlflow_doctor.core.evidence.batches import ClassLabels, EpochOrder
from mlflow_doctor.core.evidence.loop import LoopCounts
from mlflow_doctor.core.run import Run
from mlflow_doctor.rules.loop import reading

_FEWEST_ROWS = 8
"""A smaller batch may well hold one class, so stretches are measured in batches of at least this many rows."""
_SHARE_OF_A_CLASS = 1 / 4
"""The first class must last this much of its even share of an epoch. A regime in a series is usually shorter."""
_BATCHES_WITHOUT_A_LOADER = 8
"""With no epoch to measure it by, the first class must last this many batches."""
_RISING_CLASSES = 3
"""Or this many classes must come in rising order."""
_SMALL_CLASSES = 12
"""With fewer rows to a class than to a batch, this many classes must come in rising order."""
_FULL_SHARE = 3 / 4
"""A class that has lasted this much of its even share of an epoch has few rows left to come back with."""
_RISING_WITHOUT_EPOCHS = 4
"""With no epoch to measure them by, this many regimes seldom come in rising order by chance."""


@dataclass
class DataNotShuffled(Detector):
    """The batches hold one class after another, or come in the same order in every epoch.

    The model forgets each class as it meets the next, and BatchNorm learns the statistics of one class.

    Fires when a second class follows a long stretch of the first and no class has come back, or when a sampler that
    shuffles begins two epochs with the same rows. A rare class, class-balanced batches and a batch of one are quiet.

    The regimes of a series come back. So it is only info until a whole epoch has shown that no class does, unless the
    classes come in rising order and the first has had its full share of the epoch. For a recurrent layer or a 1-D
    convolution it says nothing until then.

    Sorted classes are found only with one integer label for each row and one loss, and only in the first training of a
    run. A loop with no loader, or a streaming one under the Trainer, shows its labels only on sampled steps.

    Bad:

        loader = DataLoader(ImageFolder(root), batch_size=64)

    Mended:

        loader = DataLoader(ImageFolder(root), batch_size=64, shuffle=True)
    """

    rule = "data-not-shuffled"
    needs = ("loop",)
    explains = (*reading.POOR_LEARNING, *reading.INSTABILITY, "overfitting", "split-mismatch", "loss-collapse")

    def detect(self, run: Run) -> Iterator[Diagnosis]:
        loop = run.evidence[LoopCounts]
        labels = run.evidence.get(ClassLabels)
        order = run.evidence.get(EpochOrder)
        if labels is None and order is None:
            reading.skip(run, "neither a classifier's labels nor two shuffled epochs were seen", ClassLabels.kind)
        if labels is not None and _is_by_class(labels, loop):
            yield self._by_class(labels, run)
        if order is not None and order.same and not order.different:
            yield self._same_order(order)

    def _by_class(self, labels: ClassLabels, run: Run) -> Diagnosis:
        seen = f"{len(labels.stretches)} came one after another, and none came back within the epoch"
        fix = reading.in_its_words(
            run,
            "Shuffle the training rows in each epoch, as shuffle=True in the DataLoader does.",
            trainer="Shuffle the dataset first. A streaming one needs a buffer that spans its classes.",
            keras="Pass shuffle=True to fit, or shuffle the dataset with a buffer that spans its classes.",
        )
        severity = Severity.WARNING
        if _may_be_regimes(labels, run.evidence[LoopCounts]):
            severity = Severity.INFO
        return self.diagnose(
            severity,
            "The training data comes sorted by class",
            explanation="Each batch pulls the model towards its own class, and it forgets the earlier ones.",
            confidence=0.9,
            step=labels.step,
            subject="classes",
            location=labels.location,
            evidence=[Evidence("labels", seen)],
            suggestions=[fix],
        )

    def _same_order(self, order: EpochOrder) -> Diagnosis:
        if order.has_set_epoch:
            fix = "Call sampler.set_epoch(epoch) before each epoch."
        else:
            fix = "Seed once, before the epochs."
        return self.diagnose(
            Severity.WARNING,
            f"The {order.sampler} gives the same order in every epoch",
            explanation="Each epoch is made of the very same batches, which generalises worse than new ones.",
            confidence=0.95,
            step=order.step,
            subject="epochs",
            location=order.location,
            evidence=[Evidence(order.sampler, f"{order.same + 1} epochs began with the same rows")],
            suggestions=[fix],
        )


def _may_be_regimes(labels: ClassLabels, loop: LoopCounts) -> bool:
    """Return whether the stretches may be the regimes of a series, which have not come back only so far."""
    if loop.epochs and not labels.came_back:
        return False
    if not labels.is_sorted:
        return True
    if not labels.loader_length:
        return len(labels.stretches) < _RISING_WITHOUT_EPOCHS
    if len(labels.stretches) >= _SMALL_CLASSES:
        return False
    has_had_its_share = labels.first_stretch_batches >= _FULL_SHARE * labels.loader_length / labels.classes
    return not has_had_its_share or len(labels.stretches) < _RISING_CLASSES


def _is_by_class(labels: ClassLabels, loop: LoopCounts) -> bool:
    """Return whether the labels come one class after another."""
    stretches = labels.stretches
    if len(stretches) < 2 or (labels.takes_series and not loop.epochs):
        return False
    if labels.came_back and (labels.loader_length or labels.takes_series):  # With no loader, that may be a new epoch.
        return False
    has_many_rising_classes = labels.is_sorted and len(stretches) >= _SMALL_CLASSES
    if has_many_rising_classes and sum(stretches) >= 2 * len(stretches):
        return not labels.came_back

    batch_size = max(labels.batch_size, _FEWEST_ROWS)
    long_stretches = sum(rows >= batch_size for rows in stretches)
    if labels.is_whole_epoch and long_stretches > max(1, len(stretches) / 2):
        return True
    first_two_are_long = min(stretches[:2]) >= 2 * batch_size
    if not first_two_are_long:
        return False
    if labels.loader_length:
        return labels.first_stretch_batches >= _SHARE_OF_A_CLASS * labels.loader_length / labels.classes
    has_rising_classes = labels.is_sorted and len(stretches) >= _RISING_CLASSES
    return has_rising_classes or labels.first_stretch_batches >= _BATCHES_WITHOUT_A_LOADER
