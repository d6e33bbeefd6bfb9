"""Receives the events of one run's loop, keeps count of them, and hands the sampled ones to the observers.

Each public method is an event from `hooks.py`. On a step that is not sampled, none of them reads from a device, and
most are muted. What is left runs with cold caches, at microseconds for each call, so those paths are kept flat.
"""

from __future__ import annotations

import contextlib
import math
import sys
import time
from collections.abc import Iterator
from typing import TYPE_CHECKING, Any

import numpy as np
import torch

from mlflow_doctor.collect.probe.audience import AUDIENCE
from mlflow_doctor.collect.probe.batches import BatchWatch
from mlflow_doctor.collect.probe.bystanders import BystanderWatch
from mlflow_doctor.collect.probe.calls import CallLog
from mlflow_doctor.collect.probe.cast import Cast
from mlflow_doctor.collect.probe.facts import user_line
from mlflow_doctor.collect.probe.graph import as_roots
from mlflow_doctor.collect.probe.groups import export_groups
from mlflow_doctor.collect.probe.inspection import Inspector
from mlflow_doctor.collect.probe.interludes import InterludeWatch
from mlflow_doctor.collect.probe.optimizers import Optimizer, Optimizers, innermost
from mlflow_doctor.collect.probe.replicas import ReplicaWatch
from mlflow_doctor.collect.probe.schedule import OPENING_STEPS, Schedule
from mlflow_doctor.collect.probe.steps import Step, StepWatch
from mlflow_doctor.collect.probe.tensors import Mark, is_capturing, random_state, unnoticed
from mlflow_doctor.core.loop import Loop

if TYPE_CHECKING:
    from mlflow_doctor.collect.probe.models import Parameter
    from mlflow_doctor.collect.probe.watch import Watch

_EXAMINED_A_STEP = 2
_FOLLOWED_A_STEP = 32
"""The backward passes of a sampled step whose graph is walked, and whose gradients are followed."""
_EXAMINED_WITHOUT_STEPS = 10
_GLANCE_EVERY = 8
"""Unsampled steps between looks at the signs that cost more than an attribute."""
_LOSS_JUMP = 10

_NOTHING: frozenset[str] = frozenset()
_DETAILS = frozenset({"after_backward", "unscale", "clip", "before_step"})
_GRAD_MODES = frozenset({"grad_mode", "grad_mode_left"})

_graph_task = torch._C._current_graph_task_id
_OUTSIDE_BACKWARD = -1


class Recorder:
    def __init__(self, watch: Watch) -> None:
        self._watch, self._book = watch, watch.book
        self.backwards = 0
        self.replicas = ReplicaWatch(watch)
        self._schedule = Schedule(enabled=not watch.on_standby)
        self._cast = Cast(is_frugal=not watch.on_standby)
        self._optimizers = Optimizers()
        self._calls = CallLog(self._book)
        self._steps = StepWatch(self._book, self._cast)
        self._batches = BatchWatch(self._book)
        self._interludes = InterludeWatch(self._book, self._cast)
        self._inspector = Inspector(self._book, self._cast, self._batches, self._steps.gradients)
        self._bystanders = BystanderWatch()
        self._running: list[Step] = []
        self._muted = self._muted_until_step = _NOTHING
        self._in_loader = self._is_unscaled = self._was_zeroed = False
        self._followed = 0
        """The backward passes that have been followed since sampling last began."""
        self._discarded = 0
        self._longest_step = 1
        self._glance: tuple[Parameter, Mark] | None = None
        self._usual_loss = math.inf
        self._scaled: tuple[Optimizer, int] | None = None
        self._random_state: bytes | None = None

    @contextlib.contextmanager
    def _sampling(self) -> Iterator[None]:
        began = time.perf_counter()
        try:
            with unnoticed(), np.errstate(all="ignore"):
                yield
        finally:
            self._schedule.spent += time.perf_counter() - began

    def _choose_events(self) -> None:
        self._muted = self._muted_until_step = _NOTHING
        if not self._schedule.sampling and AUDIENCE.has_one_thread:
            settled = all(each.steps for optimizer in self._optimizers for each in optimizer.schedulers)
            self._muted = _DETAILS | {"scheduler_step"} if settled and not self._calls.is_complete else _DETAILS
            self._muted |= _NOTHING if self._calls.is_complete else {"zero_grad"}
            self._muted_until_step = self._muted | _GRAD_MODES
        AUDIENCE.muted = self._muted

    # Backward

    def before_backward(self, args: Any, kwargs: Any) -> None:
        calls, schedule, batches = self._calls, self._schedule, self._batches
        if calls.is_stepped:
            count = batches.backwards_a_step = calls.backwards
            if count > self._longest_step:
                self._longest_step = count
            if calls.close(self.replicas.world_size, batches.loader_length):
                self._watch.tracer.note_step()
                self._choose_events()
        elif _graph_task() != _OUTSIDE_BACKWARD:  # a reentrant checkpoint calls backward inside backward
            return
        elif self._was_zeroed:
            self._discarded += 1
        self._was_zeroed = False
        self.backwards += 1
        count = calls.backwards = calls.backwards + 1
        if batches.fresh is not None:
            batches.note_backward()
        roots = args[0] if args else kwargs.get("tensors", ())
        if self._interludes.at_backward(roots):
            self._watch.request_look()
        sign = self._sign(roots)
        if sign not in schedule.signs:
            self._notice(sign)
        if self._glance is not None:
            (record, mark), self._glance = self._glance, None
            self._notice((mark.is_untouched(record.gradient()), *[each.mode_sign() for each in self._cast.models]))
        if schedule.sampling or count > 2 * self._longest_step or self.replicas.due:
            self._sample_backward(roots, count)
        if count == batches.backwards_a_step:  # the step should come next, and it turns gradients off and on a lot
            AUDIENCE.muted = self._muted_until_step
        elif count > batches.backwards_a_step:
            AUDIENCE.muted = self._muted - {"zero_grad"}

    def _sign(self, loss: Any) -> tuple[Any, ...]:
        """What is read on every backward: each model's mode and, where there is no device to wait for, the loss."""
        sign: tuple[Any, ...] = ("usual",)
        if type(loss) is torch.Tensor and loss.is_cpu and not loss.ndim:
            size, usual = abs(loss.tolist()), self._usual_loss
            if not 0 < size <= _LOSS_JUMP * usual or size == math.inf:
                sign = ("zero" if size == 0 else "jump" if size < math.inf else "non-finite",)
            if size < math.inf:
                self._usual_loss = size if usual == math.inf else 0.9 * usual + 0.1 * size
        for model in self._cast.models:
            sign += (getattr(model.root(), "training", None),)
        return sign

    def _notice(self, sign: Any) -> None:
        if self._schedule.notice(sign, self._book.step):
            self._choose_events()

    def _sample_backward(self, roots: Any, count: int) -> None:
        sampling, watch = self._schedule.sampling, self._watch
        self._bystanders.end()
        if sampling:
            self._calls.backward()
        if count == 1:
            # Inside a compiled function, calls such as clipping become part of a graph and are not seen.
            self._calls.is_complete = sampling and not watch.inside_compiled
        is_exchanged = bool(self.replicas.due)
        is_overdue = count > 2 * self._longest_step and (count <= _EXAMINED_WITHOUT_STEPS or count.bit_count() <= 2)
        is_examined = (sampling and count <= _EXAMINED_A_STEP) or (is_overdue and not watch.on_standby)
        is_followed = sampling and count <= _FOLLOWED_A_STEP
        if sampling and count == _FOLLOWED_A_STEP + 1:
            self._steps.ledger.forget_uncleared()
        if not (is_examined or is_exchanged or is_followed) or is_capturing():
            return
        with self._sampling():
            if is_examined or is_exchanged:
                self._examine(roots, count, is_examined, is_exchanged)
            if is_followed:
                self._follow(is_examined and self._inspector.ran_in_training_mode)
        if is_examined and is_overdue and count >= 16:
            watch.request_look()

    def _examine(self, roots: Any, count: int, is_examined: bool, is_exchanged: bool) -> None:
        cast, location = self._cast, user_line()
        self._watch.tracer.attach()
        self._inspector.saw_compiled |= self._watch.inside_compiled
        reached = self._inspector.inspect(as_roots(roots), location, is_examined, count == 1)
        self._interludes.note_first_use(cast.living())
        if is_examined:
            self._optimizers.find_idle(cast.census, reached, self.backwards)
            for optimizer in self._optimizers:
                optimizer.note_waiting(reached, self.backwards, self._discarded, self._batches.epochs or 0, location)
            if repeated := self._batches.steps_repeated():
                self._notice(("repeated", repeated >= OPENING_STEPS))
        if is_exchanged:
            with self._book.attempt("ranks"):
                self.replicas.publish(self._batches.latest_checksum, self._watch.tracer.latest_arguments, location)

    def _follow(self, ran_in_training_mode: bool) -> None:
        self._followed += 1
        self._steps.ledger.before_backward(self._cast.parameters())
        models = self._cast.living()
        for model in models:
            self._steps.modes.at_backward(model, ran_in_training_mode and len(models) == 1)
        state, self._random_state = self._random_state, None
        if state is not None and any(model.is_trained and model.active_layers("dropout") for model in models):
            self._book.note("train_random", "none" if random_state() == state else "draws", when="dropout is on")

    def after_backward(self, args: Any, result: Any, error: Any) -> None:
        if self._schedule.sampling and self._calls.backwards <= _FOLLOWED_A_STEP and _graph_task() == _OUTSIDE_BACKWARD:
            with self._sampling():
                self._steps.ledger.after_backward()

    # Between backward and step

    def zero_grad(self, args: Any, kwargs: Any) -> None:
        self._was_zeroed = True
        if self._schedule.sampling:
            self._calls.add("zero")

    def unscale(self, args: Any, kwargs: Any) -> None:
        if self._schedule.sampling and args[0].is_enabled():
            self._calls.add("unscale")
            self._is_unscaled = self._steps.ledger.rescaled = True

    def clip(self, args: Any, kwargs: Any) -> None:
        if self._schedule.sampling and _graph_task() == _OUTSIDE_BACKWARD and not is_capturing():
            self._calls.add("clip")
            with self._sampling():
                self._steps.ledger.before_clipping(self._cast.parameters())

    def before_scaled_step(self, args: Any, kwargs: Any) -> None:
        scaler, optimizer = args[0], innermost(args[1] if len(args) > 1 else kwargs.get("optimizer"))
        if optimizer is not None and scaler.is_enabled():
            known = self._optimizers.of(optimizer, self.backwards)
            self._scaled = known, known.steps
            if self._schedule.sampling and not is_capturing():
                self._calls.add("scaler")
                if self._steps.ledger.rescaled and not self._is_unscaled:
                    self._steps.scale = scaler.get_scale()

    def after_scaled_step(self, args: Any, result: Any, error: Any) -> None:
        scaled, self._scaled, self._is_unscaled = self._scaled, None, False
        if scaled is None or error is not None or scaled[0].steps != scaled[1]:
            return
        # The scaler found a gradient that is not finite. That is routine, and tells nothing of the parameters.
        optimizer = scaled[0]
        optimizer.skipped += 1
        optimizer.location = optimizer.location or user_line()
        optimizer.backwards_then, optimizer.wait = self.backwards, None
        self._calls.is_stepped, self._calls.is_complete = True, False
        self._forget_the_step()
        self._choose_events()
        if optimizer.skipped.bit_count() <= 2 and optimizer.skipped >= 16:
            self._watch.request_look()

    # Step

    def before_step(self, optimizer: Any, args: Any, kwargs: Any) -> None:
        if not self._schedule.sampling or _graph_task() != _OUTSIDE_BACKWARD or is_capturing():
            return
        if self._running and not _is_within_a_step():  # an exception left that step, so we were not told of its end
            self._running = []
        if self._running and self._running[-1].optimizer.reference() is optimizer:  # `super().step()`
            self._running[-1].depth += 1
            return
        self._interludes.abandon()
        known = self._optimizers.of(optimizer, self.backwards)
        with self._sampling():
            found_inf = getattr(optimizer, "found_inf", None)  # a fused optimizer skips such a step by itself
            if found_inf is not None and bool(found_inf):
                self._running.append(Step(known, leads=False, has_closure=False, is_void=True))
                return
            if not known.subject:
                self._meet(known)
            if self._calls.backwards > _FOLLOWED_A_STEP:  # after a long attack in eval mode, the last is what trains
                for model in self._cast.living():
                    self._steps.modes.at_backward(model, graph_says_training=False)
            has_closure = any(map(callable, (*args[1:], *kwargs.values())))
            self._running.append(step := Step(known, not self._running and self._optimizers.leads(known), has_closure))
            if has_closure or self._followed:
                self._steps.begin(step, self._was_zeroed)

    def _meet(self, known: Optimizer) -> None:
        self._optimizers.name_for_facts(known)
        self._steps.enrol(known)
        for scheduler in self._cast.census.schedulers():
            if innermost(vars(scheduler).get("optimizer")) is known.reference():
                known.scheduler(scheduler)
        if known.schedulers:
            self._book.note("scheduler_start", "early" if known.steps_before_first else "after", known.subject)
        self._choose_events()

    def after_step(self, optimizer: Any) -> None:
        if (self._schedule.sampling or not self._book.step) and _graph_task() != _OUTSIDE_BACKWARD:
            self._book.blind["steps"] = "the optimizer steps inside backward"
            return
        if self._running and self._running[-1].optimizer.reference() is optimizer:
            step = self._running[-1]
            step.depth -= 1
            if step.depth or self._running.pop().is_void:
                return
            known, leads = step.optimizer, step.leads
            self._end_sampled_step(step)
        else:
            known = self._optimizers.of(optimizer, self.backwards)
            if known.steps and known.backwards_then == self.backwards:  # the outer call of `super().step()`
                return
            if not known.subject:
                with self._sampling():
                    self._meet(known)
            leads = self._optimizers.leads(known)
            self._calls.is_complete = False
        self._calls.is_stepped = True
        known.steps += 1
        known.last_step, known.skipped, known.backwards_then, known.wait = self._book.step, 0, self.backwards, None
        if self.replicas.is_active or known.steps == 1:
            self.replicas.stepped(optimizer, known.witnesses)
            self._watch.tracer.end_step()
        if leads:
            self._book.step += 1
            if self._schedule.sampling or self._book.step >= self._schedule.not_before:
                self._advance()
        if self._schedule.sampling or known.steps % _GLANCE_EVERY == 0:
            self._prepare_next_step(known)
        AUDIENCE.muted = self._muted

    def _end_sampled_step(self, step: Step) -> None:
        known = step.optimizer
        if step.readings and self._followed:
            with self._sampling():
                self._steps.end(step, self._was_zeroed, {each for each in self._optimizers if each.steps} | {known})
                self._bystanders.settle()
                self._interludes.choose_models()
                known.poll_schedulers()
        self._calls.step(known.subject, known.location, bool(known.schedulers))
        self._steps.scale = 1.0

    def _advance(self) -> None:
        was_sampling = self._schedule.sampling
        if self._schedule.advance(self._book.step):
            self._watch.request_look()
        if was_sampling != self._schedule.sampling:
            self._forget_the_step()
            self._choose_events()

    def _prepare_next_step(self, known: Optimizer) -> None:
        self._notice(known.sign())
        if known.witnesses and (gradient := known.witnesses[-1].gradient()) is not None:
            self._glance = known.witnesses[-1], Mark(gradient)
        if self._schedule.sampling and not is_capturing():
            with self._sampling():
                records = self._steps.records(known)
                self._steps.ledger.follow_gradients(records)
                self._random_state = random_state()
                if not self._inspector.saw_compiled and not self._running:
                    self._bystanders.begin(records)

    def _forget_the_step(self) -> None:
        self._followed, self._random_state = 0, None
        self._bystanders.end()
        self._steps.ledger.reset(self._cast.parameters())
        self._steps.modes.reset()

    def scheduler_step(self, args: Any, kwargs: Any) -> None:
        scheduler = getattr(args[0], "o", args[0])  # the context manager that each step enters, or the scheduler
        optimizer = innermost(vars(scheduler).get("optimizer"))
        if optimizer is not None:
            known, calls = self._optimizers.of(optimizer, self.backwards), self._calls
            if known.note_scheduler_step(scheduler, self.backwards) and (
                known.subject in ("", calls.subject) or not calls.is_stepped
            ):
                calls.add("scheduler")

    # Data and evaluation

    def before_batch(self, args: Any, kwargs: Any) -> None:
        self._in_loader = True
        if self._interludes.opened is not None:
            if args[0]._num_yielded:
                self._interludes.close()
            else:  # making an iterator draws a seed
                self._interludes.abandon()

    def after_batch(self, args: Any, batch: Any, error: Any) -> None:
        self._in_loader = False
        batches, enabled = self._batches, torch.is_grad_enabled()
        loader = batches.took(args[0], error, enabled)
        is_sampled = self._schedule.sampling and (
            self._calls.is_stepped or self._calls.backwards < _EXAMINED_WITHOUT_STEPS
        )
        is_wanted = (is_sampled or self.replicas.due) and error is None and enabled
        if is_wanted and loader.unused <= 2 and not is_capturing():
            with self._sampling(), self._book.attempt("loaders"):
                batches.read_batch(loader, batch, args[0]._num_workers)
        if self._random_state is not None:
            self._random_state = random_state()
        is_held_out = loader.dataset != batches.training_dataset and batches.training_dataset is not None
        if not enabled or (is_held_out and error is None):
            self._interludes.other_loader |= is_held_out
            self._interludes.open()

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
        if self._running or self._in_loader or bool(enabled) == torch.is_grad_enabled():
            return
        is_step_due = not self._calls.is_stepped and self._calls.backwards == self._batches.backwards_a_step
        if is_step_due or _graph_task() != _OUTSIDE_BACKWARD or is_capturing():  # clipping, or the step itself
            self._interludes.abandon()
        elif enabled:
            self._interludes.close()
        else:
            self._interludes.open()

    def eval_called(self, args: Any, kwargs: Any) -> None:
        self._interludes.eval_called(args[0])

    # The run

    def share_events(self) -> None:
        """Another run has opened, perhaps in another thread, and may want what we had muted."""
        self._muted = self._muted_until_step = _NOTHING

    def interrupt(self) -> None:
        """Events have been missed, so whatever spans them is dropped."""
        self._interludes.abandon()
        self._forget_the_step()
        self._running, self._in_loader, self._glance = [], False, None
        self._calls.is_complete = False
        for optimizer in self._optimizers:
            optimizer.wait, optimizer.backwards_then = None, self.backwards

    def finish(self) -> None:
        self._bystanders.end()
        self._interludes.close()
        self._interludes.note_evaluation()
        for optimizer in self._optimizers:
            optimizer.poll_schedulers()
        self._running = []

    def export(self, loop: Loop) -> None:
        optimizers = [each for each in self._optimizers if each.steps or each.skipped or each.wait]
        records = self._cast.parameters()
        trained = [each for each in records if each.optimizer is not None] or records
        loop["steps"], loop["backwards"] = self._book.step, self.backwards
        loop["sampled_steps"], loop["epochs"] = self._schedule.sampled_steps, self._batches.epochs
        loop["batch_size"], loop["world_size"] = self._batches.batch_size, self.replicas.world_size
        loop["devices"] = sorted({record.device for record in trained})
        loop["parameter_count"] = sum(record.size for record in records)
        loop["parameters"] = export_groups(records, optimizers)
        loop["optimizers"] = [each.export() for each in optimizers]
        loop["interludes"], loop["interlude_counts"] = self._interludes.export()
        loop["repeats"], loop["units"] = self._batches.export(), self._inspector.units.export()
        loop["series"] = self._steps.gradients.series()
        loop["first_affected"] = dict(self._steps.gradients.first_affected)
        if silence := self.replicas.silence():
            loop["blind"]["ranks"] = silence
        if any(model.is_sharded for model in self._cast.models):
            loop["blind"]["sharding"] = "the weights are sharded between ranks"


def _is_within_a_step() -> bool:
    """Whether the step whose hook is running was called by another step."""
    frame, steps = sys._getframe().f_back, 0
    while frame is not None:
        steps += frame.f_code.co_name == "wrapper" and "pre_hook" in frame.f_code.co_varnames
        frame = frame.f_back
    return steps > 1
