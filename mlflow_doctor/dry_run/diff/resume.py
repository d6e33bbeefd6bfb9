"""Sets a run that was started again from its own checkpoint beside one that was never broken off."""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import replace

from mlflow_doctor.core.evidence.differences import Resume, Stage
from mlflow_doctor.dry_run.diff.comparison import Tracer, nudge_for
from mlflow_doctor.dry_run.diff.explaining import Explainer, differing_settings
from mlflow_doctor.dry_run.diff.losses import loss_pair
from mlflow_doctor.dry_run.diff.outcomes import Outcomes
from mlflow_doctor.dry_run.trace.fingerprint import Fingerprint, distance
from mlflow_doctor.dry_run.trace.plan import TracePlan
from mlflow_doctor.dry_run.trace.reading import Trace
from mlflow_doctor.dry_run.trace.records import State, Update

_STEPS_AFTER = 6
_DRAWN_STEPS_BEFORE = 12
_SAME = 1e-6
"""A state is saved and loaded, and not computed, so it comes back exactly or not at all."""
_NEARLY_SAME = 0.01
"""Two starts of a script that is not quite repeatable are this close."""
RESUMED_PLAN = TracePlan(_STEPS_AFTER, last_step=_STEPS_AFTER - 1, steps_with_state=[0, 1])


def compare_resume(broken: Trace, resumed: Trace, trace_unbroken: Tracer) -> Resume:
    """Return what a resume did not bring back.

    `broken` ends with the first update after its checkpoint, and `resumed` was started on what it left.
    """
    assert broken.checkpoint is not None
    step = broken.checkpoint.step

    last_step = step + _STEPS_AFTER - 1
    plan = TracePlan(last_step + 1, last_step, detailed_steps=[step, step + 1], steps_with_state=[step, step + 1])
    plan = replace(plan, awaits_optimizer=bool(broken.updates[0].optimizer_lines))
    whole = trace_unbroken(plan)
    outcomes = Outcomes(_from_step(whole, step), resumed)
    found = Resume(step, compared_steps=outcomes.length, line=resumed.load_line)
    found.losses = loss_pair(resumed, whole, range(step - _DRAWN_STEPS_BEFORE, last_step + 1), resumed_at=step)

    saved = next(update.state for update in broken.updates if update.state)
    loaded = resumed.updates[0].state
    assert loaded is not None
    _compare_states(found, saved, loaded, Outcomes(broken, resumed))
    _compare_settings(found, outcomes)
    _compare_data(found, broken, resumed)
    found.lost_average = _has_lost_average(saved, whole, step, resumed)

    is_repeatable = all(
        _is_same(each, saved.weights.get(number)) for number, each in _state_at(whole, step).weights.items()
    )
    if is_repeatable and outcomes.first_inexact() is not None and not _has_losses(found):
        nudge = nudge_for(whole)
        nudged = _from_step(trace_unbroken(replace(plan, nudge=nudge, first_nudged_step=step)), step)
        mismatch = outcomes.compare(nudged, nudge).mismatch
        if mismatch is not None:
            found.parting = Explainer(outcomes, nudged, mismatch).explain()
    if found.parting and (found.parting.stage is Stage.DATA or found.parting.is_random):
        found.has_other_data = True
    if not found.has_other_data and not found.parting and not _has_losses(found):
        # The first forward pass has already moved the buffers, so they can be compared only after the same batch.
        found.buffers = [name for name, each in saved.buffers.items() if not _is_same(each, loaded.buffers.get(name))]
    return found


def _from_step(trace: Trace, step: int) -> Trace:
    return replace(
        trace,
        updates=_updates_from(trace.updates, step),
        other_ranks=[_updates_from(updates, step) for updates in trace.other_ranks],
    )


def _updates_from(updates: list[Update], step: int) -> list[Update]:
    """Return the updates from the first optimizer's at this step.

    That optimizer counts the steps, so another's update of the step before already has this number.
    """
    for position, update in enumerate(updates):
        if update.step >= step and update.weights.keys() == updates[0].weights.keys():
            return updates[position:]
    return []


def _state_at(trace: Trace, step: int) -> State:
    states = (each.state for each in _updates_from(trace.updates, step)[:1] if each.state)
    return next(states, State({}, {}, {}, None, []))


def _compare_states(found: Resume, saved: State, loaded: State, outcomes: Outcomes) -> None:
    pairs = outcomes.pairs
    for number, weight in saved.weights.items():
        if not _is_same(weight, loaded.weights.get(pairs.get(number, -1))):
            found.weights.append(outcomes.baseline.weights[number].name or "a parameter")
    for (number, name), entry in saved.optimizer.items():
        is_same = _is_same(entry, loaded.optimizer.get((pairs.get(number, -1), name)))
        if not is_same and name not in found.optimizer_entries:
            found.optimizer_entries.append(name)
    if saved.loss_scale is not None and loaded.loss_scale is not None and saved.loss_scale != loaded.loss_scale:
        found.loss_scales = [loaded.loss_scale, saved.loss_scale]


def _compare_settings(found: Resume, outcomes: Outcomes) -> None:
    for ours, theirs in zip(outcomes.baseline.updates, outcomes.run.updates, strict=False):
        for number, change in ours.weights.items():
            twin = theirs.weights.get(outcomes.pairs.get(number, -1))
            if twin is None:
                continue
            settings = differing_settings(twin.settings, change.settings)
            if settings:
                found.settings = settings
                found.settings_step = ours.step
                return


def _compare_data(found: Resume, broken: Trace, resumed: Trace) -> None:
    expected = broken.updates[-1]
    given = resumed.updates[0]
    if expected.batch is None or given.batch is None or _is_same(expected.batch, given.batch):
        return
    found.has_other_data = True
    first = broken.updates[0]
    is_mid_epoch = expected.batch_number > first.batch_number
    # In a later epoch every row has been seen anyway, and a new order does no harm.
    is_first_epoch = all(each.batch_number > first.batch_number for each in broken.updates if each.step)
    if is_mid_epoch and is_first_epoch and _is_same(first.batch, given.batch):
        found.repeats_batches = found.step


def _has_lost_average(saved: State, whole: Trace, step: int, resumed: Trace) -> bool:
    """Return whether a copy of the weights that moves with each step has started from other values."""
    moving = _moving_copies(whole, step)
    restored = _moving_copies(resumed, 0)
    for copy in saved.copies:
        is_moving = any(distance(copy, other) < _NEARLY_SAME for other in moving)
        is_snapshot = _count(copy, saved.weights.values()) > 0
        if is_moving and not is_snapshot and not _count(copy, restored):
            return len(resumed.updates) > 1
    return False


def _moving_copies(trace: Trace, step: int) -> list[Fingerprint | None]:
    """Return the copies that the step changed. They are counted, as the loaded checkpoint holds each value too."""
    before = _state_at(trace, step).copies
    after = _state_at(trace, step + 1).copies
    return [each for each in before if _count(each, before) > _count(each, after)]


def _count(value: Fingerprint | None, among: Iterable[Fingerprint | None]) -> int:
    return sum(_is_same(value, each) for each in among)


def _has_losses(found: Resume) -> bool:
    lost = (found.weights, found.optimizer_entries, found.settings, found.loss_scales, found.repeats_batches)
    return any(lost) or found.lost_average


def _is_same(first: Fingerprint | None, second: Fingerprint | None) -> bool:
    return distance(first, second) <= _SAME
