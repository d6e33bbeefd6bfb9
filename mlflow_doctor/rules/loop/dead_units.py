"""The rule dead-units."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass

from mlflow_doctor.core.detector import Detector
from mlflow_doctor.core.diagnosis import Diagnosis, Evidence, Severity
from mlflow_doctor.core.evidence.forward import SilentUnits
from mlflow_doctor.core.run import Run
from mlflow_doctor.rules.loop import reading

_FEWEST_UNITS = 8
"""Most units of a narrower layer may be silent by chance."""
_USUAL_SHARE = 0.5
"""Up to this share of a healthy layer's units may be dead."""
_MOST_SHOWN = 3
"""This many layers are listed as evidence."""


@dataclass
class DeadUnits(Detector):
    """Nearly all ReLU units of a layer give 0 for every example.

    A unit that never fires gets no gradient, so it seldom recovers, and a dead layer blocks all those before it.
    A learning rate that is too high does this, and so do large inputs and negative biases.

    Healthy networks have some dead units, so more than half is info, and only nearly all is a warning. Units are
    followed over the latest eight sampled batches, outside compiled and checkpointed regions. ReLU6 counts too. A
    ReLU on the model's output counts only if all of it is silent, since its targets may be 0.

    Lower the learning rate and restart from before it happened, or use LeakyReLU or GELU.

    Bad:

        model = nn.Sequential(nn.Linear(64, 256), nn.ReLU(), nn.Linear(256, 10))
        optimizer = torch.optim.Adam(model.parameters(), lr=0.5)

    Mended:

        model = nn.Sequential(nn.Linear(64, 256), nn.ReLU(), nn.Linear(256, 10))
        optimizer = torch.optim.Adam(model.parameters(), lr=1e-3)
    """

    rule = "dead-units"
    needs = ("loop",)
    explains = (*reading.POOR_LEARNING, "gradient-vanishing")

    share: float = 0.9
    """The share of a layer's units that must be dead for a warning."""
    examples: int = 64
    """How many examples a unit must have been silent for."""

    def detect(self, run: Run) -> Iterator[Diagnosis]:
        layers = [each for each in run.evidence.all(SilentUnits) if self._can_be_judged(each)]
        if not layers:
            reading.skip(run, "no ReLU layer was observed on enough examples", SilentUnits.kind, "graph")
        layers.sort(key=_dead_share, reverse=True)
        worst = layers[0]
        dead = _dead_share(worst)
        if dead <= min(_USUAL_SHARE, self.share):
            return
        severity = Severity.INFO
        if dead >= self.share:
            severity = Severity.WARNING
        yield self.diagnose(
            severity,
            f"{dead:.0%} of the ReLU units after {worst.layer} never fire",
            explanation="They give 0 for every example, so they get no gradient and seldom recover.",
            confidence=0.85,
            step=worst.since,
            location=worst.location,
            evidence=[
                Evidence(each.layer, f"{each.silent} of {each.units} units silent on {each.examples:,} examples")
                for each in layers[:_MOST_SHOWN]
                if _dead_share(each) > _USUAL_SHARE
            ],
            suggestions=[
                "Lower the learning rate.",
                "Or check the layer's initial bias, or use LeakyReLU or GELU, which keep a gradient below 0.",
            ],
        )

    def _can_be_judged(self, layer: SilentUnits) -> bool:
        if layer.units < _FEWEST_UNITS or layer.examples < self.examples:
            return False
        may_have_targets_of_zero = layer.feeds_the_loss and layer.silent != layer.units
        return not may_have_targets_of_zero or _dead_share(layer) <= _USUAL_SHARE


def _dead_share(layer: SilentUnits) -> float:
    return layer.silent / layer.units
