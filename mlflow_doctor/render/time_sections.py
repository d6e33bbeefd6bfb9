"""The sections of a report that show where the loop's time went, and where it is stuck."""

from __future__ import annotations

from collections.abc import Iterator

import numpy as np

from mlflow_doctor.core.evidence.loop import LoopCounts
from mlflow_doctor.core.evidence.time import DATA, PHASE_NAMES, PHASES, Stall, TimeBudget
from mlflow_doctor.core.report import Report
from mlflow_doctor.core.section import Section
from mlflow_doctor.core.series import Series
from mlflow_doctor.core.text import counted, duration, listed, number, size

TIME_BUDGET = "Where the time goes"
STACKS = "Where each rank is stuck"

_PLOTTED_SHARE = 0.05
_MOST_PLOTS = 4
_MOST_RANKS = 8
_STUCK_RULES = {"hung", "ranks-out-of-step"}
_CLOCKS = {
    "cuda": "Times are those on the GPU.",
    "host": "Times are the host's, so a phase that waits for the device holds the device's earlier work too.",
}


def time_sections(report: Report) -> Iterator[Section]:
    """Yield the stacks of a loop that is stuck, and the time budget of one that was timed."""
    if report.run is None:
        return
    loop = report.run.evidence.get(LoopCounts)
    if loop is None:
        return
    stall = report.run.evidence.get(Stall)
    if stall and _STUCK_RULES.intersection(report.flagged_rules):
        yield _stacks(stall)
    budget = report.run.evidence.get(TimeBudget)
    if budget and budget.whole.total:
        yield _budget(loop, budget)


def _budget(loop: LoopCounts, budget: TimeBudget) -> Section:
    whole = budget.whole
    shares = {phase: whole.seconds[phase] / whole.total for phase in PHASES if whole.seconds[phase]}
    notes = []
    if budget.clock in _CLOCKS:
        notes.append(_CLOCKS[budget.clock])
    if DATA not in shares:
        notes.append("No DataLoader was seen, so forward includes the data.")
    return Section(
        TIME_BUDGET,
        text=" ".join(notes),
        facts=_budget_facts(loop, budget),
        plots=_phase_plots(budget, shares),
        shares={PHASE_NAMES[phase]: share for phase, share in shares.items()},
    )


def _budget_facts(loop: LoopCounts, budget: TimeBudget) -> dict[str, str]:
    whole = budget.whole
    step = duration(whole.total / whole.steps)
    facts = {"Timed": f"{counted(whole.steps, 'step')} in {duration(whole.total)}, {step} each"}
    if whole.samples:
        rate = number(whole.samples / whole.total)
        if loop.world_size > 1:
            rate += " on this rank"
        facts["Samples a second"] = f"{rate}, from {counted(whole.samples, 'sample')} trained on in that time"
    peaks = []
    if budget.peak_memory:
        peaks.append(f"{size(budget.peak_memory)} in this process")
    if budget.peak_device_memory:
        peaks.append(f"{size(budget.peak_device_memory)} of tensors on the GPU")
    if peaks:
        facts["Peak memory"] = ", ".join(peaks)
    return facts


def _phase_plots(budget: TimeBudget, shares: dict[str, float]) -> list[Series]:
    """Return how the time of each of the largest phases changed over the run."""
    if len(budget.stretches) <= 1:
        return []
    steps = np.array([stretch.last_step for stretch in budget.stretches])
    largest = sorted(shares, key=shares.__getitem__, reverse=True)[:_MOST_PLOTS]
    plots = []
    for phase in largest:
        if shares[phase] >= _PLOTTED_SHARE:
            milliseconds = np.array([1e3 * stretch.per_step(phase) for stretch in budget.stretches])
            plots.append(Series(f"{PHASE_NAMES[phase]}, ms a step on average", steps, milliseconds))
    return plots


def _stacks(stall: Stall) -> Section:
    rows: list[tuple[object, ...]] = [("Ranks", "Steps", "Python stack, innermost first")]
    for group in stall.groups:
        ranks = listed([str(rank) for rank in group.ranks], _MOST_RANKS)
        frames = [str(frame) for frame in reversed(group.position.stack)] or ["no answer"]
        rows.append((ranks, group.position.steps, frames[0]))
        for frame_text in frames[1:]:
            rows.append(("", "", frame_text))
    return Section(STACKS, table=rows)
