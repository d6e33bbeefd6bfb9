"""Keeps the calls that no observer wants from reaching the recorder.

Between two of our calls the model's arithmetic empties the processor's caches, so each function of ours that runs costs
a few microseconds. A call that nobody wants is therefore muted, or only checked to be routine and queued with its time.
Whoever next reads the loop's state has the queue counted first, which costs far less in one go.
"""

from __future__ import annotations

from collections.abc import Callable
from threading import get_ident
from typing import Any

from torch import Tensor, is_grad_enabled

from mlflow_doctor.collect.loop import events
from mlflow_doctor.collect.torch import late_reads
from mlflow_doctor.collect.torch.compat import count_function_modes, is_in_backward
from mlflow_doctor.collect.torch.loaders import LoaderPass
from mlflow_doctor.collect.torch.loop import TorchLoop
from mlflow_doctor.collect.torch.optimizers import OptimizerRecord
from mlflow_doctor.collect.torch.router import ROUTER

_GRAD_MODES = frozenset({"grad_mode", "grad_mode_left"})
_BOUNDARIES = frozenset({"before_batch", "after_backward", "before_step"})
"""These begin a phase of the step, so they are queued when they are muted."""
_EVENTS_OF_CALLS = {
    "before_batch": events.BatchRequested,
    "after_backward": events.BackwardFinished,
    "zero_grad": events.GradientsZeroed,
    "unscale": events.GradientsUnscaled,
    "clip_by_norm": events.GradientsClipped,
    "clip_by_value": events.GradientsClipped,
}
_ORDINARY_RISE = 5
"""A loss under this many times the last one that was delivered can wait to be delivered with the next."""
_MOST_QUEUED = 1024


class FastPath:
    def __init__(self, loop: TorchLoop) -> None:
        self._loop, self._queue, self._expectations = loop, loop.queue, loop.expectations
        wanted = loop.dispatcher.frequent
        self._unwanted = frozenset(call for call, event in _EVENTS_OF_CALLS.items() if event not in wanted)
        self._muted = self._muted_before_step = self._muted_after_step = self._unwanted
        self._source: LoaderPass | None = None
        self._leader: OptimizerRecord | None = None
        self._largest_loss = 0.0
        """Only the batches of that pass, the steps of that optimizer and losses under this size are routine."""
        self._step_lengths: tuple[int, ...] = ()
        self._longest_step = self._next_check = 0
        self._step = self._backwards = 0
        """The loop's step, and its backward passes since the last one, with those in the queue."""
        self._readers: dict[str, Callable[..., Any]] = {
            "after_batch": self._read_batch,
            "before_backward": self._read_loss,
            "after_step": self._read_step,
        }

    def choose(self, call: str, is_evaluating: bool) -> None:
        """Decide what is muted and what is routine, after each call that the recorder has heard."""
        loop, wanted = self._loop, self._loop.dispatcher.frequent
        if not ROUTER.has_one_thread or call in ("interrupt", "finish"):
            ROUTER.hear_all()
            return
        is_in_update = loop.is_in_step or loop.is_fetching  # Gradients go off and on a lot there.
        if loop.sampler.sampling or (loop.timer.device is not None and loop.timer.device.is_timing):
            muted = frozenset() if loop.sampler.sampling else self._unwanted - _BOUNDARIES
            ROUTER.hear_all()
            ROUTER.muted = muted | _GRAD_MODES if is_in_update or loop.is_step_due() else muted
            return
        is_traced, is_nested = loop.forward_tracer.is_wanted, is_in_backward()
        is_busy = is_in_update or is_evaluating or is_traced or is_nested or loop.on_standby or bool(loop.ranks.due)
        self._choose_routine(is_busy)
        muted = self._unwanted - {"before_batch"} if is_busy else self._unwanted
        self._muted = muted = muted - {"after_backward"} if is_nested else muted
        is_step_heard = is_traced or events.StepStarted in wanted or events.GradientsReady in wanted
        self._muted_before_step = muted | _GRAD_MODES if is_step_heard else muted | _GRAD_MODES | {"before_step"}
        self._muted_after_step = muted if events.SchedulerStepped in wanted else muted | {"scheduler_step"}
        ROUTER.readers, ROUTER.queue, ROUTER.queueing_thread = self._readers, loop.queue, get_ident()
        if is_in_update:
            ROUTER.muted = muted | _GRAD_MODES
        elif loop.is_step_due():
            ROUTER.muted = self._muted_before_step
        elif self._backwards > self._longest_step:
            ROUTER.muted = muted - {"zero_grad"}
        else:
            ROUTER.muted = self._muted_after_step if call == "after_step" else muted

    def _choose_routine(self, is_busy: bool) -> None:
        loop, wanted, source = self._loop, self._loop.dispatcher.frequent, self._loop.loaders.feeding
        self._step, self._next_check = loop.step, 0
        self._backwards = 0 if loop.is_stepped else loop.backwards_in_step
        self._step_lengths, self._longest_step = loop.step_lengths, max(loop.step_lengths)
        self._source = None if is_busy or events.BatchFetched in wanted or not (source and source.taken) else source
        is_loss_heard = is_busy or events.BackwardStarted in wanted
        self._largest_loss = 0.0 if is_loss_heard else _ORDINARY_RISE * abs(loop.delivered_loss)
        # The recorder starts the timing at the end of a step, and a device's clock needs the end of each.
        is_timed = ROUTER.timer is loop.timer and loop.timer.device is None
        is_step_heard = is_busy or events.StepFinished in wanted or not is_timed
        self._leader = None if is_step_heard else loop.optimizers.sole_leader()

    # Each of these returns what the loop needs in order to count the call, or None if it is not routine.

    def _read_batch(self, args: Any, kwargs: Any, data: Any, error: Any) -> Any:
        source = self._source
        if error is not None or source is None or source.iterator() is not args[0] or not is_grad_enabled():
            return None
        return (source, source.read_batch(args[0], data)) if len(self._queue) < _MOST_QUEUED else None

    def _read_loss(self, args: Any, kwargs: Any) -> float | None:
        # A reentrant checkpoint calls backward inside backward.
        if not self._largest_loss or (self._backwards and (self._backwards >= self._longest_step or is_in_backward())):
            return None
        loss: Any = args[0] if args else None
        if type(loss) is not Tensor or count_function_modes() or loss.ndim or not late_reads.is_at_hand(loss):
            return None
        if not (0.0 < (value := loss.tolist()) < self._largest_loss or 0.0 < -value < self._largest_loss):
            return None
        for is_as_expected in self._expectations:
            if not is_as_expected():
                return None
        self._backwards += 1
        ROUTER.muted = self._muted_before_step if self._backwards in self._step_lengths else self._muted
        return value

    def _read_step(self, optimizer: Any) -> OptimizerRecord | None:
        known, loop = self._leader, self._loop
        if known is None or known.reference() is not optimizer or self._backwards not in self._step_lengths:
            return None
        if self._step >= self._next_check:
            self._next_check = loop.sampler.next_check(self._step)
            if self._step >= self._next_check:
                return None
        self._step, self._backwards, ROUTER.muted = self._step + 1, 0, self._muted_after_step
        if loop.ranks.is_active and loop.ranks.note_step(known):  # The recorder makes the exchange.
            self._source, self._largest_loss = None, 0.0
        return known
