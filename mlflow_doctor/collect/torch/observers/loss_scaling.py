"""Compares what backward is called on with the batch's mean loss, in steps that accumulate several batches."""

from __future__ import annotations

from typing import Any

from mlflow_doctor.collect.loop import events
from mlflow_doctor.collect.loop.observer import listen
from mlflow_doctor.collect.torch.graph import NO_NODE
from mlflow_doctor.collect.torch.loop import TorchObserver
from mlflow_doctor.collect.torch.tensors import readable
from mlflow_doctor.core.evidence.questions import BATCH_WEIGHT


class LossScaling(TorchObserver):
    measures = (BATCH_WEIGHT,)

    def __init__(self) -> None:
        super().__init__()
        self._means: list[float] = []
        self._weight: float | None = None
        """The first backward's loss over its mean loss."""
        self._divisors: list[float] = []
        """What the loss was divided by, last of all."""

    @listen(events.LossComputed)
    def note_mean(self, event: events.LossComputed) -> None:
        given, result = event.arguments, event.result
        if (
            not event.for_training
            or max(self.loop.step_lengths) + self.loop.backwards_in_step < 3
            or readable(result) is None
        ):
            return
        terms = 1
        if given.get("reduction") != "mean" and (target := readable(given.get("target"))) is not None:
            is_ignoring = "ignore_index" in given and not target.is_floating_point()
            terms = int((target != given["ignore_index"]).sum()) if is_ignoring else target.numel()
        self._means = [*self._means[:2], float(result.sum()) / max(1, terms)]

    @listen(events.BackwardStarted)
    def compare(self, event: events.BackwardStarted) -> None:
        means, self._means = self._means, []
        if len(means) == 1 and means[0] and readable(event.loss) is not None and event.loss.numel() == 1:
            self._weight = float(event.loss) / means[0]

    @listen(events.GraphWalked)
    def note_divisors(self, event: events.GraphWalked) -> None:
        """A loss that has been divided may still equal a term's mean, if that term has a weight."""
        node, self._divisors = next(iter(event.graph.roots), NO_NODE), []
        while self._weight is not None and node.operation in ("Div", "Mul") and len(node.inputs) == 1:
            if node.operation == "Div" and (divisor := node.saved("other")) is not None and divisor.numel() == 1:
                self._divisors.append(float(divisor))
            node = node.first

    @listen(events.GradientsUnscaled)
    @listen(events.GradientsReady)
    def count_step(self, event: Any) -> None:
        weight, self._weight, batches = self._weight, None, self.loop.backwards_in_step
        if weight is not None and batches > 1 and batches not in self._divisors:
            weight /= 1 if event.scale is None else float(event.scale)
            self.count(BATCH_WEIGHT, "measured", location=self.loop.user_line(), measure=weight, batches=batches)

    @listen(events.SamplingInterrupted)
    def drop(self, event: events.SamplingInterrupted) -> None:
        self._means, self._weight = [], None
