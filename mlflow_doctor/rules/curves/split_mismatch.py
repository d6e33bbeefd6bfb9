from collections.abc import Iterator
from dataclasses import dataclass

from mlflow_doctor.analysis.curves.chance import beats_chance, chance
from mlflow_doctor.analysis.curves.guessing import only_validation_guesses
from mlflow_doctor.analysis.curves.markers import MARKERS
from mlflow_doctor.analysis.curves.setup import setup
from mlflow_doctor.analysis.curves.splits import SCORES, training, validation
from mlflow_doctor.analysis.curves.task import task
from mlflow_doctor.analysis.curves.trainings import in_each_training_not_outdone
from mlflow_doctor.core.detector import Detector
from mlflow_doctor.core.diagnosis import Diagnosis, Severity
from mlflow_doctor.core.errors import NotChecked
from mlflow_doctor.core.run import Run


@dataclass
class SplitMismatch(Detector):
    """Validation was never better than a guess, while training is far better.

    A model that overfits first learns something that holds for new data too. One that never did was trained on a
    different task than it is evaluated on: the splits hold different classes, the labels of one are out of line with
    its inputs, or the two are prepared differently. No checkpoint and no regularisation will help.

    It takes three evaluations and a known chance level. With no score beside the loss, the first evaluation must also
    have come before the model could have overfitted. It is info in a stage after which the same model went on
    to do better than ever, as in continual learning.

    Bad:

        train_set = Subset(dataset, range(800))  # the rows are sorted by class
        val_set = Subset(dataset, range(800, 1000))

    Mended:

        train_set, val_set = random_split(dataset, [800, 200])
    """

    rule = "split-mismatch"
    uses = ("loss", "eval_loss", *SCORES, "loop", *MARKERS)
    explains = ("overfitting", "plateau", "worse-than-reference")
    unseen_labels: float = 0.2
    """The share of the evaluation rows with labels that training lacks. A few rare classes are no mismatch."""

    @in_each_training_not_outdone
    def detect(self, run: Run) -> Iterator[Diagnosis]:
        run.derive(setup).require_meaningful_level()
        unseen = run.derive(task).unseen_label_share
        if unseen >= self.unseen_labels:
            severity = Severity.WARNING
            if not run.finished:  # Continual learning evaluates on classes that are still to come.
                severity = Severity.INFO
            yield self.diagnose(
                severity,
                f"{unseen:.0%} of the evaluation rows have a label that training never has",
                confidence=0.9,
                explanation="The model cannot learn to give those labels, so the two splits do not match.",
                suggestions=_advice(run),
            )
            return
        held_out = run.derive(validation)
        if not held_out:
            raise NotChecked("no validation loss was logged")
        if not run.derive(training):
            raise NotChecked("no training loss was logged")
        found = run.derive(only_validation_guesses)
        if found:
            yield self.diagnose(
                Severity.WARNING,
                "Validation was never better than a guess, while training is far better",
                step=found.step,
                confidence=0.85,
                explanation="Nothing that the model learned holds for the validation set, so the two do not match.",
                evidence=found.evidence,
                suggestions=_advice(run),
            )
        elif beats_chance(held_out, run.derive(chance), ever=True) is None:
            raise NotChecked("the level of a guess is unknown")


def _advice(run: Run) -> list[str]:
    if run.derive(setup).is_preference:
        return ["Check that `chosen` and `rejected` are the same way round in both splits."]
    tips = [
        "Count the labels of each split, and check that both hold the same classes under the same numbers.",
        "Look at a few inputs of each split with their labels, just as the model gets them.",
    ]
    if run.number("validation_split"):
        tips.insert(0, "Shuffle the rows before fit(): validation_split takes the last ones as they are.")
    return tips
