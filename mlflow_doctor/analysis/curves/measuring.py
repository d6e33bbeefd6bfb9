"""Whether the logged steps trained the model. A pass that only measures it has a flat loss, and that is no fault."""

from __future__ import annotations

from mlflow_doctor.core.errors import NotChecked
from mlflow_doctor.core.evidence.loop import Inference, LoopCounts
from mlflow_doctor.core.evidence.updates import PendingGradients
from mlflow_doctor.core.run import Run

_LONGEST_PASS = 500
"""A loop that uses its optimizer for this many batches is taken to be the training."""


def may_be_for_statistics(waiting: PendingGradients) -> bool:
    """Return whether these may be the gradients of one pass that measures the model, as for Fisher information."""
    if waiting.weights_moved or waiting.began_another_epoch:
        return False
    # Such a pass has no need of the optimizer, however long it is.
    return not waiting.optimizer_zeroes or waiting.backwards < _LONGEST_PASS


def require_training(run: Run, fewest_steps: int) -> None:
    """Raise `NotChecked` if the probe saw that the model has not had that many steps, whatever was logged."""
    loop = run.evidence.get(LoopCounts)
    if loop and 0 < loop.steps < fewest_steps:
        if loop.steps < loop.backwards / 2:
            raise NotChecked("gradients are accumulated, and the optimizer has taken few steps")
        if not run.finished:  # The logged steps may be those of a pass that came before training.
            raise NotChecked("the optimizer has taken few steps")
    # A validation curve beside the loss shows that the script means to train.
    if run.series("eval_loss") or run.series("eval_score"):
        return
    if _only_evaluates(run) or _only_gathers_gradients(run):
        raise NotChecked("the model has not been trained in this run, so its loss only measures it")


def _only_evaluates(run: Run) -> bool:
    """Return whether gradients were off as the loss was logged, and not merely while a model was being built."""
    inference = run.evidence.get(Inference)
    times = run.series("loss").times
    if inference is None or LoopCounts in run.evidence or times is None or not len(times):
        return False
    return bool(inference.since <= times[len(times) // 2] <= inference.until)


def _only_gathers_gradients(run: Run) -> bool:
    """Return whether all so far may be a pass for statistics, with training still to come."""
    loop = run.evidence.get(LoopCounts)
    pending = run.evidence.all(PendingGradients)
    if loop is None or loop.steps or run.finished or not pending:
        return False
    return all(map(may_be_for_statistics, pending))
