"""The checklist of `mlflow-doctor check`, and what the run will cost."""

from __future__ import annotations

from collections.abc import Sequence

from mlflow_doctor.core.evidence.experiments import TrainingCost
from mlflow_doctor.core.report import Report
from mlflow_doctor.core.section import Section
from mlflow_doctor.core.text import counted, duration, size


def checklist_section(report: Report, experiments: Sequence[str]) -> Section:
    """A row for each experiment and for each other rule that failed, and one for all the rest."""
    reasons = {skip.rule: skip.reason for skip in report.skipped}
    rows = []
    for rule in dict.fromkeys([*experiments, *report.flagged_rules]):
        found = next((each.problem for each in report.diagnoses if each.rule == rule), "")
        result = "failed" if rule in report.flagged_rules else "not applicable" if rule in reasons else "passed"
        rows.append([result, rule, found or reasons.get(rule, "")])
    if others := len(set(report.passed) - set(experiments)):
        rows.append(["passed", counted(others, "other check"), "of the machine, the data and the loop"])
    return Section("Checklist", table=[["result", "check", "why"], *rows])


def cost_section(cost: TrainingCost) -> Section:
    facts = {"Steps taken": f"{cost.steps:,}"}
    if cost.seconds_a_step is not None:
        facts["Time a step"] = f"{duration(cost.seconds_a_step)} (median{', not compiled' * cost.was_compiled})"
        steps = cost.planned_steps or 1000
        label = "Whole run" if cost.planned_steps else "Whole run, of unknown length"
        facts[label] = f"about {duration(steps * cost.seconds_a_step)} for {steps:,} steps, without evaluation"
    facts["Peak memory"] = f"{size(cost.peak_memory)} on the {cost.device}"
    return Section("The first steps", facts=facts)
