"""Follows gradients through a sampled step, so that several observers can share one measurement of their norms."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from mlflow_doctor.collect.loop import events
from mlflow_doctor.collect.loop.observer import LoopObserver, listen
from mlflow_doctor.collect.torch.compat import stored_values
from mlflow_doctor.collect.torch.models import Parameter
from mlflow_doctor.collect.torch.registry import ModelRegistry
from mlflow_doctor.collect.torch.tensors import GradientMark, norms, readable
from mlflow_doctor.core.evidence.updates import ParameterGroup


class GradientTracker(LoopObserver):
    measures = (ParameterGroup,)

    def __init__(self, registry: ModelRegistry) -> None:
        self.saw_backward = False
        """Whether a backward has been followed since sampling began."""
        self.received: dict[Parameter, GradientMark] = {}
        """Since each parameter's last step: its gradient as the latest backward left it, if that gave it one."""
        self.before_clipping: dict[Parameter, float] = {}
        self.is_rescaled = False
        """Whether gradients have been clipped or unscaled since the latest backward."""
        self._registry = registry
        self._before_backward: dict[Parameter, GradientMark | None] = {}
        self._norms: dict[Parameter, float | None] = {}

    @listen(events.BackwardStarted)
    def mark(self, event: events.BackwardStarted) -> None:
        found = ((record, record.gradient()) for record in self._registry.parameters())
        self._before_backward = {record: None if each is None else GradientMark(each) for record, each in found}
        self.saw_backward = True

    @listen(events.BackwardFinished)
    def compare(self, event: events.BackwardFinished) -> None:
        for record, before in self._before_backward.items():
            gradient = record.gradient()
            if gradient is not None and (before is None or not before.is_untouched(gradient)):
                self.received[record] = GradientMark(gradient)
        self._before_backward, self.is_rescaled = {}, False

    @listen(events.GradientsClipped)
    def measure_unclipped(self, event: events.GradientsClipped) -> None:
        self.is_rescaled = True
        fresh = [record for record in self.received if record not in self.before_clipping]
        self.before_clipping |= {record: norm for record, norm in gradient_norms(fresh).items() if norm is not None}

    @listen(events.GradientsUnscaled)
    def unscale(self, event: events.GradientsUnscaled) -> None:
        self.is_rescaled = True
        self._unscale(event.optimizer, event.scale)

    @listen(events.GradientsReady)
    def begin_step(self, event: events.GradientsReady) -> None:
        self._norms = {}
        for record in self.received:
            if record.model is not None and record.optimizer and record.optimizer.reference() is event.optimizer:
                record.model.is_trained = True
        self._unscale(event.optimizer, event.scale)

    def _unscale(self, optimizer: Any, scale: Any) -> None:
        if self.before_clipping and scale is not None and (divisor := float(scale)):
            for record in self.before_clipping:
                if record.optimizer is None or record.optimizer.reference() is optimizer:
                    self.before_clipping[record] /= divisor

    def norms(self, records: Sequence[Parameter]) -> dict[Parameter, float | None]:
        """As they are at `GradientsReady`."""
        self._norms |= gradient_norms([record for record in records if record not in self._norms])
        return {record: self._norms[record] for record in records}

    def forget(self, records: Sequence[Parameter]) -> None:
        for record in records:
            self.received.pop(record, None)
            self.before_clipping.pop(record, None)

    @listen(events.SamplingInterrupted)
    def reset(self, event: events.SamplingInterrupted) -> None:
        self.saw_backward, self.received, self.before_clipping, self._before_backward = False, {}, {}, {}


def gradient_norms(records: Sequence[Parameter]) -> dict[Parameter, float | None]:
    """None where there is no gradient, and 0 where there is nothing to read, as in an empty shard."""
    gradients = {record: record.gradient() for record in records}
    present = {record: readable(stored_values(each)) for record, each in gradients.items() if each is not None}
    dense = {record: values for record, values in present.items() if values is not None}
    measured = dict(zip(dense, norms(list(dense.values())), strict=True))
    return {record: measured.get(record, 0.0) if record in present else None for record in records}
