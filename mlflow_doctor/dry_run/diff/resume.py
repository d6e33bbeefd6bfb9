"""Sets a run that was started again from its own checkpoint beside one that was never broken off."""

from __future__ import annotations

import os
import shlex
from collections.abc import Callable, Sequence
from dataclasses import replace

from mlflow_doctor.core.evidence.differences import Resume, Stage
from mlflow_doctor.dry_run.diff.comparison import nudge_for
from mlflow_doctor.dry_run.diff.explaining import Explainer, differing_settings, initial_differences
from mlflow_doctor.dry_run.diff.outcomes import Outcomes
from mlflow_doctor.dry_run.diff.sides import Command, trace_in
from mlflow_doctor.dry_run.launch import DryRun, Launch, dry_run
from mlflow_doctor.dry_run.trace.fingerprint import Fingerprint, distance
from mlflow_doctor.dry_run.trace.plan import TracePlan
from mlflow_doctor.dry_run.trace.reading import Trace
from mlflow_doctor.dry_run.trace.records import State
from mlflow_doctor.dry_run.trouble import ScriptFailed, Trouble

_STEPS_AFTER = 6
_SAME = 1e-6
"""A state is saved and loaded, and not computed, so it comes back exactly or not at all."""
_NO_CHECKPOINT = (
    "--resume needs a checkpoint with a step after it, and the script wrote none. Make it save early, as after 5 steps."
)
_STARTS_AFRESH = (
    "Started again, the script began from its first weights and not from {path}. "
    "Give the arguments that resume, as in --resume-with '--resume {{checkpoint}}'."
)


def compare_resume(
    launch: Launch, arguments: Sequence[str], least_steps: int | None, show: Callable[[str], None]
) -> Resume:
    """Raise ScriptFailed if the script writes no checkpoint, crashes, or does not resume."""
    launch = replace(launch, log=False)
    broken, resumed = _break_and_resume(launch, arguments, least_steps, show)
    assert broken.checkpoint is not None
    step = broken.checkpoint.step

    last_step = step + _STEPS_AFTER - 1
    plan = TracePlan(last_step + 1, last_step, detailed_steps=[step, step + 1], steps_with_state=[step - 1, step])
    plan = replace(plan, awaits_optimizer=bool(broken.updates[0].optimizer_lines))
    command = Command("the unbroken run", launch, show)
    whole = command.trace(plan)
    outcomes = Outcomes(_from_step(whole, step), resumed)
    found = Resume(step, compared_steps=outcomes.length, line=resumed.load_line)

    saved = next(update.state for update in broken.updates if update.state)
    loaded = resumed.updates[0].state
    assert loaded is not None
    _compare_states(found, saved, loaded, Outcomes(broken, resumed))
    _compare_settings(found, outcomes)
    _compare_data(found, broken, resumed)
    found.lost_average = _has_lost_average(whole, step, saved, loaded)

    is_repeatable = all(
        _is_same(each, saved.weights[number]) for number, each in _state_at(whole, step).weights.items()
    )
    if is_repeatable and outcomes.first_inexact() is not None and not _has_losses(found):
        nudge = nudge_for(whole)
        nudged = _from_step(command.trace(replace(plan, nudge=nudge, first_nudged_step=step)), step)
        mismatch = outcomes.compare(nudged, nudge).mismatch
        if mismatch is not None:
            found.parting = Explainer(outcomes, nudged, mismatch).explain()
    if found.parting and (found.parting.stage is Stage.DATA or found.parting.is_random):
        found.has_other_data = True
    if not found.has_other_data and not found.parting and not _has_losses(found):
        # The first forward pass has already moved the buffers, so they can be compared only after the same batch.
        found.buffers = [name for name, each in saved.buffers.items() if not _is_same(each, loaded.buffers.get(name))]
    return found


def _break_and_resume(
    launch: Launch, arguments: Sequence[str], least_steps: int | None, show: Callable[[str], None]
) -> tuple[Trace, Trace]:
    def work(run: DryRun) -> tuple[list[Trace], Trouble | None]:
        run.require_isolation()
        broken, trouble = trace_in(run, TracePlan(least_steps, detailed_steps=[], stops_at_checkpoint=True))
        if trouble is not None and (trouble.has_crashed or not broken.updates):
            return [], trouble
        if broken.checkpoint is None:
            return [], Trouble(_NO_CHECKPOINT)

        path = broken.checkpoint.path
        plan = TracePlan(_STEPS_AFTER, _STEPS_AFTER - 1, steps_with_state=[0])
        resumed, trouble = trace_in(run, plan, _filled_in(arguments, path))
        if trouble is not None:
            return [], trouble.after("The resumed run failed.")
        if not initial_differences(Outcomes(broken, resumed)) and resumed.load_line == broken.load_line:
            return [], Trouble(_STARTS_AFRESH.format(path=path.removeprefix(os.getcwd() + os.sep)))
        return [broken, resumed], None

    traces, trouble = dry_run(launch, work, lambda activity: show(f"resuming, {activity}"))
    if trouble is not None:
        raise ScriptFailed(shlex.join(launch.command), trouble)
    return traces[0], traces[1]


def _filled_in(arguments: Sequence[str], checkpoint: str) -> Sequence[str]:
    words = [each.replace("{checkpoint}", checkpoint) for each in arguments]
    return [each.replace("{folder}", os.path.dirname(checkpoint)) for each in words]


def _from_step(trace: Trace, step: int) -> Trace:
    return replace(
        trace,
        updates=[each for each in trace.updates if each.step >= step],
        other_ranks=[[each for each in updates if each.step >= step] for updates in trace.other_ranks],
    )


def _state_at(trace: Trace, step: int) -> State:
    states = (each.state for each in trace.updates if each.step == step and each.state)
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
            if twin is not None and (settings := differing_settings(twin.settings, change.settings)):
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


def _has_lost_average(whole: Trace, step: int, saved: State, loaded: State) -> bool:
    """A copy that was the same a step earlier is only a snapshot, such as that of the best model."""
    earlier = _state_at(whole, step - 1).copies
    moving = [each for each in _state_at(whole, step).copies if not any(_is_same(each, old) for old in earlier)]
    averages = [each for each in saved.copies if any(distance(each, other) < 0.01 for other in moving)]
    averages = [each for each in averages if not any(_is_same(each, weight) for weight in saved.weights.values())]
    return bool(earlier) and any(not any(_is_same(each, back) for back in loaded.copies) for each in averages)


def _has_losses(found: Resume) -> bool:
    lost = (found.weights, found.optimizer_entries, found.settings, found.loss_scales, found.repeats_batches)
    return any(lost) or found.lost_average


def _is_same(first: Fingerprint | None, second: Fingerprint | None) -> bool:
    return distance(first, second) <= _SAME
