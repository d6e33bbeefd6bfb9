"""The rule straggler."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass

from mlflow_doctor.core.diagnosis import Diagnosis, Evidence, Severity
from mlflow_doctor.core.evidence import time as phases
from mlflow_doctor.core.evidence.loop import LoopCounts
from mlflow_doctor.core.evidence.time import PHASE_NAMES, PHASES, RankPace, RankPaces, Stall
from mlflow_doctor.core.run import Run
from mlflow_doctor.core.text import duration
from mlflow_doctor.rules.loop import reading
from mlflow_doctor.rules.time.budget import TimeRule, part_of, trusted_budget

_SHARED_OUT = (phases.EVALUATION, phases.CHECKPOINT)
"""It is usual for one rank to do these for all."""
_ALONE = (phases.DATA, phases.LOGGING, *_SHARED_OUT)
_MAY_WAIT = (phases.FORWARD, phases.OPTIMIZER, phases.OTHER)
"""These may hold a collective, so a rank that is long in one may be the one that waits."""
_SAME_PACE = 0.25
"""Ranks that wait for each other take equally long for a step, to within this share."""


@dataclass
class Straggler(TimeRule):
    """One rank is slower than the others, and they all wait for it.

    Ranks meet in each backward, so a job runs at the pace of its slowest. That rank spends longer than the others in
    some phase of its own, such as reading data, while they spend the same time waiting. Ranks that do not keep pace
    with each other are quiet, and evaluating or saving on one rank alone is only info.

    A rank that is slow in backward alone cannot be told from those that wait for it.

    Bad:

        shard = sorted(samples, key=len)[rank * size : (rank + 1) * size]  # the last rank gets the longest

    Mended:

        shard = sorted(samples, key=len)[rank::world_size]
    """

    rule = "straggler"
    explains = ("gpu-idle",)

    share: float = 0.2
    """The share of the loop's time that must be lost."""

    def detect(self, run: Run) -> Iterator[Diagnosis]:
        paces = _paces(run)
        # Ranks share their times ever more rarely, so those cover only the earlier steps. The pace stands for all.
        steps = trusted_budget(run).whole.steps
        for phase in (*_ALONE, *_MAY_WAIT):
            slow = max(paces.slowest, key=lambda each: each.stretch.per_step(phase))
            spent = slow.stretch
            others = _others(paces, slow)
            excess = spent.per_step(phase) - others[phase]
            step = spent.total / spent.steps
            steps_in_all = max(steps, spent.steps)
            keeps_pace = abs(sum(others.values()) - step) <= min(_SAME_PACE * step, excess / 2)
            waits_in_backward = others[phases.BACKWARD] - spent.per_step(phases.BACKWARD) >= excess / 2
            is_cause = phase in _ALONE or paces.ranks > 2 or waits_in_backward
            if keeps_pace and is_cause and self.matters(excess * steps_in_all, step * steps_in_all):
                yield self._finding(paces, slow, phase, usual=others[phase], steps=steps_in_all)
                return

    def _finding(self, paces: RankPaces, slow: RankPace, phase: str, usual: float, steps: int) -> Diagnosis:
        spent = slow.stretch
        lost = (spent.per_step(phase) - usual) * steps
        total = spent.total / spent.steps * steps
        if paces.ranks == 2:
            others = "the other rank"
        else:
            others = f"the median of {paces.ranks:,} ranks"
        seen = f"on average {duration(spent.per_step(phase))} a step, against {duration(usual)} for {others}"
        seen += f", over {spent.steps:,} steps"
        if phase == phases.DATA:
            at_what = "at loading data"
        else:
            at_what = f"in {PHASE_NAMES[phase]}"
        severity = Severity.WARNING
        if phase in _SHARED_OUT:
            severity = Severity.INFO
        return self.diagnose(
            severity,
            f"The other ranks wait for rank {slow.rank} on {slow.host}, which is slow {at_what}",
            explanation=f"At the others' pace the job would save {part_of(lost, total)}.",
            confidence=0.85,
            evidence=[Evidence(f"rank {slow.rank}, {PHASE_NAMES[phase]}", seen)],
            suggestions=[_advice(phase, slow.host)],
            lost_seconds=lost,
        )


def _paces(run: Run) -> RankPaces:
    """Return the paces of the ranks, or skip the rule."""
    world_size = run.evidence[LoopCounts].world_size
    paces = run.evidence.get(RankPaces)
    if paces:
        return paces
    if world_size == 1:
        reading.skip(run, "there is one rank")
    reading.skip(run, "no other rank's steps were timed", Stall.kind)


def _others(paces: RankPaces, slow: RankPace) -> dict[str, float]:
    """Return the seconds that the ranks other than the slow one spend in each phase of a step."""
    if paces.ranks > 2:
        return paces.typical
    other = next(each for each in paces.slowest if each is not slow)
    return {phase: other.stretch.per_step(phase) for phase in PHASES}


def _advice(phase: str, host: str) -> str:
    by_phase = {
        phases.DATA: f"Look at the disk, the network and the free cores of {host}, and at this rank's shard.",
        phases.LOGGING: "Log in the background: call mlflow.config.enable_async_logging() before the loop.",
        phases.EVALUATION: "Split the evaluation between the ranks, or evaluate less often.",
        phases.CHECKPOINT: "Save less often, or in the background with torch.distributed.checkpoint.async_save.",
        phases.OTHER: "Look for work that only this rank does between steps.",
    }
    slow_device = f"Look for throttling or another job on {host}, and give each rank equally large batches."
    return by_phase.get(phase, slow_device)
