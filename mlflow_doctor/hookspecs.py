"""The hooks that a plugin may implement. This file is the plugin manual.

A plugin is a module in the `mlflow_doctor` entry-point group whose functions carry `@hookimpl`. An
implementation may leave out arguments that it does not need. An exception in one is reported once and
never reaches the training script. The built-in rules and log readers use these same hooks,
and pluggy's `tryfirst`, `trylast` and `wrapper` options apply to each.
"""

from __future__ import annotations

from collections.abc import Iterable
from pathlib import Path
from typing import TYPE_CHECKING

import pluggy

if TYPE_CHECKING:
    import click

    from mlflow_doctor.collect.torch.observer import LoopObserver
    from mlflow_doctor.core.collector import Collector, RunContext
    from mlflow_doctor.core.detector import Detector
    from mlflow_doctor.core.diagnosis import Diagnosis
    from mlflow_doctor.core.log import Log
    from mlflow_doctor.core.report import Report
    from mlflow_doctor.core.section import Section

PROJECT = "mlflow_doctor"
hookspec = pluggy.HookspecMarker(PROJECT)
hookimpl = pluggy.HookimplMarker(PROJECT)


@hookspec
def doctor_detectors() -> Iterable[type[Detector] | Detector] | None:
    """Return your rules, as classes or instances. Called once a process."""


@hookspec(firstresult=True)
def doctor_read_log(path: Path) -> Log | None:
    """Read a log file or folder if it is in your format, and return None if it is not.

    Plugins are asked before the built-in readers, and about each entry of a folder that the user names.
    Raise `DoctorError` for a file that is yours but unusable.
    """


@hookspec
def doctor_collectors(context: RunContext) -> Iterable[Collector] | None:
    """Return collectors for a live run that is starting.

    What they collect is stored with the run, so a rule that has its class in `needs` also works in `scan`.
    """


@hookspec
def doctor_loop_observers(context: RunContext) -> Iterable[LoopObserver] | None:
    """Return new observers for one run's PyTorch loop. Called in the training thread, when the run first uses torch.

    What they measure is stored with the run, and a rule reads it with `run.measurements`, live and in `scan`.
    """


@hookspec
def doctor_experiments() -> Iterable[object] | None:
    """Return `Experiment` objects for `mlflow-doctor check`. Called in the script's process, which is then discarded.

    A rule that has "experiments" in its `needs` reads what they measure with `run.measurements`.
    """


@hookspec
def doctor_run_start(context: RunContext) -> None:
    """A live run has begun. Called in the thread that opened it, so return quickly."""


@hookspec
def doctor_diagnosis(context: RunContext, diagnosis: Diagnosis) -> None:
    """A live or watched run has a new diagnosis, or a known one has got worse. Called from any thread."""


@hookspec
def doctor_run_end(context: RunContext, report: Report) -> None:
    """A live run has ended, and this is its closing report. Wait for nothing beyond `context.end_by`."""


@hookspec
def doctor_report_sections(report: Report) -> Iterable[Section] | None:
    """Return sections for a report's page. Called each time a run is judged, live or later, so return quickly.

    `report.run` holds the curves and the evidence. All but a section's plots are stored with the report.
    """


@hookspec
def doctor_commands() -> Iterable[click.Command] | None:
    """Return subcommands for `mlflow-doctor`. A built-in command cannot be replaced."""
