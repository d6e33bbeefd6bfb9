"""Runs two commands as often as it takes to tell where they part."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import replace

from mlflow_doctor.core.evidence.differences import Parting, RunComparison, Side, Stage
from mlflow_doctor.dry_run.diff.edits import likely_edits
from mlflow_doctor.dry_run.diff.evaluation import Evaluations
from mlflow_doctor.dry_run.diff.explaining import (
    Explainer,
    finite,
    initial_differences,
    parting_of_operations,
    parting_of_weights,
)
from mlflow_doctor.dry_run.diff.losses import loss_pair
from mlflow_doctor.dry_run.diff.operations import Graph, departures
from mlflow_doctor.dry_run.diff.outcomes import Agreement, Mismatch, Outcomes
from mlflow_doctor.dry_run.trace.fingerprint import distance
from mlflow_doctor.dry_run.trace.plan import TracePlan
from mlflow_doctor.dry_run.trace.reading import Trace

Tracer = Callable[[TracePlan], Trace]
"""Runs one side afresh."""
_LEAST_NUDGE = 2e-6
"""A sum in another order is off by more than one rounding of float32, so the nudge is some thirty of those."""
_UNMISTAKABLE = 1e-2
"""In float32, a nudge does not move a result of the first step by this share."""
_FEWEST_DRAWN_STEPS = 50


def compare_runs(trace_baseline: Tracer, trace_run: Tracer, steps: int | None = None) -> RunComparison:
    """Trace both sides, and return where they part.

    Two runs settle it if they are exactly equal. A third gives the tolerances, and two more look at a late step.
    """
    baseline = trace_baseline(TracePlan(steps))
    plan = plan_to_follow(baseline)
    run = trace_run(plan)
    outcomes = Outcomes(baseline, run)
    found = RunComparison(0, is_exact=True, is_split_differently=outcomes.is_split_differently)

    inexact = outcomes.first_inexact()
    if inexact is None:
        agreement = Agreement(updates=outcomes.length)
        again = None
        if Evaluations(baseline, run, baseline.steps).first_difference():
            again = trace_baseline(plan)
    else:
        nudge = nudge_for(baseline, run)
        again = trace_baseline(_plan_to_nudge(plan, outcomes, inexact, nudge))
        found.from_itself = _from_itself(baseline, again, nudge)
        if found.from_itself is not None:
            found.losses_from_itself = loss_pair(again, baseline, range(again.steps))
            again.updates = [each for each in again.updates if each.step < found.from_itself.step]
        agreement = outcomes.compare(again, nudge)

    found.is_exact = agreement.is_exact
    found.equal_steps = _step_of(baseline, agreement.updates)
    if agreement.mismatch is not None and again is not None:
        found.parting = _explain(outcomes, again, agreement.mismatch, plan, trace_baseline, trace_run)
    else:
        evaluations = Evaluations(baseline, run, found.equal_steps, again, agreement.rounding)
        found.evaluations = evaluations.count()
        found.parting = evaluations.first_difference()
    if found.parting is not None:
        found.parting.edits = likely_edits(baseline, run, found.parting)
    found.losses = loss_pair(run, baseline, _steps_to_draw(found, outcomes))
    return found


def _steps_to_draw(found: RunComparison, outcomes: Outcomes) -> range:
    """Return the steps that were found equal, and enough after a parting to show where it leads."""
    if found.parting is None or found.parting.stage is Stage.EVALUATION:
        return range(found.equal_steps)
    wanted = max(_FEWEST_DRAWN_STEPS, 2 * found.parting.step)
    # Once epochs are cut short, the losses are no longer those that the script would have had.
    uncut = outcomes.baseline.closing_step or wanted
    return range(min(wanted, max(uncut, found.parting.step + 2), _step_of(outcomes.baseline, outcomes.length)))


def plan_to_follow(trace: Trace) -> TracePlan:
    """Return the plan by which another run takes the same steps, whatever its speed."""
    # The script may evaluate after its last step, and is stopped only by a backward pass after that.
    steps = trace.closing_step or trace.steps + 1
    return TracePlan(
        steps,
        last_step=trace.steps - 1,
        may_cut_epochs=trace.closing_step is not None,
        awaits_optimizer=bool(trace.updates[0].optimizer_lines),
    )


def nudge_for(*traces: Trace) -> float:
    return max(_LEAST_NUDGE, *(trace.updates[-1].rounding_error for trace in traces))


def _plan_to_nudge(plan: TracePlan, outcomes: Outcomes, inexact: int, nudge: float) -> TracePlan:
    """Nudge only from where the runs stop being exactly equal, since a nudge grows from step to step."""
    updates = outcomes.baseline.updates
    first_step = updates[inexact].step
    plan = replace(plan, nudge=nudge, first_nudged_step=first_step, detailed_steps=[0, first_step, first_step + 1])
    plain = outcomes.first_plain_difference()
    if plain is not None:
        return _until(plan, updates[plain].step + 1)
    return plan


def _until(plan: TracePlan, last_step: int) -> TracePlan:
    assert plan.steps is not None and plan.last_step is not None
    return replace(plan, steps=min(plan.steps, last_step + 1), last_step=min(plan.last_step, last_step))


def _step_of(trace: Trace, number: int) -> int:
    if number < len(trace.updates):
        return trace.updates[number].step
    return trace.steps


def _explain(
    outcomes: Outcomes, nudged: Trace, mismatch: Mismatch, plan: TracePlan, trace_baseline: Tracer, trace_run: Tracer
) -> Parting:
    step = outcomes.baseline.updates[mismatch.number].step
    has_graphs = all(each.updates[mismatch.number].graph for each in (outcomes.baseline, outcomes.run))
    if mismatch.is_in_gradient and not has_graphs:
        finer = replace(_until(plan, step + 1), detailed_steps=[step])
        again = Outcomes(trace_baseline(finer), trace_run(finer))
        if again.length > mismatch.number:
            outcomes = again
    return Explainer(outcomes, nudged, mismatch).explain()


def _from_itself(baseline: Trace, again: Trace, nudge: float) -> Parting | None:
    """Return where two runs of one command differ in what no nudge reaches, or by far more than it explains."""
    outcomes = Outcomes(baseline, again)
    weights = initial_differences(outcomes)
    if weights:
        return parting_of_weights(*weights[0])

    rounding = max(_UNMISTAKABLE, 30 * nudge)
    first = Graph.of_update(baseline, 0, usual_rounding=rounding)
    second = Graph.of_update(again, 0, usual_rounding=rounding)
    ours = departures(first, second, first.roots)
    theirs = departures(second, first, second.roots)
    if ours and theirs:
        return parting_of_operations(0, first, ours, second, theirs)

    for one, other in zip(baseline.updates, again.updates, strict=False):
        if one.batch and other.batch and distance(one.batch, other.batch) > _UNMISTAKABLE:
            return Parting(one.step, Stage.DATA, Side(), Side(), difference=finite(distance(one.batch, other.batch)))
    return None
