"""Looks at a loop once a second from a thread of its own, to see it while it is stuck.

It never waits for the recorder, and reads the stack only when the loop has stopped or spends long on its data.
"""

from __future__ import annotations

import atexit
import socket
import sys
import threading
import time
from collections import Counter
from collections.abc import Callable
from dataclasses import replace
from typing import Protocol

from mlflow_doctor.collect.loop.activity import Activity
from mlflow_doctor.collect.loop.frames import stack_of
from mlflow_doctor.collect.loop.statuses import RankStatuses, Status
from mlflow_doctor.collect.loop.timer import PhaseTimer
from mlflow_doctor.core.errors import describe
from mlflow_doctor.core.evidence.time import DATA, Frame, Position, RankPaces, Stall
from mlflow_doctor.core.threads import UnjoinableThread, start_thread

TICK = 1.0
"""Seconds between two looks. The other times here are counted in ticks."""
_STALL_TICKS, _STALL_STEPS = 3, 3
"""A loop has stopped once it has not moved for this many ticks, and for as long as this many steps take."""
_SHORTEST_GAP, _LONGEST_GAP, _GAP_SHARE = 2, 30, 1 / 4
"""The gap between two statuses is this share of the time that the run or the stall has lasted, within these limits."""
_DATA_TICKS, _MOST_PLACES = 3, 200
"""The stack is read this many times in all, once this long has been spent on waiting for data."""
_FEW_RANKS = 16
"""Of more ranks than this only the first and the last read all statuses, since every rank may have a run."""
_EXIT_SECONDS = 2.0
_SHELLS = ("IPython.", "ipykernel.", "marimo.")


class Watched(Protocol):
    step: int
    backwards: int
    on_standby: bool
    timer: PhaseTimer

    def request_check(self) -> None: ...

    def catch_up(self) -> None: ...

    def position(self) -> Position: ...


class Watchdog:
    def __init__(
        self, loop: Watched, statuses: RankStatuses, timeout: float | None, is_connected: Callable[[], bool]
    ) -> None:
        """`is_connected` says whether the process group of `statuses` still exists."""
        self.paces: RankPaces | None = None
        self.data_places: Counter[str] = Counter()
        self.failure: str | None = None
        self.trainer = threading.current_thread()
        self.stopped = threading.Event()
        self._loop, self._statuses, self._timeout, self._is_connected = loop, statuses, timeout, is_connected
        self._stall: tuple[tuple[int, int], Stall] | None = None
        self._in_store = threading.Lock()
        self._moved_at, self._stack = 0.0, list[Frame]()
        self._activity: Activity | None = None
        self._age = self._paused = self._still = 0.0
        """The seconds watched in all, since the loop moved, and since its stack changed or much was read or written."""
        self._shared_at = self._read_at = self._measured_at = self._computed_at = 0.0
        """Values of `_age`."""
        self._number = 0

    @property
    def stall(self) -> Stall | None:
        found = self._stall
        return found[1] if found and found[0] == (self._loop.step, self._loop.backwards) else None

    def start(self, each_tick: Callable[[], None]) -> None:
        def watch() -> None:
            atexit.register(self._leave_store)
            try:
                before = time.monotonic()
                while not self.stopped.wait(TICK) and self.trainer.is_alive():
                    now = time.monotonic()
                    # A longer gap means that the machine slept or the process was suspended.
                    self.look(min(now - before, 2 * TICK))
                    each_tick()
                    before = now
                if not self.trainer.is_alive():
                    self._withdraw()
            except Exception as error:
                self.failure = describe(error)
            finally:
                self.stopped.set()
                atexit.unregister(self._leave_store)

        start_thread(watch, "mlflow-doctor-watchdog", UnjoinableThread)

    def _leave_store(self) -> None:
        """A thread that is inside the store when Python exits aborts the process."""
        self.stopped.set()
        self._in_store.acquire(timeout=_EXIT_SECONDS)

    def look(self, elapsed: float) -> None:
        self._loop.catch_up()
        timer = self._loop.timer
        self._age += elapsed
        self._paused = self._paused + elapsed if timer.since == self._moved_at else 0.0
        self._moved_at = timer.since
        if timer.phase == DATA and timer.seconds[DATA] > _DATA_TICKS * TICK and self.data_places.total() < _MOST_PLACES:
            stack = stack_of(self.trainer.ident or 0)
            self.data_places = self.data_places + Counter(_place_in_loader(stack))
        step_seconds = sum(timer.seconds.values()) / max(1, timer.steps)
        is_stopped = self._paused >= max(_STALL_TICKS * TICK, _STALL_STEPS * step_seconds)
        stack = stack_of(self.trainer.ident or 0) if is_stopped else []
        stack = [] if _is_at_prompt(stack) else stack
        was_reported = bool(self._stack) and self._still > 0
        if stack and stack == self._stack:
            self._still += elapsed
        else:
            self._still = 0.0
            self._withdraw()
        is_new = bool(stack) and not self._stack
        if is_new:
            self._activity, self._measured_at, self._still = Activity(), self._age, self._paused
            self._computed_at = self._age
        self._stack = stack
        lasted = min(self._age, self._paused) if stack else self._age
        gap = min(max(_GAP_SHARE * lasted, _SHORTEST_GAP * TICK), _LONGEST_GAP * TICK)
        if is_new or (was_reported and not stack) or not self._number or self._age - self._shared_at >= gap:
            self._share()

    def _withdraw(self) -> None:
        if self._stall and not self._stall[1].is_over:
            self._stall = self._stall[0], replace(self._stall[1], is_over=True)
            self._loop.request_check()

    def _should_read(self) -> bool:
        """Reading takes longer with more ranks, so it is then done more rarely while the loop moves."""
        rank, ranks = self._statuses.rank, self._statuses.world_size
        is_reader = not self._loop.on_standby and (ranks <= _FEW_RANKS or rank in (0, ranks - 1))
        if is_reader and (self._stack or self._age - self._read_at >= TICK * ranks / _FEW_RANKS):
            self._read_at = self._age
            return True
        return False

    def _share(self) -> None:
        loop, statuses, activity = self._loop, self._statuses, self._activity if self._stack else None
        counts, timer = (loop.step, loop.backwards), loop.timer
        if activity and self._age > self._measured_at:
            activity.update(self._age - self._measured_at)
            self._measured_at = self._age
            if activity.is_transferring:
                self._still = 0.0
            if activity.is_computing:
                self._computed_at = self._age
        self._number, self._shared_at = self._number + 1, self._age
        position, idle = replace(loop.position(), stack=self._stack), min(self._still, self._age - self._computed_at)
        seconds = {phase: round(each, 4) for phase, each in timer.seconds.items()}
        status = Status(socket.gethostname(), self._number, position, timer.steps, seconds, self._still, idle)
        with self._in_store:
            if self.stopped.is_set() or not self._is_connected():
                self.stopped.set()
                return
            try:
                statuses.share(status, self._age, self._should_read())
            except Exception:
                if self._is_connected():
                    raise
        if self._read_at == self._age:
            self.paces = statuses.paces()
        if self._still and not loop.on_standby:
            groups, unknown = statuses.groups(self._age), statuses.world_size - len(statuses.latest)
            self._stall = counts, Stall(loop.step, round(timer.longest_pause, 3), groups, unknown, self._timeout)
            loop.request_check()
        else:
            self._withdraw()


def _is_at_prompt(stack: list[Frame]) -> bool:
    """In a notebook or at a prompt, only a stop inside torch can be told from waiting for the user."""
    is_interactive = hasattr(sys, "ps1") or any(frame.module.startswith(_SHELLS) for frame in stack)
    return is_interactive and not any(frame.module.startswith("torch.") for frame in stack)


def _place_in_loader(stack: list[Frame]) -> list[str]:
    """The innermost line of the user's that a DataLoader has called, or an empty string. Nothing outside a loader."""
    inside = next((at for at, frame in enumerate(stack) if frame.module.startswith("torch.utils.data.")), None)
    return [] if inside is None else [next((str(frame) for frame in stack[:inside:-1] if frame.file), "")]
