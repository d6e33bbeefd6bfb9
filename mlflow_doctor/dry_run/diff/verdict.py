"""Judges what a comparison found."""

from __future__ import annotations

from dataclasses import replace

from mlflow_doctor.core.config import Config
from mlflow_doctor.core.evidence.differences import RunComparison
from mlflow_doctor.core.report import Report
from mlflow_doctor.engine.record import RunRecord
from mlflow_doctor.engine.ruleset import RuleSet
from mlflow_doctor.testing import loop_evidence


def judge_comparison(found: RunComparison, source: str, config: Config) -> Report:
    rules = RuleSet(config)
    rules.detectors = [
        each
        for each in rules.detectors
        if each.rule
        in (("runs-differ", "run-not-repeatable") if isinstance(found, RunComparison) else ("resume-differs",))
    ]
    record = RunRecord(rules, source)
    record.evidence = {**loop_evidence(found), "experiments": {}}
    return replace(record.judge(finished=True), unseen=())
