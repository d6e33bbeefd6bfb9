"""Finds the stage, the operation and the lines behind a difference in the gradients or the updates."""

from __future__ import annotations

import math
from dataclasses import dataclass

from mlflow_doctor.core.evidence.differences import Parting, Side, Stage
from mlflow_doctor.core.evidence.experiments import Place
from mlflow_doctor.dry_run.diff.operations import Graph, departures, gradient_departure
from mlflow_doctor.dry_run.diff.outcomes import MARGIN, Mismatch, Outcomes
from mlflow_doctor.dry_run.trace.fingerprint import Fingerprint, distance
from mlflow_doctor.dry_run.trace.graph import GIVEN, WEIGHT
from mlflow_doctor.dry_run.trace.reading import Trace
from mlflow_doctor.dry_run.trace.records import Weight, WeightUpdate

_RANDOM = ("dropout", "rand", "normal", "bernoulli", "multinomial", "uniform", "gumbel")
_PARALLEL = 1e-3
"""Two tensors are multiples of each other if they are this close once they have one length."""


@dataclass
class Explainer:
    """Explains a mismatch. It names an operation only if the traces hold the graphs of that update."""

    outcomes: Outcomes
    nudged: Trace
    mismatch: Mismatch

    def __post_init__(self) -> None:
        self._baseline = self.outcomes.baseline
        self._run = self.outcomes.run
        self._ours = self._baseline.updates[self.mismatch.number]
        self._theirs = self._run.updates[self.mismatch.number]

    def explain(self) -> Parting:
        if not self.mismatch.is_in_gradient:
            return self._in_update()
        return self._in_initial_weights() or self._in_forward_pass() or self._in_loss() or self._in_backward_pass()

    def _in_initial_weights(self) -> Parting | None:
        weights = initial_differences(self.outcomes)
        if self._ours.step or not weights:
            return None
        return parting_of_weights(*weights[0])

    def _in_forward_pass(self) -> Parting | None:
        baseline, run = self._graphs()
        if self.outcomes.is_split_differently:
            baseline = baseline.over_all_parts(self._baseline, self.mismatch.number)
            run = run.over_all_parts(self._run, self.mismatch.number)
        ours = departures(baseline, run, baseline.roots)
        theirs = departures(run, baseline, run.roots)
        if not ours and not theirs:
            return self._in_batch()
        return parting_of_operations(self._ours.step, baseline, ours, run, theirs)

    def _in_batch(self) -> Parting | None:
        """Compare the DataLoader's batches. Without graphs, only they can show that the data differs."""
        if self._theirs.graph or self.outcomes.is_split_differently:
            return None
        ours = self._ours.batch
        theirs = self._theirs.batch
        if ours is None or theirs is None or ours == theirs:
            return None
        return Parting(self._ours.step, Stage.DATA, Side(), Side(), difference=finite(distance(ours, theirs)))

    def _in_loss(self) -> Parting | None:
        """Compare the summed losses. Each part's may be right and the sum wrong, as when accumulation never divides."""
        ours = self._baseline.loss(self.mismatch.number)
        theirs = self._run.loss(self.mismatch.number)
        if math.isclose(ours, theirs, rel_tol=MARGIN * self.mismatch.rounding) or not self._theirs.backwards:
            return None
        return Parting(
            self._ours.step,
            Stage.LOSS,
            run=Side(self._theirs.backwards[-1].place, "backward", value=theirs),
            baseline=Side(self._ours.backwards[-1].place, "backward", value=ours),
            difference=finite(abs(ours - theirs) / max(abs(ours), abs(theirs))),
            rounding=self.mismatch.rounding,
        )

    def _in_backward_pass(self) -> Parting:
        found = self._of_weight(Stage.BACKWARD)
        if self.mismatch.weight is None:
            return found
        ours, theirs = self._changes()
        assert ours is not None and theirs is not None
        found.ratio = ratio(theirs.gradient, ours.gradient)
        early = distance(ours.gradient_after_backward, theirs.gradient_after_backward)
        if ours.gradient_after_backward and early <= MARGIN * self.mismatch.rounding:
            found.stage = Stage.UPDATE  # The gradient was changed after backward, as by clipping.
            found.run.operation = found.baseline.operation = "gradient"
            return found

        found.run.place = self._theirs.backwards[-1].place if self._theirs.backwards else Place()
        found.baseline.place = self._ours.backwards[-1].place if self._ours.backwards else Place()
        baseline, run = self._graphs()
        our_node = self._ours.weight_nodes.get(self.mismatch.weight)
        their_node = self._theirs.weight_nodes.get(self.outcomes.pairs[self.mismatch.weight])
        if our_node is not None and their_node is not None and not self.outcomes.is_split_differently:
            found.run = _side(run, gradient_departure(run, baseline, their_node)) or found.run
            found.baseline = _side(baseline, gradient_departure(baseline, run, our_node)) or found.baseline
        return found

    def _in_update(self) -> Parting:
        found = self._of_weight(Stage.UPDATE)
        ours, theirs = self._changes()
        our_settings = ours.settings if ours else {"optimizer": "none"}
        their_settings = theirs.settings if theirs else {"optimizer": "none"}
        found.settings = differing_settings(their_settings, our_settings)
        if found.settings:
            found.run.place = Place(self._theirs.optimizer_lines + self._theirs.place.lines)
            found.baseline.place = Place(self._ours.optimizer_lines + self._ours.place.lines)
        return found

    def _of_weight(self, stage: Stage) -> Parting:
        subject = ""
        if self.mismatch.weight is not None:
            twin = self.outcomes.pairs[self.mismatch.weight]
            subject = self._run.weights[twin].name or "a parameter"
        return Parting(
            self._ours.step,
            stage,
            run=Side(self._theirs.place),
            baseline=Side(self._ours.place),
            subject=subject,
            difference=finite(self.mismatch.difference),
            rounding=self.mismatch.rounding,
        )

    def _changes(self) -> tuple[WeightUpdate | None, WeightUpdate | None]:
        assert self.mismatch.weight is not None
        twin = self.outcomes.pairs[self.mismatch.weight]
        return self._ours.weights.get(self.mismatch.weight), self._theirs.weights.get(twin)

    def _graphs(self) -> tuple[Graph, Graph]:
        number = self.mismatch.number
        rounding = min(self.mismatch.rounding, 0.01)
        return Graph.of_update(self._baseline, number, self.nudged, rounding), Graph.of_update(self._run, number)


def initial_differences(outcomes: Outcomes) -> list[tuple[Weight, Weight]]:
    """Return the baseline's and the run's weight wherever they did not begin alike."""
    ours = outcomes.baseline.weights
    theirs = outcomes.run.weights
    found: list[tuple[Weight, Weight]] = []
    for number, twin in outcomes.pairs.items():
        rounding = max(ours[number].rounding_error, theirs[twin].rounding_error)
        if distance(ours[number].initial, theirs[twin].initial) > MARGIN * rounding:
            found.append((ours[number], theirs[twin]))
    only_ours = [each for number, each in enumerate(ours) if number not in outcomes.pairs]
    only_theirs = [each for number, each in enumerate(theirs) if number not in outcomes.pairs.values()]
    # A weight of another shape also moves the random numbers of all that are made after it, so it comes first.
    return [*zip(only_ours, only_theirs, strict=False), *found]


def parting_of_weights(ours: Weight, theirs: Weight) -> Parting:
    return Parting(
        0,
        Stage.INITIAL_WEIGHTS,
        run=Side(theirs.place, shape=list(theirs.shape)),
        baseline=Side(ours.place, shape=list(ours.shape)),
        subject=theirs.name or "a parameter",
        difference=finite(distance(ours.initial, theirs.initial)),
        ratio=ratio(theirs.initial, ours.initial),
    )


def parting_of_operations(step: int, baseline: Graph, ours: list[int], run: Graph, theirs: list[int]) -> Parting:
    """Describe the first of the departed nodes. One side may have none, if the other only added an operation."""
    if theirs:
        graph = run
        departed = theirs
    else:
        graph = baseline
        departed = ours
    first = graph.nodes[departed[0]]
    found = Parting(
        step,
        _stage_of(graph, departed),
        run=_side(run, next(iter(theirs), None)) or Side(),
        baseline=_side(baseline, next(iter(ours), None)) or Side(),
        is_random=any(word in first.name for word in _RANDOM),
    )
    # The size is given for the first result that both sides have in one shape.
    for their_number in theirs:
        twin = next((each for each in ours if _are_comparable(baseline, each, run, their_number)), None)
        if twin is not None:
            found.difference = min(distance(a, b) for a in baseline.values[twin] for b in run.values[their_number])
            found.difference = finite(found.difference)
            found.rounding = baseline.roundings[twin]
            found.ratio = ratio(run.values[their_number][0], baseline.values[twin][0])
            break
    return found


def _are_comparable(baseline: Graph, ours: int, run: Graph, theirs: int) -> bool:
    is_same_kind = baseline.nodes[ours].name == run.nodes[theirs].name
    return is_same_kind and baseline.values[ours][0].size == run.values[theirs][0].size


def _stage_of(graph: Graph, departed: list[int]) -> Stage:
    first = graph.nodes[departed[0]]
    if first.name == WEIGHT:
        return Stage.INITIAL_WEIGHTS
    if first.name == GIVEN or not (first.is_from_weights or first.place.is_in_model):
        return Stage.DATA
    meets_weights = any(graph.nodes[each].name == WEIGHT for number in departed for each in graph.nodes[number].parents)
    if meets_weights or first.place.is_in_model:
        return Stage.FORWARD
    return Stage.LOSS


def _side(graph: Graph, number: int | None) -> Side | None:
    if number is None:
        return None
    node = graph.nodes[number]
    return Side(node.place, node.name, list(node.shape))


def differing_settings(run: dict[str, str], baseline: dict[str, str]) -> dict[str, list[str]]:
    if run.get("optimizer") != baseline.get("optimizer"):
        return {"optimizer": [run.get("optimizer", "none"), baseline.get("optimizer", "none")]}
    return {name: [value, baseline[name]] for name, value in run.items() if baseline.get(name, value) != value}


def ratio(run: Fingerprint | None, baseline: Fingerprint | None) -> float | None:
    """Return the factor that turns the baseline's tensor into the run's, if there is one."""
    if run is None or baseline is None:
        return None
    if not baseline.norm or run.size != baseline.size or run.size == 1:
        return None
    for factor in (run.norm / baseline.norm, -run.norm / baseline.norm):
        if distance(run, baseline.scaled(factor)) < _PARALLEL:
            return factor
    return None


def finite(difference: float | None) -> float | None:
    if difference is None or not math.isfinite(difference):
        return None
    return difference
