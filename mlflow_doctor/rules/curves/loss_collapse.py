from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np

from mlflow_doctor.analysis.curves.gradients import gradient_norms
from mlflow_doctor.analysis.curves.setup import setup
from mlflow_doctor.core.detector import Detector
from mlflow_doctor.core.diagnosis import Diagnosis, Evidence, Severity
from mlflow_doctor.core.errors import NotChecked
from mlflow_doctor.core.run import Run
from mlflow_doctor.core.series import Series, median, trailing
from mlflow_doctor.core.text import counted, number

_RECENT_POINTS = 20
"""A loss with no zero among this many latest points has not collapsed."""
_RARE_ZEROS = 0.02
"""Before a sudden drop, at most this share of the points were zero, as a batch with no label is."""
_NEAR_ZERO, _LEVEL_POINTS = 1e-3, 3
"""Just before it, the median of a few points was above this share of the first loss, so rounding is not the cause."""
_PATIENCE_FROM_START, _POLICY_PATIENCE = 3, 10
"""It takes this many times `points` if the loss was never anything else, and in a policy-gradient run."""
_FEWEST_ZEROS, _MOSTLY_ZERO = 10, 0.8
"""A gradual collapse has this many zeros, and they are this share of the run's second half."""
_RECENT_NORMS, _FIRST_NORMS = 50, 5
"""The latest gradient norms are compared with the first ones."""
_LIVE_QUANTILE, _LIVE_SHARE = 0.75, 0.01
"""The gradient is live if a quarter of the latest norms are above this share of the first."""


@dataclass
class LossCollapse(Detector):
    """The loss is exactly zero, and stays there.

    A loss of zero gives no gradient, so nothing is learned. When it drops there at once, or was never anything
    else, the labels are usually all masked (as by truncation), or the Trainer is hiding a NaN: that is critical.
    A loss that sank to zero gradually is a warning once it has been there for half of the run: the task is
    too easy, or the answer leaks into the input.

    A few zeros among other values stay quiet, and so does a zero loss with a live gradient, as in GRPO.

    Bad:

        SFTConfig(completion_only_loss=True, max_length=128)  # the prompts alone are longer

    Mended:

        SFTConfig(completion_only_loss=True, max_length=2048)
    """

    rule = "loss-collapse"
    needs = ("loss",)
    uses = ("grad_norm", "lr")
    explains = ("gradient-vanishing", "not-learning", "plateau", "overfitting", "gradient-noise")
    points: int = 3
    """How many zeros in a row count after a sudden drop. From the start it takes three times as many."""

    def detect(self, run: Run) -> Iterator[Diagnosis]:
        loss, known = run.series("loss"), run.derive(setup)
        if len(loss) < self.points:
            raise NotChecked("too few points")
        if loss.tail(_RECENT_POINTS).values.all():
            return
        zero = loss.values == 0
        streak = trailing(zero)
        before = np.abs(loss[: len(loss) - streak].finite().values)
        sudden = not len(before) or (
            zero[: len(loss) - streak].mean() < _RARE_ZEROS
            and median(before[-_LEVEL_POINTS:]) > _NEAR_ZERO * median(before[:_LEVEL_POINTS])
            and not _gradient_fades(run)
        )
        needed = self.points * (_POLICY_PATIENCE if known.is_policy else 1 if len(before) else _PATIENCE_FROM_START)
        if streak and sudden and (streak >= needed or (run.finished and not len(before) and not known.is_policy)):
            if not _gradient_lives(run, int(loss.steps[-streak])):
                yield self._sudden(run, loss, streak)
        elif not known.is_policy and zero.sum() >= _FEWEST_ZEROS and zero[len(zero) // 2 :].mean() > _MOSTLY_ZERO:
            step = int(loss.steps[zero.argmax()])
            if not _gradient_lives(run, int(loss.steps[len(zero) // 2])):
                yield self._gradual(loss, step, int(zero.sum()))

    def _sudden(self, run: Run, loss: Series, streak: int) -> Diagnosis:
        step = int(loss.steps[-streak])
        last_good = int(loss.steps[-streak - 1]) if streak < len(loss) else None
        evidence = [Evidence(loss.name, f"exactly 0 for {counted(streak, 'point')} since step {step}")]
        if norms := run.series("grad_norm").between(step):
            evidence.append(Evidence(norms.name, f"{number(norms.values[-1])} at step {norms.steps[-1]}"))
        tips = [
            f"Count the labels that are not ignored (-100) in a batch at step {step}: truncation or a "
            "response template that does not match can mask them all.",
            "With the Trainer, set logging_nan_inf_filter=False to see whether this is a hidden NaN.",
        ]
        if run.derive(setup).is_policy:
            tips = ["Print a few completions with their rewards: equal rewards in a group give no advantage."]
        elif run.derive(setup).fp16:
            tips.insert(0, "Train in bf16 or fp32: in fp16 some models, such as T5, overflow on every step.")
        return self.diagnose(
            Severity.CRITICAL,
            "The loss is exactly 0 from the start" if last_good is None else "The loss dropped to exactly 0",
            step=step,
            last_good_step=last_good,
            confidence=0.95 if norms else 0.85,
            explanation="No real loss is exactly zero batch after batch. The model gets no signal.",
            evidence=evidence,
            suggestions=tips,
        )

    def _gradual(self, loss: Series, step: int, zeros: int) -> Diagnosis:
        return self.diagnose(
            Severity.WARNING,
            "The loss sank to 0, and has been there for most of the run",
            step=step,
            confidence=0.8,
            explanation="Nothing is left to learn from this data, so later steps change nothing.",
            evidence=[Evidence(loss.name, f"exactly 0 at {zeros:,} of {len(loss):,} points, first at step {step}")],
            suggestions=[
                "Check whether the answer can be read off the input, such as by its length or format.",
                f"If the task is just easy, stop near step {step}.",
            ],
        )


def _gradient_fades(run: Run) -> bool:
    """A loss that is only rounded to 0 has a gradient that varies. Masked labels and a hidden NaN leave none."""
    latest = run.derive(gradient_norms).tail(_LEVEL_POINTS).values
    return bool(len(set(latest)) == _LEVEL_POINTS and (latest > 0).all() and np.isfinite(latest).all())


def _gradient_lives(run: Run, since: int) -> bool:
    norms = run.derive(gradient_norms)
    recent = norms.between(since).tail(_RECENT_NORMS).finite().values
    if len(recent) > 2 and trailing(recent == recent[-1]) > len(recent) / 2:
        return False  # a norm that never changes is the last one that could be computed
    least = _LIVE_SHARE * norms.head(_FIRST_NORMS).median()
    return len(recent) > 0 and float(np.sort(recent)[int(len(recent) * _LIVE_QUANTILE)]) > least
