"""Reads the runs that are nested under a run, as the trials of a sweep."""

from __future__ import annotations

from dataclasses import replace
from itertools import islice
from typing import Any

from mlflow_doctor.analysis.compare.params import is_incidental
from mlflow_doctor.analysis.sweep import MOST_TRIALS, Objective, Sweep, Trial, is_pruned, summarise
from mlflow_doctor.core.report import Report
from mlflow_doctor.core.roles import recognise
from mlflow_doctor.core.secrets import params_without_secrets
from mlflow_doctor.render.sections import sweep_section
from mlflow_doctor.tracking import reading
from mlflow_doctor.tracking.connect import find_runs

PARENT = "mlflow.parentRunId"


def trial_of(run: Any, was_pruned: bool = False) -> Trial:
    state = (
        "pruned" if was_pruned or is_pruned(run.data.tags) else run.info.status.lower().replace("scheduled", "running")
    )
    direction = {"maximize": 1, "minimize": -1}.get(run.data.tags.get("direction", "").lower().rpartition(".")[2], 0)
    metrics = {name: value for name, value in run.data.metrics.items() if not name.startswith("system/")}
    params = params_without_secrets(run.data.params)
    params = {param: value for param, value in params.items() if not is_incidental(param, value)}
    return Trial(run.info.run_id, run.info.run_name or "", state, params, metrics, direction)


def sweep_under(client: Any, run: Any, objective: Objective | None = None) -> Sweep | None:
    """A run with a loss curve of its own is not searched, which would cost a scan one more query for each run."""
    latest = reading.latest_metrics(run)
    if any(step > 0 and recognise(name, {}).role in ("loss", "eval_loss") for name, (_, step, _) in latest.items()):
        return None
    nested = find_runs(client, [run.info.experiment_id], f"tags.`{PARENT}` = '{run.info.run_id}'")
    trials = [trial_of(each) for each in islice(nested, MOST_TRIALS + 1)]
    return summarise(trials, objective, list(latest)) if 0 < len(trials) <= MOST_TRIALS else None


def with_sweep(report: Report, sweep: Sweep | None) -> Report:
    if sweep is None:
        return report
    return replace(report, sweep=sweep.to_dict(), sections=[sweep_section(sweep), *report.sections])
