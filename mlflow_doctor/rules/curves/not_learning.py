import math
from collections.abc import Iterator
from dataclasses import dataclass

from mlflow_doctor.analysis.curves import advice
from mlflow_doctor.analysis.curves.chance import beats_chance, chance, now
from mlflow_doctor.analysis.curves.guessing import Guessing, no_better_than_guess
from mlflow_doctor.analysis.curves.levels import loss_levels
from mlflow_doctor.analysis.curves.markers import MARKERS
from mlflow_doctor.analysis.curves.progress import MIN_GAIN, PATIENCE, Flatness, flatness, usual_flatness
from mlflow_doctor.analysis.curves.quoting import median_of
from mlflow_doctor.analysis.curves.rate import too_high
from mlflow_doctor.analysis.curves.setup import Framework, setup, weights_change
from mlflow_doctor.analysis.curves.splits import SCORES, training, validation
from mlflow_doctor.analysis.curves.trainings import in_each_training
from mlflow_doctor.core.detector import Detector
from mlflow_doctor.core.diagnosis import Diagnosis, Evidence, Severity
from mlflow_doctor.core.errors import NotChecked
from mlflow_doctor.core.evidence.rows import Evaluation
from mlflow_doctor.core.run import Run
from mlflow_doctor.core.scores import RANKING
from mlflow_doctor.core.text import counted, number
from mlflow_doctor.rules.rows import learning
from mlflow_doctor.rules.rows.reading import unless_unchecked

_LARGE_RATE = 3e-3
"""From this rate upwards, a lower one is worth a try."""


@dataclass
class NotLearning(Detector):
    """The model is no better than a guess, or the loss is still where it began.

    It is critical when the run is past its warm-up, no better than chance and no longer improving, even if the loss
    first fell to that level. Chance comes from what the probe saw the loss receive, from the labels' frequencies,
    from params such as `num_classes` and `vocab_size`, and last from the curves. An AUC needs none of these. It is
    also critical when every evaluation gives the very same number.

    With no known chance level, it is a warning when neither loss has fallen at all. A gain of a few percent is info.
    So is a run that may start at its floor: a fine-tune, a resumed run or a diffusion model, told by their params,
    their name, their first step or epoch, their noise, first scores far better than a blind guess, or weights that the
    probe saw to be loaded or already trained. Smoke tests, adversarial and policy-gradient losses, and a PyTorch model
    that is only being measured, are not judged.

    After fits of scikit-learn or a boosting library, it is a warning when no model of the run beats a guess or the
    mean on 50 or more held-out rows. A good AUC is enough, so rare positives are quiet, and so is a dummy baseline.

    Bad:

        inputs, labels = inputs[torch.randperm(len(inputs))], labels[torch.randperm(len(labels))]

    Mended:

        order = torch.randperm(len(inputs))
        inputs, labels = inputs[order], labels[order]
    """

    rule = "not-learning"
    uses = ("loss", "eval_loss", *SCORES, "lr", "loop", Evaluation, *MARKERS)
    explains = ("plateau", "worse-than-reference")
    min_gain: float = MIN_GAIN
    """The share by which the loss must have fallen."""
    patience: int = PATIENCE
    """Steps after warm-up before a running job is judged. It is less for a short `max_steps` or a finished run."""

    def detect(self, run: Run) -> Iterator[Diagnosis]:
        in_curves = list(unless_unchecked(self._in_curves(run), bool(run.derive(learning.measured))))
        yield from in_curves
        if all(found.severity is Severity.INFO for found in in_curves):
            yield from learning.no_model_learned(self, run)

    @in_each_training
    def _in_curves(self, run: Run) -> Iterator[Diagnosis]:
        guessing = self._no_better_than_guess(run)
        if not run.series("loss"):
            if guessing:
                yield self._guessing(run, guessing)
            elif not _is_known_to_beat_chance(run):
                raise NotChecked("no training loss was logged")
            return
        flat = self._flatness(run)
        is_plainly_flat = isinstance(flat, Flatness) and (flat.frozen or flat.chance)
        if guessing and not is_plainly_flat:
            yield self._guessing(run, guessing)
        elif isinstance(flat, NotChecked):
            raise NotChecked(str(flat))
        elif flat:
            yield self._flat(run, flat)

    @property
    def _has_usual_settings(self) -> bool:
        """Whether the settings are the defaults, under which other rules share what is worked out here."""
        return self.min_gain == MIN_GAIN and self.patience == PATIENCE

    def _no_better_than_guess(self, run: Run) -> Guessing | None:
        if self._has_usual_settings:
            return run.derive(no_better_than_guess)
        return no_better_than_guess(run, self.patience)

    def _flatness(self, run: Run) -> Flatness | NotChecked | None:
        if self._has_usual_settings:
            return run.derive(usual_flatness)
        return flatness(run, self.min_gain, self.patience)

    def _guessing(self, run: Run, found: Guessing) -> Diagnosis:
        level = median_of(found.split.shown(now(found.split.levels)))
        tips = _advice(run, frozen=False)
        if found.split.score and found.split.score.kind is RANKING:
            tips.insert(0, "Check the evaluation first: it must rank the held-out items too, under the same ids.")
        return self.diagnose(
            Severity.CRITICAL,
            f"The model is no better than a guess: {found.split.name} is at {level}",
            step=found.step,
            confidence=0.9,
            explanation="It has had its time, and is not on its way to doing better.",
            evidence=found.evidence,
            suggestions=tips,
        )

    def _flat(self, run: Run, flat: Flatness) -> Diagnosis:
        level = median_of(run.derive(loss_levels).value(flat.fall.now))
        problem = f"The loss has made little or no progress, and is at {level}"
        if flat.chance:
            problem += ", the level of a blind guess"
        explanation = "The model is no better than when it began."
        if flat.frozen or flat.chance:
            severity = Severity.CRITICAL
            confidence = 0.95
        elif flat.is_certain and not flat.gains_a_little:
            severity = Severity.WARNING
            confidence = 0.75
        else:
            severity = Severity.INFO
            confidence = 0.4
            explanation = "This may be fine: the run seems to have begun near its floor."
        return self.diagnose(
            severity,
            problem,
            step=flat.evident_at,
            confidence=confidence,
            explanation=explanation,
            evidence=_evidence(run, flat),
            suggestions=_advice(run, flat.frozen),
        )


def _evidence(run: Run, flat: Flatness) -> list[Evidence]:
    levels = run.derive(loss_levels)
    span = levels.step(-1) - levels.step(0)
    change = f"its smoothed level changed by {math.expm1(-flat.fall.gain):+.1%} in {counted(span, 'step')}"
    if flat.chance:
        change += f"; chance is ln({flat.chance}) = {number(math.log(flat.chance))}"
    evidence = [Evidence(levels.points.name, change)]
    evals = run.series("eval_loss")
    if flat.frozen:
        evidence.append(Evidence(evals.name, f"the same at all {len(evals)} evaluations"))
    elif flat.eval_gain is not None:
        evidence.append(Evidence(evals.name, f"its smoothed level changed by {math.expm1(-flat.eval_gain):+.1%}"))
    return evidence


def _is_known_to_beat_chance(run: Run) -> bool:
    split = run.derive(validation) or run.derive(training)
    return bool(split and beats_chance(split, run.derive(chance), ever=True))


def _advice(run: Run, frozen: bool) -> list[str]:
    known = run.derive(setup)
    if known.framework is Framework.BOOSTING:
        return ["Check that features and labels are in the same row order, and that the features bear on the label."]
    if run.derive(too_high):
        return advice.lower_lr(run)
    tips = ["Check that inputs and labels still belong together after shuffling and batching."]
    if not weights_change(run):
        if advice.has_own_loop(run):
            check = "Check that optimizer.step() runs, and that the optimizer holds this model's parameters."
        else:
            check = "Check that the model has trainable parameters."
        if frozen:
            return [f"The weights are not changing. {check}"]
        tips.append(check)
    if known.framework is Framework.KERAS:
        tips.insert(0, "Check that the loss fits the last layer: one with no softmax needs from_logits=True.")
    if known.starts_trained and weights_change(run):
        tips.append("If only an adapter or a head is trained, check that it is on the modules that you meant.")
    tips.append(
        "Try to overfit one batch: if its loss does not near 0 in 100 steps, the fault is in the model or loop."
    )
    # Whether a small rate is too low is for `lr-too-low` to say.
    if (known.peak_lr or 0) >= _LARGE_RATE:
        tips += advice.lower_lr(run)
    return tips
