"""The measured gradient norm and learning rate, and the layer at which trouble with them began."""

from __future__ import annotations

import math
import time
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from mlflow_doctor.collect.probe.autograd.graph import Graph, operation, saved, weight_before, weight_of
from mlflow_doctor.collect.probe.facts import rounded
from mlflow_doctor.collect.probe.modules.models import Parameter
from mlflow_doctor.collect.probe.tensors import norms, readable

_MOST_POINTS = 300
_EXPLODED, _VANISHED = 20.0, 1e-4
"""Relative to the usual norm. These only choose a name; the curve rules decide whether anything is wrong."""


class Curve:
    def __init__(self, role: str) -> None:
        self.role = role
        self.points: list[tuple[int, float, float]] = []

    def add(self, step: int, value: float) -> None:
        self.points.append((step, rounded(value), round(time.time(), 3)))
        if len(self.points) > _MOST_POINTS:
            # Thin where points are closest, so that they stay spread over the run. The newest are left alone.
            gaps = [self.points[at + 1][0] - self.points[at - 1][0] for at in range(10, _MOST_POINTS - 50)]
            del self.points[10 + gaps.index(min(gaps))]

    def export(self) -> dict[str, Any]:
        steps, values, times = map(list, zip(*self.points, strict=True))
        return {"role": self.role, "steps": steps, "values": values, "times": times}


class GradientWatch:
    def __init__(self) -> None:
        self.norm, self.rate = Curve("grad_norm"), Curve("lr")
        self.first_affected: dict[str, dict[str, Any]] = {}
        self._usual: float | None = None
        self._troubles: set[str] = set()

    def observe(self, step: int, measured: Sequence[tuple[Parameter, float]], is_whole: bool) -> None:
        """Take the unscaled, unclipped norms of one step. A shard's are not those of the whole model."""
        total = math.hypot(*(norm for _, norm in measured))
        if is_whole:
            self.norm.add(step, total)
        backwards = sorted(measured, key=lambda each: (each[0].used_at, each[0].position), reverse=True)
        troubles = {}
        if not math.isfinite(total):
            troubles["non-finite"] = next(record for record, norm in backwards if not math.isfinite(norm))
        elif self._usual and total > _EXPLODED * self._usual:
            troubles["gradient-explosion"] = max(measured, key=lambda each: each[1] - (each[0].usual_norm or 0))[0]
        elif faded := _faded(backwards, total < _VANISHED * (self._usual or 0)):
            troubles["gradient-vanishing"] = faded
        for rule, record in troubles.items():
            if rule not in self._troubles and (rule == "non-finite" or rule not in self.first_affected):
                self.first_affected[rule] = {"name": record.name, "step": step}
        self._troubles = set(troubles)
        if not troubles:
            self._usual = total if self._usual is None else 0.8 * self._usual + 0.2 * total
            for record, norm in measured:
                record.usual_norm = norm if record.usual_norm is None else 0.8 * record.usual_norm + 0.2 * norm

    def trace_non_finite_loss(self, step: int, graph: Graph, name: Callable[[Any], list[str]]) -> None:
        """Name where the forward pass first met a value that is not finite."""
        if "non-finite" in self._troubles:
            return
        self._troubles.add("non-finite")
        self.first_affected.pop("non-finite", None)
        if culprit := _first_non_finite(graph, name):
            self.first_affected["non-finite"] = {"name": culprit, "step": step}

    def series(self) -> dict[str, dict[str, Any]]:
        return {f"measured/{curve.role}": curve.export() for curve in (self.norm, self.rate) if curve.points}


def _faded(backwards: Sequence[tuple[Parameter, float]], all_fell: bool) -> Parameter | None:
    """The first weight, going back from the loss, whose gradient is next to nothing."""
    weights = [(record, norm) for record, norm in backwards if len(record.shape) > 1]
    if all_fell:
        return next((record for record, norm in weights if norm < _VANISHED * (record.usual_norm or 0)), None)
    largest = max((norm for _, norm in backwards), default=0.0)
    return next((record for record, norm in weights if 0 < norm < _VANISHED**2 * largest), None)


def _first_non_finite(graph: Graph, name: Callable[[Any], list[str]]) -> str | None:
    weights = [(used, each) for each, used in graph.parameters() if readable(each) is each]
    broken = [pair for pair, norm in zip(weights, norms([each for _, each in weights]), strict=True) if _is_bad(norm)]
    if broken:
        # Once a step has spread NaN through the model, where it began can no longer be told.
        return None if len(broken) > len(weights) / 2 else "".join(name(min(broken, key=lambda pair: pair[0])[1]))
    operations = [node for kind, nodes in graph.nodes.items() if kind != "AccumulateGrad" for node in nodes]
    for node in sorted(operations, key=lambda node: node._sequence_nr()):
        for field in ("input", "mat1", "self", "target", "result"):
            tensor = saved(node, field)
            # Not -inf, which is how attention masks and log-probabilities say "never".
            if tensor is not None and tensor.is_floating_point() and not bool(tensor.max() < np.inf):
                if field == "target":
                    return "the targets"
                if not tensor.requires_grad and (layer := name(weight_of(node))):
                    return f"the input of {layer[0].removesuffix('.weight')}"
                before = node if field == "result" else node.next_functions[operation(node) == "Addmm"][0]
                return "".join(name(weight_before(before, 12))) if before is not None else None
    return None if graph.is_partial else "the loss itself"


def _is_bad(norm: float) -> bool:
    return not math.isfinite(norm)
