"""The rule ranks-out-of-step."""

from __future__ import annotations

import re
from collections.abc import Iterator
from dataclasses import dataclass, replace

from mlflow_doctor.core.detector import Detector
from mlflow_doctor.core.diagnosis import Diagnosis, Severity
from mlflow_doctor.core.errors import NotChecked
from mlflow_doctor.core.evidence.loop import LoopCounts
from mlflow_doctor.core.evidence.process import Ending
from mlflow_doctor.core.evidence.time import Stall, StoppedRanks
from mlflow_doctor.core.run import Run
from mlflow_doctor.rules.time import stalls

_COLLECTIVE_FAILED = re.compile(r"(?i)gloo|nccl|DistBackendError|DistNetworkError|DistStoreError|barrier")
_MOST_PLACES = 3
"""More would not fit on one line."""


@dataclass
class RanksOutOfStep(Detector):
    """Ranks are stuck at different places, so a collective can never complete.

    Every rank must make the same collective calls in the same order, and backward under DDP is one. A rank with fewer
    batches, a skipped step, or a call inside `if rank == 0` leaves the others waiting until the time-out.

    Fires when the job hangs, as `hung` defines that, or when a collective's failure ends it, and the ranks were
    at different steps or in different collectives. Every rank must import mlflow.

    Bad:

        loader = DataLoader(Subset(dataset, range(rank, len(dataset), world_size)), batch_size=32)

    Mended:

        loader = DataLoader(dataset, batch_size=32, sampler=DistributedSampler(dataset))
    """

    rule = "ranks-out-of-step"
    needs = ("loop",)
    explains = ("hung", "crashed", "stalled")

    minutes: float = 10.0
    """For how long nothing must have moved, if no time-out ends the job first."""

    def detect(self, run: Run) -> Iterator[Diagnosis]:
        if run.evidence[LoopCounts].world_size == 1:
            raise NotChecked("there is one rank")
        stall = stalls.latest(run)
        if stall is None or not (_has_timed_out(run, stall) or stalls.is_hang(run, stall, self.minutes)):
            return
        groups = _by_place(stall)
        counts = {stalls.count_of(each.position) for each in groups}
        calls = {stalls.collective(each.position) for each in groups}
        is_apart = (len(counts) > 1 and stalls.are_comparable(stall)) or len(calls) > 1
        if not is_apart or not any(stalls.is_waiting(each.position) for each in groups):
            return
        places = "; ".join(map(stalls.where, groups[:_MOST_PLACES])) + "; others are elsewhere" * bool(
            groups[_MOST_PLACES:]
        )
        yield self.diagnose(
            Severity.CRITICAL,
            places[0].upper() + places[1:],
            step=stall.step,
            explanation="A collective completes only when every rank makes the same call.",
            confidence=0.9,
            evidence=stalls.stacks(stall),
            suggestions=[_advice(groups)],
            subject=f"step {stall.step}",
            lost_seconds=min(each.seconds for each in groups),
        )


def _has_timed_out(run: Run, stall: Stall) -> bool:
    """A rank that was still moving, such as one that evaluates for longer than the time-out, is not out of step."""
    ending = run.evidence.get(Ending)
    has_failed = ending and ending.how == "crash" and _COLLECTIVE_FAILED.search(f"{ending.exception} {ending.message}")
    # The stack changes when the error is raised. A short stall that ended in that way may have been an earlier one.
    is_the_last = not stall.is_over or 2 * max(each.seconds for each in stall.groups) >= (stall.timeout or 0)
    return bool(has_failed) and is_the_last and all(each.seconds for each in stall.groups)


def _by_place(stall: Stall) -> list[StoppedRanks]:
    """Those furthest behind come first. Ranks that would be described alike are merged."""
    merged: dict[str, StoppedRanks] = {}
    for group in sorted(stall.groups, key=lambda each: stalls.count_of(each.position)):
        same = merged.setdefault(stalls.where(replace(group, ranks=[0])), replace(group, ranks=[]))
        same.ranks = sorted([*same.ranks, *group.ranks])
    return list(merged.values())


def _advice(groups: list[StoppedRanks]) -> str:
    behind, ahead = groups[0], groups[-1]
    if behind.position.has_left_pass and not ahead.position.has_left_pass:
        return (
            "Give every rank the same number of batches, as DistributedSampler does, or wrap the loop in "
            "`with model.join():`."
        )
    idle = next((each for each in groups if not stalls.is_waiting(each.position)), None)
    if idle is None:
        return "Make every rank run the same collectives and backward passes. Look for `if rank ==` and `continue`."
    if not idle.position.stack:
        return f"Read the output of {stalls.named(idle.ranks)}, which may have died."
    return f"Find what holds up {stalls.named(idle.ranks)} at {stalls.own_line(idle.position)}."
