"""The checklist of `mlflow-doctor check`, and what the run will cost."""

from __future__ import annotations

from collections.abc import Sequence

from mlflow_doctor.core.evidence.experiments import TrainingCost
from mlflow_doctor.core.evidence.loop import LoopCounts
from mlflow_doctor.core.report import Report
from mlflow_doctor.core.section import Section
from mlflow_doctor.core.text import counted, duration, size

_ASSUMED_STEPS = 1000
"""The cost of a run whose length is not known is given for this many steps."""


def checklist_section(report: Report, experiments: Sequence[str]) -> Section:
    """Return a row for each experiment and for each other rule that failed, and one for all the rest."""
    reasons = {skip.rule: skip.reason for skip in report.skipped}
    rows = [["result", "check", "why"]]
    for rule in dict.fromkeys([*experiments, *report.flagged_rules, *report.accepted_rules]):
        problem = next((found.problem for found in report.diagnoses if found.rule == rule), "")
        if rule in report.flagged_rules:
            result = "failed"
        elif rule in report.accepted_rules:
            result = "accepted"
        elif rule in reasons:
            result = "not applicable"
        elif problem:
            result = "noted"
        else:
            result = "passed"
        rows.append([result, rule, problem or reasons.get(rule, "")])
    others = len(set(report.passed) - set(experiments))
    if others:
        rows.append(["passed", counted(others, "other check"), "of the machine, the data and the loop"])
    return Section("Checklist", table=rows)


def check_in_brief(report: Report) -> list[str]:
    """Return the two lines that stand for the cost and the checklist."""
    assert report.run is not None
    cost = report.run.evidence[TrainingCost]
    facts = [counted(cost.steps, "step")]
    if cost.seconds_a_step is not None:
        pace = f"{duration(cost.seconds_a_step)} each"
        if cost.was_compiled:
            pace += " without compiling"
        facts.append(pace)
        if cost.planned_steps:
            facts.append(f"so about {duration(cost.planned_steps * cost.seconds_a_step)} for {cost.planned_steps:,}")
    memory = f"Peak memory {size(cost.peak_memory)} on the {cost.device}"
    hint = f"{counted(len(report.skipped), 'check')} did not apply, and --verbose says why."
    if report.run.evidence[LoopCounts].epochs == 0:
        hint = f"The first epoch did not end; --steps N goes further. {hint}"
    return [f"{', '.join(facts)}. {memory}.", hint]


def cost_section(cost: TrainingCost) -> Section:
    """Return the time and memory that the first steps took, and the time that the whole run should take."""
    facts = {"Steps taken": f"{cost.steps:,}"}
    if cost.seconds_a_step is not None:
        basis = "median"
        if cost.was_compiled:
            basis += ", not compiled"
        facts["Time a step"] = f"{duration(cost.seconds_a_step)} ({basis})"
        label = "Whole run" if cost.planned_steps else "At that pace"
        steps = cost.planned_steps or _ASSUMED_STEPS
        facts[label] = f"about {duration(steps * cost.seconds_a_step)} for {steps:,} steps, without evaluation"
    facts["Peak memory"] = f"{size(cost.peak_memory)} on the {cost.device}"
    return Section("The first steps", facts=facts)
