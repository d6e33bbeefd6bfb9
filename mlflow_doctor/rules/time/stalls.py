"""Whether a stall is a hang, and where each rank is, for the two rules that judge stalls."""

from __future__ import annotations

from collections.abc import Sequence

from mlflow_doctor.core.diagnosis import Evidence
from mlflow_doctor.core.evidence import time as phases
from mlflow_doctor.core.evidence.loop import LoopCounts
from mlflow_doctor.core.evidence.process import Ending
from mlflow_doctor.core.evidence.time import Position, Stall, StoppedRanks, TimeBudget
from mlflow_doctor.core.run import Run
from mlflow_doctor.core.text import counted, listed, ordinal
from mlflow_doctor.rules.gauges import MINUTE
from mlflow_doctor.rules.loop import reading

_PAUSE_RATIO = 3
"""A hang lasts this many times the longest pause that the loop has come back from."""
_TIMEOUT_SHARE = 0.75
"""NCCL ends the process at a collective's time-out, so a hang must be written down before then."""
_FEWEST_STEPS = 3
"""Before this a job is still starting, and its pauses are not known."""
_MOST_GROUPS, _MOST_RANKS = 6, 4
"""This many positions are shown, and this many ranks of each."""
_DEBUGGERS = ("bdb.", "pdb.", "ipdb.", "pudb.", "pydevd", "_pydevd", "debugpy.")
_OTHER_PROGRAMS = (
    "socket.", "ssl.", "http.", "subprocess.", "asyncio.", "concurrent.futures.", "grpc.", "s3transfer.", "fsspec.",
    "huggingface_hub.", "mlflow.store.artifact.", "ray.", "vllm.", "zmq.", "torch._inductor.", "torch._dynamo.convert_",
)  # fmt: skip
"""A loop that waits in one of these, other than for a batch, waits for an upload, a server or a compiler."""


def latest(run: Run) -> Stall | None:
    """The stall that the loop is in, or that the run did not survive."""
    loop = run.evidence[LoopCounts]
    if run.evidence.why_missing(Stall.kind) or loop.steps < _FEWEST_STEPS:
        reading.skip(run, "too few optimizer steps were observed", Stall.kind, TimeBudget.kind)
    ending = run.evidence.get(Ending)
    has_exited = ending is not None and ending.how == "exited"
    return None if reading.ended_normally(run) or has_exited else run.evidence.get(Stall)


def still_seconds(run: Run, stall: Stall) -> float:
    """For how long no rank has shown any sign of progress."""
    loop, furthest_behind = run.evidence[LoopCounts], min(count_of(each.position) for each in stall.groups)
    on_gpus = loop.world_size > 1 and "cuda" in loop.devices

    def of(group: StoppedRanks) -> float:
        # Waiting for NCCL keeps a core busy. A rank that is in a collective, or ahead of another, can only be waiting.
        is_ahead = are_comparable(stall) and count_of(group.position) > furthest_behind
        spins = on_gpus and (is_ahead or collective(group.position))
        return 0.0 if _is_excused(group.position) else group.seconds if spins else group.idle_seconds

    return min(map(of, stall.groups))


def is_hang(run: Run, stall: Stall, minutes: float) -> bool:
    limit = max(MINUTE * minutes, _PAUSE_RATIO * stall.longest_pause)
    may_time_out = any(is_waiting(each.position) for each in stall.groups)
    if may_time_out and stall.timeout and stall.timeout > stall.longest_pause:
        limit = min(limit, _TIMEOUT_SHARE * stall.timeout)
    # A rank that never answered may be evaluating or saving while the others wait between two steps.
    may_be_at_work = stall.unknown_ranks and all(collective(each.position) for each in stall.groups)
    return not (stall.is_over or may_be_at_work) and still_seconds(run, stall) >= limit > 0


def _is_excused(position: Position) -> bool:
    # A script that an IDE runs has the debugger at the outer end of its stack, whether or not it is paused.
    innermost_own = max((at for at, frame in enumerate(position.stack) if frame.file), default=0)
    modules = [f"{frame.module}." for frame in position.stack[innermost_own:]]
    excuses = _DEBUGGERS if position.phase == phases.DATA else _DEBUGGERS + _OTHER_PROGRAMS
    return any(module.startswith(excuses) for module in modules)


def count_of(position: Position) -> tuple[int, int]:
    return position.steps, position.backwards


def are_comparable(stall: Stall) -> bool:
    counters = {each.position.counter for each in stall.groups}
    return len(counters) == 1 and "" not in counters


def collective(position: Position) -> str:
    """The function of `torch.distributed` that the rank is in, or nothing."""
    return next((each.function for each in position.stack if each.module == "torch.distributed.distributed_c10d"), "")


def is_waiting(position: Position) -> bool:
    """Whether this may be a wait for other ranks. On a GPU that shows at the first call after backward that syncs."""
    return bool(collective(position)) or position.backwards > 0


def named(ranks: Sequence[int]) -> str:
    return f"rank{'s' * (len(ranks) > 1)} {listed([str(rank) for rank in ranks], _MOST_RANKS)}"


def where(group: StoppedRanks) -> str:
    """As in "rank 0 is in backward of its 65th batch"."""
    at, is_one = group.position, len(group.ranks) == 1
    are, their = ("is", "its") if is_one else ("are", "their")
    inside = f"dist.{name}" if (name := collective(at)) else ""
    if not at.stack:
        doing = f"stopped answering after {counted(at.steps, 'step')}"
    elif at.has_left_pass and at.phase != phases.BACKWARD:
        doing = f"left the loop after {at.batches or 0:,} batch{'es' * (at.batches != 1)}"
        doing += f" and {are} in {inside}" * bool(inside)
    elif at.phase == phases.DATA and at.batches is not None:
        doing = f"{are} waiting for {their} {ordinal(at.batches + 1)} batch"
    elif at.phase in (phases.BACKWARD, phases.OPTIMIZER) and not inside:
        number = f"{ordinal(at.batches)} batch" if at.batches else f"{ordinal(at.steps + 1)} step"
        doing = f"{are} in {phases.PHASE_NAMES[at.phase]} of {their} {number}"
    else:
        doing = f"{are} {f'in {inside}' if inside else f'at {own_line(at)}'} after {counted(at.steps, 'step')}"
    return f"{named(group.ranks)} {doing}"


def own_line(position: Position) -> str:
    return str(next((frame for frame in position.stack[::-1] if frame.file), position.stack[-1]))


def stacks(stall: Stall) -> list[Evidence]:
    """The user's innermost line and the innermost of all. The report's page has the whole stacks."""
    found = []
    for group in stall.groups[:_MOST_GROUPS]:
        at = group.position
        lines = dict.fromkeys([own_line(at), str(at.stack[-1])] if at.stack else ["no answer"])
        who = f"{named(group.ranks)} on {listed(group.hosts)}"
        found.append(Evidence(who, f"after {counted(at.steps, 'step')}: {' > '.join(lines)}"))
    return found
