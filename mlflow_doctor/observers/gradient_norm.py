"""Measures the gradient norm and the learning rate, and finds the layers at which the norm rose and fell most."""

from __future__ import annotations

import math
import time
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np
from torch import Tensor

from mlflow_doctor import events
from mlflow_doctor.core.evidence.measurement import Measurement
from mlflow_doctor.core.evidence.updates import GradientChange
from mlflow_doctor.core.series import Series
from mlflow_doctor.observing import LoopObserver, OptimizerRecord, ParameterRecord, listen, rounded

_Norms = dict[ParameterRecord, float]

_MOST_POINTS = 300
_KEPT_FIRST = 10
_KEPT_LAST = 50


class _Point(NamedTuple):
    step: int
    value: float
    time: float


class GradientNorm(LoopObserver):
    """Gives the curves `measured/grad_norm` and `measured/lr` of the leading optimizer."""

    measures = (GradientChange,)

    def __init__(self) -> None:
        self._optimizer: OptimizerRecord | None = None
        self._curves: dict[str, list[_Point]] = {}
        self._usual: _Norms = {}
        self._earlier_total = 0.0
        self._rise: GradientChange | None = None
        self._fall: GradientChange | None = None

    @listen(events.GradientsReady)
    def measure(self, event: events.GradientsReady) -> None:
        if not event.leads or not self.loop.gradients.saw_backward:
            return
        optimizer = self.loop.optimizer(event.optimizer)
        if self._optimizer is not optimizer:  # The curves of two optimizers do not join up.
            self._optimizer = optimizer
            self._curves = {}
        if optimizer.rates.known():
            self._add("lr", optimizer.rates.latest)
        true_norms = self._true_norms(optimizer, event.scale)
        if not true_norms:
            return
        total = math.hypot(*true_norms.values())
        # The norm of a shard, or of the tensors that can be read, is not that of the model.
        is_sharded = any(model.is_sharded for model in self.loop.models())
        if optimizer.follows_all and not is_sharded and all(parameter.is_whole() for parameter in true_norms):
            self._add("grad_norm", total)
        if math.isfinite(total):
            self._note_changes(true_norms)

    def measurements(self) -> Iterator[Measurement | Series]:
        yield from filter(None, (self._rise, self._fall))
        for role, points in self._curves.items():
            steps, values, times = map(np.array, zip(*points, strict=True))
            yield Series(name=f"measured/{role}", steps=steps, values=values, times=times, role=role)

    def _true_norms(self, optimizer: OptimizerRecord, scale: Tensor | None) -> _Norms:
        """Return the norms, unscaled and from before clipping, or nothing if the gradients have been zeroed."""
        gradients = self.loop.gradients
        divisor = 1.0
        if scale is not None:
            divisor = float(scale)
        found = {
            parameter: norm for parameter, norm in gradients.norms(optimizer.parameters).items() if norm is not None
        }
        if divisor <= 0 or (self.loop.was_zeroed and not any(found.values())):
            return {}
        return {
            parameter: gradients.before_clipping.get(parameter, norm / divisor) for parameter, norm in found.items()
        }

    def _add(self, role: str, value: float) -> None:
        points = self._curves.setdefault(role, [])
        points.append(_Point(self.loop.step, rounded(value), round(time.time(), 3)))
        if len(points) > _MOST_POINTS:  # The closest points are thinned, so that the rest stay spread over the run.
            middle = range(_KEPT_FIRST, _MOST_POINTS - _KEPT_LAST)
            del points[min(middle, key=lambda position: points[position + 1].step - points[position - 1].step)]

    def _note_changes(self, latest: _Norms) -> None:
        usual = {parameter: self._usual.get(parameter) or norm for parameter, norm in latest.items()}
        if not any(usual.values()):
            return
        self._note_rise(latest, usual)
        self._note_fall(latest, usual)
        self._usual = {parameter: _nudged(norm, latest[parameter]) for parameter, norm in usual.items() if norm}

    def _note_rise(self, latest: _Norms, usual: _Norms) -> None:
        total = math.hypot(*latest.values())
        rise = total / math.hypot(*usual.values())
        # Once the norm is falling again, its ratio grows only because the usual norms of other layers shrink.
        is_rising = total > self._earlier_total
        self._earlier_total = total
        if self._rise is None or (is_rising and rise > self._rise.ratio):
            culprit = max(latest, key=lambda parameter: latest[parameter] - usual[parameter])
            self._rise = GradientChange("rise", self.loop.step, culprit.name, rounded(rise))

    def _note_fall(self, latest: _Norms, usual: _Norms) -> None:
        largest = max(usual.values())
        weights = [parameter for parameter in latest if len(parameter.shape) > 1 and usual[parameter]]
        weights.sort(key=lambda parameter: (-parameter.used_at, -parameter.position))
        shares = {parameter: latest[parameter] / largest for parameter in weights}
        fall = min(shares.values(), default=1.0)
        if fall < 1 and (self._fall is None or fall < self._fall.ratio):
            halfway = next(parameter for parameter, share in shares.items() if share <= math.sqrt(fall))
            self._fall = GradientChange("fall", self.loop.step, halfway.name, rounded(fall))


def _nudged(usual: float, latest: float) -> float:
    """Return the usual norm moved a little towards the latest, so that one outlier cannot hide the next."""
    ratio = min(2, max(0.5, latest / usual))
    return usual * ratio**0.3
