from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np

from mlflow_doctor.analysis.curves.gradients import gradient_norms
from mlflow_doctor.analysis.curves.quoting import point
from mlflow_doctor.analysis.curves.setup import setup
from mlflow_doctor.analysis.curves.task import task
from mlflow_doctor.core.detector import Detector
from mlflow_doctor.core.diagnosis import Diagnosis, Evidence, Severity
from mlflow_doctor.core.errors import NotChecked
from mlflow_doctor.core.run import Run
from mlflow_doctor.core.series import Series, median, trailing
from mlflow_doctor.core.text import counted

_RECENT_POINTS = 20
"""A loss with no zero among this many latest points has not collapsed."""
_RARE_ZEROS = 0.02
"""Before a sudden drop, at most this share of the points were zero, as a batch with no label is."""
_NEAR_ZERO = 1e-3
"""Just before it, the loss was above this share of the first loss, so rounding is not the cause."""
_LEVEL_POINTS = 3
"""Each of those two levels is the median of this many points."""
_LOW_SHARE = 0.1
"""A loss under this share of its first level may reach 0 by itself, as one with a margin does."""
_USUAL_MOVES = 3
"""It could have done so if 0 was within this many of its usual moves from point to point."""
_PATIENCE_FROM_START = 3
"""It takes this many times `points` if the loss was never anything else."""
_MORE_PATIENCE = 10
"""It takes this many times `points` where stretches of zeros are usual: for a policy, a GAN or a margin."""
_FEWEST_ZEROS = 10
"""A gradual collapse has at least this many zeros."""
_MOSTLY_ZERO = 0.8
"""They are more than this share of the run's second half."""
_EARLY_SHARE = 0.1
"""Zeros that began within this share of the run have wasted nearly all of it, whatever their cause."""
_RECENT_NORMS = 50
"""This many of the latest gradient norms are compared with the first ones."""
_FIRST_NORMS = 5
"""The first norm is the median of this many."""
_LIVE_QUANTILE = 0.75
"""The latest norms are judged by this quantile, which a quarter of them are above."""
_LIVE_SHARE = 0.01
"""The gradient is live if that quantile is above this share of the first norm."""


@dataclass
class LossCollapse(Detector):
    """The loss is exactly zero, and stays there.

    A loss of zero gives no gradient, so nothing is learned. When it drops there at once, or was never anything
    else, the labels are usually all masked (as by truncation), or the Trainer is hiding a NaN: that is critical.
    A loss that sank to zero gradually, and has been there for half of the run, is info: an easy task and a small
    training set do that. It is a warning where the answer must have leaked into the input: the zeros began in the
    first epoch, before anything could be learned by heart, or the labels are preferences, which always have some noise.
    It is a warning too if they began in the first tenth of the run, since the other nine then change nothing.

    A few zeros among other values stay quiet, and so does a zero loss with a live gradient, as in GRPO. So does a
    short stretch of zeros that a hinge or triplet loss has come down to.

    Bad:

        # Only the answers have labels, and the prompts alone are longer than this.
        batch = tokenizer(texts, max_length=128, truncation=True, padding=True, return_tensors="pt")

    Mended:

        batch = tokenizer(texts, max_length=2048, truncation=True, padding=True, return_tensors="pt")
    """

    rule = "loss-collapse"
    needs = ("loss",)
    uses = ("grad_norm", "lr", "epoch")
    explains = ("gradient-vanishing", "not-learning", "plateau", "overfitting", "gradient-noise")
    points: int = 3
    """How many zeros in a row count after a sudden drop. From the start it takes three times as many."""

    def detect(self, run: Run) -> Iterator[Diagnosis]:
        loss = run.series("loss")
        if len(loss) < self.points:
            raise NotChecked("too few points")
        if loss.tail(_RECENT_POINTS).values.all():
            return
        is_zero = loss.values == 0
        streak = trailing(is_zero)
        if streak and self._has_collapsed_at_once(run, loss, streak):
            if not _gradient_lives(run, int(loss.steps[-streak])):
                yield self._sudden(run, loss, streak)
            return
        halfway = len(loss) // 2
        zeros = int(is_zero.sum())
        is_mostly_zero = zeros >= _FEWEST_ZEROS and is_zero[halfway:].mean() > _MOSTLY_ZERO
        if is_mostly_zero and not run.derive(setup).is_policy and not _gradient_lives(run, int(loss.steps[halfway])):
            yield self._gradual(run, loss, step=int(loss.steps[is_zero.argmax()]), zeros=zeros)

    def _has_collapsed_at_once(self, run: Run, loss: Series, streak: int) -> bool:
        """Return whether the last `streak` zeros came suddenly or from the start, and have lasted long enough."""
        before = loss[: len(loss) - streak]
        is_from_start = not before.finite()
        if not is_from_start and not _dropped_suddenly(run, before):
            return False
        if run.derive(setup).meaningless_level or (not is_from_start and _had_zero_within_reach(before)):
            return streak >= self.points * _MORE_PATIENCE
        if is_from_start:
            return run.finished or streak >= self.points * _PATIENCE_FROM_START
        return streak >= self.points

    def _sudden(self, run: Run, loss: Series, streak: int) -> Diagnosis:
        step = int(loss.steps[-streak])
        if streak < len(loss):
            problem = "The loss dropped to exactly 0"
            last_good = int(loss.steps[-streak - 1])
        else:
            problem = "The loss is exactly 0 from the start"
            last_good = None
        evidence = [Evidence(loss.name, f"exactly 0 for {counted(streak, 'point')} since step {step}")]
        norms = run.series("grad_norm").between(step)
        if norms:
            evidence.append(Evidence(norms.name, point(norms, -1)))
        tips = [
            f"Check whether truncation or a wrong response template masks every label (-100) at step {step}.",
            "With the Trainer, set logging_nan_inf_filter=False to see whether this is a hidden NaN.",
        ]
        if run.derive(setup).is_policy:
            tips = ["Print a few completions with their rewards: equal rewards in a group give no advantage."]
        elif run.derive(setup).fp16:
            tips.insert(0, "Train in bf16 or fp32: in fp16 some models, such as T5, overflow on every step.")
        return self.diagnose(
            Severity.CRITICAL,
            problem,
            step=step,
            last_good_step=last_good,
            confidence=0.95 if norms else 0.85,
            explanation="No real loss is exactly zero batch after batch. The model gets no signal.",
            evidence=evidence,
            suggestions=tips,
        )

    def _gradual(self, run: Run, loss: Series, step: int, zeros: int) -> Diagnosis:
        severity = Severity.INFO
        is_in_first_epoch = run.series("epoch").at(step) <= 1 or run.derive(task).has_fresh_batches
        wastes_the_run = step - loss.steps[0] < _EARLY_SHARE * np.ptp(loss.steps)
        if is_in_first_epoch or wastes_the_run or run.derive(setup).is_preference:
            severity = Severity.WARNING
        return self.diagnose(
            severity,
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


def _dropped_suddenly(run: Run, before: Series) -> bool:
    """Return whether the loss before the zeros was an ordinary one, which was not on its way to 0."""
    had_few_zeros = (before.values == 0).mean() < _RARE_ZEROS
    first, last = _first_and_last_size(before)
    return bool(had_few_zeros and last > _NEAR_ZERO * first and not _gradient_fades(run))


def _had_zero_within_reach(before: Series) -> bool:
    """Return whether the loss had fallen so far that one of its usual moves could take it to 0."""
    first, last = _first_and_last_size(before)
    if last >= _LOW_SHARE * first:
        return False
    recent = np.abs(before.finite().values[-_RECENT_POINTS:])
    return last <= _USUAL_MOVES * median(np.abs(np.diff(recent)))


def _first_and_last_size(loss: Series) -> tuple[float, float]:
    sizes = np.abs(loss.finite().values)
    return median(sizes[:_LEVEL_POINTS]), median(sizes[-_LEVEL_POINTS:])


def _gradient_fades(run: Run) -> bool:
    """Return whether the gradient still varies, as that of a loss that is only rounded to 0 does.

    Masked labels and a hidden NaN leave no gradient.
    """
    latest = run.derive(gradient_norms).tail(_LEVEL_POINTS).values
    varies = len(set(latest)) == _LEVEL_POINTS
    return bool(varies and (latest > 0).all() and np.isfinite(latest).all())


def _gradient_lives(run: Run, since: int) -> bool:
    """Return whether the gradient has kept a real share of its first size since this step."""
    norms = run.derive(gradient_norms)
    recent = norms.between(since).tail(_RECENT_NORMS).finite().values
    if not len(recent):
        return False
    if len(recent) > 2 and trailing(recent == recent[-1]) > len(recent) / 2:
        return False  # A norm that never changes is the last one that could be computed.
    large = float(np.sort(recent)[int(len(recent) * _LIVE_QUANTILE)])
    return large > _LIVE_SHARE * norms.head(_FIRST_NORMS).median()
