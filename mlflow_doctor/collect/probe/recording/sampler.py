"""What is done with the events of a sampled step. Only here is anything read from a device."""

from __future__ import annotations

import contextlib
import sys
import time
from collections.abc import Iterator
from typing import TYPE_CHECKING, Any

from mlflow_doctor.collect.probe.autograd.graph import as_roots
from mlflow_doctor.collect.probe.data.batches import Loader
from mlflow_doctor.collect.probe.facts import user_line
from mlflow_doctor.collect.probe.modules.reading_code import steps_something_else
from mlflow_doctor.collect.probe.recording.observers import Observers
from mlflow_doctor.collect.probe.tensors import is_capturing, is_in_backward, random_state
from mlflow_doctor.collect.probe.updates.optimizers import Optimizer, innermost
from mlflow_doctor.collect.probe.updates.steps import Step

if TYPE_CHECKING:
    from mlflow_doctor.collect.probe.recording.watch import Watch

_EXAMINED_A_STEP = 2
_FOLLOWED_A_STEP = 32
"""The backward passes of a sampled step whose graph is walked, and whose gradients are followed."""
_EXAMINED_WITHOUT_STEPS = 10


class Sampler:
    def __init__(self, watch: Watch, seen: Observers) -> None:
        self.running: list[Step] = []
        """The sampled calls of `optimizer.step` that have not returned, innermost last."""
        self._watch, self._seen, self._book = watch, seen, seen.book
        self._is_unscaled = False
        self._followed = 0
        """The backward passes that have been followed since sampling last began."""
        self._random_state: bytes | None = None

    @contextlib.contextmanager
    def _sampling(self) -> Iterator[None]:
        began = time.perf_counter()
        yield
        self._seen.schedule.spent += time.perf_counter() - began

    def after_batch(self, loader: Loader, batch: Any, workers: int, is_for_training: bool) -> None:
        seen = self._seen
        is_sampled = seen.schedule.sampling and (
            seen.calls.is_stepped or seen.calls.backwards < _EXAMINED_WITHOUT_STEPS
        )
        if (is_sampled or seen.replicas.due) and is_for_training and loader.unused <= 2 and not is_capturing():
            with self._sampling(), self._book.attempt("loaders"):
                seen.batches.read_batch(loader, batch, workers)
        if self._random_state is not None:
            self._random_state = random_state()

    def before_backward(self, roots: Any, is_step_late: bool, was_zeroed: bool) -> None:
        """Also called, though the step is not sampled, when it is late or ranks are due to be compared."""
        seen, watch = self._seen, self._watch
        sampling, count = seen.schedule.sampling, seen.calls.backwards
        seen.bystanders.at_backward(() if is_capturing() else as_roots(roots))
        if sampling:
            seen.calls.backward()
        if count == 1:
            # Inside a compiled function, calls such as clipping become part of a graph and are not seen.
            seen.calls.is_complete = sampling and not watch.inside_compiled
        is_exchanged = bool(seen.replicas.due)
        is_overdue = is_step_late and (count <= _EXAMINED_WITHOUT_STEPS or count.bit_count() <= 2)
        is_examined = (sampling and count <= _EXAMINED_A_STEP) or (is_overdue and not watch.on_standby)
        is_followed = sampling and count <= _FOLLOWED_A_STEP
        if sampling and count == _FOLLOWED_A_STEP + 1:
            seen.steps.ledger.forget_uncleared()
        if sampling and count > 1 and was_zeroed and not is_capturing():
            with self._sampling():
                seen.waste.before_backward(count, seen.batches.feeding)
        if not (is_examined or is_exchanged or is_followed) or is_capturing():
            return
        with self._sampling():
            if is_examined or is_exchanged:
                self._examine(roots, count, is_examined, is_exchanged)
            if is_followed:
                self._follow(is_examined and seen.inspector.ran_in_training_mode)
        if is_examined and is_overdue and count >= 16:
            watch.request_look()

    def _examine(self, roots: Any, count: int, is_examined: bool, is_exchanged: bool) -> None:
        seen, location = self._seen, user_line()
        self._watch.tracer.attach()
        seen.inspector.saw_compiled |= self._watch.inside_compiled
        reached = seen.inspector.inspect(as_roots(roots), location, is_examined, count == 1)
        seen.interludes.note_first_use(seen.cast.living())
        if is_examined:
            seen.optimizers.find_idle(seen.cast.census, reached, seen.backwards)
            for optimizer in seen.optimizers:
                optimizer.note_waiting(reached, seen.backwards, seen.discarded, seen.batches.epochs or 0, location)
        if count == 1 and seen.schedule.sampling and (max(seen.calls.lengths) > 1 or not self._book.step):
            seen.waste.begin(reached)
        if is_exchanged:
            with self._book.attempt("ranks"):
                seen.replicas.publish(seen.batches.latest_checksum, self._watch.tracer.latest_arguments, location)

    def _follow(self, ran_in_training_mode: bool) -> None:
        steps, cast = self._seen.steps, self._seen.cast
        self._followed += 1
        steps.ledger.before_backward(cast.parameters())
        models = cast.living()
        for model in models:
            steps.modes.at_backward(model, ran_in_training_mode and len(models) == 1)
        state, self._random_state = self._random_state, None
        if state is not None and any(model.is_trained and model.active_layers("dropout") for model in models):
            self._book.note("train_random", "none" if random_state() == state else "draws", when="dropout is on")

    def after_backward(self) -> None:
        if is_in_backward():
            return
        self._seen.waste.after_backward(self._seen.batches.feeding)
        if self._seen.calls.backwards <= _FOLLOWED_A_STEP:
            with self._sampling():
                self._seen.steps.ledger.after_backward()

    def unscale(self) -> None:
        self._seen.calls.add("unscale")
        self._seen.waste.note_rescaling()
        self._is_unscaled = self._seen.steps.ledger.rescaled = True

    def clip(self) -> None:
        if not is_in_backward() and not is_capturing():
            self._seen.calls.add("clip")
            self._seen.waste.note_rescaling()
            with self._sampling():
                self._seen.steps.ledger.before_clipping(self._seen.cast.parameters())

    def before_scaled_step(self, scaler: Any) -> None:
        steps = self._seen.steps
        if not is_capturing():
            self._seen.calls.add("scaler")
            if steps.ledger.rescaled and not self._is_unscaled:
                steps.scale = scaler.get_scale()

    def before_step(self, optimizer: Any, has_closure: bool) -> None:
        seen = self._seen
        if is_in_backward() or is_capturing():
            return
        if self.running and not _is_within_a_step():  # an exception left that step, so we were not told of its end
            self.running.clear()
        if self.running and self.running[-1].optimizer.reference() is optimizer:  # `super().step()`
            self.running[-1].depth += 1
            return
        seen.interludes.abandon()
        known = seen.optimizers.of(optimizer, seen.backwards)
        with self._sampling():
            found_inf = getattr(optimizer, "found_inf", None)  # a fused optimizer skips such a step by itself
            if found_inf is not None and bool(found_inf):
                self.running.append(Step(known, leads=False, has_closure=False, is_void=True))
                return
            if not known.subject:
                self._meet(known)
            if seen.calls.backwards > _FOLLOWED_A_STEP:  # after a long attack in eval mode, the last is what trains
                for model in seen.cast.living():
                    seen.steps.modes.at_backward(model, graph_says_training=False)
            seen.waste.at_step(known, seen.calls.backwards)
            step = Step(known, not self.running and seen.optimizers.leads(known), has_closure)
            self.running.append(step)
            if has_closure or self._followed:
                seen.steps.begin(step, seen.was_zeroed)

    def meet(self, known: Optimizer) -> None:
        """For an optimizer whose first step was not sampled."""
        if not known.subject:
            with self._sampling():
                self._meet(known)

    def _meet(self, known: Optimizer) -> None:
        seen = self._seen
        seen.optimizers.name_for_facts(known)
        seen.steps.enrol(known)
        for scheduler in seen.cast.census.schedulers():
            if innermost(vars(scheduler).get("optimizer")) is known.reference():
                known.schedulers.of(scheduler)
        known.epochs_then = seen.batches.epochs or 0
        if known.schedulers:
            is_early = known.schedulers.steps_before_first > 0
            self._book.note("scheduler_start", "early" if is_early else "after", known.subject)
            with self._book.attempt("code"):
                known.schedulers.has_call = steps_something_else()

    def end_step(self, step: Step) -> None:
        seen, known = self._seen, step.optimizer
        if step.readings and self._followed:
            with self._sampling():
                seen.steps.end(step, seen.was_zeroed, {each for each in seen.optimizers if each.steps} | {known})
                seen.bystanders.settle()
                seen.interludes.choose_models()
        elif not seen.backwards and known.is_standard and all(each.grad is None for each in known.tensors()):
            with self._sampling():
                self._note_empty_step(known)
        seen.calls.step(known.subject, known.location, bool(known.schedulers))
        seen.steps.scale, self._is_unscaled = 1.0, False

    def _note_empty_step(self, known: Optimizer) -> None:
        """A loop that only winds a schedule forward has no `zero_grad`, and MeZO moves the weights by hand."""
        seen = self._seen
        was_zeroed, seen.was_zeroed = seen.was_zeroed, False
        if known.has_same_weights() and was_zeroed:
            seen.empty_steps += 1
            self._book.note("backward", "never called", known.subject, location=known.location)

    def prepare_next_step(self, known: Optimizer) -> None:
        seen = self._seen
        if is_capturing():
            return
        with self._sampling():
            records = seen.steps.records(known)
            seen.steps.ledger.follow_gradients(records)
            self._random_state = random_state()
            if not seen.inspector.saw_compiled and not self.running:
                seen.bystanders.begin(records)

    def forget_the_step(self) -> None:
        seen = self._seen
        self._followed, self._random_state, self._is_unscaled = 0, None, False
        seen.bystanders.end()
        seen.waste.abandon()
        seen.steps.ledger.reset(seen.cast.parameters())
        seen.steps.modes.reset()


def _is_within_a_step() -> bool:
    """Whether the step whose hook is running was called by another step."""
    frame, steps = sys._getframe().f_back, 0
    while frame is not None:
        steps += frame.f_code.co_name == "wrapper" and "pre_hook" in frame.f_code.co_varnames
        frame = frame.f_back
    return steps > 1
