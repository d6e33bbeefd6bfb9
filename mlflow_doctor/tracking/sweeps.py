"""Reads the runs that are nested under a run, as the trials of a sweep."""

from __future__ import annotations

from dataclasses import replace
from itertools import islice
from typing import TYPE_CHECKING

from mlflow_doctor.analysis.compare.params import is_incidental
from mlflow_doctor.analysis.sweep import MOST_TRIALS, Objective, Sweep, Trial, is_pruned, summarise
from mlflow_doctor.core.report import Report
from mlflow_doctor.core.roles import recognise
from mlflow_doctor.core.secrets import params_without_secrets
from mlflow_doctor.render.sections import sweep_section
from mlflow_doctor.tracking import reading
from mlflow_doctor.tracking.connect import find_runs

if TYPE_CHECKING:
    from mlflow import MlflowClient
    from mlflow.entities import Run as MlflowRun

PARENT = "mlflow.parentRunId"
_DIRECTIONS = {"maximize": 1, "minimize": -1}


def trial_of(run: MlflowRun, was_pruned: bool = False) -> Trial:
    """Return a run as a trial, without its system metrics, its secrets and its incidental params."""
    if was_pruned or is_pruned(run.data.tags):
        state = "pruned"
    else:
        state = run.info.status.lower().replace("scheduled", "running")
    direction = run.data.tags.get("direction", "").lower().rpartition(".")[2]
    params = params_without_secrets(run.data.params)
    return Trial(
        run_id=run.info.run_id,
        name=run.info.run_name or "",
        state=state,
        params={param: value for param, value in params.items() if not is_incidental(param, value)},
        metrics={name: value for name, value in run.data.metrics.items() if not name.startswith("system/")},
        direction=_DIRECTIONS.get(direction, 0),
    )


def sweep_under(client: MlflowClient, run: MlflowRun, objective: Objective | None = None) -> Sweep | None:
    """Return the sweep that a run is the parent of, or None.

    A run with a loss curve of its own is not searched, which would cost a scan one more query for each run.
    """
    latest = reading.latest_metrics(run)
    curves = (name for name, (_, step, _) in latest.items() if step > 0)
    if any(recognise(name, {}).role in ("loss", "eval_loss") for name in curves):
        return None
    nested = find_runs(client, [run.info.experiment_id], f"tags.`{PARENT}` = '{run.info.run_id}'")
    trials = [trial_of(each) for each in islice(nested, MOST_TRIALS + 1)]
    if not trials or len(trials) > MOST_TRIALS:
        return None
    return summarise(trials, objective, hints=list(latest))


def with_sweep(report: Report, sweep: Sweep | None) -> Report:
    """Return the report of a sweep's parent, with the table of its trials as the first section."""
    if sweep is None:
        return report
    return replace(report, sweep=sweep.to_dict(), sections=[sweep_section(sweep), *report.sections])
