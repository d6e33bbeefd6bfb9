"""Receives the events of one run's loop, keeps count of them, and hands those of sampled steps to the sampler.

The hooks in `attach/` name the method that each event goes to. On a step that is not sampled, none of those reads from
a device, most are muted, and a `Coast` takes the rest for as long as they are routine.
"""

from __future__ import annotations

from collections.abc import Callable, Hashable
from typing import TYPE_CHECKING, Any

import numpy as np
import torch

from mlflow_doctor.collect.probe.attach.audience import AUDIENCE
from mlflow_doctor.collect.probe.data.batches import Loader, is_in_loader
from mlflow_doctor.collect.probe.facts import user_line
from mlflow_doctor.collect.probe.recording.coasting import IDLE_EVENTS, Coast
from mlflow_doctor.collect.probe.recording.observers import Observers
from mlflow_doctor.collect.probe.recording.sampler import Sampler
from mlflow_doctor.collect.probe.recording.schedule import OPENING_STEPS, steps_until_glance
from mlflow_doctor.collect.probe.recording.signs import loss_size
from mlflow_doctor.collect.probe.tensors import is_capturing, is_in_backward, unnoticed
from mlflow_doctor.collect.probe.updates.optimizers import Optimizer, innermost

if TYPE_CHECKING:
    from mlflow_doctor.collect.probe.recording.watch import Watch

_NOTHING: frozenset[str] = frozenset()
_DETAILS = frozenset({"after_backward", "unscale", "clip", "before_scaled_step", "before_step"})
_GRAD_MODES = frozenset({"grad_mode", "grad_mode_left"})
_LONGEST_REUSE = 18
"""For how many steps a repeated batch is followed, in case it is only being reused a number of times."""


class Recorder:
    def __init__(self, watch: Watch) -> None:
        self.seen = Observers(watch)
        self._coast: Coast | None = None
        self._watch, self._book = watch, watch.book
        self._sampler = Sampler(watch, self.seen)
        self._muted = self._muted_until_step = _NOTHING
        self._shortcuts: dict[str, Callable[[Any], bool]] = {}
        self._longest_step = 1
        self._futile_coasts = self._no_coast_before = 0
        self._is_grad_enabled = True
        """For the user's code, at this event."""

    def receive(self, event: str, details: tuple[Any, ...]) -> None:
        if self._coast is not None:
            self._end_coast()
        self._is_grad_enabled = torch.is_grad_enabled()
        with np.errstate(all="ignore"):
            unnoticed(getattr(self, event), *details)

    def _choose_events(self) -> None:
        seen = self.seen
        self._muted = self._muted_until_step = _NOTHING
        if not seen.schedule.sampling and AUDIENCE.has_one_thread:
            settled = not any(each.wants_scheduler_calls(self._book.step) for each in seen.optimizers)
            self._muted = _DETAILS | {"scheduler_step"} if settled and not seen.calls.is_complete else _DETAILS
            self._muted |= _NOTHING if seen.calls.is_complete else {"zero_grad"}
            self._muted_until_step = self._muted | _GRAD_MODES
        AUDIENCE.muted = self._muted

    def _notice(self, sign: Hashable) -> None:
        if self.seen.schedule.notice(sign, self._book.step):
            self._choose_events()

    # Coasting

    def _begin_coast(self) -> None:
        seen, step = self.seen, self._book.step
        if step < self._no_coast_before or not self._muted or self._watch.tracer.is_tracing:
            return
        until_sample = seen.schedule.not_before - step - 1
        steps_left = {
            each: min(until_sample, steps_until_glance(each.steps + 1), seen.replicas.steps_before_exchange(each))
            for each in seen.optimizers
            if each.steps and step - each.last_step <= OPENING_STEPS
        }
        if until_sample > 0 and any(steps_left.values()) and seen.interludes.is_steady():
            self._coast = Coast(seen, steps_left, self._muted, self._muted_until_step)
            self._shortcuts = AUDIENCE.shortcuts = self._coast.shortcuts()
            AUDIENCE.muted |= IDLE_EVENTS

    def catch_up(self) -> None:
        """Count what the coast has let by. It may go on meanwhile, in the training thread."""
        coast, seen = self._coast, self.seen
        while coast is not None and coast.uncounted:
            event = coast.uncounted.popleft()
            if isinstance(event, Loader):
                seen.batches.count(event, with_gradients=True)
            elif isinstance(event, Optimizer):
                self._count_step(event, seen.optimizers.leads(event))
            else:
                self._count_backward(event)
                seen.interludes.pass_backward(coast.last_backward_at)

    def _end_coast(self) -> None:
        self.catch_up()
        coast, self._coast = self._coast, None
        if coast is not None:
            self._shortcuts.clear()
            AUDIENCE.muted -= IDLE_EVENTS
            self.seen.interludes.changes = coast.grad_changes
            self._futile_coasts = 0 if coast.last_backward_at else self._futile_coasts + 1
            if self._futile_coasts > 2:  # no step of this loop is routine, so trying only adds to the cost
                self._no_coast_before = self._book.step + steps_until_glance(self._book.step)

    # Backward

    def before_backward(self, args: Any, kwargs: Any) -> None:
        seen = self.seen
        if not seen.calls.is_stepped and is_in_backward():  # a reentrant checkpoint calls backward inside backward
            return
        roots = args[0] if args else kwargs.get("tensors", ())
        size = loss_size(roots)
        sign, was_zeroed = seen.signs.of_backward(size), seen.was_zeroed
        count = self._count_backward(size)
        if seen.interludes.at_backward(roots, opens_step=count == 1):
            self._watch.request_look()
        self._notice(sign)
        if (glance := seen.signs.end_glance()) is not None:
            self._notice(glance)
        is_step_late = count > 2 * self._longest_step
        if seen.schedule.sampling or is_step_late or seen.replicas.due:
            self._sampler.before_backward(roots, is_step_late, was_zeroed)
        if seen.calls.is_step_due:  # and a step turns gradients off and on a lot
            AUDIENCE.muted = self._muted_until_step
        else:
            AUDIENCE.muted = self._muted - {"zero_grad"} if count > max(seen.calls.lengths) else self._muted
        if count == 1 and not seen.schedule.sampling:
            self._begin_coast()

    def _count_backward(self, loss: float | None) -> int:
        """Returns which of its step it is, from 1."""
        seen = self.seen
        calls, batches = seen.calls, seen.batches
        if calls.is_stepped:
            batches.backwards_a_step = calls.backwards
            self._longest_step = max(self._longest_step, calls.backwards)
            if calls.close(seen.replicas.world_size, batches.loader_length):
                self._watch.tracer.note_step()
                self._choose_events()
        elif seen.was_zeroed:
            seen.discarded += 1
        seen.was_zeroed = False
        seen.backwards += 1
        calls.backwards += 1
        batches.note_backward()
        seen.signs.get_used_to(loss)
        return calls.backwards

    def after_backward(self, args: Any, kwargs: Any, result: Any, error: Any) -> None:
        if self.seen.schedule.sampling:
            self._sampler.after_backward()

    # Between backward and step

    def zero_grad(self, args: Any, kwargs: Any) -> None:
        self.seen.was_zeroed = True
        if self.seen.schedule.sampling:
            self.seen.calls.add("zero")

    def unscale(self, args: Any, kwargs: Any) -> None:
        if self.seen.schedule.sampling and args[0].is_enabled():
            self._sampler.unscale()

    def clip(self, args: Any, kwargs: Any) -> None:
        if self.seen.schedule.sampling:
            self._sampler.clip()

    def before_scaled_step(self, args: Any, kwargs: Any) -> None:
        if self.seen.schedule.sampling and args[0].is_enabled():
            self._sampler.before_scaled_step(args[0])

    def after_scaled_step(self, args: Any, kwargs: Any, result: Any, error: Any) -> None:
        seen, optimizer = self.seen, innermost(args[1] if len(args) > 1 else kwargs.get("optimizer"))
        if error is not None or optimizer is None or not args[0].is_enabled():
            return
        known = seen.optimizers.of(optimizer, seen.backwards)
        if known.steps and known.backwards_then == seen.backwards:
            return
        # The scaler found a gradient that is not finite. That is routine, and tells nothing of the parameters.
        known.skipped += 1
        known.location = known.location or user_line()
        known.backwards_then, known.wait = seen.backwards, None
        seen.calls.is_stepped, seen.calls.is_complete = True, False
        self._sampler.forget_the_step()
        self._choose_events()
        if known.skipped.bit_count() <= 2 and known.skipped >= 16:
            self._watch.request_look()

    # Step

    def before_step(self, optimizer: Any, args: Any, kwargs: Any) -> None:
        if self.seen.schedule.sampling:
            self._sampler.before_step(optimizer, has_closure=any(map(callable, (*args[1:], *kwargs.values()))))

    def after_step(self, optimizer: Any) -> None:
        seen, running = self.seen, self._sampler.running
        if (seen.schedule.sampling or not self._book.step) and is_in_backward():
            self._book.blind["steps"] = "the optimizer steps inside backward"
            return
        if running and running[-1].optimizer.reference() is optimizer:
            step = running[-1]
            step.depth -= 1
            if step.depth or running.pop().is_void:
                return
            known, leads = step.optimizer, step.leads
            self._sampler.end_step(step)
        else:
            known = seen.optimizers.of(optimizer, seen.backwards)
            if known.steps and known.backwards_then == seen.backwards:  # the outer call of `super().step()`
                return
            if not known.subject or seen.calls.is_complete:
                seen.calls.is_complete = False
                self._sampler.meet(known)
                self._choose_events()
            leads = seen.optimizers.leads(known)
        self._count_step(known, leads)
        if known.stands_in_for:
            self._book.note("scheduler_target", "next stage", known.stands_in_for)
        known.stands_in_for, known.stray_calls = "", 0
        if seen.replicas.is_active or known.steps == 1:
            seen.replicas.stepped(optimizer, known.witnesses)
            self._watch.tracer.end_step()
        if leads and (seen.schedule.sampling or self._book.step >= seen.schedule.not_before):
            self._advance()
        if seen.schedule.sampling or not steps_until_glance(known.steps):
            self._notice(seen.signs.begin_glance(known))
            known.schedulers.poll(known.steps)  # they may be gone by the end of the run
        if seen.schedule.sampling:
            self._sampler.prepare_next_step(known)
        AUDIENCE.muted = self._muted

    def _count_step(self, known: Optimizer, leads: bool) -> None:
        self.seen.calls.is_stepped = True
        known.steps += 1
        known.last_step, known.skipped, known.backwards_then, known.wait = self._book.step, 0, self.seen.backwards, None
        self._book.step += leads

    def _advance(self) -> None:
        schedule = self.seen.schedule
        was_sampling = schedule.sampling
        has_news = self._book.take_news() or 0 < self.seen.batches.steps_repeated() < _LONGEST_REUSE
        if schedule.advance(self._book.step, has_news):
            self._watch.request_look()
        if was_sampling != schedule.sampling:
            self._sampler.forget_the_step()
            self._choose_events()

    def scheduler_step(self, args: Any, kwargs: Any) -> None:
        seen, scheduler = self.seen, getattr(args[0], "o", args[0])  # the context that each step enters, or itself
        optimizer = innermost(vars(scheduler).get("optimizer"))
        if optimizer is not None:
            known, calls = seen.optimizers.of(optimizer, seen.backwards), seen.calls
            if known.schedulers.note_step(scheduler, seen.backwards, known.steps + known.skipped):
                if known.subject in ("", calls.subject) or not calls.is_stepped:
                    calls.add("scheduler")
                if known.is_idle(self._book.step):
                    seen.steps.note_stray_scheduler(known, type(scheduler).__name__)
                    if known.stands_in_for:
                        self._notice(("stray", known.stands_in_for))  # to see whether the rate changes all the same

    # Data and evaluation

    def before_batch(self, args: Any, kwargs: Any) -> None:
        interludes = self.seen.interludes
        if interludes.opened is not None:
            if args[0]._num_yielded:
                interludes.close()
            else:  # making an iterator draws a seed
                interludes.abandon()

    def after_batch(self, args: Any, kwargs: Any, batch: Any, error: Any) -> None:
        seen, enabled = self.seen, self._is_grad_enabled
        loader = seen.batches.took(args[0], error, enabled)
        if seen.schedule.sampling or seen.replicas.due:
            self._sampler.after_batch(loader, batch, args[0]._num_workers, is_for_training=error is None and enabled)
        is_held_out = seen.batches.training_dataset not in (None, loader.dataset)
        if not enabled or (is_held_out and error is None):
            seen.interludes.open(is_held_out)

    def grad_mode(self, args: Any, kwargs: Any) -> None:
        self._change_grad_mode(args[1] if len(args) > 1 else kwargs.get("mode"))

    def grad_mode_left(self, args: Any, kwargs: Any) -> None:
        self._change_grad_mode(args[0].prev)

    def inference_entered(self, args: Any, kwargs: Any) -> None:
        if args[0].mode:
            self._change_grad_mode(False)

    def inference_left(self, args: Any, kwargs: Any) -> None:
        if args[0].mode:
            self._change_grad_mode(True)

    def _change_grad_mode(self, enabled: Any) -> None:
        seen = self.seen
        if self._sampler.running or is_in_loader():
            return
        is_step_due = seen.calls.is_step_due
        seen.interludes.changes += not is_step_due
        if bool(enabled) == self._is_grad_enabled:
            return
        if is_step_due or is_in_backward() or is_capturing():  # clipping, or the step itself
            seen.interludes.abandon()
        elif enabled:
            seen.interludes.close()
        else:
            seen.interludes.open()

    def eval_called(self, args: Any, kwargs: Any) -> None:
        self.seen.interludes.eval_called(args[0])

    # The run

    def share_events(self) -> None:
        """Another run has opened, perhaps in another thread, and may want what we had muted."""
        self._muted = self._muted_until_step = _NOTHING

    def interrupt(self) -> None:
        """Events have been missed, so whatever spans them is dropped."""
        seen = self.seen
        seen.interludes.abandon()
        seen.signs.abandon_glance()
        self._sampler.forget_the_step()
        self._sampler.running.clear()
        seen.calls.is_complete = False
        for optimizer in seen.optimizers:
            optimizer.wait, optimizer.backwards_then = None, seen.backwards

    def finish(self) -> None:
        seen = self.seen
        seen.bystanders.end()
        seen.interludes.close()
        seen.interludes.note_evaluation()
        seen.steps.ledger.settle_at_end(seen.cast.parameters())
        for optimizer in seen.optimizers:
            optimizer.schedulers.poll(optimizer.steps)
        self._sampler.running.clear()
