"""Keeps the calls that no observer wants from reaching the recorder.

Between two of our calls the model's arithmetic empties the processor's caches, so each function of ours that runs costs
a few microseconds. A call that nobody wants is therefore muted, or is only counted and timed here.
"""

from __future__ import annotations

from collections.abc import Callable
from threading import get_ident
from typing import Any

from torch import Tensor, is_grad_enabled

from mlflow_doctor.collect.loop import events
from mlflow_doctor.collect.loop.events import BackwardStarted, BatchFetched, BatchRequested, StepFinished
from mlflow_doctor.collect.torch import late_reads
from mlflow_doctor.collect.torch.compat import count_function_modes, is_in_backward
from mlflow_doctor.collect.torch.loop import TorchLoop
from mlflow_doctor.collect.torch.optimizers import OptimizerRecord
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


class FastPath:
    def __init__(self, loop: TorchLoop) -> None:
        self._loop, self._timer, self._wanted = loop, loop.timer, loop.dispatcher.frequent
        self._thread = self._longest_step = self._unchecked_until = 0
        self._is_in_step = self._is_in_backward = False
        self._largest_loss = 0.0
        self._leader: OptimizerRecord | None = None
        self._muted = frozenset(call for call, event in _EVENTS_OF_CALLS.items() if event not in self._wanted)
        self._muted_in_update = self._muted | _GRAD_MODES  # Gradients go off and on a lot there.
        self._muted_with_step = self._muted_in_update | {"before_step"}
        self._muted_with_scheduler = self._muted | {"scheduler_step"}
        self._muted_before_step = self._muted_after_step = self._muted_before_fetch = self._muted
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
        """Called after each call that the recorder has heard. It decides all that only such a call can change."""
        loop, wanted = self._loop, self._wanted
        if loop.sampler.sampling or not ROUTER.has_one_thread:
            is_update = ROUTER.has_one_thread and (is_in_step or loop.is_step_due())
            ROUTER.muted, ROUTER.fast_path = _GRAD_MODES if is_update else frozenset(), {}
            return
        self._thread, self._is_in_step, self._is_in_backward = get_ident(), is_in_step, False
        self._longest_step, self._unchecked_until = max(loop.step_lengths), 0
        self._largest_loss = _ORDINARY_RISE * abs(loop.delivered_loss)
        self._leader = loop.optimizers.sole_leader() if ROUTER.timer is self._timer else None
        is_traced = loop.forward_tracer.is_wanted
        is_step_heard = is_traced or events.StepStarted in wanted or events.GradientsReady in wanted
        self._muted_before_step = self._muted_in_update if is_step_heard else self._muted_with_step
        self._muted_after_step = self._muted if events.SchedulerStepped in wanted else self._muted_with_scheduler
        is_busy = is_in_step or loop.is_fetching or is_evaluating or is_traced or loop.on_standby or loop.ranks.due
        ROUTER.fast_path = self._timing if is_busy else self._counting
        if is_in_step or loop.is_fetching:
            ROUTER.muted = self._muted_in_update
        elif loop.is_step_due():
            ROUTER.muted = self._muted_before_step
        elif not loop.is_stepped and loop.backwards_in_step > self._longest_step:
            ROUTER.muted = self._muted - {"zero_grad"}
        else:
            ROUTER.muted = self._muted_after_step if call == "after_step" else self._muted

    # Each of these returns whether the call is dealt with.

    def _time_backward(self, details: Any) -> bool:
        is_muted = "after_backward" in ROUTER.muted
        if is_muted and (self._is_in_backward or not is_in_backward()):
            self._timer.mark(BACKWARD, OPTIMIZER if self._is_in_step else OTHER)
        self._is_in_backward = False
        return is_muted

    def _time_step(self, details: Any) -> bool:
        if is_muted := "before_step" in ROUTER.muted:
            self._timer.mark(self._timer.phase, OPTIMIZER)
        return is_muted

    def _time_batch(self, details: Any) -> bool:
        if self._thread != get_ident() or BatchRequested in self._wanted:
            return False
        self._timer.mark(self._timer.phase, DATA)
        self._loop.is_fetching, self._muted_before_fetch, ROUTER.muted = True, ROUTER.muted, self._muted_in_update
        return True

    def _count_batch(self, details: Any) -> bool:
        loop, (args, _, data, error) = self._loop, details
        source = loop.loaders.feeding
        if error is not None or source is None or source.iterator() is not args[0] or not source.taken:
            return False
        if self._thread != get_ident() or BatchFetched in self._wanted or not is_grad_enabled():
            return False
        loop.loaders.note_batch(source, data, True)
        self._timer.mark(DATA, OTHER)
        loop.is_fetching, ROUTER.muted = False, self._muted_before_fetch
        return True

    def _count_backward(self, details: Any) -> bool:
        loop = self._loop
        loss: Any = details[0][0] if details[0] else None
        if self._thread != get_ident() or BackwardStarted in self._wanted:
            return False
        # A reentrant checkpoint calls backward inside backward.
        if self._timer.phase is BACKWARD or (not loop.is_stepped and loop.backwards_in_step >= self._longest_step):
            return False
        if type(loss) is not Tensor or count_function_modes() or loss.ndim or not late_reads.is_at_hand(loss):
            return False
        if not (0.0 < (value := loss.tolist()) < self._largest_loss or 0.0 < -value < self._largest_loss):
            return False
        for is_as_expected in loop.expectations:
            if not is_as_expected():
                return False
        self._timer.mark(FORWARD, BACKWARD)
        is_step_due = loop.count_backward() in loop.step_lengths
        loop.ordinary_losses.append((value, loop.step, loop.loaders.in_use))
        loop.is_stepped, loop.was_zeroed, self._is_in_backward = False, False, True
        ROUTER.muted = self._muted_before_step if is_step_due else self._muted
        return True

    def _count_step(self, details: Any) -> bool:
        loop, known = self._loop, self._leader
        if known is None or known.reference() is not details[0] or self._thread != get_ident():
            return False
        is_due = ROUTER.muted is self._muted_before_step
        if not is_due or StepFinished in self._wanted:
            return False
        if loop.step >= self._unchecked_until:
            self._unchecked_until = loop.sampler.next_check(loop.step)
            if loop.step >= self._unchecked_until:
                return False
        self._timer.mark(OPTIMIZER, OTHER)
        self._timer.end_step()
        known.count_step(loop.step, loop.backwards)
        loop.step, loop.is_stepped, ROUTER.muted = loop.step + 1, True, self._muted_after_step
        if loop.ranks.is_active and loop.ranks.note_step(known):
            ROUTER.fast_path = self._timing
        return True
