"""Decides which run is told of what happens in torch."""

from __future__ import annotations

import os
import sys
from collections import deque
from collections.abc import Callable, Mapping
from threading import get_ident
from typing import TYPE_CHECKING, Any, Protocol

from mlflow_doctor.core import switch

if TYPE_CHECKING:
    from mlflow_doctor.collect.loop.timer import PhaseTimer


class Receiver(Protocol):
    opener: int
    """The thread that opened the run."""

    def receive(self, call: str, details: tuple[Any, ...], inside_compiled: bool = False) -> None: ...


class Router:
    def __init__(self) -> None:
        self.receivers: tuple[Receiver, ...] = ()
        """The open runs, newest first. It is replaced whole, so that hooks can read it without a lock."""
        self.make_standby: Callable[[], Receiver] | None = None
        """Makes what stands in for a run on a rank that has none, so that the rank which has one gets answers."""
        self.open_resumed: Callable[[], None] | None = None
        """Called when training goes on with no run. It opens a run that was resumed and has not been written to yet."""
        self.muted: frozenset[str] = frozenset()
        """The calls that nobody wants to hear of just now."""
        self.readers: Mapping[str, Callable[..., Any]] = {}
        """Each returns what is needed to count a call later, or None if the call is not routine."""
        self.queue: deque[tuple[str, float, Any]] = deque()
        """The run's queue of routine calls, each with its time and what its reader returned."""
        self.queueing_thread = 0
        """Only this thread's calls are queued."""
        self.has_one_thread = True
        """Whether one thread opened all the open runs. Otherwise no call may be muted."""
        self.loads: deque[tuple[Any, ...]] = deque(maxlen=16)
        """The latest calls of `load_state_dict` that no run has been told of, each with a weak reference."""
        self.woke_before_ranks = False
        """Whether the hooks were in place before the process group, and so have seen each of its steps."""
        self.unobserved: dict[str, str] = {}
        """What this release of torch does not let us observe, and why."""
        self.timer: PhaseTimer | None = None
        """That of the loop which stepped last. It is told of MLflow's calls."""
        self.failure: str | None = None
        self._standby: Receiver | None = None
        self._last: Receiver | None = None

    def open(self, receiver: Receiver) -> None:
        self._set((receiver, *(other for other in self.receivers if other is not receiver)))

    def close(self, receiver: Receiver) -> None:
        self._set(tuple(other for other in self.receivers if other is not receiver))
        if self._last is receiver:
            self._last = None

    def _set(self, receivers: tuple[Receiver, ...]) -> None:
        self.has_one_thread = len({each.opener for each in receivers}) < 2
        self.receivers = receivers
        self.hear_all()

    def hear_all(self) -> None:
        """Mute and queue nothing, until a run's recorder next chooses to."""
        self.muted, self.queueing_thread, self.readers = frozenset(), 0, {}

    def current(self) -> Receiver | None:
        """The newest open run. Where threads each train in a run of their own, that of this thread."""
        receivers = self.receivers
        if receivers and receivers[0] is self._last and self.has_one_thread:
            return self._last
        thread = get_ident()
        found = next((each for each in receivers if each.opener == thread), receivers[0] if receivers else None)
        found = found or self._stand_by()
        if found is not self._last:
            if self._last is not None and self._last.opener == thread:
                self._last.receive("interrupt", ())  # It will miss what comes next.
            self._last = found
        return found

    def _stand_by(self) -> Receiver | None:
        if self.make_standby is None or not has_process_group():
            return None
        if self._standby is None:
            make, self.make_standby = self.make_standby, None  # A failure must not be repeated on each step.
            self._standby, self.make_standby = make(), make
        return self._standby if switch.is_enabled() else None

    def forget(self) -> None:
        """A forked child, such as a DataLoader worker, is not the loop that its parent's runs are watching."""
        self._set(())
        self._standby = self._last = self.timer = None
        if has_process_group():
            self.make_standby = None


def has_process_group() -> bool:
    distributed = sys.modules.get("torch.distributed")
    return bool(distributed and distributed.is_available() and distributed.is_initialized())


ROUTER = Router()
if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=ROUTER.forget)
