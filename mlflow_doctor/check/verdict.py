"""Runs a check from start to end, and judges its evidence."""

from __future__ import annotations

import contextlib
import shlex
import tempfile
import time
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from mlflow_doctor.check.launch import run_command
from mlflow_doctor.check.workspace import Workspace
from mlflow_doctor.collect.machine.disks import Destinations
from mlflow_doctor.collect.machine.snapshot import take_snapshot
from mlflow_doctor.core.config import Config
from mlflow_doctor.core.dataset import Data
from mlflow_doctor.core.evidence.experiments import TrainingCost
from mlflow_doctor.core.evidence.measurement import decode
from mlflow_doctor.core.log import Log
from mlflow_doctor.core.report import Report
from mlflow_doctor.core.series import Series
from mlflow_doctor.engine.record import RunRecord
from mlflow_doctor.engine.ruleset import RuleSet
from mlflow_doctor.render.checklist import checklist_section, cost_section

_KINDS = {"machine", "data", "loop", "experiments"}


@dataclass(frozen=True)
class Plan:
    command: Sequence[str]
    steps: int | None = None
    timeout: float = 600.0
    budget: float = 30.0
    log: bool = False


def run_check(
    plan: Plan, config: Config, data: Data | None = None, show: Callable[[str], None] = lambda activity: None
) -> tuple[Report | None, str | None]:
    """The report, if training was seen, and what went wrong with the command, if anything."""
    rules = rules_for_check(config)
    with new_workspace(plan, config) as workspace:
        trouble = run_command(plan.command, workspace, plan.timeout, show)
        return judge_workspace(workspace, rules, data), trouble


def rules_for_check(config: Config) -> RuleSet:
    """A few steps make no curve to judge, but they may hold a NaN."""
    rules = RuleSet(config)
    rules.detectors = [
        each
        for each in rules.detectors
        if _KINDS.issuperset(each.needs) and (each.needs or "data" in each.uses or each.rule == "non-finite")
    ]
    return rules


@contextlib.contextmanager
def new_workspace(plan: Plan, config: Config) -> Iterator[Workspace]:
    machine = take_snapshot(Destinations(), asked=False)
    machine["settled"] = True
    with tempfile.TemporaryDirectory(prefix="mlflow-doctor-check-", ignore_cleanup_errors=True) as folder:
        workspace, settings = Workspace(folder), {"plugins": config.plugins, "trace": config.trace}
        workspace.write("plan", {**vars(plan), "machine": machine, "settings": settings, "began": time.time()})
        yield workspace


def judge_workspace(workspace: Workspace, rules: RuleSet, data: Data | None = None) -> Report | None:
    if not (result := workspace.read("result")):
        return None
    evidence = {**result["evidence"], **({"data": data} if data else {})}
    for outcome in workspace.lines("outcomes"):
        evidence["loop"]["unobserved"] |= outcome["unobserved"]
        for kind, measurement in outcome["measurements"]:
            evidence["loop"]["measurements"].setdefault(kind, []).append(measurement)
    record = RunRecord(rules, shlex.join(workspace.read("plan")["command"]))
    record.add_log(Log(_losses(result["losses"]), params=result["params"], evidence=evidence))
    report = record.judge(finished=True)
    cost = replace(decode(TrainingCost, evidence["experiments"]), held_back=workspace.lines("held-back"))
    experiments = [each.rule for each in rules.detectors if "experiments" in each.needs]
    sections = [checklist_section(report, experiments), cost_section(cost), *report.sections]
    return replace(report, sections=sections, unseen=())


def _losses(points: list[Any]) -> list[Series]:
    if not points:
        return []
    values, times = np.array([point for _, point in points], float).T
    return [Series("loss", np.array([step for step, _ in points]), values, times)]
