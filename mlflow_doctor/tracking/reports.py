"""The report of one MLflow run, for `show` and for Python. Importing this module imports no MLflow."""

from __future__ import annotations

from dataclasses import replace
from typing import TYPE_CHECKING

from mlflow_doctor.core.config import Config
from mlflow_doctor.core.errors import InputError
from mlflow_doctor.core.report import Report
from mlflow_doctor.engine.judge import notebook_frame
from mlflow_doctor.tracking import open_runs
from mlflow_doctor.tracking.connect import require_store
from mlflow_doctor.tracking.run_names import find_run

if TYPE_CHECKING:
    from mlflow import MlflowClient
    from mlflow.entities import Run as MlflowRun


def report(run: str | MlflowRun | None = None, *, tracking_uri: str | None = None) -> Report:
    """Return the report of an MLflow run. As the last line of a notebook's cell, it shows itself.

    `run` is an id, the start of one, a name, a link from the UI, or what `mlflow.start_run` returned. By default it is
    the active run, or else the last one of this process. Raises DoctorError if there is no such run, or several.
    """
    import mlflow
    from mlflow.entities import Run as MlflowRun

    if run is None:
        run = mlflow.last_active_run()
    if run is None:
        raise InputError("This process has had no MLflow run. Name one, as in report('my-run').")
    if isinstance(run, MlflowRun):
        typed = run.info.run_id
    elif isinstance(run, str):
        typed = run
        require_store(tracking_uri or mlflow.get_tracking_uri())
    else:
        raise InputError(f"Give a run, or its id, name or link, and not {type(run).__name__}.")

    # `connect` is for commands. It would change the environment and the logging of the user's process.
    client = mlflow.MlflowClient(tracking_uri)
    found = find_run(client, typed)
    opened = open_runs.find(found.info.run_id)
    if opened is not None and opened.live.is_started:  # This process knows more than it has stored so far.
        return opened.live.check_in_full()
    return stored_report(client, found, with_curves=True)


def stored_report(client: MlflowClient, run: MlflowRun, with_curves: bool) -> Report:
    """Return the verdict that `scan` would give a run now, and write nothing. A page needs the curves."""
    from mlflow_doctor.tracking.scan import Scanner

    scanned = Scanner(client, Config.load(), Config.overrides({}), dry_run=True, keeps_run=with_curves).scan(run)
    if scanned.report is None:
        raise InputError(f"Run {run.info.run_id} could not be read: {scanned.error}")
    return replace(scanned.report, display=notebook_frame)
