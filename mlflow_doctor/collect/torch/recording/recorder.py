"""Hears torch's calls for one run. It keeps our failures from the user's code, and ignores other threads' loops."""

from __future__ import annotations

import threading
import time
from collections.abc import Callable, Mapping, Sequence
from contextlib import AbstractContextManager

import torch

from mlflow_doctor.collect.torch import events
from mlflow_doctor.collect.torch.compat import is_capturing, unnoticed
from mlflow_doctor.collect.torch.observer import LoopObserver
from mlflow_doctor.collect.torch.probe import Probe
from mlflow_doctor.collect.torch.recording.fast_path import FastPath
from mlflow_doctor.collect.torch.recording.gradient_tracker import GradientTracker
from mlflow_doctor.collect.torch.recording.handlers.backward import BackwardCalls
from mlflow_doctor.collect.torch.recording.handlers.batches import BatchCalls
from mlflow_doctor.collect.torch.recording.handlers.evaluation import GRADIENT_SWITCHES, EvaluationCalls
from mlflow_doctor.collect.torch.recording.handlers.forward import ForwardCalls
from mlflow_doctor.collect.torch.recording.handlers.saved_state import SavedStateCalls
from mlflow_doctor.collect.torch.recording.handlers.updates import UpdateCalls
from mlflow_doctor.collect.torch.recording.loop import RecordedLoop
from mlflow_doctor.collect.torch.recording.timing import Timing
from mlflow_doctor.core.errors import describe
from mlflow_doctor.core.evidence.loop import LoopCounts
from mlflow_doctor.core.signals import reraise_if_from_signal

_MOST_FAILURES = 3
"""The failures of the handlers that end the recording. An observer that fails is switched off alone."""


class Recorder:
    """Passes each call to the handler of its name, one call at a time."""

    def __init__(
        self,
        probe: Probe,
        observers: Sequence[LoopObserver],
        *,
        lock: AbstractContextManager[object],
        request_check: Callable[[], None],
        on_failure: Callable[[str, BaseException], None],
        on_standby: bool,
    ) -> None:
        self.failure: str | None = None
        self.loop = RecordedLoop(
            probe, lock=lock, request_check=request_check, on_failure=on_failure, on_standby=on_standby
        )
        self.timing = Timing(probe)
        self.loop.dispatcher.add([GradientTracker(), self.timing, *observers])
        self._probe = probe
        self._lock = lock
        self._on_failure = on_failure
        self._trainer: threading.Thread | None = None
        self._trainer_id: int | None = None
        self._is_busy = False
        self._has_missed_calls = False
        self._failures = 0

        self._evaluation = EvaluationCalls(self.loop)
        self._updates = UpdateCalls(self.loop, self.timing)
        saved_state = SavedStateCalls(self.loop, probe)
        self._backward = BackwardCalls(self.loop, saved_state)
        self._handlers = _by_name(
            BatchCalls(self.loop, self.timing, self._evaluation),
            ForwardCalls(self.loop),
            self._backward,
            self._updates,
            self._evaluation,
            saved_state,
        )
        self._fast_path = FastPath(probe, self.loop, self._backward, self._updates, self._examine_backward)

    def hear(self, call: str, args: tuple[object, ...], kwargs: Mapping[str, object], is_compiled: bool) -> None:
        """Handle a call of torch's. Only what a signal handler raises gets out of here."""
        loop = self.loop
        # Loaders, clipping and optimizers switch gradients all the time, and none of that is evaluation.
        if call in GRADIENT_SWITCHES and (loop.is_in_step or loop.is_fetching or loop.is_step_due()):
            return
        if self._trainer_id == threading.get_ident() or self._may_be_trainer(call):
            self._handle(self._handlers[call], args, kwargs, is_compiled)
            if call == "after_step" and self.failure is None and not self._has_missed_calls:
                self._fast_path.open_if_routine()

    def interrupt(self) -> None:
        """Drop whatever spans several calls, because the next ones will be missed."""
        if self._trainer_id == threading.get_ident() or self._may_be_trainer("interrupt"):
            self._handle(self._interrupt, (), {}, is_compiled=False)

    def reopen(self) -> None:
        self._forget_trainer()
        self._handle(self._reopen, (), {}, is_compiled=False)

    def close(self) -> None:
        """Finish the recording. A run may be ended from any thread."""
        self._handle(self._close, (), {}, is_compiled=False)

    def unobserved(self) -> dict[str, str]:
        """Return what could not be seen, and why."""
        loop = self.loop
        unobserved = {**loop.unobserved, **loop.dispatcher.unobserved}
        reason = loop.ranks.why_not_compared()
        if reason:
            unobserved["ranks"] = reason
        if any(model.is_sharded for model in loop.finder.models):
            unobserved["sharding"] = "the weights are sharded between ranks"
        return unobserved

    def _examine_backward(self, loss: object) -> None:
        self._handle(self._backward.examine, (loss,), {}, self.loop.inside_compiled)

    def _may_be_trainer(self, call: str) -> bool:
        """Return whether no other thread is known to train. The first to call backward becomes the one that does."""
        if self._trainer is not None and self._trainer.is_alive():
            return False
        if call == "before_backward":
            self._trainer = threading.current_thread()
            self._trainer_id = threading.get_ident()
        return True

    def _forget_trainer(self) -> None:
        self._trainer = None
        self._trainer_id = None

    def _handle(
        self, handler: Callable[..., None], args: tuple[object, ...], kwargs: Mapping[str, object], is_compiled: bool
    ) -> None:
        loop = self.loop
        with self._lock:
            if self._is_busy or self.failure is not None:
                return
            try:
                self._is_busy = True
                self._probe.close_shortcuts()
                loop.is_grad_enabled = torch.is_grad_enabled()
                loop.inside_compiled = is_compiled
                if self._has_missed_calls:
                    self._interrupt()
                if loop.sampler.is_sampling:
                    began = time.perf_counter()
                    unnoticed(handler, *args, **kwargs)
                    loop.sampler.spent += time.perf_counter() - began
                else:
                    handler(*args, **kwargs)
                if loop.forward_tracer.is_wanted and not loop.is_fetching:
                    loop.forward_tracer.resume()
            except BaseException as error:
                self._has_missed_calls = True  # After Ctrl-C or an alarm, the user may well train on.
                reraise_if_from_signal()
                if not isinstance(error, Exception):
                    raise
                self._note_failure(handler.__name__, error)
            finally:
                self._is_busy = False

    def _note_failure(self, call: str, error: Exception) -> None:
        self._failures += 1
        if self._failures < _MOST_FAILURES:
            self.loop.unobserved[LoopCounts.kind] = f"{call} failed: {describe(error)}"
            return
        self.failure = f"the probe failed: {describe(error)}"
        self._on_failure("the probe", error)
        self.timing.stop()
        self.loop.forward_tracer.stop()

    def _interrupt(self) -> None:
        loop = self.loop
        self._has_missed_calls = False
        loop.is_evaluating = False
        loop.is_fetching = False
        self._updates.abandon_steps()
        loop.timer.skip()
        self.timing.stop()
        loop.forward_tracer.stop()
        for optimizer in loop.optimizers():
            optimizer.backwards_then = loop.backwards
        loop.emit(events.SamplingInterrupted())

    def _reopen(self) -> None:
        self.loop.opened_at = time.time()
        self.loop.request_samples()
        self._interrupt()

    def _close(self) -> None:
        loop = self.loop
        self.timing.stop()
        if loop.is_evaluating:
            self._evaluation.end()
        self._backward.announce_ordinary_losses()
        if not is_capturing():
            unnoticed(loop.late_reads.deliver, may_wait=True)
        unnoticed(self._updates.read_final_schedules)
        loop.emit(events.RunEnded())
        loop.forward_tracer.stop()


def _by_name(*handlers: object) -> dict[str, Callable[..., None]]:
    """Return the public methods of these objects."""
    return {name: getattr(each, name) for each in handlers for name in vars(type(each)) if not name.startswith("_")}
