"""Reads runs as the trials of a sweep, and tells whose results can be trusted."""

from __future__ import annotations

import sys
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from itertools import islice
from typing import TYPE_CHECKING

from mlflow_doctor.analysis.compare.params import is_incidental
from mlflow_doctor.analysis.overview import Origin, Outcome
from mlflow_doctor.analysis.sweep import MOST_TRIALS, Objective, Sweep, Trial, guess_objective, is_pruned, summarise
from mlflow_doctor.core.diagnosis import Severity
from mlflow_doctor.core.report import Report
from mlflow_doctor.core.roles import recognise
from mlflow_doctor.core.secrets import params_without_secrets
from mlflow_doctor.render.sections import sweep_section
from mlflow_doctor.rules import machine, time, usage
from mlflow_doctor.tracking import reading, tags
from mlflow_doctor.tracking.connect import find_runs
from mlflow_doctor.tracking.dialects import run_url

if TYPE_CHECKING:
    from mlflow import MlflowClient
    from mlflow.entities import Run as MlflowRun

PARENT = "mlflow.parentRunId"
_DIRECTIONS = {"maximize": 1, "minimize": -1}
_FALSIFYING = frozenset(
    {
        "crashed",
        "evaluating-in-train-mode",
        "future-leak",
        "labels-all-ignored",
        "labels-misaligned",
        "loss-collapse",
        "loss-shape-mismatch",
        "non-finite",
        "padding-in-loss",
        "preprocessing-leak",
        "split-leakage",
        "target-leak",
        "target-mismatch",
        "training-on-validation",
    }
)
"""After a warning of one of these rules, a logged result does not measure the model."""
_ABOUT_THE_MACHINE = frozenset(each.rule for each in (*machine.RULES, *time.RULES, *usage.RULES))
"""Any other critical finding, a plugin's too, also puts a result in doubt."""


def outcome_of(client: MlflowClient, run: MlflowRun, report: Report, experiment: str) -> Outcome:
    """Return a judged run as the overview takes it. `experiment` is the name of its experiment."""
    origin = Origin(
        experiment_id=run.info.experiment_id,
        experiment=experiment,
        owner=run.data.tags.get("mlflow.user") or run.info.user_id or "",
        started_at=(run.info.start_time or 0) / 1000,
        parent=run.data.tags.get(PARENT),
        url=run_url(client, run),
    )
    return Outcome.of(report, trial_of(run, report), origin)


def trial_of(run: MlflowRun, report: Report | None = None) -> Trial:
    """Return a run as a trial, without its system metrics, its secrets and its incidental params.

    Without a report, its verdict is taken from its tags.
    """
    if is_pruned(run.data.tags) or (report and report.ending == "pruned"):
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
        doubt=_doubt(run, report),
    )


def _doubt(run: MlflowRun, report: Report | None) -> str:
    """Return the rule for which the result of a run cannot be trusted, or nothing."""
    critical: Sequence[str] = ()
    if report:
        flagged = report.flagged_rules
        critical = [each.rule for each in report.diagnoses if each.severity is Severity.CRITICAL and not each.accepted]
    else:
        flagged = tags.flagged_rules(run)
        if run.data.tags.get(tags.STATUS) == "critical":
            critical = flagged[:1]  # The tag has the worst first.
    doubts = [rule for rule in flagged if rule in _FALSIFYING]
    doubts += [rule for rule in critical if rule not in _ABOUT_THE_MACHINE]
    if _ends_without_a_loss(run.data.metrics):  # This holds of a run that nobody has judged, too.
        doubts.append("non-finite")
    return next(iter(doubts), "")


def _ends_without_a_loss(metrics: Mapping[str, float]) -> bool:
    # SQL stores keep infinity as the largest float.
    return any(_is_loss(name) for name, value in metrics.items() if not abs(value) < sys.float_info.max)


def _is_loss(name: str) -> bool:
    return recognise(name, {}).role in ("loss", "eval_loss")


def sweep_under(
    client: MlflowClient,
    run: MlflowRun,
    objective: Objective | None = None,
    judge: Callable[[MlflowRun], Report] | None = None,
) -> Sweep | None:
    """Return the sweep that a run is the parent of, or None.

    A run with a loss curve of its own is not searched, which would cost a scan one more query for each run.
    The tags of a trial may be missing or old, so `judge` is asked about the leading trials until one can be trusted.
    """
    latest = reading.latest_metrics(run)
    curves = (name for name, (_, step, _) in latest.items() if step > 0)
    if any(map(_is_loss, curves)):
        return None
    found = find_runs(client, [run.info.experiment_id], f"tags.`{PARENT}` = '{run.info.run_id}'")
    nested = {each.info.run_id: each for each in islice(found, MOST_TRIALS + 1)}
    if not nested or len(nested) > MOST_TRIALS:
        return None
    trials = {run_id: trial_of(each) for run_id, each in nested.items()}
    objective = objective or guess_objective(list(trials.values()), hints=list(latest))
    if judge and objective:
        claimants = [replace(each, doubt="") for each in trials.values() if objective.claimed_by(each) is not None]
        for leader in sorted(claimants, key=objective.sort_key):
            trial = trial_of(nested[leader.run_id], judge(nested[leader.run_id]))
            trials[trial.run_id] = trial
            if objective.of(trial) is not None:
                break
    return summarise(list(trials.values()), objective)


def with_sweep(report: Report, sweep: Sweep | None) -> Report:
    """Return the report of a sweep's parent, with the table of its trials as the first section."""
    if sweep is None:
        return report
    return replace(report, sweep=sweep.to_dict(), sections=[sweep_section(sweep), *report.sections])
