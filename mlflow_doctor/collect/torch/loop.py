"""The state of one run's loop, which the recorder keeps and observers read as `self.loop`."""

from __future__ import annotations

import threading
import time
from collections import deque
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from mlflow_doctor.collect.loop.dispatcher import EventDispatcher
from mlflow_doctor.collect.loop.events import Event
from mlflow_doctor.collect.loop.facts import CountingObserver
from mlflow_doctor.collect.loop.location import user_line
from mlflow_doctor.collect.loop.sampler import Sampler
from mlflow_doctor.collect.loop.timer import PhaseTimer
from mlflow_doctor.collect.torch.forward_trace import ForwardTracer
from mlflow_doctor.collect.torch.gradients import GradientTracker
from mlflow_doctor.collect.torch.late_reads import LateReads
from mlflow_doctor.collect.torch.loaders import Batch, Loaders
from mlflow_doctor.collect.torch.optimizers import OptimizerRecord, Optimizers
from mlflow_doctor.collect.torch.ranks import Ranks
from mlflow_doctor.collect.torch.registry import ModelRegistry
from mlflow_doctor.collect.torch.timing import Timing
from mlflow_doctor.core.evidence.loop import LoopCounts
from mlflow_doctor.core.evidence.time import BACKWARD, DATA, FORWARD, OPTIMIZER, OTHER, Position

WALKED_A_STEP, SAMPLED_A_STEP = 2, 32
"""The backward passes of a sampled step whose graph is walked, and those whose start counts as sampled."""
_MOST_WAITING_LOSSES = 4096


@dataclass(slots=True)
class LightCheck(Event):
    """Ends an optimizer's step on each sampled step and on a few others. A listener must not wait for a device."""

    optimizer: Any


class TorchLoop:
    """`observer.Loop` documents the public part. The rest is for the built-in observers."""

    user_line = staticmethod(user_line)

    def __init__(
        self,
        request_check: Callable[[], None],
        lock: Any,
        on_failure: Callable[[str, BaseException], None],
        on_standby: bool,
    ) -> None:
        self.step = self.backwards = self.backwards_in_step = 0
        self.step_lengths: tuple[int, ...] = (1,)
        """The backward passes in each of the latest steps. They vary where optimizers take turns, as in a GAN."""
        self.longest_step = 1
        self.delivered_loss = 0.0
        self.ordinary_losses: deque[tuple[float, int, list[Batch]]] = deque(maxlen=_MOST_WAITING_LOSSES)
        """Those that observers have not been told of yet."""
        self.expectations: list[Callable[[], bool]] = []
        """Cheap checks, made at each backward that no observer wants. One that fails asks to hear that backward."""
        self.is_stepped = self.was_zeroed = False
        """Since the latest backward."""
        self.is_fetching = self.is_in_step = False
        self.discarded = 0
        """The backward passes whose gradients were zeroed with no step between."""
        self.has_training = self.inside_compiled = self.saw_compiled = False
        self.batch_size: int | None = None
        self.framework = ""
        self.opened_at = time.time()
        self.on_standby = on_standby
        self.unobserved: dict[str, str] = {}
        self.sampler = Sampler(enabled=not on_standby)
        self.dispatcher = EventDispatcher(self, self.sampler, on_failure)
        self.registry, self.optimizers, self.loaders = ModelRegistry(on_standby), Optimizers(), Loaders()
        self.gradients = GradientTracker(self.registry)
        self.ranks = Ranks(self.dispatcher.emit, lock, on_standby)
        self.late_reads, self.forward_tracer = LateReads(), ForwardTracer()
        self.queue: deque[tuple[str, float, Any]] = deque()
        """The routine calls that are still to be counted, each with its time and what `FastPath` read from it."""
        self._counting = threading.RLock()
        self.timer = PhaseTimer(self.catch_up)
        self.timing = Timing(self)
        self._request_check = request_check
        self.dispatcher.add([self.gradients])

    @property
    def epochs(self) -> int | None:
        return self.loaders.epochs

    @property
    def rank(self) -> int:
        return self.ranks.rank

    @property
    def world_size(self) -> int:
        return self.ranks.world_size

    def is_step_due(self) -> bool:
        return not self.is_stepped and self.backwards_in_step in self.step_lengths

    def count_backward(self) -> int:
        """Returns which of its step this backward is, from 1."""
        if self.is_stepped:
            count = self.backwards_in_step or 1
            if self.step_lengths != (count,):
                lengths = (*self.step_lengths[-7:], count)
                is_steady = self.backwards == self.backwards_in_step or set(lengths) == {count}
                self.step_lengths = (count,) if is_steady else lengths
                self.longest_step = max(self.longest_step, count)
            self.backwards_in_step = 0
        elif self.was_zeroed and self.backwards:
            self.discarded += 1
        self.backwards += 1
        self.backwards_in_step += 1
        self.has_training, self.is_fetching = True, False
        self.loaders.note_backward(self.step_lengths[-1] - self.backwards_in_step + 1)
        return self.backwards_in_step

    def catch_up(self) -> None:
        """Count the queued calls. Any thread may call this, and must before it reads the counts or the timer."""
        timer, queue = self.timer, self.queue
        with self._counting:
            while queue:
                call, then, found = queue.popleft()
                if call == "before_batch":
                    timer.mark(timer.phase, DATA, then)
                    self.is_fetching = True
                elif call == "after_batch":
                    timer.mark(DATA, OTHER, then)
                    self.loaders.note_batch(found[0], found[1], with_gradients=True)
                    self.is_fetching = False
                elif call == "before_backward":
                    timer.mark(FORWARD, BACKWARD, then)
                    self.count_backward()
                    self.ordinary_losses.append((found, self.step, self.loaders.in_use))
                    self.is_stepped = self.was_zeroed = False
                elif call == "after_backward":
                    timer.mark(BACKWARD, OPTIMIZER if self.is_in_step else OTHER, then)
                elif call == "before_step":
                    timer.mark(timer.phase, OPTIMIZER, then)
                elif call == "after_step":
                    timer.mark(OPTIMIZER, OTHER, then)
                    timer.end_step()
                    found.count_step(self.step, self.backwards)
                    self.step, self.is_stepped = self.step + 1, True

    def modules(self) -> list[Any]:
        return [model.root() for model in self.registry.living()]

    def name_of(self, parameter: Any) -> str:
        return self.registry.name_of(parameter)

    def names_of(self, parameter: Any) -> list[str]:
        return [name] if (name := self.name_of(parameter)) else []

    def known(self, optimizer: Any) -> OptimizerRecord:
        return self.optimizers.of(optimizer, self.backwards)

    def read_later(self, tensor: Any, callback: Callable[[Any], None]) -> None:
        self.late_reads.read(tensor, self.dispatcher.guarded(callback))

    def trace_forward(self) -> None:
        if self.backwards and not (self.saw_compiled or self.on_standby):
            self.forward_tracer.want()

    def request_samples(self) -> None:
        self.sampler.request(self.step)

    def keep_sampling(self) -> None:
        self.sampler.wants_another = True

    def request_check(self) -> None:
        self._request_check()

    def position(self) -> Position:
        """Called from the watchdog's thread."""
        counter, steps = self.ranks.counted_steps() or ("", self.step)
        found = Position(counter, steps, 0 if self.is_stepped else self.backwards_in_step, self.timer.phase)
        if (feeding := self.loaders.feeding) is not None:
            found.batches = feeding.taken or feeding.ended_after
            found.has_left_pass = feeding.iterator() is None or (feeding.refusals > 0 and not feeding.pending)
        return found

    def counts(self) -> LoopCounts:
        records = self.registry.parameters()
        trained = [each for each in records if each.optimizer is not None] or records
        return LoopCounts(
            steps=self.step,
            backwards=self.backwards,
            sampled_steps=self.sampler.sampled_steps,
            epochs=self.epochs,
            batch_size=self.batch_size,
            world_size=self.world_size,
            devices=sorted({record.device for record in trained}),
            parameter_count=self.registry.parameter_count(),
            framework=self.framework,
        )

    def all_unobserved(self) -> dict[str, str]:
        unobserved = {**self.unobserved, **self.dispatcher.unobserved}
        if reason := self.ranks.why_not_compared():
            unobserved["ranks"] = reason
        if any(model.is_sharded for model in self.registry.models):
            unobserved["sharding"] = "the weights are sharded between ranks"
        return unobserved


class TorchObserver(CountingObserver):
    """A built-in observer."""

    loop: TorchLoop
