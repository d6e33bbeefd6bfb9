"""Changes each input in turn, and watches the outputs and the loss."""

from __future__ import annotations

import contextlib
import math
from collections.abc import Iterator

import torch
from torch import Tensor

from mlflow_doctor.core.errors import NotChecked
from mlflow_doctor.core.evidence.experiments import InputEffect
from mlflow_doctor.dry_run.experiments.experiment import Experiment
from mlflow_doctor.dry_run.experiments.passes import NOTICEABLE, Pass, difference
from mlflow_doctor.dry_run.experiments.recording import Input
from mlflow_doctor.dry_run.experiments.replay import Refused, Replay
from mlflow_doctor.dry_run.trace.operations import OperationGraph
from mlflow_doctor.dry_run.trace.tensors import fingerprint

_PRODUCTS = ("mul", "mul_", "rmul", "imul", "multiply")
_MOST_INPUTS = 8
_NEARLY_ZERO = 1e-3
_SMALL_WEIGHT = 0.1


class ChangeEachInput(Experiment):
    """Measures the effect of each input. For one that has none, it looks at what the model does with it."""

    measures = (InputEffect,)

    def run(self, replay: Replay) -> Iterator[InputEffect]:
        found: list[InputEffect] = []
        for given in replay.inputs[:_MOST_INPUTS]:
            changed = _other_values(given.value)
            if changed is None:
                continue
            on_output, on_any = _effects(replay, replay.baseline, given, changed, training=False)
            is_explained = on_any > NOTICEABLE and any(each.changes_output for each in found)
            if on_output <= NOTICEABLE and not is_explained:
                # An input may be used only in training, and a new BatchNorm can make every output alike in eval mode.
                with _without_zero_weights(replay):
                    on_output, on_any = _effects(replay, replay.run(training=True), given, changed, training=True)

            effect = InputEffect(
                input=given.name,
                shape=list(given.value.shape),
                is_declared=given.is_declared,
                difference=on_any,
                changes_output=on_output > NOTICEABLE,
                is_mask=not changed.is_sparse and bool(((changed == 0) | (changed == 1)).all()),
                model=replay.name,
                line=replay.line,
            )
            if not effect.changes_output and not is_explained:
                _follow(replay, given, effect)
            found.append(effect)
        if not found:
            raise NotChecked("the model was given no tensor whose values vary")
        yield from found


def _other_values(value: Tensor) -> Tensor | None:
    """Return other values from among its own, so that they stay valid, or None if they are all alike."""
    if value.is_sparse:
        return value.index_select(0, _drawn_anew(len(value)).to(value.device))
    if value.layout != torch.strided or not value.numel():
        return None
    flat = value.flatten()
    if (flat == flat[0]).all():
        return None
    changed = flat[_drawn_anew(len(flat))]
    if torch.equal(changed, flat):
        changed = flat.roll(1)
    return changed.reshape(value.shape)


def _drawn_anew(count: int) -> Tensor:
    """Return random positions, of which half are left out. A mere shuffle would mean nothing to a model of sets."""
    kept = torch.randperm(count)[: (count + 1) // 2]
    return kept.repeat(2)[torch.randperm(count)]


def _effects(replay: Replay, before: Pass, given: Input, changed: Tensor, training: bool) -> tuple[float, float]:
    """Return the difference in the main output, and the largest in any output or in the loss."""
    try:
        after = replay.run({given: changed}, training=training)
    except Refused:  # The model did read the input.
        return math.inf, math.inf
    pairs = zip([before.output, before.loss, *before.outputs], [after.output, after.loss, *after.outputs], strict=False)
    found = [difference(old, new) for old, new in pairs if old is not None]
    return found[0], max(found)


def _follow(replay: Replay, given: Input, effect: InputEffect) -> None:
    """Note whether the input is on the way to the output, and the last place where weights are applied to it.

    A branch that is multiplied by zero is switched off, and no use of the input.
    """
    graph = OperationGraph(replay.steps.places, _is_zero)
    with _without_zero_weights(replay):
        found = replay.run(training=True, with_loss=False, mode=graph)
    if given not in found.given:
        return
    reached = graph.computed_from([found.given[given]])
    effect.reaches_output = found.output_node in reached
    uses = [graph.nodes[number].place for number in reached if graph.nodes[number].is_from_weights]
    if uses and not _is_multiplied_by_zero(graph, reached, graph.computed_from(found.given.values())):
        effect.last_use = uses[-1]


def _is_zero(tensor: Tensor) -> bool:
    found = fingerprint(tensor)
    return found is not None and not any(found.projections)


def _is_multiplied_by_zero(graph: OperationGraph[bool], branch: list[int], from_data: list[int]) -> bool:
    """Return whether a product on the branch is zero, though none of its factors that come from the data is."""
    zeros = {number for number in from_data if graph.nodes[number].summary}
    products = (graph.nodes[number] for number in branch if number in zeros)
    return any(node.name in _PRODUCTS and zeros.isdisjoint(node.parents) for node in products)


@contextlib.contextmanager
def _without_zero_weights(replay: Replay) -> Iterator[None]:
    """Adapters, gates and some output layers start at zero, and ignore their input until they have been trained."""
    trained = [each.data for each in replay.recording.weights if each.requires_grad and each.numel()]
    saved = [(each, each.clone()) for each in trained if each.abs().max() < _NEARLY_ZERO]
    try:
        for weight, _ in saved:
            weight.normal_(std=_SMALL_WEIGHT)
        yield
    finally:
        for weight, value in saved:
            weight.copy_(value)
