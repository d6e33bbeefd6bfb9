"""The short way through a step that is not sampled and is just like the one before it.

A hook runs after milliseconds of tensor work have emptied the processor's caches, and then each object or frame that it
touches costs a microsecond or more. So a `Coast` only checks, in one frame, that an event is routine, and puts it on a
list. The recorder counts the list in one go, at the first event that is not routine or when something is due.
"""

from __future__ import annotations

import sys
import time
from collections import deque
from collections.abc import Callable
from threading import get_ident
from typing import Any

from torch import Tensor, is_grad_enabled

from mlflow_doctor.collect.probe.attach.audience import AUDIENCE
from mlflow_doctor.collect.probe.attach.wrapping import out_of_sight
from mlflow_doctor.collect.probe.data.batches import Loader, is_in_loader
from mlflow_doctor.collect.probe.recording.observers import Observers
from mlflow_doctor.collect.probe.tensors import graph_task
from mlflow_doctor.collect.probe.updates.optimizers import Optimizer, innermost

IDLE_EVENTS = frozenset({"before_batch"})
"""These matter only in an interlude, which ends the coast."""
_MOST_UNCOUNTED = 1024

Events = frozenset[str]
Call = Loader | Optimizer | float | None
"""A batch of that loader, a step of that optimizer, or a backward from a loss of that size."""


class Coast:
    """Begins at the first backward of a step. Each shortcut returns whether it has dealt with its event."""

    __slots__ = (
        "_backwards", "_clocks", "_grad_changes_a_gap", "_highest_loss", "_loader", "_longest_step", "_modes", "_muted",
        "_muted_until_step", "_statistics", "_step_lengths", "_stepped", "_steps_left", "_thread", "grad_changes",
        "last_backward_at", "uncounted",
    )  # fmt: skip

    def __init__(
        self, seen: Observers, steps_left: dict[Optimizer, int], muted: Events, muted_until_step: Events
    ) -> None:
        self.uncounted: deque[Call] = deque()
        self.grad_changes = 0
        self.last_backward_at = 0.0
        self._thread = get_ident()
        self._steps_left, self._backwards = steps_left, 1
        self._stepped: Optimizer | None = None
        """The latest to step since the latest backward."""
        self._step_lengths = seen.calls.lengths
        self._longest_step = max(self._step_lengths)
        self._clocks = {known: clock for known in steps_left if (clock := seen.replicas.clock(known))}
        self._loader = seen.batches.feeding
        self._modes = [(model.root, root.training) for model in seen.cast.models if (root := model.root()) is not None]
        self._highest_loss = min(seen.signs.highest_usual_loss, sys.float_info.max)
        self._statistics = seen.interludes.statistics_pace()
        self._grad_changes_a_gap = seen.interludes.routine_changes
        self._muted, self._muted_until_step = muted | IDLE_EVENTS, muted_until_step | IDLE_EVENTS

    def shortcuts(self) -> dict[str, Callable[[Any], bool]]:
        return {
            "before_backward": self._before_backward,
            "after_step": self._after_step,
            "after_scaled_step": self._after_scaled_step,
            "after_batch": self._after_batch,
            **dict.fromkeys(("grad_mode", "grad_mode_left", "inference_entered", "inference_left"), self._grad_mode),
        }

    @out_of_sight
    def _before_backward(self, args: Any) -> bool:
        if not args or self._thread != get_ident():
            return False
        if self._backwards and (self._backwards >= self._longest_step or graph_task() >= 0):
            return False
        loss, size = args[0], None
        try:
            if type(loss) is Tensor and loss.is_cpu and not loss.ndim:
                size = loss.tolist()
                size = -size if size < 0 else size
                if not 0 < size <= self._highest_loss:
                    return False
            for root, training in self._modes:
                if root().training is not training:  # type: ignore[union-attr]
                    return False
        except Exception:  # a model is gone, or the loss has no value
            return False
        if self._statistics is not None and not self._statistics.keeps_pace():
            return False
        self.uncounted.append(size)
        self.last_backward_at, self.grad_changes, self._stepped = time.time(), 0, None
        self._backwards += 1
        AUDIENCE.muted = self._muted_until_step if self._backwards in self._step_lengths else self._muted
        return True

    @out_of_sight
    def _after_step(self, optimizer: Any) -> bool:
        for known in self._steps_left:
            if known.reference() is optimizer:
                break
        else:
            return False
        if known is not self._stepped:  # or else it is the outer call of `super().step()`
            if not self._steps_left[known]:
                return False
            if known in self._clocks:  # not put off, since ranks that counted apart would compare different steps
                self._clocks[known].steps += 1
            self.uncounted.append(known)
            self._steps_left[known] -= 1
            self._backwards, self._stepped = 0, known
            AUDIENCE.muted = self._muted
        return True

    @out_of_sight
    def _after_scaled_step(self, args: Any) -> bool:
        """Routine unless the scaler left the step out."""
        return self._stepped is not None and len(args) > 1 and self._stepped.reference() is innermost(args[1])

    @out_of_sight
    def _after_batch(self, args: Any) -> bool:
        loader, uncounted = self._loader, self.uncounted
        if loader is None or loader.iterator() is not args[0] or not is_grad_enabled():
            return False
        if len(uncounted) >= _MOST_UNCOUNTED:  # the loader is being read for something other than training
            return False
        uncounted.append(loader)
        return True

    @out_of_sight
    def _grad_mode(self, args: Any) -> bool:
        """As many changes as there have been between steps of late, with nothing run in them: an EMA update."""
        if self._thread != get_ident() or is_in_loader():
            return True
        if self.grad_changes >= self._grad_changes_a_gap:
            return False
        self.grad_changes += 1
        return True
