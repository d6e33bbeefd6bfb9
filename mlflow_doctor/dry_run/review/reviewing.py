"""Runs a script for its listing."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass

from mlflow_doctor.core.config import Config
from mlflow_doctor.core.report import Report
from mlflow_doctor.dry_run.check.verdict import Effort, run_check
from mlflow_doctor.dry_run.diff.sides import trace_in
from mlflow_doctor.dry_run.launch import Launch, dry_run
from mlflow_doctor.dry_run.trace.plan import TracePlan
from mlflow_doctor.dry_run.trace.reading import Trace
from mlflow_doctor.dry_run.trouble import Trouble

_LISTED_STEPS = 3
_BRIEF_CHECK = Effort(steps=12, budget=5.0)


@dataclass
class Observation:
    """What a listing is made from."""

    trace: Trace
    checked: Report | None
    trouble: Trouble | None


def observe(launch: Launch, config: Config, show: Callable[[str], None]) -> Observation:
    """Trace the script's lines and, if it trains with torch, check it briefly as well."""
    plan = TracePlan(_LISTED_STEPS, detailed_steps=[], is_for_listing=True)
    trace, trouble = dry_run(launch, lambda run: trace_in(run, plan), show)
    if trouble is None and not trace.executions:
        trouble = Trouble("The command ran no Python of your own. What is installed as a package counts as a library.")
    if trouble is not None:
        trace.has_ended = False
    checked = None
    if trouble is None and trace.updates:
        checked = check_briefly(launch, config, show)
    return Observation(trace, checked, trouble)


def check_briefly(launch: Launch, config: Config, show: Callable[[str], None]) -> Report | None:
    report, _ = run_check(launch, _BRIEF_CHECK, config, show=lambda activity: show(f"checking, {activity}"))
    return report
