import math
from collections.abc import Iterator
from dataclasses import dataclass

from mlflow_doctor.core.detector import Detector
from mlflow_doctor.core.diagnosis import Diagnosis, Evidence, Severity
from mlflow_doctor.core.errors import NotChecked
from mlflow_doctor.core.evidence.data import Data, LabelClass
from mlflow_doctor.core.run import Run
from mlflow_doctor.core.text import number
from mlflow_doctor.rules.data.shared import NO_CLASSES, percent

_MOST_SHOWN, _LONGEST_NAME = 6, 60
"""This many classes are listed, with this many characters of each name."""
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

        criterion = nn.CrossEntropyLoss(weight=counts.sum() / (len(counts) * counts))

    Mended:

        criterion = nn.CrossEntropyLoss(weight=(counts.sum() / (len(counts) * counts)).sqrt())
    """

    rule = "class-imbalance"
    needs = (Data,)

    max_ratio: float = 10.0
    """The ratio of the largest class to the median one from which a preflight warns."""
    max_weight: float = 20.0
    """The class weight from which a preflight warns."""

    def detect(self, run: Run) -> Iterator[Diagnosis]:
        data = run.evidence[Data]
        labelled = [
            (dataset, classes) for dataset in data.datasets if (classes := dataset.classes) and not dataset.held_out
        ]
        if not labelled:
            raise NotChecked(NO_CLASSES)
        for dataset, classes in labelled:
            name, label = dataset.name, dataset.label or ""
            counts = [each.count for each in classes]
            if len(classes) == 1:
                if counts[0] > 1 and dataset.label_from != "position":
                    yield self.diagnose(
                        Severity.WARNING,
                        f"Every labelled row of {name} has the same {label!r}",
                        explanation="With one class, there is nothing to tell apart.",
                        evidence=[Evidence(label, f"{_name(classes[0])}: {counts[0]:,} rows")],
                        suggestions=[
                            "Check the filter or join that made the file, or name the label with --label-column."
                        ],
                        subject=name,
                    )
                continue
            if counts[0] < min(_WORTH_KNOWING, self.max_ratio) * counts[-1]:
                continue
            total = sum(counts)
            weights = [total / (len(counts) * count) for count in counts]
            excess = max(counts[0] / counts[len(counts) // 2] / self.max_ratio, weights[-1] / self.max_weight)
            largest_root = number(math.sqrt(weights[-1]))
            shown = sorted({*range(len(classes))[: _MOST_SHOWN // 2], *range(len(classes))[-_MOST_SHOWN // 2 :]})
            yield self.diagnose(
                Severity.WARNING if excess >= (1 if data.asked else _EXCESS_BESIDE_RUN) else Severity.INFO,
                f"The classes of {label!r} in {name} are imbalanced {number(counts[0] / counts[-1])} to 1",
                explanation=f"Always naming the largest class is right {percent(counts[0], total)} of the time.",
                confidence=0.7 if dataset.label_from == "position" else 0.95,
                evidence=[
                    Evidence(
                        _name(classes[i]),
                        f"{counts[i]:,} of {total:,} rows ({percent(counts[i], total)}), weight {number(weights[i])}",
                    )
                    for i in shown
                ],
                suggestions=[
                    f"Balanced class weights run from {number(weights[0])} to {number(weights[-1])}"
                    + (
                        f", enough to unsettle the loss. Use their square roots, up to {largest_root}."
                        if weights[-1] >= self.max_weight
                        else ". Pass them as CrossEntropyLoss(weight=...), or use class_weight='balanced'."
                    ),
                    "Split with stratify=, and judge by macro F1 rather than accuracy.",
                ],
                subject=name,
            )


def _name(found: LabelClass) -> str:
    return f"the class of row {found.first_row}" if found.name is None else repr(found.name[:_LONGEST_NAME])
