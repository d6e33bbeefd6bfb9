"""Fills the loop's `Gradients` on sampled steps. It hears each event before the observers that read those."""

from __future__ import annotations

from torch import Tensor
from torch.optim import Optimizer

from mlflow_doctor.collect.torch import events
from mlflow_doctor.collect.torch.observer import LoopObserver, listen
from mlflow_doctor.collect.torch.records.gradients import gradient_norms
from mlflow_doctor.collect.torch.records.training import ParameterRecord
from mlflow_doctor.collect.torch.tensors import GradientMark
from mlflow_doctor.core.evidence.updates import ParameterGroup


class GradientTracker(LoopObserver):
    """Notes which gradients each backward writes, and their norms before clipping."""

    measures = (ParameterGroup,)

    def __init__(self) -> None:
        self._before_backward: dict[ParameterRecord, GradientMark | None] = {}

    @listen(events.BackwardStarted)
    def mark(self, event: events.BackwardStarted) -> None:
        parameters = self.loop.parameters()
        self._before_backward = {parameter: GradientMark.of(parameter.gradient()) for parameter in parameters}
        self.loop.gradients.saw_backward = True

    @listen(events.BackwardFinished)
    def compare(self, event: events.BackwardFinished) -> None:
        gradients = self.loop.gradients
        for parameter, before in self._before_backward.items():
            gradient = parameter.gradient()
            is_untouched = before is not None and before.is_untouched(gradient)
            if gradient is not None and not is_untouched:
                gradients.received[parameter] = GradientMark(gradient)
        self._before_backward = {}
        gradients.is_rescaled = False

    @listen(events.GradientsClipped)
    def measure_unclipped(self, event: events.GradientsClipped) -> None:
        gradients = self.loop.gradients
        gradients.is_rescaled = True
        unmeasured = [parameter for parameter in gradients.received if parameter not in gradients.before_clipping]
        for parameter, norm in gradient_norms(unmeasured).items():
            if norm is not None:
                gradients.before_clipping[parameter] = norm

    @listen(events.GradientsUnscaled)
    def unscale(self, event: events.GradientsUnscaled) -> None:
        self.loop.gradients.is_rescaled = True
        self._unscale(event.optimizer, event.scale)

    @listen(events.GradientsReady)
    def begin_step(self, event: events.GradientsReady) -> None:
        optimizer = self.loop.optimizer(event.optimizer)
        self.loop.gradients.measured = {}
        for parameter in self.loop.gradients.received:
            if parameter.model is not None and parameter.optimizer is optimizer:
                parameter.model.is_trained = True
        self._unscale(event.optimizer, event.scale)

    @listen(events.SamplingInterrupted)
    def reset(self, event: events.SamplingInterrupted) -> None:
        gradients = self.loop.gradients
        gradients.saw_backward = False
        gradients.received = {}
        gradients.before_clipping = {}
        self._before_backward = {}

    def _unscale(self, optimizer: Optimizer, scale: Tensor | None) -> None:
        norms = self.loop.gradients.before_clipping
        if not norms or scale is None:
            return
        divisor = float(scale) or 1.0
        for parameter in norms:
            if parameter.optimizer is None or parameter.optimizer.reference() is optimizer:
                norms[parameter] /= divisor
