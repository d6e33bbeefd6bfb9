"""Sentences that the terminal and the pages share."""

from __future__ import annotations

from mlflow_doctor.analysis.overview import Group
from mlflow_doctor.core.comparison import Comparison
from mlflow_doctor.core.report import Report
from mlflow_doctor.core.text import listed

_MOST_PARAMS = 6


def notes_of(report: Report) -> list[str]:
    """A preflight's notes repeat the facts of its sections for programs that read them. Displays show each once."""
    facts = tuple(
        f"{label}: {fact.rstrip('…')}" for section in report.sections for label, fact in section.facts.items()
    )
    return [note for note in report.notes if not note.startswith(facts)]


def describe_parting(comparison: Comparison) -> str:
    if comparison.parts_at_step is not None:
        return f"The curves part at step {comparison.parts_at_step}."
    curves = [each for each in comparison.measures if each.has_curves]
    differing = [each for each in curves if each.verdict == comparison.verdict != "same"]
    ours, theirs = (int(each.steps[-1]) for each in differing[0].curves) if differing else (0, 0)
    return f"The curves do not part, but one ends at step {ours} and the other at {theirs}." * (ours != theirs)


def describe_ranking(group: Group) -> str:
    among = f"Under {group.parent.trial.name}" if group.parent else f"Of {len(group.sweep.trials):,} runs"
    params = [f"{name}={value}" for name, value in group.sweep.best_params.items()]
    return f"{among}, {group.sweep.result}" + f", with {listed(params, _MOST_PARAMS)}" * bool(params)
