import math
from collections.abc import Iterator
from dataclasses import dataclass

from mlflow_doctor.analysis.curves import advice
from mlflow_doctor.analysis.curves.gradients import gradient_norms
from mlflow_doctor.analysis.curves.levels import loss_levels
from mlflow_doctor.analysis.curves.progress import improved_since, is_stuck
from mlflow_doctor.analysis.curves.quoting import median_of, point
from mlflow_doctor.analysis.curves.setup import setup
from mlflow_doctor.core.detector import Detector
from mlflow_doctor.core.diagnosis import Diagnosis, Evidence, Severity
from mlflow_doctor.core.errors import NotChecked
from mlflow_doctor.core.evidence.updates import ParameterGroup, Update
from mlflow_doctor.core.run import Run
from mlflow_doctor.core.series import Series, median, trailing
from mlflow_doctor.core.text import counted

_NEGLIGIBLE = 1e-7
"""Adam's epsilon is 1e-8 by default, so whole-model norms below this move nothing at any scale of the loss."""
_VANISHED = 1e-4
"""Healthy norms fall up to a thousandfold beyond the fall of the loss, so this share is past that."""
_LEVEL_POINTS = 10
"""The first norm and the latest loss are each the median of this many points."""
_MORE_PATIENCE = 3
"""Sparse rewards and a GAN's hinge loss give stretches of zero gradient, so it waits this many times as long."""
_NOISELESS = 1e-4
"""Only full-batch training has a loss with less noise than this."""


@dataclass
class GradientVanishing(Detector):
    """The gradient norm has fallen to nothing, though the loss has not.

    With no gradient the weights stand still: activations are saturated or dead, the graph is cut, or the loss
    has no signal. The norm must be exactly zero, or ten thousand times smaller than it was at first even after
    allowing for the fall of the loss. A norm that shrinks with the loss is healthy, and so is that of
    a loss that has reached 0, or of full-batch training at its minimum.

    Bad:

        loss = F.mse_loss(model(x).sigmoid().round(), y)  # rounding has no gradient

    Mended:

        loss = F.binary_cross_entropy_with_logits(model(x), y)
    """

    rule = "gradient-vanishing"
    needs = ("grad_norm",)
    uses = ("loss", "loop")
    explains = ("not-learning", "plateau")
    points: int = 10
    """For how many points in a row. A policy-gradient or adversarial run gets three times as many."""
    min_norm: float | None = None
    """A plain limit instead: warn when the norm stays below this."""

    def detect(self, run: Run) -> Iterator[Diagnosis]:
        norms = run.derive(gradient_norms).finite()
        needed = self._points_needed(run)
        if len(norms) < needed:
            raise NotChecked("too few points")
        limit = self._limit(run, norms)
        if norms.values[-1] > limit:
            return
        streak = trailing(norms.values <= limit)
        if streak < needed:
            return
        now = median(norms.values[-needed:])
        if self.min_norm is None and (_has_converged(run, norms.tail(streak)) or (now > 0 and _is_at_minimum(run))):
            return
        yield self._found(run, norms, streak, now)

    def _points_needed(self, run: Run) -> int:
        if run.derive(setup).meaningless_level:
            return max(1, self.points * _MORE_PATIENCE)
        return max(1, self.points)

    def _limit(self, run: Run, norms: Series) -> float:
        """Return the norm at or below which the gradient has vanished. It shrinks as the loss falls."""
        if self.min_norm is not None:
            return self.min_norm
        first = norms.head(_LEVEL_POINTS).median()
        if is_stuck(run) and first < _NEGLIGIBLE:
            return _NEGLIGIBLE
        levels = run.derive(loss_levels)
        fall = 0.0
        if len(levels):
            fall = min(0.0, levels.level(len(levels) - _LEVEL_POINTS, len(levels)) - levels.start)
        return _VANISHED * first * math.exp(fall)

    def _found(self, run: Run, norms: Series, streak: int, now: float) -> Diagnosis:
        if now == 0:
            severity = Severity.CRITICAL
            problem = "The gradient norm is exactly 0"
        else:
            severity = Severity.WARNING
            problem = f"The gradient norm has shrunk to {median_of(now)}"
        step = int(norms.steps[-streak])
        observation = f"{point(norms, -1)}, and next to nothing for {counted(streak, 'point')}"
        last_good = None
        if streak < len(norms):
            observation += f"; it began at {median_of(norms.head(_LEVEL_POINTS).median())}"
            last_good = int(norms.steps[-streak - 1])
        return self.diagnose(
            severity,
            problem,
            step=step,
            last_good_step=last_good,
            confidence=0.9,
            explanation="Without a gradient the weights do not move, and further steps gain nothing.",
            evidence=[Evidence(norms.name, observation), *advice.first_layer(run, self.rule)],
            suggestions=_advice(run, never_had_any=now == 0 and streak == len(norms)),
        )


def _advice(run: Run, never_had_any: bool) -> list[str]:
    frozen = (
        "Check that some parameters are trainable (requires_grad=True). "
        "PeftModel.from_pretrained freezes an adapter unless it is given is_trainable=True."
    )
    groups = run.evidence.all(ParameterGroup)
    if groups and all(each.state is Update.FROZEN for each in groups):
        return [f"Every parameter is frozen. {frozen}"]
    tips = []
    if never_had_any and not groups and not run.derive(setup).is_policy:
        tips.append(frozen)
    tips.append("Look for saturated or dead activations, and for a detach() between the weights and the loss.")
    if advice.has_own_loop(run):
        tips.append("If you compute the norm yourself, do so after backward() and before zero_grad().")
    return tips


def _has_converged(run: Run, vanished: Series) -> bool:
    """Return whether the loss was nearly 0 when these norms were taken, and so had no gradient.

    Sampled norms may be older than the latest loss. The loss of a policy is about 0 whether or not it learns.
    """
    loss = run.series("loss").finite()
    later = loss.between(vanished.steps[0], vanished.steps[-1]) or loss.between(vanished.steps[0])
    if not later or run.derive(setup).is_policy:
        return False
    return bool(0 <= later.tail(_LEVEL_POINTS).median() < _VANISHED * loss.values[0])


def _is_at_minimum(run: Run) -> bool:
    """Return whether the loss fell and is free of noise, as in full-batch training, whose gradient should vanish."""
    levels = run.derive(loss_levels)
    is_noiseless = len(levels) > _LEVEL_POINTS and levels.scatter_around(len(levels), _LEVEL_POINTS) < _NOISELESS
    return is_noiseless and improved_since(run, -math.inf)
