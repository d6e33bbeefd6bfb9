"""Runs a check from start to end, and judges its evidence."""

from __future__ import annotations

import shlex
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from mlflow_doctor.collect.machine.disks import Destinations
from mlflow_doctor.collect.machine.snapshot import take_snapshot
from mlflow_doctor.core.config import Config
from mlflow_doctor.core.dataset import Data
from mlflow_doctor.core.evidence.experiments import TrainingCost
from mlflow_doctor.core.evidence.measurement import decode, encode
from mlflow_doctor.core.log import Log
from mlflow_doctor.core.report import Report
from mlflow_doctor.core.series import Series
from mlflow_doctor.dry_run.diff.breaking import try_resume
from mlflow_doctor.dry_run.launch import DryRun, Launch, dry_run
from mlflow_doctor.dry_run.trouble import ScriptFailed, Trouble
from mlflow_doctor.dry_run.workspace import Workspace
from mlflow_doctor.engine.record import RunRecord
from mlflow_doctor.engine.ruleset import RuleSet
from mlflow_doctor.render.checklist import checklist_section, cost_section

_KINDS = {"machine", "data", "loop", "experiments"}


@dataclass(frozen=True)
class Effort:
    """How much of the script to check."""

    steps: int | None = None
    budget: float | None = None
    """The seconds that the experiments share."""
    resume_arguments: Sequence[str] | None = None
    """What is added to the command to resume it. With None, no resume is tried."""


def run_check(
    launch: Launch,
    effort: Effort,
    config: Config,
    data: Data | None = None,
    show: Callable[[str], None] = lambda activity: None,
) -> tuple[Report | None, Trouble | None]:
    """Return the report, if training was seen, and what went wrong with the command, if anything."""
    rules = rules_for_check(config)

    def check(run: DryRun) -> tuple[Report | None, Trouble | None]:
        workspace, trouble = run.watch("mlflow_doctor.dry_run.check.watcher", plan_for(effort, config))
        if trouble is None and effort.resume_arguments is not None:
            try:
                resume = try_resume(launch, effort.resume_arguments, effort.steps, show)
                workspace.add(
                    "outcomes",
                    {
                        "kinds": [],
                        "measurements": [[resume.kind, encode(resume)]],
                        "unfinished": None,
                        "not_applicable": None,
                    },
                )
            except ScriptFailed as failure:
                trouble = failure.trouble
        return judge_workspace(workspace, shlex.join(launch.command), rules, data), trouble

    return dry_run(launch, check, show)


def rules_for_check(config: Config) -> RuleSet:
    """A few steps make no curve to judge, but they may hold a NaN."""
    rules = RuleSet(config)
    rules.detectors = [
        each
        for each in rules.detectors
        if _KINDS.issuperset(each.needs) and (each.needs or "data" in each.uses or each.rule == "non-finite")
    ]
    return rules


def plan_for(effort: Effort, config: Config) -> dict[str, Any]:
    """Return what the script's process needs to know."""
    machine = take_snapshot(Destinations(), asked=False)
    machine["settled"] = True
    settings = {"plugins": config.plugins, "trace": config.trace}
    return {"steps": effort.steps, "budget": effort.budget, "machine": machine, "settings": settings}


def judge_workspace(workspace: Workspace, source: str, rules: RuleSet, data: Data | None = None) -> Report | None:
    result = workspace.read("result")
    if not result:
        return None
    evidence = result["evidence"]
    if data:
        evidence["data"] = data
    for outcome in workspace.lines("outcomes"):
        if reason := outcome["unfinished"] or outcome["not_applicable"]:
            evidence["loop"]["unobserved"] |= dict.fromkeys(outcome["kinds"], reason)
        for kind, measurement in outcome["measurements"]:
            evidence["loop"]["measurements"].setdefault(kind, []).append(measurement)
    record = RunRecord(rules, source)
    record.add_log(Log(_losses(result["losses"]), params=result["params"], evidence=evidence))
    report = record.judge(finished=True)
    cost = decode(TrainingCost, evidence["experiments"])
    experiments = [each.rule for each in rules.detectors if "experiments" in each.needs]
    sections = [checklist_section(report, experiments), cost_section(cost), *report.sections]
    return replace(report, sections=sections, unseen=())


def _losses(points: list[Any]) -> list[Series]:
    if not points:
        return []
    values, times = np.array([point for _, point in points], float).T
    return [Series("loss", np.array([step for step, _ in points]), values, times)]
