"""The probe's state in one process, and the choice of the run that is told of a call."""

from __future__ import annotations

import sys
import weakref
from collections import deque
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from threading import get_ident
from typing import TYPE_CHECKING, Protocol

from mlflow_doctor.core import switch

if TYPE_CHECKING:
    from torch import nn
    from torch.optim import Optimizer

    from mlflow_doctor.collect.loop.timer import PhaseTimer
    from mlflow_doctor.collect.torch.process_group import ProcessGroup

_MOST_LOADS = 16
_MOST_CREATIONS = 64
_MOST_EVAL_CALLS = 16
_TRAINING_CALLS = ("before_backward", "before_step")


class Listener(Protocol):
    """What hears torch's calls for one run."""

    def hear(self, call: str, args: tuple[object, ...], kwargs: Mapping[str, object], is_compiled: bool) -> None: ...


class Run(Protocol):
    """A run, as the probe knows it."""

    opener: int
    """The thread that opened it."""

    def listener(self) -> Listener | None:
        """Return what hears its calls, or None if nothing can."""

    def interrupt(self) -> None:
        """Prepare for the next calls going to another run."""


@dataclass(frozen=True)
class Load:
    """A call of `load_state_dict`."""

    target: weakref.ref[nn.Module | Optimizer]
    keys: list[str]
    missing: list[str]
    unexpected: list[str]
    location: str


class Probe:
    """Owns all that outlasts a run. The patches in torch and each run's collector are given it."""

    def __init__(self) -> None:
        self.runs: tuple[Run, ...] = ()
        """The open runs, newest first. It is replaced whole, so that the patches can read it without a lock."""
        self.make_standby: Callable[[], Run] | None = None
        """Makes what stands in for a run on a rank that has none, so that the rank which has one gets answers."""
        self.open_resumed: Callable[[], None] | None = None
        """Opens a run that was resumed and has not been written to yet. It is called when training has no run."""
        self.is_installed = False
        self.failure: str | None = None
        """Why torch could not be patched."""
        self.unobserved: dict[str, str] = {}
        """What this release of torch does not let us observe, and why."""
        self.woke_before_ranks = False
        """Whether the patches were in place before the process group, and so have seen each of its steps."""
        self.process_group: ProcessGroup | None = None
        self.loads: deque[Load] = deque(maxlen=_MOST_LOADS)
        """The latest loads that no run has been told of. A checkpoint is often loaded before the run opens."""
        self.creations: deque[tuple[weakref.ref[object], str]] = deque(maxlen=_MOST_CREATIONS)
        """The latest optimizers and DataLoaders, each with the user's line that created it."""
        self._eval_calls: list[tuple[weakref.ref[nn.Module], str]] = []
        """The latest modules that were taken out of training mode, newest first, each with the user's line."""
        self.timer: PhaseTimer | None = None
        """The timer of the loop that stepped last. It is told of MLflow's calls."""
        self.shortcuts: Mapping[str, Callable[..., bool]] = {}
        self.shortcut_thread = 0
        """While the loop is routine, that thread's calls go to these first. Each returns whether it took the call."""
        self.muted: frozenset[str] = frozenset()
        """The calls that are then not told at all."""
        self._standby: Run | None = None
        self._last_told: Run | None = None

    def creation_line(self, created: object) -> str:
        """Return the user's line that created an optimizer or a DataLoader, or an empty string."""
        for reference, line in self.creations.copy():  # Another thread may be adding to them.
            if reference() is created:
                return line
        return ""

    def note_eval_call(self, module: nn.Module, line: str) -> None:
        others = [(reference, where) for reference, where in self._eval_calls if reference() is not module]
        self._eval_calls = [(weakref.ref(module), line), *others][:_MOST_EVAL_CALLS]

    def eval_calls(self) -> list[tuple[nn.Module, str]]:
        """Return the modules that were put in eval mode, newest first, each with the user's line that last did so."""
        calls = [(reference(), line) for reference, line in self._eval_calls]
        return [(module, line) for module, line in calls if module is not None]

    def open(self, run: Run) -> None:
        self.runs = (run, *(other for other in self.runs if other is not run))
        self.close_shortcuts()

    def close(self, run: Run) -> None:
        self.runs = tuple(other for other in self.runs if other is not run)
        self.close_shortcuts()
        if self._last_told is run:
            self._last_told = None

    def open_shortcuts(self, thread: int, shortcuts: Mapping[str, Callable[..., bool]], muted: frozenset[str]) -> None:
        """Use these, unless several threads have runs. Muting would then hide the calls of the others too."""
        if len({run.opener for run in self.runs}) == 1:
            self.shortcut_thread = thread
            self.shortcuts = shortcuts
            self.muted = muted

    def close_shortcuts(self) -> None:
        self.shortcuts = {}
        self.muted = frozenset()

    def listener_for(self, call: str) -> Listener | None:
        """Return the listener of the run that owns a call that this thread is making, if there is one."""
        if not self.runs and self.open_resumed is not None and call in _TRAINING_CALLS:
            self.open_resumed()
        run = self._owner()
        if run is not self._last_told:
            if self._last_told is not None and self._last_told.opener == get_ident():
                self._last_told.interrupt()
            self._last_told = run
        if run is None:
            return None
        return run.listener()

    def forget_runs(self) -> None:
        """Close every run, in a forked child. A DataLoader's worker is not the loop that its parent's runs watch."""
        self.runs = ()
        self.close_shortcuts()
        self.timer = None
        self._standby = None
        self._last_told = None
        if has_process_group():
            self.make_standby = None

    def _owner(self) -> Run | None:
        """Return the newest open run. Where threads each train in a run of their own, return that of this thread."""
        runs = self.runs
        if not runs:
            return self._standby_run()
        if len(runs) > 1:
            for run in runs:
                if run.opener == get_ident():
                    return run
        return runs[0]

    def _standby_run(self) -> Run | None:
        make = self.make_standby
        if make is None or not has_process_group():
            return None
        if self._standby is None:
            self.make_standby = None  # A failure must not be repeated on each step.
            self._standby = make()
            self.make_standby = make
        if not switch.is_enabled():
            return None
        return self._standby


def has_process_group() -> bool:
    """Return whether torch.distributed has been initialised, without importing it."""
    distributed = sys.modules.get("torch.distributed")
    return distributed is not None and distributed.is_available() and distributed.is_initialized()
