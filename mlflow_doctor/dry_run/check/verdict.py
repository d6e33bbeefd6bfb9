"""Runs a check from start to end, and judges its evidence."""

from __future__ import annotations

import shlex
import statistics
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from mlflow_doctor.collect.machine.disks import Destinations
from mlflow_doctor.collect.machine.snapshot import take_snapshot
from mlflow_doctor.core.config import Config
from mlflow_doctor.core.detector import Detector, metrics_among, records_among
from mlflow_doctor.core.evidence.data import Data
from mlflow_doctor.core.evidence.experiments import TrainingCost
from mlflow_doctor.core.evidence.measurement import Measurement, Missing, encode
from mlflow_doctor.core.evidence.process import Ending
from mlflow_doctor.core.evidence.store import Encoded, EvidenceStore, Gathered
from mlflow_doctor.core.log import Log
from mlflow_doctor.core.report import Report
from mlflow_doctor.core.series import Series
from mlflow_doctor.dry_run.diff.breaking import try_resume
from mlflow_doctor.dry_run.launch import DryRun, Launch, dry_run
from mlflow_doctor.dry_run.trouble import ScriptFailed, Trouble
from mlflow_doctor.dry_run.workspace import Workspace
from mlflow_doctor.engine.builder import RunBuilder
from mlflow_doctor.engine.ruleset import RuleSet
from mlflow_doctor.render.checklist import checklist_section, cost_section
from mlflow_doctor.render.time_sections import TIME_BUDGET
from mlflow_doctor.rules.curves.non_finite import NonFinite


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
    rules = RuleSet(config)

    def check(run: DryRun) -> tuple[Report | None, Trouble | None]:
        workspace, trouble = run.watch("mlflow_doctor.dry_run.check.watcher", plan_for(effort, config))
        measured: list[Measurement] = []
        if data:
            measured.append(data)
        if trouble is None and effort.resume_arguments is not None:
            try:
                measured.append(try_resume(launch, effort.resume_arguments, effort.steps, show))
            except ScriptFailed as failure:
                trouble = failure.trouble
        return judge_workspace(workspace, shlex.join(launch.command), rules, measured), trouble

    return dry_run(launch, check, show)


def _suits_check(detector: Detector, evidence: EvidenceStore) -> bool:
    """Return whether a rule can judge a check. A few steps make no curve but the rate's, though they may hold a NaN."""
    if not detector.needs:
        return Data in records_among(detector.uses) or detector.rule == NonFinite.rule
    # The check ends the script itself, and says so apart from the report if the script crashed.
    gathered = {Data, *evidence.classes()} - {Ending}
    needs_only_the_rate = set(metrics_among(detector.needs)) <= {"lr"}
    return needs_only_the_rate and gathered.issuperset(records_among(detector.needs))


def plan_for(effort: Effort, config: Config) -> dict[str, Any]:
    """Return what the script's process needs to know."""
    machine = take_snapshot(Destinations(), asked=False)
    machine.settled = True
    settings = {"plugins": config.plugins, "trace": config.trace}
    return {"steps": effort.steps, "budget": effort.budget, "machine": encode(machine), "settings": settings}


def judge_workspace(
    workspace: Workspace, source: str, rules: RuleSet, measured: Sequence[Measurement] = ()
) -> Report | None:
    """Judge what the script's process left in the workspace, with what was `measured` outside it."""
    result = workspace.read("result")
    if not result:
        return None
    evidence = EvidenceStore.from_dict(result["evidence"])
    evidence.put("experiments", _measured_by_experiments(workspace))
    evidence.put("command", measured)
    rules = rules.narrowed(lambda each: _suits_check(each, evidence))
    builder = RunBuilder(rules, source)
    builder.add_log(Log(_losses(result["losses"]), params=result["params"]))
    builder.evidence = evidence
    report = builder.judge(finished=True)
    cost = evidence[TrainingCost]
    experiments = [each.rule for each in rules.detectors if TrainingCost in records_among(each.needs)]
    sections = [checklist_section(report, experiments), cost_section(cost)]
    # Our recording slows the first steps, so the shares of their time would mislead.
    sections += [each for each in report.sections if each.title != TIME_BUDGET]
    return replace(report, sections=sections, unseen=(), conclusion=_if_none_applied(report, experiments))


def _if_none_applied(report: Report, experiments: list[str]) -> str:
    """Return a headline that does not let a script pass for tested when it was only watched."""
    reasons = [skip.reason for skip in report.skipped if skip.rule in experiments]
    if not reasons or len(reasons) < len(experiments):
        return ""
    return f"The first steps show no problem, but no experiment applied: {statistics.mode(reasons)}"


def _measured_by_experiments(workspace: Workspace) -> Iterator[Gathered]:
    for outcome in workspace.lines("outcomes"):
        reason = outcome["unfinished"] or outcome["not_applicable"]
        if reason:
            is_unfinished = bool(outcome["unfinished"])
            yield from (Missing(kind, reason, may_hide_fault=is_unfinished) for kind in outcome["kinds"])
        yield from (Encoded(*each) for each in outcome["measurements"])


def _losses(points: list[Any]) -> list[Series]:
    if not points:
        return []
    values, times = np.array([point for _, point in points], float).T
    return [Series("loss", np.array([step for step, _ in points]), values, times)]
