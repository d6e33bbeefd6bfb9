"""Notices batches whose gradients are zeroed before any step has used them, by following one parameter's."""

from __future__ import annotations

from dataclasses import dataclass

from mlflow_doctor import events
from mlflow_doctor.core.evidence.questions import ACCUMULATION, Accumulation
from mlflow_doctor.observing import GradientMark, LoaderPass, LoopObserver, ParameterRecord, listen, weights_checksum


@dataclass
class _Step:
    parameter: ParameterRecord
    weights: int
    """The parameter's checksum when the step began."""
    gradient: GradientMark | None = None
    """Its gradient, as the latest backward left it."""
    source: LoaderPass | None = None
    fed: int = 0
    """The pass that fed the latest backward, and how many it had fed by then."""
    zeroed: int = 0
    rescalings: int = 0
    location: str = ""


class DiscardedGradients(LoopObserver):
    """Counts whether the gradients of a step's earlier batches are kept.

    Many methods zero between two backwards on purpose, and each differs from the mistake in one of three ways. The
    second backward is on the same batch (adversarial training, SAM), the weights have moved in between
    (meta-learning), or the step is given a gradient that was put together by hand (PCGrad, DP-SGD).
    """

    measures = (ACCUMULATION,)

    def __init__(self) -> None:
        self._step: _Step | None = None

    # A step may last an epoch, which is longer than its backward passes count as sampled.
    @listen(events.BackwardStarted, when=lambda self: self._step is not None)
    def before_backward(self, event: events.BackwardStarted) -> None:
        loop = self.loop
        step = self._step
        if step is None or step.gradient is None or not loop.was_zeroed or loop.feeding is None:
            return
        is_next_batch = loop.feeding is step.source and loop.feeding.fed == step.fed + 1
        if not is_next_batch or step.gradient.is_untouched(step.parameter.gradient()):
            return
        if not step.zeroed and weights_checksum([step.parameter]) != step.weights:
            self._step = None
            return
        step.zeroed = loop.backwards_in_step - 1
        step.location = step.location or loop.user_line()

    @listen(events.GraphWalked)
    def choose_parameter(self, event: events.GraphWalked) -> None:
        loop = self.loop
        may_accumulate = max(loop.step_lengths) > 1 or not loop.step
        if loop.backwards_in_step > 1 or not may_accumulate:
            return
        reached = [loop.parameter(tensor) for tensor, _ in event.graph.parameters()]
        held = [parameter for parameter in reached if parameter is not None and parameter.optimizer is not None]
        self._step = None
        if held:
            smallest = min(held, key=lambda parameter: parameter.size)
            self._step = _Step(smallest, weights_checksum([smallest]))

    @listen(events.BackwardFinished)
    def after_backward(self, event: events.BackwardFinished) -> None:
        step = self._step
        if step is not None and self.loop.feeding is not None:
            step.gradient = GradientMark.of(step.parameter.gradient())
            step.source = self.loop.feeding
            step.fed = step.source.fed
            step.rescalings = 0

    @listen(events.GradientsUnscaled)
    @listen(events.GradientsClipped)
    def rescale(self, event: events.Event) -> None:
        if self._step is not None:
            self._step.rescalings += 1

    @listen(events.GradientsReady)
    def count_step(self, event: events.GradientsReady) -> None:
        optimizer = self.loop.optimizer(event.optimizer)
        batches = self.loop.backwards_in_step
        step = self._step
        self._step = None
        if step is None or step.parameter.optimizer is not optimizer or step.gradient is None or batches < 2:
            return
        is_made_by_hand = step.gradient.changes(step.parameter.gradient()) > step.rescalings
        if 2 * step.zeroed < batches or is_made_by_hand:
            self.count(ACCUMULATION, Accumulation.KEPT, optimizer.subject)
            return
        self.count(
            ACCUMULATION,
            Accumulation.ZEROED,
            optimizer.subject,
            location=step.location,
            measure=batches,
            zeroed=step.zeroed,
            batches=batches,
        )

    @listen(events.SamplingInterrupted)
    def drop(self, event: events.SamplingInterrupted) -> None:
        self._step = None
