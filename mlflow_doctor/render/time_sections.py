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

_PLOTTED_SHARE, _MOST_PLOTS = 0.05, 4
_CLOCKS = {
    "cuda": "Times are those on the GPU.",
    "host": "Times are the host's, so a phase that waits for the device holds the device's earlier work too.",
}


def time_sections(report: Report) -> Iterator[Section]:
    if report.run is None or (loop := report.run.evidence.get(LoopCounts)) is None:
        return
    if (stall := report.run.evidence.get(Stall)) and {"hung", "ranks-out-of-step"}.intersection(report.flagged_rules):
        yield _stacks(stall)
    if (budget := report.run.evidence.get(TimeBudget)) and budget.whole.total:
        yield _budget(loop, budget)


def _budget(loop: LoopCounts, budget: TimeBudget) -> Section:
    whole = budget.whole
    step = duration(whole.total / whole.steps)
    shares = {phase: whole.seconds[phase] / whole.total for phase in PHASES if whole.seconds[phase]}
    facts = {"Timed": f"{counted(whole.steps, 'step')} in {duration(whole.total)}, {step} each"}
    if loop.batch_size:
        samples = loop.batch_size * loop.backwards * whole.steps / max(1, loop.steps)
        facts["Samples a second"] = f"about {number(samples / whole.total)}" + " on this rank" * (loop.world_size > 1)
    peaks = ((budget.peak_memory, "in this process"), (budget.peak_device_memory, "of tensors on the GPU"))
    if memory := [f"{size(peak)} {where}" for peak, where in peaks if peak]:
        facts["Peak memory"] = ", ".join(memory)
    steps = np.array([each.last_step for each in budget.stretches])
    largest = sorted(shares, key=shares.__getitem__, reverse=True)[:_MOST_PLOTS]
    plots = [
        Series(
            f"{PHASE_NAMES[phase]}, ms a step",
            steps,
            np.array([1e3 * each.per_step(phase) for each in budget.stretches]),
        )
        for phase in largest
        if shares[phase] >= _PLOTTED_SHARE and len(steps) > 1
    ]
    notes = [
        _CLOCKS.get(budget.clock, ""),
        "No DataLoader was seen, so forward includes the data." * (DATA not in shares),
    ]
    named = {PHASE_NAMES[phase]: share for phase, share in shares.items()}
    return Section("Where the time goes", " ".join(filter(None, notes)), facts, plots=plots, shares=named)


def _stacks(stall: Stall) -> Section:
    rows = [
        (
            listed([str(rank) for rank in group.ranks], 8) if not depth else "",
            "" if depth else group.position.steps,
            line,
        )
        for group in stall.groups
        for depth, line in enumerate([str(frame) for frame in group.position.stack[::-1]] or ["no answer"])
    ]
    return Section("Where each rank is stuck", table=[("Ranks", "Steps", "Python stack, innermost first"), *rows])
