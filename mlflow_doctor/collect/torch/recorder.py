"""Turns the calls that the hooks report into loop events, and keeps the count of steps. Each hook names its method."""

from __future__ import annotations

import time
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np
import torch

from mlflow_doctor.collect.loop import events
from mlflow_doctor.collect.loop.location import framework, user_line
from mlflow_doctor.collect.loop.sampler import OPENING_STEPS
from mlflow_doctor.collect.loop.values import attributes, is_a, items
from mlflow_doctor.collect.torch import compat, late_reads
from mlflow_doctor.collect.torch.batch_data import field_checksums
from mlflow_doctor.collect.torch.compat import is_capturing, is_in_backward, unnoticed
from mlflow_doctor.collect.torch.fast_path import FastPath
from mlflow_doctor.collect.torch.graph import Graph
from mlflow_doctor.collect.torch.loaders import Batch
from mlflow_doctor.collect.torch.loop import SAMPLED_A_STEP, WALKED_A_STEP, LightCheck, TorchLoop
from mlflow_doctor.collect.torch.models import Model
from mlflow_doctor.collect.torch.optimizers import OptimizerRecord
from mlflow_doctor.collect.torch.router import ROUTER
from mlflow_doctor.core.errors import describe
from mlflow_doctor.core.evidence.time import BACKWARD, DATA, EVALUATION, FORWARD, OPTIMIZER, OTHER
from mlflow_doctor.core.signals import reraise_if_from_signal

_WALKED_WITHOUT_STEPS = 10
_TRACED_AN_EVALUATION, _TRACED_IN_EVALUATION = 4, 8
"""The batches whose forward pass is traced, in one evaluation and in all."""


@dataclass(slots=True)
class _RunningStep:
    optimizer: OptimizerRecord
    leads: bool
    has_closure: bool
    """Then backward runs inside the step, as under Lightning and with LBFGS."""
    is_void: bool
    """A GradScaler has told a fused optimizer to change nothing."""
    depth: int = 1
    """Above 1 within `super().step()`."""


class Recorder:
    def __init__(self, loop: TorchLoop) -> None:
        self.loop = loop
        self.missed_calls = False
        """Set when a call was cut short, so that whatever spans it is dropped before the next."""
        self._emit, self._sampler = loop.dispatcher.emit, loop.sampler
        self._timer = loop.timer
        self._running: list[_RunningStep] = []
        self._graph: Graph | None = None
        self._traced_evaluations: list[int] = []
        self._is_grad_enabled = True
        """For the user's code, at this call."""
        self._is_evaluating = False
        self._fast_path = FastPath(loop)

    def receive(self, call: str, details: tuple[Any, ...], inside_compiled: bool) -> None:
        loop, sampler = self.loop, self._sampler
        self._is_grad_enabled, loop.inside_compiled = torch.is_grad_enabled(), inside_compiled
        loop.catch_up()
        if self.missed_calls:
            unnoticed(self.interrupt)
        if sampler.sampling:
            began = time.perf_counter()
            unnoticed(getattr(self, call), *details)
            sampler.spent += time.perf_counter() - began
        else:
            unnoticed(getattr(self, call), *details)
        loop.is_in_step = bool(self._running)
        self._fast_path.choose(call, self._is_evaluating)
        if loop.forward_tracer.is_wanted and not loop.is_fetching:
            loop.forward_tracer.resume()

    # Data

    def before_pass(self, args: Any, kwargs: Any) -> None:
        self._timer.begin(DATA if self._is_grad_enabled else EVALUATION)

    def after_pass(self, args: Any, kwargs: Any, iterator: Any, error: Any) -> None:
        self.loop.timing.begin_pass()

    def before_batch(self, args: Any, kwargs: Any) -> None:
        self._timer.begin(DATA)
        tracer, self.loop.is_fetching = self.loop.forward_tracer, True
        if tracer.is_wanted:
            tracer.stop() if tracer.saw_module else tracer.pause()
        if self._is_evaluating:  # Making an iterator draws a seed, which would pass for dropout.
            self._end_evaluation(is_clean=compat.batches_returned(args[0]) > 0)
        if self.loop.dispatcher.wants(events.BatchRequested):
            self._emit(events.BatchRequested())

    def after_batch(self, args: Any, kwargs: Any, data: Any, error: Any) -> None:
        loop, loaders, enabled = self.loop, self.loop.loaders, self._is_grad_enabled
        loop.is_fetching = False
        if error is not None:
            self._timer.mark(*((DATA, OTHER) if enabled else (EVALUATION, EVALUATION)))
            if error is StopIteration:
                loaders.note_end(args[0])
            if not enabled:
                self._begin_evaluation(held_out=False)
            return
        source = loaders.pass_of(args[0])
        batch = loaders.note_batch(source, source.read_batch(args[0], data), enabled)
        held_out, for_training = loaders.is_held_out(source), enabled
        is_wanted = loop.dispatcher.wants(events.BatchFetched) or loop.ranks.due
        if enabled and (held_out or is_wanted) and (trained := loop.registry.trained()):
            for_training = any(model.is_training() for model in trained)
        if is_wanted and not is_capturing():
            is_examined = len(source.pending) <= WALKED_A_STEP and loop.backwards_in_step < SAMPLED_A_STEP
            if enabled and ((is_examined and self._sampler.sampling) or loop.ranks.due):
                batch.checksums = field_checksums(batch)
            self._emit(events.BatchFetched(data, batch.indices, for_training), is_examined)
        loop.timing.end_fetch(for_training if held_out else enabled, is_first=source.taken == 1)
        if held_out or not enabled:
            self._begin_evaluation(held_out)

    # The forward pass

    def module_called(self, call: Any, depth: int) -> None:
        if self.loop.inside_compiled or is_capturing():
            self.loop.saw_compiled |= self.loop.inside_compiled
            self.loop.forward_tracer.stop()
        else:
            self._emit(events.ModuleCalled(call.module, call.args, call.kwargs, depth, self._is_grad_enabled))

    def dropout_called(self, module: Any, call: Any) -> None:
        if type(call["p"]) is float and call["p"] > 0:
            self._emit(events.DropoutCalled(module, call["training"] is True))

    def loss_computed(self, function: str, arguments: Any, result: Any) -> None:
        if not (self.loop.inside_compiled or is_capturing()):
            self._emit(events.LossComputed(function, dict(arguments), result, self._is_grad_enabled))

    # Backward

    def before_backward(self, args: Any, kwargs: Any) -> None:
        loop, sampler = self.loop, self._sampler
        if is_in_backward():  # A reentrant checkpoint calls backward inside backward.
            return
        self._timer.mark(FORWARD, BACKWARD)
        if loop.forward_tracer.is_wanted:
            loop.forward_tracer.stop()
        count, self._is_evaluating = loop.count_backward(), False
        if not is_capturing():
            given = args[0] if args else kwargs.get("tensors")
            losses = [given] if is_a(given, torch.Tensor) else items(given) or []
            event = events.BackwardStarted(losses[0] if len(losses) == 1 else None, partial(self._walk, losses))
            try:
                self._start_backward(event, count)
            finally:
                if self._graph is not None:
                    self._graph.release()
                    self._graph = None
        elif sampler.sampling:
            self._emit(events.SamplingInterrupted())
        loop.is_stepped = loop.was_zeroed = False

    def _start_backward(self, event: events.BackwardStarted, count: int) -> None:
        loop, sampler = self.loop, self._sampler
        if loop.backwards == 1:
            loop.framework = framework()
        if ROUTER.loads:
            self.state_loaded()
        self._deliver_losses()
        if loop.late_reads.waiting:
            loop.late_reads.deliver(may_wait=sampler.sampling)
        if type(loss := event.loss) is torch.Tensor and late_reads.is_at_hand(loss) and not loss.ndim:
            self._loss_read(loop.step, loop.loaders.in_use, loss.tolist())
        elif is_a(loss, torch.Tensor) and loss.numel() == 1:
            loop.late_reads.read(loss, partial(self._loss_read, loop.step, loop.loaders.in_use))
        if not sampler.sampling:
            for is_as_expected in loop.expectations:
                is_as_expected()
        self._emit(event, False)
        is_overdue = count > 2 * loop.longest_step and (count <= _WALKED_WITHOUT_STEPS or count.bit_count() <= 2)
        is_walked = (sampler.sampling and count <= WALKED_A_STEP) or (is_overdue and not loop.on_standby)
        graph = event.graph() if is_walked or loop.ranks.due else None
        if sampler.sampling and count <= SAMPLED_A_STEP:
            loop.dispatcher.emit_sampled(event)
        if is_walked and graph is not None:
            with np.errstate(all="ignore"):
                self._emit(events.GraphWalked(graph, event.loss))
            if is_overdue and count >= 16:
                loop.request_check()
        if loop.ranks.due:
            loop.ranks.publish(loop.step, event.graph)

    def _loss_read(self, step: int, batches: list[Batch], value: Any) -> None:
        while type(value) is list:
            value = value[0]
        self.loop.delivered_loss = value
        self._emit(events.LossRead(value, step, batches))

    def _deliver_losses(self) -> None:
        while self.loop.ordinary_losses:
            self._emit(events.LossRead(*self.loop.ordinary_losses.popleft()))

    def _walk(self, losses: list[Any]) -> Graph:
        """Walk the graph, once, and meet the models and optimizers of the parameters that it reaches."""
        loop = self.loop
        if self._graph is None:
            try:
                self._graph = Graph(losses)
            except Exception as error:
                reraise_if_from_signal()
                loop.unobserved["graph"] = f"the probe could not read the graph: {describe(error)}"
                self._graph = Graph([])
                self._graph.is_partial = True
            reached = self._graph.parameters()
            loop.registry.meet([tensor for tensor, _ in reached], at_step=False)
            records = {record: order for tensor, order in reached if (record := loop.registry.find(tensor))}
            for record, order in records.items():
                record.used_at = order + 1
            loop.optimizers.find_idle(loop.registry, list(records), loop.backwards)
            is_wrapped = any(model.is_compiled for model in loop.registry.models)
            loop.saw_compiled |= self._graph.is_compiled or loop.inside_compiled or is_wrapped
        return self._graph

    def after_backward(self, args: Any, kwargs: Any, result: Any, error: Any) -> None:
        if not is_in_backward():
            self._timer.mark(BACKWARD, OPTIMIZER if self._running else OTHER)
            self._emit(events.BackwardFinished())
            if not self.loop.step and self.loop.backwards < OPENING_STEPS:  # There may be no torch optimizer.
                self.loop.trace_forward()

    # The update

    def zero_grad(self, args: Any, kwargs: Any) -> None:
        self.loop.was_zeroed = True
        self._emit(events.GradientsZeroed())

    def unscale(self, args: Any, kwargs: Any) -> None:
        if args[0].is_enabled() and not is_capturing():
            self._emit(events.GradientsUnscaled(_scaled_optimizer(args, kwargs), compat.loss_scale(args[0])))

    def clip_by_norm(self, args: Any, kwargs: Any) -> None:
        norm = args[2] if len(args) > 2 else kwargs.get("total_norm")
        self._clip(args[1] if len(args) > 1 else kwargs.get("max_norm"), norm if is_a(norm, torch.Tensor) else None)

    def clip_by_value(self, args: Any, kwargs: Any) -> None:
        self._clip(args[1] if len(args) > 1 else kwargs.get("clip_value"), None)

    def _clip(self, limit: Any, norm: Any) -> None:
        if not is_in_backward() and not is_capturing():
            self._emit(events.GradientsClipped(float(limit) if is_a(limit, int | float) else None, norm))

    def before_step(self, optimizer: Any, args: Any, kwargs: Any) -> None:
        loop, running = self.loop, self._running
        if is_in_backward():
            loop.unobserved["steps"] = "the optimizer steps inside backward"
            return
        if running and compat.steps_on_the_stack() < 2:  # An exception left that step, so we were not told of its end.
            running.clear()
        if running and running[-1].optimizer.reference() is optimizer:
            running[-1].depth += 1
            return
        known, self._is_evaluating = loop.known(optimizer), False
        is_readable = not is_capturing()
        is_sampled = is_readable and self._sampler.sampling
        found_inf = attributes(optimizer).get("found_inf") if is_sampled else None
        is_void = found_inf is not None and bool(found_inf)
        has_closure = any(map(callable, (*args[1:], *kwargs.values())))
        step = _RunningStep(known, not (running or is_void) and loop.optimizers.leads(known), has_closure, is_void)
        running.append(step)
        self._timer.begin(OPTIMIZER)
        if is_void or not is_readable:
            return
        if not known.subject:
            loop.optimizers.introduce(known, loop.registry, loop.epochs or 0)
        elif is_sampled:
            known.list_parameters(loop.registry)
        if is_sampled:
            known.read_rates()
        if loop.forward_tracer.is_wanted and not has_closure:
            loop.forward_tracer.stop()
        self._emit(events.StepStarted(optimizer, step.leads))
        if not has_closure and loop.dispatcher.wants(events.GradientsReady):
            self._emit(events.GradientsReady(optimizer, step.leads, attributes(optimizer).get("grad_scale")))

    def after_step(self, optimizer: Any) -> None:
        loop, running = self.loop, self._running
        if not running and not is_in_backward():  # The start of this step was muted.
            known = loop.known(optimizer)
            if known.steps and known.backwards_then == loop.backwards:  # This is the outer call of `super().step()`.
                return
            if not known.subject:
                loop.optimizers.introduce(known, loop.registry, loop.epochs or 0)
            running.append(_RunningStep(known, loop.optimizers.leads(known), has_closure=False, is_void=False))
        if not running or running[-1].optimizer.reference() is not optimizer:
            return
        step = running[-1]
        step.depth -= 1
        if not step.depth:
            self._timer.mark(OPTIMIZER, OPTIMIZER if len(running) > 1 else OTHER)
        if step.depth or running.pop().is_void:
            return
        known = step.optimizer
        known.count_step(loop.step, loop.backwards)
        if step.has_closure and loop.dispatcher.wants(events.GradientsReady) and not is_capturing():
            self._emit(events.GradientsReady(optimizer, step.leads, None))
        if self._sampler.has_light_check(loop.step) and not is_capturing():
            self._emit(LightCheck(optimizer))
        if loop.dispatcher.wants(events.StepFinished) and not is_capturing():
            self._emit(events.StepFinished(optimizer, step.leads))
        loop.is_stepped = True
        loop.ranks.note_step(known)
        if step.leads:
            loop.timing.end_step(optimizer)
            loop.step += 1
            self._advance()

    def _advance(self) -> None:
        loop, sampler = self.loop, self._sampler
        was_sampling = sampler.sampling
        if sampler.advance(loop.step):
            loop.request_check()
        if was_sampling and not sampler.sampling:
            self._emit(events.SamplingInterrupted())
        if loop.step < OPENING_STEPS:
            loop.trace_forward()

    def after_scaled_step(self, args: Any, kwargs: Any, result: Any, error: Any) -> None:
        loop, optimizer = self.loop, _scaled_optimizer(args, kwargs)
        if error is not None or optimizer is None or not args[0].is_enabled():
            return
        known = loop.known(optimizer)
        if known.steps and known.backwards_then == loop.backwards:
            return
        # The scaler found a gradient that is not finite. That is routine, and tells nothing of the parameters.
        known.skipped += 1
        known.location, known.backwards_then, loop.is_stepped = known.location or user_line(), loop.backwards, True
        self._emit(events.StepSkipped(optimizer))
        self._emit(events.SamplingInterrupted())

    def scheduler_step(self, args: Any, kwargs: Any) -> None:
        scheduler = vars(args[0]).get("o", args[0])
        if (optimizer := compat.innermost_optimizer(vars(scheduler).get("optimizer"))) is not None:
            known = self.loop.known(optimizer)
            if known.schedulers.note_step(scheduler, self.loop.backwards, known.steps + known.skipped):
                self._emit(events.SchedulerStepped(scheduler, optimizer))

    # Evaluation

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
        if self._running or self.loop.is_fetching or bool(enabled) == self._is_grad_enabled:
            return
        if self.loop.is_step_due() or is_in_backward() or is_capturing():  # This is clipping, or part of the step.
            self._is_evaluating = False
        elif not enabled:
            self._begin_evaluation(held_out=False)
            if not all(map(Model.is_training, self.loop.registry.trained())):  # A teacher's pass is part of forward.
                self._timer.begin(EVALUATION)
        elif self._is_evaluating:
            if self._timer.phase == EVALUATION:
                self._timer.begin(OTHER)
            self._end_evaluation(is_clean=True)

    def _begin_evaluation(self, held_out: bool) -> None:
        self._is_evaluating, trained = True, self.loop.registry.trained()
        is_new = self._traced_evaluations.count(self.loop.backwards) < _TRACED_AN_EVALUATION
        is_due = is_new and len(self._traced_evaluations) < _TRACED_IN_EVALUATION
        if is_due and not self.loop.forward_tracer.is_wanted and (held_out or not all(map(Model.is_training, trained))):
            self._traced_evaluations.append(self.loop.backwards)
            self.loop.trace_forward()
        self._emit(events.EvaluationStarted(held_out))

    def _end_evaluation(self, is_clean: bool) -> None:
        self._is_evaluating = False
        if is_clean:
            self._emit(events.EvaluationEnded())

    def eval_called(self, args: Any, kwargs: Any) -> None:
        if self._is_evaluating and not self._is_grad_enabled:
            self._timer.begin(EVALUATION)
        self._emit(events.EvalModeSet(args[0]))

    # Saved state

    def state_loaded(self) -> None:
        while ROUTER.loads:
            reference, *keys = ROUTER.loads.popleft()
            if (target := reference()) is not None:
                self._emit(events.StateLoaded(target, *keys))

    def state_saved(self, args: Any, kwargs: Any) -> None:
        self._timer.note_saving()
        self._emit(events.StateSaved(args[0]))

    def after_save(self, args: Any, kwargs: Any, result: Any, error: Any) -> None:
        self._timer.note_saving()
        self._timer.begin(self._timer.phase)

    # The run

    def interrupt(self) -> None:
        self.missed_calls = self._is_evaluating = self.loop.is_fetching = False
        self._running.clear()
        self._timer.skip()
        self.loop.timing.stop()
        self.loop.forward_tracer.stop()
        for known in self.loop.optimizers:
            known.backwards_then = self.loop.backwards
        self._emit(events.SamplingInterrupted())

    def reopen(self) -> None:
        self.loop.opened_at = time.time()
        self.loop.request_samples()
        self.interrupt()

    def finish(self) -> None:
        self.loop.timing.stop()
        if self._is_evaluating:
            self._end_evaluation(is_clean=True)
        self._deliver_losses()
        if not is_capturing():
            self.loop.late_reads.deliver(may_wait=True)
        self._emit(events.RunEnded())
        self.loop.forward_tracer.stop()


def _scaled_optimizer(args: Any, kwargs: Any) -> Any:
    return compat.innermost_optimizer(args[1] if len(args) > 1 else kwargs.get("optimizer"))
