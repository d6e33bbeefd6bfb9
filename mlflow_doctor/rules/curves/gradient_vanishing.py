import math
from collections.abc import Iterator
from dataclasses import dataclass

from mlflow_doctor.analysis.curves import advice
from mlflow_doctor.analysis.curves.gradients import gradient_norms
from mlflow_doctor.analysis.curves.levels import loss_levels
from mlflow_doctor.analysis.curves.progress import improved_since, is_stuck
from mlflow_doctor.analysis.curves.setup import setup
from mlflow_doctor.core.detector import Detector
from mlflow_doctor.core.diagnosis import Diagnosis, Evidence, Severity
from mlflow_doctor.core.errors import NotChecked
from mlflow_doctor.core.evidence.updates import ParameterGroup, Update
from mlflow_doctor.core.run import Run
from mlflow_doctor.core.series import Series, median, trailing
from mlflow_doctor.core.text import counted, number

_NEGLIGIBLE = 1e-7
"""Adam's epsilon is 1e-8 by default, so whole-model norms below this move nothing at any scale of the loss."""
_VANISHED = 1e-4
"""Healthy norms fall up to a thousandfold beyond the fall of the loss, so this share is past that."""
_LEVEL_POINTS = 10
"""The first norm and the latest loss are each the median of this many points."""
_POLICY_PATIENCE = 3
"""Sparse rewards give stretches of zero gradient in a good run, so it waits this many times as long."""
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

        block = nn.Sequential(nn.Linear(64, 64), nn.Sigmoid())  # stacked 30 deep

    Mended:

        block = nn.Sequential(nn.Linear(64, 64), nn.LayerNorm(64), nn.GELU())
    """

    rule = "gradient-vanishing"
    needs = ("grad_norm",)
    uses = ("loss", "loop")
    explains = ("not-learning", "plateau")
    points: int = 10
    """For how many points in a row. A policy-gradient run gets three times as many."""
    min_norm: float | None = None
    """A plain limit instead: warn when the norm stays below this."""

    def detect(self, run: Run) -> Iterator[Diagnosis]:
        norms = run.derive(gradient_norms).finite()
        needed = max(1, self.points * (_POLICY_PATIENCE if run.derive(setup).is_policy else 1))
        if len(norms) < needed:
            raise NotChecked("too few points")
        limit = self._limit(run, norms) if self.min_norm is None else self.min_norm
        if norms.values[-1] > limit or (streak := trailing(norms.values <= limit)) < needed:
            return
        step, now = int(norms.steps[-streak]), median(norms.values[-needed:])
        if self.min_norm is None and (_has_converged(run, step) or (now > 0 and _is_at_minimum(run))):
            return
        before = f", from {number(norms.head(_LEVEL_POINTS).median())} at the start" if streak < len(norms) else ""
        yield self.diagnose(
            Severity.CRITICAL if now == 0 else Severity.WARNING,
            "The gradient norm is exactly 0" if now == 0 else f"The gradient norm has shrunk to about {number(now)}",
            step=step,
            last_good_step=int(norms.steps[-streak - 1]) if streak < len(norms) else None,
            confidence=0.9,
            explanation="Without a gradient the weights do not move, and further steps gain nothing.",
            evidence=[
                Evidence(norms.name, f"{number(now)} for {counted(streak, 'point')} since step {step}{before}"),
                *advice.first_layer(run, self.rule),
            ],
            suggestions=_advice(run, never_had_any=now == 0 and streak == len(norms)),
        )

    def _limit(self, run: Run, norms: Series) -> float:
        if is_stuck(run) and norms.head(_LEVEL_POINTS).median() < _NEGLIGIBLE:
            return _NEGLIGIBLE
        levels = run.derive(loss_levels)
        fall = min(0.0, levels.level(len(levels) - _LEVEL_POINTS, len(levels)) - levels.start) if len(levels) else 0.0
        return _VANISHED * norms.head(_LEVEL_POINTS).median() * math.exp(fall)


def _advice(run: Run, never_had_any: bool) -> list[str]:
    frozen = (
        "Check that some parameters are trainable (requires_grad=True). "
        "PeftModel.from_pretrained freezes an adapter unless it is given is_trainable=True."
    )
    groups = run.evidence.all(ParameterGroup)
    if groups and all(each.state is Update.FROZEN for each in groups):
        return [f"Every parameter is frozen. {frozen}"]
    tips = [frozen] * (never_had_any and not groups and not run.derive(setup).is_policy)
    tips.append("Look for saturated or dead activations, and for a detach() between the weights and the loss.")
    if advice.has_own_loop(run):
        tips.append("If you compute the norm yourself, do so after backward() and before zero_grad().")
    return tips


def _has_converged(run: Run, since: int) -> bool:
    """A loss of nearly 0 has no gradient. The loss of a policy is about 0 whether or not it learns."""
    loss = run.series("loss").finite()
    if not (later := loss.between(since)) or run.derive(setup).is_policy:
        return False
    return bool(0 <= later.tail(_LEVEL_POINTS).median() < _VANISHED * loss.values[0])


def _is_at_minimum(run: Run) -> bool:
    """A loss that fell and is now free of noise is full-batch training, whose gradient is meant to vanish."""
    levels = run.derive(loss_levels)
    is_noiseless = len(levels) > _LEVEL_POINTS and levels.scatter_around(len(levels), _LEVEL_POINTS) < _NOISELESS
    return is_noiseless and improved_since(run, -math.inf)
