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
_MOST_GROUPS = 6
"""This many positions are shown."""
_MOST_RANKS = 4
"""This many ranks are named for each position."""
_DEBUGGERS = ("bdb.", "pdb.", "ipdb.", "pudb.", "pydevd", "_pydevd", "debugpy.")
_OTHER_PROGRAMS = (
    "socket.",
    "ssl.",
    "http.",
    "subprocess.",
    "asyncio.",
    "concurrent.futures.",
    "grpc.",
    "s3transfer.",
    "fsspec.",
    "huggingface_hub.",
    "mlflow.store.artifact.",
    "ray.",
    "vllm.",
    "zmq.",
    "torch._inductor.",
    "torch._dynamo.convert_",
)
"""A loop that waits in one of these, other than for a batch, waits for an upload, a server or a compiler."""


def latest(run: Run) -> Stall | None:
    """Return the stall that the loop is in, or that the run did not survive."""
    loop = run.evidence[LoopCounts]
    if run.evidence.why_missing(Stall.kind) or loop.steps < _FEWEST_STEPS:
        reading.skip(run, "too few optimizer steps were observed", Stall.kind, TimeBudget.kind)
    ending = run.evidence.get(Ending)
    has_exited = ending is not None and ending.how == "exited"
    if reading.ended_normally(run) or has_exited:
        return None
    return run.evidence.get(Stall)


def still_seconds(run: Run, stall: Stall) -> float:
    """Return for how long no rank has shown any sign of progress."""
    loop = run.evidence[LoopCounts]
    on_gpus = loop.world_size > 1 and "cuda" in loop.devices
    furthest_behind = min(count_of(group.position) for group in stall.groups)

    def seconds_of(group: StoppedRanks) -> float:
        if _is_excused(group.position):
            return 0.0
        # Waiting for NCCL keeps a core busy. A rank that is in a collective, or ahead of another, can only be waiting.
        is_ahead = are_comparable(stall) and count_of(group.position) > furthest_behind
        if on_gpus and (is_ahead or collective(group.position)):
            return group.seconds
        return group.idle_seconds

    return min(seconds_of(group) for group in stall.groups)


def is_hang(run: Run, stall: Stall, minutes: float) -> bool:
    """Return whether nothing has moved for `minutes`, and for far longer than any pause that the loop has made."""
    # A rank that never answered may be evaluating or saving while the others wait between two steps.
    may_be_at_work = stall.unknown_ranks and all(collective(group.position) for group in stall.groups)
    if stall.is_over or may_be_at_work:
        return False
    limit = max(MINUTE * minutes, _PAUSE_RATIO * stall.longest_pause)
    may_time_out = any(is_waiting(group.position) for group in stall.groups)
    if may_time_out and stall.timeout and stall.timeout > stall.longest_pause:
        limit = min(limit, _TIMEOUT_SHARE * stall.timeout)
    return 0 < limit <= still_seconds(run, stall)


def _is_excused(position: Position) -> bool:
    """Return whether the rank is paused in a debugger, or waits for another program."""
    # A script that an IDE runs has the debugger at the outer end of its stack, whether or not it is paused.
    innermost_own = max((depth for depth, frame in enumerate(position.stack) if frame.file), default=0)
    modules = [f"{frame.module}." for frame in position.stack[innermost_own:]]
    excuses: tuple[str, ...] = _DEBUGGERS
    if position.phase != phases.DATA:
        excuses += _OTHER_PROGRAMS
    return any(module.startswith(excuses) for module in modules)


def count_of(position: Position) -> tuple[int, int]:
    """Return how far a rank has come, in a form that sorts."""
    return position.steps, position.backwards


def are_comparable(stall: Stall) -> bool:
    """Return whether every rank is known to count the same thing."""
    counters = {group.position.counter for group in stall.groups}
    return len(counters) == 1 and "" not in counters


def collective(position: Position) -> str:
    """Return the function of `torch.distributed` that the rank is in, or nothing."""
    for frame in position.stack:
        if frame.module == "torch.distributed.distributed_c10d":
            return frame.function
    return ""


def is_waiting(position: Position) -> bool:
    """Return whether the rank may wait for others. On a GPU that shows at the first call after backward that syncs."""
    return bool(collective(position)) or position.backwards > 0


def named(ranks: Sequence[int]) -> str:
    noun = "ranks" if len(ranks) > 1 else "rank"
    return f"{noun} {listed([str(rank) for rank in ranks], _MOST_RANKS)}"


def where(group: StoppedRanks) -> str:
    """Return a clause such as "rank 0 is in backward of its 65th batch"."""
    if len(group.ranks) == 1:
        doing = _doing(group.position, are="is", their="its")
    else:
        doing = _doing(group.position, are="are", their="their")
    return f"{named(group.ranks)} {doing}"


def _doing(at: Position, are: str, their: str) -> str:
    steps = counted(at.steps, "step")
    if not at.stack:
        return f"stopped answering after {steps}"
    call = collective(at)
    if at.has_left_pass and at.phase != phases.BACKWARD:
        noun = "batch" if at.batches == 1 else "batches"
        left = f"left the loop after {at.batches or 0:,} {noun}"
        if call:
            return f"{left} and {are} in dist.{call}"
        return left
    if at.phase == phases.DATA and at.batches is not None:
        return f"{are} waiting for {their} {ordinal(at.batches + 1)} batch"
    if call:
        return f"{are} in dist.{call} after {steps}"
    if at.phase in (phases.BACKWARD, phases.OPTIMIZER):
        if at.batches:
            which = f"{ordinal(at.batches)} batch"
        else:
            which = f"{ordinal(at.steps + 1)} step"
        return f"{are} in {phases.PHASE_NAMES[at.phase]} of {their} {which}"
    return f"{are} at {own_line(at)} after {steps}"


def own_line(position: Position) -> str:
    """Return the innermost line of the user's code, or else the innermost of all."""
    own_frames = (frame for frame in reversed(position.stack) if frame.file)
    return str(next(own_frames, position.stack[-1]))


def stacks(stall: Stall) -> list[Evidence]:
    """Return the user's innermost line and the innermost of all, for each group. The page has the whole stacks."""
    found = []
    for group in stall.groups[:_MOST_GROUPS]:
        at = group.position
        lines = "no answer"
        if at.stack:
            lines = " > ".join(dict.fromkeys([own_line(at), str(at.stack[-1])]))
        who = f"{named(group.ranks)} on {listed(group.hosts)}"
        found.append(Evidence(who, f"after {counted(at.steps, 'step')}: {lines}"))
    return found
