import math
from collections.abc import Iterator
from dataclasses import dataclass

from mlflow_doctor.core.detector import Detector
from mlflow_doctor.core.diagnosis import Diagnosis, Evidence, Severity
from mlflow_doctor.core.errors import NotChecked
from mlflow_doctor.core.evidence.data import Data, DatasetProfile, LabelClass
from mlflow_doctor.core.run import Run
from mlflow_doctor.core.text import number
from mlflow_doctor.rules.data.shared import NO_CLASSES, percent

_SHOWN_AT_EACH_END = 3
"""This many of the largest classes are listed, and as many of the smallest."""
_LONGEST_NAME = 60
"""A longer label is cut, so that it fits on a line."""
_WORTH_KNOWING = 4
"""A smaller ratio between classes needs no remedy."""
_EXCESS_BESIDE_RUN = 5
"""Whoever has begun to train usually knows of the imbalance, so it takes this many times as much."""


@dataclass
class ClassImbalance(Detector):
    """One class has far more rows than another.

    A model can then score well by always naming the largest class. The usual remedy, weights of
    rows / (classes x count), gives a rare row so much weight that one batch can wreck the loss.

    It is a warning when the largest class has ten times the rows of the median one (of the smaller, if there
    are two), when a weight would pass 20, or when there is only one class. Beside a run, where the imbalance is
    usually known, it takes five times as much. A milder one is info. The finding gives the weights.

    Use the square roots of the weights or resample, and judge by macro F1 rather than accuracy.

    Bad:

        train = pd.concat([frauds, payments])  # 50 rows and 5,000

    Mended:

        train = pd.concat([frauds, payments.sample(3 * len(frauds))])
    """

    rule = "class-imbalance"
    needs = (Data,)

    max_ratio: float = 10.0
    """The ratio of the largest class to the median one from which a preflight warns."""
    max_weight: float = 20.0
    """The class weight from which a preflight warns."""

    def detect(self, run: Run) -> Iterator[Diagnosis]:
        data = run.evidence[Data]
        labelled = [(dataset, dataset.classes) for dataset in data.datasets if dataset.classes and not dataset.held_out]
        if not labelled:
            raise NotChecked(NO_CLASSES)
        for dataset, classes in labelled:
            largest = classes[0]
            smallest = classes[-1]
            if len(classes) == 1:
                if largest.count > 1 and dataset.label_from != "position":
                    yield self._one_class(dataset, largest)
            elif largest.count >= min(_WORTH_KNOWING, self.max_ratio) * smallest.count:
                yield self._imbalance(dataset, classes, data.asked)

    def _one_class(self, dataset: DatasetProfile, only: LabelClass) -> Diagnosis:
        label = dataset.label or ""
        return self.diagnose(
            Severity.WARNING,
            f"Every labelled row of {dataset.name} has the same {label!r}",
            explanation="With one class, there is nothing to tell apart.",
            evidence=[Evidence(label, f"{_name(only)}: {only.count:,} rows")],
            suggestions=["Check the filter or join that made the file, or name the label with --label-column."],
            subject=dataset.name,
            location=dataset.location,
        )

    def _imbalance(self, dataset: DatasetProfile, classes: list[LabelClass], asked: bool) -> Diagnosis:
        label = dataset.label or ""
        counts = [each.count for each in classes]
        total = sum(counts)
        weights = [total / (len(counts) * count) for count in counts]
        evidence = [_describe(each, weight, total) for each, weight in zip(classes, weights, strict=True)]
        del evidence[_SHOWN_AT_EACH_END:-_SHOWN_AT_EACH_END]
        return self.diagnose(
            self._severity(counts, weights, asked),
            f"The classes of {label!r} in {dataset.name} are imbalanced {number(counts[0] / counts[-1])} to 1",
            explanation=f"Always naming the largest class is right {percent(counts[0], total)} of the time.",
            confidence=0.7 if dataset.label_from == "position" else 0.95,
            evidence=evidence,
            suggestions=[
                self._advice_on_weights(weights),
                "Or resample the training rows. Only that ends this finding, since weights leave the data as it is.",
                "Split with stratify=, and judge by macro F1 rather than accuracy.",
            ],
            subject=dataset.name,
            location=dataset.location,
        )

    def _severity(self, counts: list[int], weights: list[float], asked: bool) -> Severity:
        median = counts[len(counts) // 2]
        excess = max(counts[0] / median / self.max_ratio, weights[-1] / self.max_weight)
        least_excess = 1 if asked else _EXCESS_BESIDE_RUN
        if excess >= least_excess:
            return Severity.WARNING
        return Severity.INFO

    def _advice_on_weights(self, weights: list[float]) -> str:
        span = f"Balanced class weights run from {number(weights[0])} to {number(weights[-1])}"
        if weights[-1] >= self.max_weight:
            largest_root = number(math.sqrt(weights[-1]))
            return f"{span}, enough to unsettle the loss. Use their square roots, up to {largest_root}."
        return f"{span}. Pass them as CrossEntropyLoss(weight=...), or use class_weight='balanced'."


def _describe(found: LabelClass, weight: float, total: int) -> Evidence:
    share = percent(found.count, total)
    return Evidence(_name(found), f"{found.count:,} of {total:,} rows ({share}), weight {number(weight)}")


def _name(found: LabelClass) -> str:
    if found.name is None:
        return f"the class of row {found.first_row}"
    return repr(found.name[:_LONGEST_NAME])
