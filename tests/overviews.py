"""Overviews of runs that are in no store."""

from mlflow_doctor.analysis.overview import Origin, Outcome, Overview
from mlflow_doctor.analysis.sweep import Trial
from mlflow_doctor.core.diagnosis import Diagnosis
from mlflow_doctor.core.report import Report


def critical(*rules):
    """A report with these rules, which is healthy if there are none."""
    return Report(diagnoses=[Diagnosis(rule, "critical", "It broke") for rule in rules], doomed_seconds=1800)


def outcome(name, report, params=(), metrics=(), state="finished", run_id=None, **origin):
    params = {key: str(value) for key, value in dict(params).items()}
    trial = Trial(run_id or name, name, state, params, dict(metrics))
    return Outcome.of(report, trial, Origin("1", **origin))


def summed(outcomes):
    overview = Overview()
    for each in outcomes:
        overview.add(each)
    return overview
