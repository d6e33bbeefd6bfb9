"""Breaks a run off at its first checkpoint, and starts it again."""

from __future__ import annotations

import os
import shlex
from collections.abc import Callable, Sequence
from dataclasses import replace

from mlflow_doctor.core.evidence.differences import Resume
from mlflow_doctor.dry_run.diff.explaining import initial_differences
from mlflow_doctor.dry_run.diff.outcomes import Outcomes
from mlflow_doctor.dry_run.diff.resume import RESUMED_PLAN, compare_resume
from mlflow_doctor.dry_run.diff.sides import Command, trace_in
from mlflow_doctor.dry_run.launch import DryRun, Launch, dry_run
from mlflow_doctor.dry_run.trace.plan import TracePlan
from mlflow_doctor.dry_run.trace.reading import Trace
from mlflow_doctor.dry_run.trouble import ScriptFailed, Trouble

_NO_CHECKPOINT = (
    "--resume needs a checkpoint with a step after it, and the script wrote none. Make it save early, as after 5 steps."
)
_STARTS_AFRESH = (
    "Started again, the script began from its first weights and not from {path}. "
    "Give the arguments that resume, as in --resume-with '--resume {{checkpoint}}'."
)


def try_resume(
    launch: Launch, arguments: Sequence[str], least_steps: int | None, show: Callable[[str], None]
) -> Resume:
    """Raise ScriptFailed if the script writes no checkpoint, crashes, or does not resume."""
    launch = replace(launch, log=False)
    traces, trouble = dry_run(
        launch,
        lambda run: _break_and_resume(run, arguments, least_steps),
        lambda activity: show(f"resuming, {activity}"),
    )
    if trouble is not None:
        raise ScriptFailed(shlex.join(launch.command), trouble)
    broken, resumed = traces
    return compare_resume(broken, resumed, Command("the unbroken run", launch, show).trace)


def _break_and_resume(
    run: DryRun, arguments: Sequence[str], least_steps: int | None
) -> tuple[list[Trace], Trouble | None]:
    run.require_isolation()
    broken, trouble = trace_in(run, TracePlan(least_steps, detailed_steps=[], stops_at_checkpoint=True))
    if trouble is not None and (trouble.has_crashed or not broken.updates):
        return [], trouble
    if broken.checkpoint is None:
        return [], Trouble(_NO_CHECKPOINT)

    path = broken.checkpoint.path
    arguments = [each.replace("{checkpoint}", path).replace("{folder}", os.path.dirname(path)) for each in arguments]
    resumed, trouble = trace_in(run, RESUMED_PLAN, arguments)
    if trouble is not None:
        return [], trouble.after("The resumed run failed.")
    has_first_weights = not initial_differences(Outcomes(broken, resumed))
    if has_first_weights and resumed.load_line == broken.load_line:
        return [], Trouble(_STARTS_AFRESH.format(path=path.removeprefix(os.getcwd() + os.sep)))
    return [broken, resumed], None
