"""Receives the events of one run's loop, keeps count of them, and hands the sampled ones to the observers.

Each public method is an event from `hooks.py`. On a step that is not sampled, none of them reads a value from a device.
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

from mlflow_doctor.collect.probe.batches import BatchWatch
from mlflow_doctor.collect.probe.bystanders import BystanderWatch
from mlflow_doctor.collect.probe.calls import CallLog
from mlflow_doctor.collect.probe.cast import Cast
from mlflow_doctor.collect.probe.facts import user_line
from mlflow_doctor.collect.probe.graph import BATCH_NORMS, Graph
from mlflow_doctor.collect.probe.groups import export_groups
from mlflow_doctor.collect.probe.interludes import InterludeWatch
from mlflow_doctor.collect.probe.losses import note_loss
from mlflow_doctor.collect.probe.optimizers import Optimizer, Optimizers
from mlflow_doctor.collect.probe.replicas import ReplicaWatch
from mlflow_doctor.collect.probe.schedule import Schedule
from mlflow_doctor.collect.probe.steps import Step, StepWatch
from mlflow_doctor.collect.probe.tensors import Mark, is_capturing, random_state, readable, unnoticed
from mlflow_doctor.collect.probe.units import UnitWatch
from mlflow_doctor.core.loop import Loop

if TYPE_CHECKING:
    from mlflow_doctor.collect.probe.watch import Watch

_EXAMINED_A_STEP = 2
_FOLLOWED_A_STEP = 32
"""The backward passes of a sampled step whose graph is walked, and whose gradients are followed."""
_EXAMINED_WITHOUT_STEPS = 10
_LOSS_JUMP = 10


class Recorder:
    def __init__(self, watch: Watch) -> None:
        self._watch, self._book = watch, watch.book
        self.backwards = 0
        self.replicas = ReplicaWatch(watch)
        self._schedule = Schedule(enabled=not watch.on_standby)
        self._cast = Cast()
        self._optimizers = Optimizers()
        self._calls = CallLog(self._book)
        self._steps = StepWatch(self._book, self._cast)
        self._batches = BatchWatch(self._book)
        self._interludes = InterludeWatch(self._book, self._cast)
        self._units = UnitWatch()
        self._bystanders = BystanderWatch()
        self._running: list[Step] = []
        self._backward_depth = 0
        self._in_loader = self._is_compiled = False
        self._followed = 0
        """The backward passes that have been followed since sampling last began."""
        self._discarded = 0
        self._longest_step = 1
        self._stale: tuple[Any, Mark] | None = None
        self._usual_loss = math.inf
        self._is_unscaled = False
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

    def _names(self, tensor: Any) -> list[str]:
        record = None if tensor is None else self._cast.find(tensor)
        return [record.name] if record is not None else []

    # Backward

    def before_backward(self, args: Any, kwargs: Any) -> None:
        self._backward_depth += 1  # a reentrant checkpoint calls backward inside backward
        if self._backward_depth > 1 or is_capturing():
            return
        self._bystanders.end()
        calls, schedule, step = self._calls, self._schedule, self._book.step
        roots = args[0] if args else kwargs.get("tensors", ())
        roots = [roots] if isinstance(roots, torch.Tensor) else roots if isinstance(roots, list | tuple) else []
        self._discarded += not calls.is_stepped and calls.zeroed_since_backward()
        if calls.is_stepped:
            self._batches.backwards_a_step = calls.backwards
            self._longest_step = max(self._longest_step, calls.backwards)
            if calls.close(self.replicas.world_size):
                self._watch.tracer.note_step()
        calls.backward()
        self.backwards += 1
        self._batches.note_backward()
        if self._interludes.at_backward() and self._interludes.counts["train"] <= 2:
            self._watch.request_look()
        schedule.notice(self._sign(roots), step)
        count = calls.backwards
        if count == 1:
            # Inside a compiled function, calls such as clipping become part of a graph and are not seen.
            calls.is_complete = schedule.sampling and not self._watch.inside_compiled
        is_exchanged = count == 1 and self.replicas.is_due(self._leader())
        is_overdue = count > 2 * self._longest_step and (count <= _EXAMINED_WITHOUT_STEPS or count.bit_count() <= 2)
        is_examined = (schedule.sampling and count <= _EXAMINED_A_STEP) or (is_overdue and not self._watch.on_standby)
        is_followed = schedule.sampling and (count <= _FOLLOWED_A_STEP or is_examined)
        if is_examined or is_exchanged or is_followed:
            with self._sampling():
                says_training = (is_examined or is_exchanged) and self._examine(roots, is_examined, is_exchanged)
                if is_followed:
                    self._follow(says_training)
        elif schedule.sampling and count == _FOLLOWED_A_STEP + 1:
            self._steps.ledger.forget_uncleared()
        if is_examined and is_overdue and count >= 16:
            self._watch.request_look()

    def _leader(self) -> Any:
        leader = self._optimizers.leader
        return leader and leader.reference()

    def _sign(self, roots: Any) -> tuple[Any, ...]:
        """What can be told of the loop's state on every backward. A new sign starts a run of samples."""
        stale, self._stale = self._stale, None
        is_stale = stale is not None and stale[1].is_untouched(stale[0].gradient())
        modes = [model.mode_sign() for model in self._cast.models]
        loss, form = "usual", None
        if roots and isinstance(root := roots[0], torch.Tensor):
            form = type(root.grad_fn).__name__
            if type(root) is torch.Tensor and root.is_cpu and not root.dim():  # there is no device to wait for
                size = abs(root.tolist())
                is_jump = size > _LOSS_JUMP * self._usual_loss
                loss = "non-finite" if not size < math.inf else "zero" if not size else "jump" if is_jump else "usual"
                if loss != "non-finite":
                    self._usual_loss = size if self._usual_loss == math.inf else 0.9 * self._usual_loss + 0.1 * size
        return is_stale, loss, form, *modes

    def _examine(self, roots: Any, is_examined: bool, is_exchanged: bool) -> bool:
        """Look at the graph. Returns whether a BatchNorm in it ran in training mode."""
        book, cast, location, says_training = self._book, self._cast, user_line(), False
        self._batches.latest_checksum = None
        self._watch.tracer.attach()
        with book.attempt("graph"):
            graph = Graph(roots)
            reached = graph.parameters()
            self._is_compiled |= graph.is_compiled or self._watch.inside_compiled
            cast.meet([tensor for tensor, _ in reached], at_step=False)
            records = []
            for tensor, used_at in reached:
                if (record := cast.find(tensor)) is not None:
                    record.used_at = used_at + 1
                    records.append(record)
            self._interludes.note_first_use(cast.living())
            with book.attempt("batches"):
                self._batches.examine(graph, cast.find, is_examined and self._calls.backwards == 1, location)
            if is_examined:
                self._note_waiting(records, location)
                self._read_graph(graph, roots, location)
                says_training = any(getattr(node, "_saved_training", False) for node in graph.of(*BATCH_NORMS)[:4])
        if is_exchanged:
            with book.attempt("ranks"):
                self.replicas.read(cast.living(), self._batches.latest_checksum, cast.is_sharded, location)
        return says_training

    def _read_graph(self, graph: Graph, roots: Any, location: str) -> None:
        scalar = readable(roots[0]) if len(roots) == 1 else None
        loss = float(scalar) if scalar is not None and scalar.numel() == 1 else None
        with self._book.attempt("loss"):
            note_loss(graph, loss, self._book, self._names, location)
            if loss is not None and not math.isfinite(loss):
                self._steps.gradients.trace_non_finite_loss(self._book.step, graph, self._names)
        with self._book.attempt("activations"):
            self._units.observe(graph, self._book.step, self._names)

    def _note_waiting(self, reached: list[Any], location: str) -> None:
        if (
            all(each.optimizer is not None for each in reached)
            and len(self._optimizers.all) == self._calls.backwards == 1
        ):
            return
        for each in self._cast.census.optimizers():
            if self._optimizers.find(each) is None:
                held = {id(tensor) for group in each.param_groups for tensor in group["params"]}
                if idle := [record for record in reached if record.optimizer is None and id(record.tensor()) in held]:
                    optimizer = self._optimizers.of(each, self.backwards - 1)
                    for record in idle:
                        record.optimizer = optimizer
        for optimizer in self._optimizers:
            is_waiting = self.backwards - optimizer.backwards_then > 1
            if is_waiting and (fed := [record for record in reached if record.optimizer is optimizer]):
                optimizer.note_waiting(fed, self.backwards, self._discarded, self._batches.epochs or 0, location)

    def _follow(self, says_training: bool) -> None:
        self._followed += 1
        self._steps.ledger.before_backward(self._cast.parameters())
        models = self._cast.living()
        for model in models:
            self._steps.modes.at_backward(model, says_training and len(models) == 1)
        state, self._random_state = self._random_state, None
        if state is not None and any(model.is_trained and model.active_layers("dropout") for model in models):
            self._book.note("train_random", "none" if random_state() == state else "draws", when="dropout is on")

    def after_backward(self, args: Any, result: Any, error: Any) -> None:
        self._backward_depth = max(0, self._backward_depth - 1)
        if self._schedule.sampling and not self._backward_depth:
            with self._sampling():
                self._steps.ledger.after_backward()

    # Between backward and step

    def zero_grad(self, args: Any, kwargs: Any) -> None:
        self._calls.add("zero")

    def unscale(self, args: Any, kwargs: Any) -> None:
        if args[0].is_enabled():
            self._calls.add("unscale")
            self._is_unscaled = self._steps.ledger.rescaled = True

    def clip(self, args: Any, kwargs: Any) -> None:
        self._calls.add("clip")
        self._steps.ledger.rescaled = True
        if self._schedule.sampling and not self._backward_depth and not is_capturing():
            with self._sampling():
                self._steps.ledger.before_clipping(self._cast.parameters())

    def before_scaled_step(self, args: Any, kwargs: Any) -> None:
        scaler, optimizer = args[0], args[1] if len(args) > 1 else kwargs.get("optimizer")
        if scaler.is_enabled():
            self._calls.add("scaler")
            if self._schedule.sampling and self._steps.ledger.rescaled and not self._is_unscaled:
                self._steps.scale = scaler.get_scale()
            if (optimizer := _innermost(optimizer)) is not None:
                known = self._optimizers.of(optimizer, self.backwards)
                self._scaled = known, known.steps

    def after_scaled_step(self, args: Any, result: Any, error: Any) -> None:
        scaled, self._scaled, self._is_unscaled = self._scaled, None, False
        if scaled is not None and error is None and scaled[0].steps == scaled[1]:
            self._skip(scaled[0])

    def _skip(self, optimizer: Optimizer) -> None:
        """The scaler found a gradient that is not finite. That is routine, and tells nothing of the parameters."""
        optimizer.skipped += 1
        optimizer.location = optimizer.location or user_line()
        optimizer.backwards_then, optimizer.wait = self.backwards, None
        self._calls.is_stepped, self._calls.is_complete = True, False
        self._forget_the_step()
        if optimizer.skipped.bit_count() <= 2 and optimizer.skipped >= 16:
            self._watch.request_look()

    # Step

    def before_step(self, optimizer: Any, has_closure: bool) -> None:
        if self._running and not _is_within_a_step():  # an exception left that step, so we were not told of its end
            self._running = []
        if self._running and self._running[-1].optimizer.reference() is optimizer:  # `super().step()`
            self._running[-1].depth += 1
            return
        if self._backward_depth or is_capturing():
            self._book.blind["steps"] = "the optimizer steps inside backward or a captured graph"
            return
        self._interludes.abandon()
        known = self._optimizers.of(optimizer, self.backwards)
        if not known.subject:
            self._optimizers.name_for_facts(known)
        step = Step(known, not self._running and self._optimizers.leads(known), has_closure)
        self._running.append(step)
        if not has_closure:
            self._schedule.notice(known.sign(), self._book.step)
        is_sampled = self._schedule.sampling and (has_closure or self._followed > 0)
        if is_sampled or not known.steps:
            with self._sampling():
                found_inf = getattr(optimizer, "found_inf", None)  # a fused optimizer skips the step by itself
                if found_inf is not None and bool(found_inf):
                    self._running.pop()
                    return
                if not known.steps:
                    self.replicas.met(optimizer, self._steps.enrol(known))
                    self._meet_schedulers(known)
                if is_sampled:
                    self._steps.begin(step, self._calls.zeroed_since_backward())

    def _meet_schedulers(self, known: Optimizer) -> None:
        for scheduler in self._cast.census.schedulers():
            if _innermost(vars(scheduler).get("optimizer")) is known.reference():
                known.scheduler(scheduler)
        if known.schedulers:
            self._book.note("scheduler_start", "early" if known.steps_before_first else "after", known.subject)

    def after_step(self, optimizer: Any) -> None:
        if not self._running or self._running[-1].optimizer.reference() is not optimizer:
            return
        step = self._running[-1]
        step.depth -= 1
        if step.depth:
            return
        self._running.pop()
        known, schedule = step.optimizer, self._schedule
        if step.has_closure:
            schedule.notice(known.sign(), self._book.step)
        if step.readings and self._followed:
            with self._sampling():
                stepping = {each for each in self._optimizers if each.steps} | {known}
                self._steps.end(step, self._calls.zeroed_since_backward(), stepping)
                self._bystanders.settle()
                known.poll_schedulers()
        self._calls.step(known.subject, known.location, bool(known.schedulers))
        known.steps, known.last_step, known.skipped = known.steps + 1, self._book.step, 0
        known.backwards_then, known.wait = self.backwards, None
        self._steps.scale = 1.0
        if step.leads:
            self._advance(known)
        if schedule.sampling:
            with self._sampling():
                records = self._steps.records(known)
                self._steps.ledger.follow_gradients(records)
                self._random_state = random_state()
                if not self._is_compiled and not self._running:
                    self._bystanders.begin(records)
        elif known.witnesses and (gradient := known.witnesses[-1].gradient()) is not None:
            self._stale = known.witnesses[-1], Mark(gradient)

    def _advance(self, leader: Optimizer) -> None:
        with self._book.attempt("ranks") if self.replicas.world_size > 1 else contextlib.nullcontext():
            self.replicas.stepped(leader.reference(), leader.witnesses, self._watch.tracer.take_arguments())
        was_sampling = self._schedule.sampling
        self._book.step += 1
        if self._schedule.advance(self._book.step):
            self._watch.request_look()
        if was_sampling and not self._schedule.sampling:
            self._forget_the_step()

    def _forget_the_step(self) -> None:
        self._followed, self._random_state = 0, None
        self._steps.ledger.reset(self._cast.parameters())
        self._steps.modes.reset()

    def scheduler_step(self, args: Any, kwargs: Any) -> None:
        scheduler = getattr(args[0], "o", args[0])  # the context manager that each step enters, or the scheduler
        optimizer = _innermost(vars(scheduler).get("optimizer"))
        if optimizer is None:
            return
        known = self._optimizers.of(optimizer, self.backwards)
        tracked = known.scheduler(scheduler)
        is_being_built = vars(scheduler).get("_step_count", 2) <= 1 and not hasattr(scheduler, "_last_lr")
        if not is_being_built:
            tracked.steps += 1
            known.steps_before_first += not known.steps and not known.skipped
            # Schedulers that are chained each take a step, for one call of the user's.
            if known.scheduled in (None, tracked) or known.scheduled_at != self.backwards:
                known.scheduled, known.scheduled_at = tracked, self.backwards
                if known.subject in ("", self._calls.subject) or not self._calls.is_stepped:
                    self._calls.add("scheduler")

    # Data and evaluation

    def before_batch(self, args: Any, kwargs: Any) -> None:
        loader, interludes = self._batches.loader(args[0]), self._interludes
        self._in_loader = True
        if loader.taken:
            interludes.close()
        else:  # making an iterator draws a seed
            interludes.abandon()

    def after_batch(self, args: Any, batch: Any, error: Any) -> None:
        batches, loader = self._batches, self._batches.loader(args[0])
        self._in_loader = False
        is_held_out = batches.training_dataset not in (None, loader.dataset)
        if error is None:
            batches.took(loader)
            is_wanted = self._schedule.sampling or self.replicas.is_due(self._leader())
            if is_wanted and torch.is_grad_enabled() and loader.unused <= 2:
                with self._sampling(), self._book.attempt("loaders"):
                    batches.read_batch(loader, batch, args[0]._num_workers)
            else:
                loader.fields = None
        elif error is StopIteration:
            batches.exhausted(loader)
        if self._random_state is not None:
            self._random_state = random_state()
        if not torch.is_grad_enabled() or (is_held_out and error is None):
            self._interludes.other_loader |= is_held_out
            self._interludes.open()

    def grad_mode(self, args: Any, kwargs: Any) -> None:
        if not self._running and not self._backward_depth:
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
        if self._running or self._backward_depth or self._in_loader or bool(enabled) == torch.is_grad_enabled():
            return
        if is_capturing():
            self._interludes.abandon()
        elif enabled:
            self._interludes.close()
        elif self._calls.is_stepped or not self._calls.backwards or not self._optimizers.leader:
            self._interludes.open()

    def eval_called(self, args: Any, kwargs: Any) -> None:
        self._interludes.eval_called(args[0])

    # The run

    def interrupt(self) -> None:
        """Events have been missed, so whatever spans them is dropped."""
        self._bystanders.end()
        self._interludes.abandon()
        self._forget_the_step()
        self._running, self._backward_depth, self._in_loader, self._stale = [], 0, False, None
        self._calls.is_complete = False
        for optimizer in self._optimizers:
            optimizer.wait, optimizer.backwards_then = None, self.backwards

    def finish(self) -> None:
        self._bystanders.end()
        self._interludes.note_evaluation()
        for optimizer in self._optimizers:
            optimizer.poll_schedulers()
        self._running, self._backward_depth = [], 0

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
        loop["repeats"], loop["units"] = self._batches.export(), self._units.export()
        loop["series"] = self._steps.gradients.series()
        loop["first_affected"] = dict(self._steps.gradients.first_affected)
        if silence := self.replicas.silence():
            loop["blind"]["ranks"] = silence
        if self._cast.is_sharded:
            loop["blind"]["sharding"] = "the weights are sharded between ranks"


def _innermost(optimizer: Any) -> Any:
    """The optimizer inside the wrappers of Accelerate and Lightning, or None."""
    for _ in range(4):
        fields = getattr(optimizer, "__dict__", {})
        if "param_groups" in fields:
            return optimizer
        optimizer = fields.get("optimizer") or fields.get("_optimizer")
    return None


def _is_within_a_step() -> bool:
    """Whether the step whose hook is running was called by another step."""
    frame, steps = sys._getframe().f_back, 0
    while frame is not None:
        steps += frame.f_code.co_name == "wrapper" and "pre_hook" in frame.f_code.co_varnames
        frame = frame.f_back
    return steps > 1
