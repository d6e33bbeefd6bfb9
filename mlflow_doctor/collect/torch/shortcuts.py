"""Keeps the calls that no observer wants from reaching the recorder.

Between two of our calls the model's arithmetic empties the processor's caches, so each line of ours that runs costs
about a microsecond. A call that nobody wants is therefore muted, or is only counted and timed here.
"""

from __future__ import annotations

from collections.abc import Callable
from threading import get_ident
from typing import Any

import torch
from torch import is_grad_enabled

from mlflow_doctor.collect.loop import events
from mlflow_doctor.collect.torch import late_reads
from mlflow_doctor.collect.torch.compat import has_modes, is_in_backward
from mlflow_doctor.collect.torch.loop import TorchLoop
from mlflow_doctor.collect.torch.router import ROUTER
from mlflow_doctor.core.evidence.time import BACKWARD, DATA, FORWARD, OPTIMIZER, OTHER

_GRAD_MODES = frozenset({"grad_mode", "grad_mode_left"})
_EVENTS_OF_CALLS = {
    "after_backward": events.BackwardFinished,
    "zero_grad": events.GradientsZeroed,
    "unscale": events.GradientsUnscaled,
    "clip_by_norm": events.GradientsClipped,
    "clip_by_value": events.GradientsClipped,
}
_ORDINARY_RISE = 5
"""A loss under this many times the last one that was delivered can wait to be delivered with the next."""


class Shortcuts:
    def __init__(self, loop: TorchLoop) -> None:
        self._loop, self._timer, self._wants = loop, loop.timer, loop.dispatcher.wants
        self._thread, self._is_in_step = 0, False
        wanted = loop.dispatcher.wants_when_unsampled
        self._muted = frozenset(call for call, event in _EVENTS_OF_CALLS.items() if not wanted(event))
        self._muted_in_update = self._muted | _GRAD_MODES  # Gradients go off and on a lot there.
        self._muted_before_step = self._muted_in_update | {"before_step"}
        self._muted_after_step = self._muted | {"scheduler_step"}
        self._timing: dict[str, Callable[[Any], bool]] = {
            "after_backward": self._time_backward,
            "before_step": self._time_step,
        }
        self._counting = {
            **self._timing,
            "before_batch": self._time_batch,
            "after_batch": self._count_batch,
            "before_backward": self._count_backward,
            "after_step": self._count_step,
        }

    def choose(self, call: str, is_in_step: bool, is_evaluating: bool) -> None:
        """Called after each call that the recorder has heard."""
        loop, self._thread, self._is_in_step = self._loop, get_ident(), is_in_step
        if loop.sampler.sampling or not ROUTER.has_one_thread:
            ROUTER.muted, ROUTER.shortcuts = frozenset(), {}
            return
        is_busy = is_in_step or loop.is_fetching or is_evaluating or loop.forward_tracer.is_wanted or loop.on_standby
        ROUTER.shortcuts = self._timing if is_busy else self._counting
        ROUTER.muted = self._muted_in_update if is_in_step or loop.is_fetching else self._muted_after(call)

    def _muted_after(self, call: str) -> frozenset[str]:
        loop, wants = self._loop, self._wants
        if loop.is_step_due():
            is_heard = wants(events.StepStarted) or wants(events.GradientsReady) or loop.forward_tracer.is_wanted
            return self._muted_in_update if is_heard else self._muted_before_step
        if call == "after_step" and not wants(events.SchedulerStepped):
            return self._muted_after_step
        is_late = not loop.is_stepped and loop.backwards_in_step > max(loop.step_lengths)
        return self._muted - {"zero_grad"} if is_late else self._muted

    # Each of these returns whether the call is dealt with.

    def _time_backward(self, details: Any) -> bool:
        is_muted = "after_backward" in ROUTER.muted
        if is_muted and not is_in_backward():
            self._timer.mark(BACKWARD, OPTIMIZER if self._is_in_step else OTHER)
        return is_muted

    def _time_step(self, details: Any) -> bool:
        if is_muted := "before_step" in ROUTER.muted:
            self._timer.begin(OPTIMIZER)
        return is_muted

    def _time_batch(self, details: Any) -> bool:
        if self._thread != get_ident() or self._wants(events.BatchRequested):
            return False
        self._timer.begin(DATA)
        self._loop.is_fetching, ROUTER.muted = True, self._muted_in_update
        return True

    def _count_batch(self, details: Any) -> bool:
        loop, (args, _, data, error) = self._loop, details
        source = loop.loaders.feeding
        if error is not None or source is None or source.iterator() is not args[0] or not source.taken:
            return False
        if self._thread != get_ident() or loop.ranks.due or self._wants(events.BatchFetched) or not is_grad_enabled():
            return False
        loop.loaders.note_batch(args[0], data, True)
        self._timer.mark(DATA, OTHER)
        loop.is_fetching, ROUTER.muted = False, self._muted_after("after_batch")
        return True

    def _count_backward(self, details: Any) -> bool:
        loop = self._loop
        loss: Any = details[0][0] if details[0] else None
        if self._thread != get_ident() or type(loss) is not torch.Tensor or has_modes():
            return False
        if self._timer.phase == BACKWARD:  # A reentrant checkpoint calls backward inside backward.
            return False
        is_overdue = not loop.is_stepped and loop.backwards_in_step >= loop.longest_step
        if is_overdue or loop.ranks.due or ROUTER.loads or self._wants(events.BackwardStarted):
            return False
        if loss.ndim or not late_reads.is_at_hand(loss):
            return False
        if not 0 < abs(value := loss.tolist()) < _ORDINARY_RISE * abs(loop.delivered_loss):
            return False
        for is_as_expected in loop.expectations:
            if not is_as_expected():
                return False
        self._timer.mark(FORWARD, BACKWARD)
        loop.count_backward()
        loop.ordinary_losses.append((value, loop.step, loop.loaders.in_use))
        loop.is_stepped = loop.was_zeroed = False
        ROUTER.muted = self._muted_after("before_backward")
        return True

    def _count_step(self, details: Any) -> bool:
        loop, known = self._loop, self._loop.optimizers.leader
        if known is None or known.reference() is not details[0] or self._thread != get_ident():
            return False
        if not loop.is_step_due() or self._wants(events.StepFinished):
            return False
        if loop.sampler.has_light_check(loop.step) or loop.sampler.is_due(loop.step + 1):
            return False
        self._timer.mark(OPTIMIZER, OTHER)
        loop.optimizers.leads(known)
        known.count_step(loop.step, loop.backwards)
        loop.end_step(known, leads=True)
        ROUTER.muted = self._muted_after("after_step")
        return True
