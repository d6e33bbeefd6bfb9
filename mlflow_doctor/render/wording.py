"""Sentences that the terminal and the pages share."""

from __future__ import annotations

from mlflow_doctor.core.comparison import Comparison
from mlflow_doctor.core.diagnosis import Diagnosis
from mlflow_doctor.core.report import Report
from mlflow_doctor.core.text import listed


def alarms_of(report: Report) -> list[Diagnosis]:
    """Return the causes that need attention, by themselves or for what they led to."""
    return [cause for cause in report.causes if any(each.is_alarm for each in (cause, *report.symptoms_of(cause)))]


def in_one_line(found: Diagnosis) -> str:
    """Return a finding as in "train.py:11: plateau at step 40: The loss has stopped falling"."""
    name = found.rule
    if found.step is not None:
        name += f" at step {found.step}"
    return ": ".join(filter(None, [found.location, name, found.problem]))


def remarks_on(report: Report) -> list[str]:
    """Return a line for each thing that is worth knowing and is no alarm, the weightiest first."""
    alarms = alarms_of(report)
    others = [cause for cause in report.causes if cause not in alarms]
    remarks = []
    for reason, rules in report.gaps.items():
        is_in_summary = not alarms and reason in report.summary
        if not is_in_summary:
            remarks.append(f"Not checked: {listed(rules)} ({reason})")
    remarks += [f"Accepted ({each.accepted}): {in_one_line(each)}" for each in report.accepted]
    remarks += [f"Info: {in_one_line(each)}" for each in others if not each.accepted]
    remarks += [f"Note: {note}" for note in notes_of(report)]
    return remarks


def notes_of(report: Report) -> list[str]:
    """Return the notes that no section shows already.

    A preflight's notes repeat the facts of its sections, for programs that read them.
    """
    facts = tuple(
        f"{label}: {fact.rstrip('…')}" for section in report.sections for label, fact in section.facts.items()
    )
    return [note for note in report.notes if not note.startswith(facts)]


def describe_parting(comparison: Comparison) -> str:
    """Return a sentence on where the curves of two runs part or end, or nothing if that explains nothing."""
    if comparison.parts_at_step is not None:
        return f"The curves part at step {comparison.parts_at_step}."
    if comparison.verdict == "same":
        return ""
    differing = [each for each in comparison.measures if each.has_curves and each.verdict == comparison.verdict]
    if not differing:
        return ""
    ours, theirs = (int(curve.steps[-1]) for curve in differing[0].curves)
    if ours == theirs:
        return ""
    return f"The curves do not part, but one ends at step {ours} and the other at {theirs}."
