"""Measures the gradient norm and the learning rate, and finds the layers at which the norm rose and fell most."""

from __future__ import annotations

import math
import time
from collections.abc import Iterable

import numpy as np

from mlflow_doctor.collect.loop import events
from mlflow_doctor.collect.loop.observer import LoopObserver, listen
from mlflow_doctor.collect.loop.values import rounded
from mlflow_doctor.collect.torch.loop import TorchLoop
from mlflow_doctor.collect.torch.models import Parameter
from mlflow_doctor.collect.torch.optimizers import OptimizerRecord
from mlflow_doctor.collect.torch.tensors import readable
from mlflow_doctor.core.evidence.measurement import Measurement
from mlflow_doctor.core.evidence.updates import GradientChange
from mlflow_doctor.core.series import Series

_MOST_POINTS, _KEPT_FIRST, _KEPT_LAST = 300, 10, 50


class GradientNorm(LoopObserver):
    measures = (GradientChange,)
    loop: TorchLoop

    def __init__(self) -> None:
        self._optimizer: OptimizerRecord | None = None
        self._curves: dict[str, list[tuple[int, float, float]]] = {}
        self._usual: dict[Parameter, float] = {}
        self._changes: dict[str, GradientChange] = {}

    @listen(events.GradientsReady)
    def measure(self, event: events.GradientsReady) -> None:
        loop, known, tracker = self.loop, self.loop.known(event.optimizer), self.loop.gradients
        if not event.leads or not tracker.saw_backward:
            return
        if self._optimizer is not known:  # The curves of two optimizers do not join up.
            self._optimizer, self._curves = known, {}
        if known.has_rate():
            self._add("lr", known.rate)
        scale = 1.0 if event.scale is None else float(event.scale)
        found = {each: norm for each, norm in tracker.norms(known.records()).items() if norm is not None}
        if scale <= 0 or not found or (loop.was_zeroed and not any(found.values())):
            return
        norms = {each: tracker.before_clipping.get(each, norm / scale) for each, norm in found.items()}
        total = math.hypot(*norms.values())
        # The norm of a shard, or of the tensors that can be read, is not that of the model.
        if (
            known.follows_all
            and not loop.registry.is_sharded
            and all(readable(each.tensor()) is each.tensor() for each in norms)
        ):
            self._add("grad_norm", total)
        if math.isfinite(total):
            self._note_changes(norms, total)

    def _add(self, role: str, value: float) -> None:
        points = self._curves.setdefault(role, [])
        points.append((self.loop.step, rounded(value), round(time.time(), 3)))
        if len(points) > _MOST_POINTS:  # The closest points are thinned, so that the rest stay spread over the run.
            gaps = [points[at + 1][0] - points[at - 1][0] for at in range(_KEPT_FIRST, _MOST_POINTS - _KEPT_LAST)]
            del points[_KEPT_FIRST + gaps.index(min(gaps))]

    def _note_changes(self, norms: dict[Parameter, float], total: float) -> None:
        usual, step = {each: self._usual.get(each) or norm for each, norm in norms.items()}, self.loop.step
        if not (largest := max(usual.values())):
            return
        rise = total / math.hypot(*usual.values())
        if "rise" not in self._changes or rise > self._changes["rise"].ratio:
            name = max(norms, key=lambda each: norms[each] - usual[each]).name
            self._changes["rise"] = GradientChange("rise", step, name, rounded(rise))
        weights = sorted(
            (each for each in norms if len(each.shape) > 1), key=lambda each: (-each.used_at, -each.position)
        )
        shares = {each: norms[each] / largest for each in weights if usual[each]}
        fall = min(shares.values(), default=1.0)
        if fall < 1 and ("fall" not in self._changes or fall < self._changes["fall"].ratio):
            name = next(each for each, share in shares.items() if share <= math.sqrt(fall)).name
            self._changes["fall"] = GradientChange("fall", step, name, rounded(fall))
        # The usual norm follows slowly, so that one outlier cannot hide the next.
        self._usual = {each: own * min(2, max(0.5, norms[each] / own)) ** 0.3 for each, own in usual.items() if own}

    def measurements(self) -> Iterable[Measurement | Series]:
        yield from self._changes.values()
        for role, points in self._curves.items():
            steps, values, times = map(np.array, zip(*points, strict=True))
            yield Series(name=f"measured/{role}", steps=steps, values=values, times=times, role=role)
