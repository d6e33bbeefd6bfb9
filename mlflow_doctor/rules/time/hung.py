"""The rule hung."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass

from mlflow_doctor.core.detector import Detector
from mlflow_doctor.core.diagnosis import Diagnosis, Severity
from mlflow_doctor.core.evidence.loop import LoopCounts
from mlflow_doctor.core.evidence.machine import Machine
from mlflow_doctor.core.evidence.time import DATA, INPUT, SLEEP, Position, Stall
from mlflow_doctor.core.run import Run
from mlflow_doctor.core.text import duration
from mlflow_doctor.rules.time import stalls


@dataclass
class Hung(Detector):
    """A job that was stepping has stopped, and nothing in it moves.

    A deadlocked job keeps its GPUs and says nothing. Each rank's step and Python stack are written to the run while
    it is still stuck, and the finding is withdrawn if the job goes on.

    The stop must also last three times the longest pause so far, with the same stack on every rank, idle processors
    and next to no reading or writing. Evaluation, generation, compilation, an upload, a debugger, a sleeping machine
    and an idle notebook are therefore quiet. Ranks that wait for each other are reported at three quarters of the
    process group's time-out, if that comes sooner.

    It is info if a single process is in the script's own `time.sleep` or `input()`, outside its data loading.
    Where those cannot be told from other waits, as on macOS, so is any wait at a line of the script's own.

    Idle means under 15% of a core and under 200 kB a second. So a hang that keeps a core busy passes for work, except
    in ranks that are in a collective or ahead of another, since NCCL spins. A hang in the first three steps is missed.
    So is one that holds the interpreter's lock, which `stalled` finds from outside. A `Doctor` has no thread for
    checks, and learns of a hang only if another thread calls `check`.

    Bad:

        sample = self.queue.get()  # its producer has died

    Mended:

        sample = self.queue.get(timeout=300)
    """

    rule = "hung"
    needs = ("loop",)
    explains = ("stalled",)

    minutes: float = 10.0
    """For how long nothing must have moved."""

    def detect(self, run: Run) -> Iterator[Diagnosis]:
        stall = stalls.latest(run)
        if stall is None or not stalls.is_hang(run, stall, self.minutes):
            return
        seconds = stalls.still_seconds(run, stall)
        severity = Severity.WARNING
        if _may_wait_on_purpose(run, stall):
            severity = Severity.INFO
        stuck = _first_stuck(stall)
        own_lines = [f"{frame.file}:{frame.line}" for frame in stuck.stack if frame.file]
        yield self.diagnose(
            severity,
            f"Training has been stuck for {duration(seconds)}",
            step=stall.step,
            explanation=f"No stack has changed since. The longest pause before was {duration(stall.longest_pause)}.",
            confidence=0.85,
            evidence=stalls.stacks(stall),
            suggestions=list(_advice(stuck)),
            location=next(reversed(own_lines), ""),
            subject=f"step {stall.step}",
            lost_seconds=seconds,
        )


def _may_wait_on_purpose(run: Run, stall: Stall) -> bool:
    """Return whether the script itself sleeps or asks for input, and no other rank depends on it."""
    position = stall.groups[0].position
    is_paused = SLEEP in position.stack or INPUT in position.stack
    is_at_own_line = bool(position.stack and position.stack[-1].file)
    if is_at_own_line and not _can_tell_pauses(run):
        is_paused = True
    return is_paused and position.phase != DATA and run.evidence[LoopCounts].world_size == 1


def _can_tell_pauses(run: Run) -> bool:
    """Return whether a sleep would have shown in the stack. That takes Linux, and Python 3.11 or later."""
    machine = run.evidence.get(Machine)
    return machine is None or (machine.system.startswith("Linux") and not machine.python.startswith("3.10."))


def _first_stuck(stall: Stall) -> Position:
    """Return where the first rank is that is not merely waiting for the others."""
    not_waiting = (group for group in stall.groups if not stalls.is_waiting(group.position))
    return next(not_waiting, stall.groups[0]).position


def _advice(stuck: Position) -> Iterator[str]:
    if stuck.stack:
        yield f"Find what {stalls.own_line(stuck)} waits for, and give that a time-out."
    if stuck.phase == DATA:
        yield "If the DataLoader has workers, rerun with num_workers=0 to see where they are stuck."
    yield "`py-spy dump --native --pid PID` shows the other threads and the native stack."
