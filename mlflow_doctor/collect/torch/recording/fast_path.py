"""Counts the calls of a routine step at once, without the recorder, the handlers or any event.

The model's arithmetic empties the processor's caches, so each function that runs between two of torch's calls costs
microseconds, and the full way makes a step cost nearly twice as much. A shortcut writes the loop's own counts, and
returns False for a call that is not routine. That call then takes the full way, which closes the fast path until the
end of the step.
"""

from __future__ import annotations

from collections.abc import Callable, Mapping
from threading import get_ident

from torch import is_grad_enabled
from torch.optim import Optimizer

from mlflow_doctor.collect.torch import events
from mlflow_doctor.collect.torch.compat import LoaderIterator, is_in_backward
from mlflow_doctor.collect.torch.probe import Probe
from mlflow_doctor.collect.torch.recording.handlers.backward import BackwardCalls
from mlflow_doctor.collect.torch.recording.handlers.evaluation import GRADIENT_SWITCHES
from mlflow_doctor.collect.torch.recording.handlers.updates import RunningStep, UpdateCalls
from mlflow_doctor.collect.torch.recording.loop import RecordedLoop
from mlflow_doctor.core.evidence.time import BACKWARD, DATA, FORWARD, OPTIMIZER, OTHER

_EVENTS_OF_A_STEP = (
    events.BatchRequested,
    events.BatchFetched,
    events.BackwardFinished,
    events.GradientsZeroed,
    events.GradientsUnscaled,
    events.GradientsClipped,
    events.StepStarted,
    events.GradientsReady,
    events.StepFinished,
    events.SchedulerStepped,
)
_WITHOUT_COUNTS = frozenset({"zero_grad", "unscale", "clip_by_norm", "clip_by_value"})


class FastPath:
    """The shortcuts of one run. `examine` is given the loss of a backward that was counted and is not routine."""

    def __init__(
        self,
        probe: Probe,
        loop: RecordedLoop,
        backward: BackwardCalls,
        updates: UpdateCalls,
        examine: Callable[[object], None],
    ) -> None:
        self._probe = probe
        self._loop = loop
        self._backward = backward
        self._updates = updates
        self._examine = examine
        self._first_full_step = 0
        """The next step that must take the full way."""
        self._muted: frozenset[str] = frozenset()
        self._muted_with_switches: frozenset[str] = frozenset()
        """Loaders, clipping and optimizers switch gradients all the time, and none of that is evaluation."""
        self._shortcuts: dict[str, Callable[..., bool]] = {
            "before_batch": self._before_batch,
            "indices_drawn": self._indices_drawn,
            "after_batch": self._after_batch,
            "before_backward": self._before_backward,
            "after_backward": self._after_backward,
            "before_step": self._before_step,
            "after_step": self._after_step,
        }

    def open_if_routine(self) -> None:
        """Offer the shortcuts, at the end of a step, if nobody is expected to want the next."""
        loop = self._loop
        is_timed_on_host = self._probe.timer is loop.timer and loop.timer.device is None
        is_busy = loop.is_in_step or loop.forward_tracer.is_wanted or loop.ranks.due
        if is_busy or not is_timed_on_host or loop.dispatcher.wants(*_EVENTS_OF_A_STEP):
            return
        self._first_full_step = min(loop.sampler.next_check(loop.step), loop.dispatcher.next_turn(_EVENTS_OF_A_STEP))
        if loop.step >= self._first_full_step or loop.optimizer_records.sole_leader() is None:
            return
        self._muted = _WITHOUT_COUNTS
        if self._updates.do_schedulers_keep_up:
            self._muted |= {"scheduler_step"}
        self._muted_with_switches = self._muted | GRADIENT_SWITCHES
        self._probe.open_shortcuts(get_ident(), self._shortcuts, self._muted)

    def _before_batch(self, iterator: LoaderIterator) -> bool:
        loop = self._loop
        source = loop.loaders.feeding
        if source is None or source.iterator() is not iterator or not source.taken or not is_grad_enabled():
            return False
        loop.timer.mark(loop.timer.phase, DATA)
        loop.is_fetching = True
        self._probe.muted = self._muted_with_switches
        return True

    def _indices_drawn(self, indices: object, iterator: LoaderIterator) -> bool:
        self._loop.loaders.note_indices(iterator, indices)
        return True

    def _after_batch(self, data: object, iterator: LoaderIterator) -> bool:
        loop = self._loop
        self._probe.muted = self._muted
        loop.is_fetching = False
        loop.loaders.note_batch(iterator, data, with_gradients=True)
        loop.timer.mark(DATA, OTHER)
        return True

    def _before_backward(self, /, tensors: object = None, *args: object, **kwargs: object) -> bool:
        loop = self._loop
        if not loop.is_stepped and (loop.backwards_in_step >= loop.longest_step or is_in_backward()):
            return False
        loop.timer.mark(FORWARD, BACKWARD)
        loop.count_backward()
        if not self._backward.put_off(tensors):
            self._examine(tensors)
        elif loop.backwards_in_step in loop.step_lengths:
            self._probe.muted = self._muted_with_switches
        return True

    def _after_backward(self, /, *args: object, **kwargs: object) -> bool:
        if self._loop.is_in_step:
            self._loop.timer.mark(BACKWARD, OPTIMIZER)
        else:
            self._loop.timer.mark(BACKWARD, OTHER)
        return True

    def _before_step(self, optimizer: Optimizer, args: tuple[object, ...], kwargs: Mapping[str, object]) -> bool:
        loop = self._loop
        leader = loop.optimizer_records.leader
        if loop.is_in_step or leader is None or leader.reference() is not optimizer:
            return False
        has_closure = bool(args[1:] or kwargs) and any(map(callable, (*args[1:], *kwargs.values())))
        self._updates.running.append(RunningStep(leader, leads=True, has_closure=has_closure, is_void=False))
        loop.is_in_step = True
        loop.timer.mark(loop.timer.phase, OPTIMIZER)
        self._probe.muted = self._muted_with_switches
        return True

    def _after_step(self, optimizer: Optimizer) -> bool:
        loop = self._loop
        if loop.step + 1 >= self._first_full_step or not loop.is_in_step:  # The sampler decides about the next step.
            return False
        record = self._updates.running.pop().record
        loop.is_in_step = False
        loop.timer.mark(OPTIMIZER, OTHER)
        loop.timer.end_step()
        loop.count_step(record)
        loop.step += 1
        self._probe.muted = self._muted
        loop.ranks.note_step(record)
        if loop.ranks.due:
            self._probe.close_shortcuts()
        return True
