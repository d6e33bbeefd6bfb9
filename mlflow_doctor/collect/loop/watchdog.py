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
from dataclasses import dataclass, field, replace
from typing import Protocol

from mlflow_doctor.collect.loop.activity import Activity
from mlflow_doctor.collect.loop.frames import stack_of
from mlflow_doctor.collect.loop.statuses import RankStatuses, Status
from mlflow_doctor.collect.loop.timer import PhaseTimer
from mlflow_doctor.core.errors import describe
from mlflow_doctor.core.evidence.time import DATA, Frame, Position, RankPaces, Stall
from mlflow_doctor.core.threads import UnjoinableThread, start_thread

TICK = 1.0
"""The seconds between two looks. Most other times here are counted in ticks."""
_STALL_TICKS = 3
_STALL_STEPS = 3
"""A loop has stopped once it has not moved for those ticks, and for as long as this many steps take."""
_SHORTEST_GAP_TICKS = 2
_LONGEST_GAP_TICKS = 30
_GAP_SHARE = 1 / 4
"""The gap between two statuses is this share of the time that the run or the stall has lasted, within those limits."""
_DATA_TICKS = 3
_MOST_PLACES = 200
"""Once those ticks have been spent on waiting for data, the stack is read this many times in all."""
_FEW_RANKS = 16
"""Of more ranks than this only the first and the last read all statuses, since every rank may have a run."""
_EXIT_SECONDS = 2.0
_SHELLS = ("IPython.", "ipykernel.", "marimo.")


class WatchedLoop(Protocol):
    """What the watchdog asks of a loop, from its own thread."""

    timer: PhaseTimer
    on_standby: bool

    def progress(self) -> tuple[int, int]:
        """Return the steps and the backward passes so far."""

    def position(self) -> Position: ...

    def request_check(self) -> None: ...


@dataclass
class _Stop:
    """What is known of a loop since it stopped. The times are ages of the watchdog."""

    stack: list[Frame]
    still_seconds: float
    """For how long the stack has stayed as it is, with little read or written."""
    measured_at: float
    computed_at: float
    """When a processor was last seen to be busy."""
    activity: Activity = field(default_factory=Activity)

    def measure_activity(self, now: float) -> None:
        if now <= self.measured_at:
            return
        self.activity.update(now - self.measured_at)
        self.measured_at = now
        if self.activity.is_transferring:
            self.still_seconds = 0.0
        if self.activity.is_computing:
            self.computed_at = now


class Watchdog:
    """Notices that the loop of the thread that made it has stopped, and shares this rank's status with the others."""

    def __init__(
        self,
        loop: WatchedLoop,
        statuses: RankStatuses,
        timeout: float | None = None,
        is_connected: Callable[[], bool] = lambda: True,
    ) -> None:
        """`timeout` is that of the process group of `statuses`, and `is_connected` says whether it still exists."""
        self.paces: RankPaces | None = None
        self.data_places: Counter[str] = Counter()
        """How often the loop was found at each of the user's lines while it waited for a batch."""
        self.failure: str | None = None
        self.stopped = threading.Event()
        self._loop = loop
        self._trainer = threading.current_thread()
        self._statuses = statuses
        self._timeout = timeout
        self._is_connected = is_connected
        self._in_store = threading.Lock()
        self._age = 0.0
        """The seconds watched in all."""
        self._paused = 0.0
        """The seconds watched since the loop last moved."""
        self._moved_at = 0.0
        self._stop: _Stop | None = None
        self._stall: Stall | None = None
        self._progress_at_stall = (0, 0)
        self._statuses_shared = 0
        self._shared_at = 0.0
        self._read_at = 0.0

    @property
    def stall(self) -> Stall | None:
        """The latest stall, unless the loop has made progress since."""
        if self._progress_at_stall != self._loop.progress():
            return None
        return self._stall

    def start(self, each_tick: Callable[[], None]) -> None:
        """Start the thread, which also calls `each_tick` after each look."""
        start_thread(lambda: self._watch(each_tick), "mlflow-doctor-watchdog", UnjoinableThread)

    def look(self, elapsed: float) -> None:
        """Look at the loop, `elapsed` seconds after the last time."""
        timer = self._loop.timer
        self._age += elapsed
        if timer.since == self._moved_at:
            self._paused += elapsed
        else:
            self._paused = 0.0
            self._moved_at = timer.since
        self._note_place_in_loader()
        has_news = self._follow_stop(elapsed)
        if has_news or self._is_status_due():
            self._share()

    def _watch(self, each_tick: Callable[[], None]) -> None:
        atexit.register(self._leave_store)
        try:
            before = time.monotonic()
            while not self.stopped.wait(TICK) and self._trainer.is_alive():
                now = time.monotonic()
                # A longer gap means that the machine slept or the process was suspended.
                self.look(min(now - before, 2 * TICK))
                each_tick()
                before = now
            if not self._trainer.is_alive():
                self._withdraw_stall()
        except Exception as error:
            self.failure = describe(error)
        finally:
            self.stopped.set()
            atexit.unregister(self._leave_store)

    def _leave_store(self) -> None:
        """Wait for the thread to be out of the store. One that is inside it when Python exits aborts the process."""
        self.stopped.set()
        self._in_store.acquire(timeout=_EXIT_SECONDS)

    def _trainers_stack(self) -> list[Frame]:
        return stack_of(self._trainer.ident or 0)

    def _note_place_in_loader(self) -> None:
        timer = self._loop.timer
        waits_much = timer.phase == DATA and timer.seconds[DATA] > _DATA_TICKS * TICK
        if waits_much and self.data_places.total() < _MOST_PLACES:
            place = _place_in_loader(self._trainers_stack())
            if place is not None:  # It is replaced whole, since other threads read it.
                self.data_places = self.data_places + Counter([place])

    def _stack_if_stopped(self) -> list[Frame]:
        timer = self._loop.timer
        step_seconds = sum(timer.seconds.values()) / max(1, timer.steps)
        if self._paused < max(_STALL_TICKS * TICK, _STALL_STEPS * step_seconds):
            return []
        stack = self._trainers_stack()
        if _is_at_prompt(stack):
            return []
        return stack

    def _follow_stop(self, elapsed: float) -> bool:
        """Note whether the loop stands still. Return whether it has just stopped, or just gone on."""
        stack = self._stack_if_stopped()
        stop = self._stop
        if stop is not None and stack == stop.stack:
            stop.still_seconds += elapsed
            return False

        self._withdraw_stall()
        if not stack:
            self._stop = None
            return stop is not None and stop.still_seconds > 0
        if stop is None:
            self._stop = _Stop(stack, still_seconds=self._paused, measured_at=self._age, computed_at=self._age)
            return True
        stop.stack = stack
        stop.still_seconds = 0.0
        return False

    def _is_status_due(self) -> bool:
        lasted = self._age
        if self._stop is not None:
            lasted = min(self._age, self._paused)
        gap = min(max(_GAP_SHARE * lasted, _SHORTEST_GAP_TICKS * TICK), _LONGEST_GAP_TICKS * TICK)
        return self._statuses_shared == 0 or self._age - self._shared_at >= gap

    def _is_reading_due(self) -> bool:
        """Return whether to read the other ranks' statuses. That takes longer with more ranks, and is then rarer."""
        ranks = self._statuses.world_size
        is_reader = ranks <= _FEW_RANKS or self._statuses.rank in (0, ranks - 1)
        if self._loop.on_standby or not is_reader:
            return False
        return self._stop is not None or self._age - self._read_at >= TICK * ranks / _FEW_RANKS

    def _share(self) -> None:
        progress = self._loop.progress()
        if self._stop is not None:
            self._stop.measure_activity(self._age)
        self._shared_at = self._age
        status = self._next_status()
        if not self._exchange(status, reads=self._is_reading_due()):
            return
        if status.still_seconds and not self._loop.on_standby:
            self._report_stall(progress)
        else:
            self._withdraw_stall()

    def _next_status(self) -> Status:
        timer = self._loop.timer
        self._statuses_shared += 1
        status = Status(
            host=socket.gethostname(),
            number=self._statuses_shared,
            position=self._loop.position(),
            timed_steps=timer.steps,
            seconds={phase: round(seconds, 4) for phase, seconds in timer.seconds.items()},
        )
        stop = self._stop
        if stop is not None:
            status.position.stack = stop.stack
            status.still_seconds = stop.still_seconds
            status.idle_seconds = min(stop.still_seconds, self._age - stop.computed_at)
        return status

    def _exchange(self, status: Status, reads: bool) -> bool:
        """Give the status to the store. Return False, and stop, if the process group is gone."""
        with self._in_store:
            if self.stopped.is_set() or not self._is_connected():
                self.stopped.set()
                return False
            try:
                self._statuses.share(status, self._age, reads)
            except Exception:
                if self._is_connected():
                    raise
        if reads:
            self._read_at = self._age
            self.paces = self._statuses.paces()
        return True

    def _report_stall(self, progress: tuple[int, int]) -> None:
        step, _ = progress
        self._stall = Stall(
            step=step,
            longest_pause=round(self._loop.timer.longest_pause, 3),
            groups=self._statuses.groups(self._age),
            unknown_ranks=self._statuses.world_size - len(self._statuses.latest),
            timeout=self._timeout,
        )
        self._progress_at_stall = progress
        self._loop.request_check()

    def _withdraw_stall(self) -> None:
        if self._stall is not None and not self._stall.is_over:
            self._stall = replace(self._stall, is_over=True)
            self._loop.request_check()


def _is_at_prompt(stack: list[Frame]) -> bool:
    """Return whether a notebook or a prompt may be waiting for its user. Only a stop inside torch rules that out."""
    is_interactive = hasattr(sys, "ps1") or any(frame.module.startswith(_SHELLS) for frame in stack)
    return is_interactive and not any(frame.module.startswith("torch.") for frame in stack)


def _place_in_loader(stack: list[Frame]) -> str | None:
    """Return the user's innermost line that a DataLoader has called, or an empty string. Outside a loader, None."""
    place = None
    for frame in stack:
        if place is None and frame.module.startswith("torch.utils.data."):
            place = ""
        elif place is not None and frame.file:
            place = str(frame)
    return place
