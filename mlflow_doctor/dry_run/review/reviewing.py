"""The steps of a review: run the script for its listing, try the proposed fixes, and judge the reply."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace

from mlflow_doctor.core.config import Config
from mlflow_doctor.core.diagnosis import Severity
from mlflow_doctor.core.evidence.review import Review
from mlflow_doctor.core.report import Report
from mlflow_doctor.core.text import counted
from mlflow_doctor.dry_run.check.verdict import Effort, run_check
from mlflow_doctor.dry_run.diff.sides import trace_in
from mlflow_doctor.dry_run.launch import Launch, dry_run
from mlflow_doctor.dry_run.review.fixes import FixTrials
from mlflow_doctor.dry_run.review.patches import Patch
from mlflow_doctor.dry_run.trace.plan import TracePlan
from mlflow_doctor.dry_run.trace.reading import Trace
from mlflow_doctor.dry_run.trouble import Trouble
from mlflow_doctor.engine.judge import judge_measurements
from mlflow_doctor.engine.ruleset import RuleSet

_LISTED_STEPS = 3
_BRIEF_CHECK = Effort(steps=12, budget=5.0)


@dataclass
class Observation:
    """What a listing is made from."""

    trace: Trace
    checked: Report | None
    trouble: Trouble | None


def observe(launch: Launch, config: Config, show: Callable[[str], None]) -> Observation:
    """Trace the script's lines and, if it trains with torch, check it briefly as well."""
    plan = TracePlan(_LISTED_STEPS, detailed_steps=[], is_for_listing=True)
    trace, trouble = dry_run(launch, lambda run: trace_in(run, plan), show)
    if trouble is None and not trace.executions:
        trouble = Trouble("The command ran no Python of your own. What is installed as a package counts as a library.")
    if trouble is not None:
        trace.has_ended = False
    checked = None
    if trouble is None and trace.updates:
        checked = check_briefly(launch, config, show)
    return Observation(trace, checked, trouble)


def check_briefly(launch: Launch, config: Config, show: Callable[[str], None]) -> Report | None:
    report, _ = run_check(launch, _BRIEF_CHECK, config, show=lambda activity: show(f"checking, {activity}"))
    return report


def try_patches(
    review: Review,
    patches: Mapping[str, Patch],
    launch: Launch,
    seen: Observation,
    config: Config,
    show: Callable[[str], None],
) -> None:
    """Give each suspicion the outcome of its fix."""
    trials = FixTrials(launch, seen.trace, seen.checked, lambda fixed: check_briefly(fixed, config, show), show)
    for suspicion in review.suspicions:
        suspicion.trial = trials.try_patch(patches.get(suspicion.place))


def judge_review(review: Review, checked: Report | None, command: str, config: Config) -> Report:
    """Return the reviewer's findings beside those of our rules, so that its silence never hides one of theirs."""
    report = judge_measurements([review], RuleSet(config), command)
    diagnoses = list(report.diagnoses)
    if checked is not None and any(each.severity > Severity.INFO for each in checked.diagnoses):
        diagnoses += [each for each in checked.diagnoses if each.severity > Severity.INFO]
        report = replace(report, run=checked.run)  # The page draws the curves of those findings from it.
    diagnoses.sort(key=lambda each: (bool(each.accepted), each.explained_by is not None, -each.severity.rank))

    notes = []
    if review.dropped:
        notes.append(f"Dropped {counted(review.dropped, 'finding')} that quoted no line of the listing.")
    conclusion = f"{review.reviewer} read {counted(review.listed_lines, 'line')}, and named no likely mistake"
    return replace(report, diagnoses=diagnoses, notes=notes, conclusion=conclusion)
