"""Takes the losses of two traces, for the curve on their page."""

from __future__ import annotations

from mlflow_doctor.core.evidence.differences import Losses, LossPair
from mlflow_doctor.dry_run.trace.reading import Trace


def loss_pair(run: Trace, baseline: Trace, steps: range, resumed_at: int = 0) -> LossPair:
    """Return the losses of both runs in these steps. Those of a resumed run count on from its checkpoint."""
    return LossPair(
        run=_losses(run, steps, resumed_at),
        baseline=_losses(baseline, steps),
        is_in_parts=sum(run.split(0)) > 1 or sum(baseline.split(0)) > 1,
    )


def _losses(trace: Trace, steps: range, first_step: int = 0) -> Losses:
    """Return the losses of the first optimizer, which counts the steps. Another's would be a second curve."""
    first_weights = trace.updates[0].weights.keys()
    losses = Losses([], [])
    for number, update in enumerate(trace.updates):
        step = first_step + update.step
        is_of_first_optimizer = not first_weights or not first_weights.isdisjoint(update.weights)
        if step in steps and update.backwards and is_of_first_optimizer:
            losses.steps.append(step)
            losses.values.append(trace.loss(number))
    return losses
