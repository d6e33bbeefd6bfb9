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
        for epoch in range(epochs):
            train_one_epoch()

    Mended:

        loader = DataLoader(dataset, batch_size=32, sampler=DistributedSampler(dataset))
        for epoch in range(epochs):
            loader.sampler.set_epoch(epoch)
            train_one_epoch()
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
        if stall is None:
            return
        if not _has_timed_out(run, stall) and not stalls.is_hang(run, stall, self.minutes):
            return
        groups = _by_place(stall)
        some_rank_waits = any(stalls.is_waiting(group.position) for group in groups)
        if not some_rank_waits or not _are_apart(stall, groups):
            return
        yield self.diagnose(
            Severity.CRITICAL,
            _places(groups),
            step=stall.step,
            explanation="A collective completes only when every rank makes the same call.",
            confidence=0.9,
            evidence=stalls.stacks(stall),
            suggestions=[_advice(groups)],
            subject=f"step {stall.step}",
            lost_seconds=min(group.seconds for group in groups),
        )


def _has_timed_out(run: Run, stall: Stall) -> bool:
    """Return whether the failure of a collective ended the run in this stall, with every rank standing still.

    A rank that was still moving, such as one that evaluates for longer than the time-out, is not out of step.
    """
    ending = run.evidence.get(Ending)
    if not ending or ending.how != "crash":
        return False
    if not _COLLECTIVE_FAILED.search(f"{ending.exception} {ending.message}"):
        return False
    # The stack changes when the error is raised. A short stall that ended in that way may have been an earlier one.
    is_the_last = not stall.is_over or 2 * max(group.seconds for group in stall.groups) >= (stall.timeout or 0)
    return is_the_last and all(group.seconds for group in stall.groups)


def _are_apart(stall: Stall, groups: list[StoppedRanks]) -> bool:
    """Return whether the ranks are at different steps or in different collectives."""
    counts = {stalls.count_of(group.position) for group in groups}
    calls = {stalls.collective(group.position) for group in groups}
    at_different_steps = len(counts) > 1 and stalls.are_comparable(stall)
    return at_different_steps or len(calls) > 1


def _by_place(stall: Stall) -> list[StoppedRanks]:
    """Return the groups of ranks, those furthest behind first. Ranks that would be described alike are merged."""
    merged: dict[str, StoppedRanks] = {}
    for group in sorted(stall.groups, key=lambda each: stalls.count_of(each.position)):
        place = stalls.where(replace(group, ranks=[0]))
        same = merged.setdefault(place, replace(group, ranks=[]))
        same.ranks = sorted([*same.ranks, *group.ranks])
    return list(merged.values())


def _places(groups: list[StoppedRanks]) -> str:
    """Return one sentence on where the ranks are."""
    clauses = [stalls.where(group) for group in groups[:_MOST_PLACES]]
    if len(groups) > _MOST_PLACES:
        clauses.append("others are elsewhere")
    sentence = "; ".join(clauses)
    return sentence[0].upper() + sentence[1:]


def _advice(groups: list[StoppedRanks]) -> str:
    behind = groups[0]
    ahead = groups[-1]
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
