"""Decides who is told of what happens in torch. Importing this does not import torch."""

from __future__ import annotations

import os
import sys
from collections.abc import Callable
from threading import get_ident
from typing import TYPE_CHECKING, Any

from mlflow_doctor.core import switch
from mlflow_doctor.core.config import Config
from mlflow_doctor.core.errors import describe

if TYPE_CHECKING:
    from mlflow_doctor.collect.probe.recording.watch import Watch


class Audience:
    def __init__(self) -> None:
        self.watches: tuple[Watch, ...] = ()
        """The open runs, newest first. Replaced whole, so that hooks can read it without a lock."""
        self.standby: Watch | None = None
        """Stands in for a run on a rank that has none, to answer the rank that has."""
        self.may_stand_by = False
        self.woke_before_ranks = False
        """Whether the hooks were in place before the process group, and so have seen each of its steps."""
        self.missing: dict[str, str] = {}
        """What this release of torch does not let us observe, and why."""
        self.failure: str | None = None
        self.muted: frozenset[str] = frozenset()
        """The events that nobody wants just now."""
        self.shortcuts: dict[str, Callable[[Any], bool]] = {}
        """By event: what deals with it if it is routine, so that no run need be told of it yet."""
        self.has_one_thread = True
        """Whether one thread opened all the open runs. Otherwise no event may be muted."""
        self._installed = False
        self._last: Watch | None = None

    def __reduce__(self) -> str:
        """By name. dill copies torch's optimizer classes, and with them our wrappers and what those refer to."""
        return "AUDIENCE"

    def wake(self) -> None:
        """Install the hooks, if they are wanted. Never raises: this runs inside the user's imports."""
        try:
            self.may_stand_by = switch.is_enabled() and Config.load().probe
        except Exception:  # bad settings are reported when a run opens
            self.may_stand_by = False
        if self._installed or not (self.may_stand_by or self.watches):
            return
        self._installed, self.woke_before_ranks = True, not _has_process_group()
        try:
            from mlflow_doctor.collect.probe.attach import hooks

            hooks.install()
        except Exception as error:
            self.failure = f"the probe does not work with this torch: {describe(error)}"

    def open(self, watch: Watch) -> None:
        self._seat((watch, *(other for other in self.watches if other is not watch)))
        if not self._installed and sys.modules.get("torch") is not None:
            self.wake()

    def close(self, watch: Watch) -> None:
        self._seat(tuple(other for other in self.watches if other is not watch))
        if self._last is watch:
            self._last = None

    def _seat(self, watches: tuple[Watch, ...]) -> None:
        self.has_one_thread = len({watch.opener for watch in watches}) < 2
        for watch in () if self.has_one_thread else watches:
            watch.share_events()
        self.watches, self.muted, self.shortcuts = watches, frozenset(), {}

    def current(self) -> Watch | None:
        """The newest open run. Where threads each train in a run of their own, that of this thread."""
        watches = self.watches
        if watches and watches[0] is self._last and self.has_one_thread:
            return self._last
        thread = get_ident()
        found = next((watch for watch in watches if watch.opener == thread), watches[0] if watches else None)
        found = found or self._stand_by()
        if found is not self._last:
            if self._last is not None and self._last.opener == thread:
                self._last.tell("interrupt")  # it will miss what comes next
            self._last = found
        return found

    def _stand_by(self) -> Watch | None:
        if not (self.may_stand_by and _has_process_group()):
            return None
        if self.standby is None:
            from mlflow_doctor.collect.probe.recording.watch import Watch

            self.may_stand_by = False  # so that a failure here is not repeated on each step
            self.standby = Watch(Config.load(), lambda: None, on_standby=True)
            self.standby.start_tracing()
            self.may_stand_by = True
        return self.standby if switch.is_enabled() else None

    def forget(self) -> None:
        """A forked child, such as a DataLoader worker, is not the loop that its parent's runs are watching."""
        self._seat(())
        self.standby = self._last = None
        self.may_stand_by = self.may_stand_by and not _has_process_group()


def _has_process_group() -> bool:
    distributed = sys.modules.get("torch.distributed")
    return bool(distributed and distributed.is_available() and distributed.is_initialized())


AUDIENCE = Audience()
if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=AUDIENCE.forget)
