"""Notices batches whose gradients are zeroed before any step has used them, by following one parameter's."""

from __future__ import annotations

from dataclasses import dataclass

from mlflow_doctor.collect.loop import events
from mlflow_doctor.collect.loop.observer import listen
from mlflow_doctor.collect.torch.loaders import LoaderPass
from mlflow_doctor.collect.torch.loop import TorchObserver
from mlflow_doctor.collect.torch.models import Parameter, weights_checksum
from mlflow_doctor.collect.torch.tensors import GradientMark
from mlflow_doctor.core.evidence.questions import ACCUMULATION, Accumulation


@dataclass
class _Step:
    record: Parameter
    weights: int
    gradient: GradientMark | None = None
    """As the latest backward left it."""
    batch: tuple[LoaderPass | None, int] = None, 0
    """The pass that fed the latest backward, and how many it had fed by then."""
    zeroed: int = 0
    rescalings: int = 0
    location: str = ""


class DiscardedGradients(TorchObserver):
    """Many methods zero between two backwards on purpose. Each differs from the mistake in one of three ways.

    The second backward is on the same batch (adversarial training, SAM), the weights have moved in between
    (meta-learning), or the step is given a gradient that was put together by hand (PCGrad, DP-SGD).
    """

    measures = (ACCUMULATION,)
    _step: _Step | None = None

    @listen(events.BackwardStarted)
    def before_backward(self, event: events.BackwardStarted) -> None:
        """A step may last an epoch, which is longer than its events count as sampled."""
        loop, step = self.loop, self._step
        if step is None or not loop.was_zeroed or step.gradient is None or (source := loop.loaders.feeding) is None:
            return
        if step.batch == (source, source.fed - 1) and not step.gradient.is_untouched(step.record.gradient()):
            if not step.zeroed and weights_checksum([step.record]) != step.weights:
                self._step = None
            else:
                step.zeroed, step.location = loop.backwards_in_step - 1, step.location or loop.user_line()

    @listen(events.GraphWalked)
    def choose_parameter(self, event: events.GraphWalked) -> None:
        loop = self.loop
        if loop.backwards_in_step == 1 and (max(loop.step_lengths) > 1 or not loop.step):
            held = [
                each
                for tensor, _ in event.graph.parameters()
                if (each := loop.registry.find(tensor)) and each.optimizer
            ]
            smallest = min(held, key=lambda each: each.size, default=None)
            self._step = _Step(smallest, weights_checksum([smallest])) if smallest else None
            loop.dispatcher.hear_every_step(self.before_backward, True)

    @listen(events.BackwardFinished)
    def after_backward(self, event: events.BackwardFinished) -> None:
        if (step := self._step) is not None and (source := self.loop.loaders.feeding) is not None:
            gradient = step.record.gradient()
            step.gradient = None if gradient is None else GradientMark(gradient)
            step.batch, step.rescalings = (source, source.fed), 0

    @listen(events.GradientsUnscaled)
    @listen(events.GradientsClipped)
    def rescale(self, event: events.Event) -> None:
        if self._step is not None:
            self._step.rescalings += 1

    @listen(events.GradientsReady)
    def count_step(self, event: events.GradientsReady) -> None:
        known, batches, step, self._step = (
            self.loop.known(event.optimizer),
            self.loop.backwards_in_step,
            self._step,
            None,
        )
        if step is None or step.record.optimizer is not known or step.gradient is None or batches < 2:
            return
        if 2 * step.zeroed >= batches and step.gradient.changes(step.record.gradient()) <= step.rescalings:
            self.count(
                ACCUMULATION, Accumulation.ZEROED, known.subject, location=step.location, measure=batches,
                zeroed=step.zeroed, batches=batches,
            )  # fmt: skip
        else:
            self.count(ACCUMULATION, Accumulation.KEPT, known.subject)

    @listen(events.SamplingInterrupted)
    def drop(self, event: events.SamplingInterrupted) -> None:
        self._step = None
        self.loop.dispatcher.hear_every_step(self.before_backward, False)
