"""Compares what backward is called on with the batch's mean loss, in steps that accumulate several batches."""

from __future__ import annotations

from collections import deque

from mlflow_doctor import events
from mlflow_doctor.core.evidence.questions import BATCH_WEIGHT
from mlflow_doctor.observing import LoopObserver, listen, readable


class LossScaling(LoopObserver):
    """Measures the weight that one batch's mean loss has in its step."""

    measures = (BATCH_WEIGHT,)

    def __init__(self) -> None:
        self._means: deque[float] = deque(maxlen=2)
        """Those of the losses in this forward pass. Only one that is alone can be compared."""
        self._weight: float | None = None
        """A backward's loss over its mean loss."""
        self._divisors: list[float] = []
        """What the loss was divided by, last of all."""

    @listen(events.LossComputed)
    def note_mean(self, event: events.LossComputed) -> None:
        accumulates = max(self.loop.step_lengths) + self.loop.backwards_in_step > 2
        if event.for_training and accumulates and readable(event.result) is not None:
            self._means.append(float(event.result.sum()) / max(1, _terms(event)))

    @listen(events.BackwardStarted)
    def compare(self, event: events.BackwardStarted) -> None:
        loss = readable(event.loss)
        if len(self._means) == 1 and self._means[0] and loss is not None and loss.numel() == 1:
            self._weight = float(loss) / self._means[0]
        self._means.clear()

    @listen(events.GraphWalked)
    def note_divisors(self, event: events.GraphWalked) -> None:
        """Note the last divisors. A loss that has been divided may still equal a term's mean, if that has a weight."""
        self._divisors = []
        if self._weight is None or not event.graph.roots:
            return
        node = event.graph.roots[0]
        while node.operation in ("Div", "Mul") and len(node.inputs) == 1:
            divisor = node.saved("other")
            if node.operation == "Div" and divisor is not None and divisor.numel() == 1:
                self._divisors.append(float(divisor))
            node = node.first

    @listen(events.GradientsUnscaled)
    @listen(events.GradientsReady)
    def count_step(self, event: events.GradientsUnscaled | events.GradientsReady) -> None:
        weight = self._weight
        self._weight = None
        batches = self.loop.backwards_in_step
        if weight is None or batches <= 1 or batches in self._divisors:
            return
        if event.scale is not None:
            weight /= float(event.scale)
        self.count(BATCH_WEIGHT, "measured", location=self.loop.user_line(), measure=weight, batches=batches)

    @listen(events.SamplingInterrupted)
    def drop(self, event: events.SamplingInterrupted) -> None:
        self._means.clear()
        self._weight = None


def _terms(event: events.LossComputed) -> int:
    """Return how many terms the loss's result adds up."""
    target = readable(event.arguments.get("target"))
    if event.arguments.get("reduction") == "mean" or target is None:
        return 1
    if "ignore_index" in event.arguments and not target.is_floating_point():
        return int((target != event.arguments["ignore_index"]).sum())
    return target.numel()
