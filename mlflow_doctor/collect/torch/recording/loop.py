"""The state of one run's loop. The handlers of torch's calls write it, and observers read it as their `Loop`."""

from __future__ import annotations

import time
from collections import deque
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager
from functools import partial

from torch import Tensor, nn
from torch.optim import Optimizer

from mlflow_doctor.collect.loop import location
from mlflow_doctor.collect.loop.sampler import Sampler
from mlflow_doctor.collect.loop.timer import PhaseTimer
from mlflow_doctor.collect.torch.losses import Kind
from mlflow_doctor.collect.torch.patches.wrappers import tell
from mlflow_doctor.collect.torch.probe import Probe
from mlflow_doctor.collect.torch.recording.dispatcher import EventDispatcher
from mlflow_doctor.collect.torch.recording.forward_lines import ForwardLines
from mlflow_doctor.collect.torch.recording.forward_tracer import ForwardTracer
from mlflow_doctor.collect.torch.recording.late_reads import Callback, LateReads
from mlflow_doctor.collect.torch.recording.loaders import Loaders
from mlflow_doctor.collect.torch.recording.model_finder import ModelFinder
from mlflow_doctor.collect.torch.recording.optimizers import Optimizers
from mlflow_doctor.collect.torch.recording.ranks import Ranks
from mlflow_doctor.collect.torch.records.batches import Batch, LoaderPass
from mlflow_doctor.collect.torch.records.gradients import Gradients
from mlflow_doctor.collect.torch.records.training import ModelRecord, OptimizerRecord, ParameterRecord
from mlflow_doctor.core.evidence.loop import Inference, LoopCounts
from mlflow_doctor.core.evidence.time import Position

_REMEMBERED_STEPS = 8
_REMEMBERED_SAVES = 8


class RecordedLoop:
    """A `Loop`, and a `WatchedLoop`. Those protocols describe the parts that have no description here."""

    def __init__(
        self,
        probe: Probe,
        *,
        lock: AbstractContextManager[object],
        request_check: Callable[[], None],
        on_failure: Callable[[str, BaseException], None],
        on_standby: bool,
    ) -> None:
        self.step = 0
        self.backwards = 0
        self.backwards_in_step = 0
        self.step_lengths: tuple[int, ...] = (1,)
        self.longest_step = 1
        self.discarded = 0
        self.batch_size: int | None = None
        self.framework = ""
        self.opened_at = time.time()
        self.on_standby = on_standby
        self.has_training = False
        self.saw_compiled = False
        self.reads_loss_late = False
        self.unobserved: dict[str, str] = {}

        # Where the loop is at the call that is being heard.
        self.inside_compiled = False
        self.is_grad_enabled = True
        """Whether gradients are on for the user's code. For observers they never are."""
        self.is_fetching = False
        self.is_in_step = False
        self.is_evaluating = False
        self.is_stepped = False
        """Whether an optimizer has stepped since the latest backward."""
        self.was_zeroed = False
        self.evaluated_until = 0.0
        self.saved_at: deque[float] = deque(maxlen=_REMEMBERED_SAVES)

        self.sampler = Sampler(is_enabled=not on_standby)
        self.timer = PhaseTimer()
        self.dispatcher = EventDispatcher(self, self.sampler, on_failure)
        self.emit = self.dispatcher.emit
        self.finder = ModelFinder(on_standby)
        self.optimizer_records = Optimizers(self.finder, probe.creation_line)
        self.loaders = Loaders()
        self.gradients = Gradients()
        self.ranks = Ranks(probe, self.emit, lock, on_standby)
        self.late_reads = LateReads()
        self.forward_tracer = ForwardTracer(partial(tell, probe))
        self.forward_lines = ForwardLines()
        self.creation_line = probe.creation_line
        self._probe = probe
        self._request_check = request_check

    # For the handlers

    def count_backward(self) -> None:
        if self.is_stepped:
            self._note_step_length(self.backwards_in_step or 1)
            self.backwards_in_step = 0
        elif self.was_zeroed and self.backwards:
            self.discarded += 1
        self.backwards += 1
        self.backwards_in_step += 1
        self.is_stepped = False
        self.has_training = True
        earlier = self.loaders.in_use
        self.loaders.note_backward(backwards_left=self.step_lengths[-1] - self.backwards_in_step + 1)
        if self.loaders.in_use is not earlier:  # Several backwards may be for one batch, as in a GAN.
            for batch in self.loaders.in_use:
                self.timer.samples += len(batch.indices or ())

    def count_step(self, optimizer: OptimizerRecord) -> None:
        optimizer.steps += 1
        optimizer.last_step = self.step
        optimizer.skipped = 0
        optimizer.backwards_then = self.backwards
        self.is_stepped = True

    def _note_step_length(self, length: int) -> None:
        if self.step_lengths == (length,):
            return
        lengths = (*self.step_lengths, length)[-_REMEMBERED_STEPS:]
        is_first_step = self.backwards == self.backwards_in_step
        if is_first_step or set(lengths) == {length}:
            lengths = (length,)
        self.step_lengths = lengths
        self.longest_step = max(self.longest_step, length)

    def is_step_due(self) -> bool:
        return not self.is_stepped and self.backwards_in_step in self.step_lengths

    def counts(self) -> LoopCounts:
        parameters = self.parameters()
        trained = [parameter for parameter in parameters if parameter.optimizer is not None]
        return LoopCounts(
            steps=self.step,
            backwards=self.backwards,
            sampled_steps=self.sampler.sampled_steps,
            epochs=self.epochs,
            batch_size=self.batch_size,
            world_size=self.world_size,
            devices=sorted({parameter.device for parameter in trained or parameters}),
            parameter_count=self.finder.parameter_count(),
            framework=self.framework,
        )

    def inference(self) -> Inference | None:
        """Return the record of a run that has only evaluated so far."""
        if self.has_training or self.was_zeroed or not self.evaluated_until:
            return None
        if self.is_evaluating:
            return Inference(since=self.opened_at, until=time.time())
        return Inference(since=self.opened_at, until=self.evaluated_until)

    # For the watchdog, from its own thread

    def progress(self) -> tuple[int, int]:
        return self.step, self.backwards

    def position(self) -> Position:
        counter, steps = self.ranks.counted_steps() or ("", self.step)
        position = Position(counter, steps, self.backwards_in_step, self.timer.phase)
        if self.is_stepped:
            position.backwards = 0
        source = self.feeding
        if source is not None:
            position.batches = source.taken or source.ended_after
            position.has_left_pass = source.iterator() is None or (source.refusals > 0 and not source.pending)
        return position

    # For observers

    @property
    def epochs(self) -> int | None:
        return self.loaders.epochs

    @property
    def is_sampled(self) -> bool:
        return self.sampler.is_sampling

    @property
    def rank(self) -> int:
        return self.ranks.rank

    @property
    def world_size(self) -> int:
        return self.ranks.world_size

    @property
    def fetching(self) -> LoaderPass | None:
        return self.loaders.fetching

    @property
    def feeding(self) -> LoaderPass | None:
        return self.loaders.feeding

    @property
    def batches(self) -> list[Batch]:
        return self.loaders.in_use

    def is_held_out(self, source: LoaderPass) -> bool:
        return self.loaders.is_held_out(source)

    def user_line(self) -> str:
        return location.user_line()

    def eval_calls(self) -> list[tuple[nn.Module, str]]:
        return self._probe.eval_calls()

    def model_line(self) -> str:
        return self.forward_lines.model_line()

    def loss_line(self, *kinds: Kind) -> str:
        return self.forward_lines.loss_line(kinds)

    def loader_line(self) -> str:
        if self.feeding is not None and self.feeding.creation_line:
            return self.feeding.creation_line
        return location.user_line()

    def modules(self) -> list[nn.Module]:
        return [model.root() for model in self.models()]

    def models(self) -> list[ModelRecord]:
        return self.finder.living()

    def trained_models(self) -> list[ModelRecord]:
        return [model for model in self.finder.living() if model.is_trained]

    def parameters(self) -> list[ParameterRecord]:
        return self.finder.parameters()

    def parameter(self, tensor: Tensor | None) -> ParameterRecord | None:
        return self.finder.find(tensor)

    def name_of(self, parameter: Tensor | None) -> str:
        record = self.finder.find(parameter)
        if record is None:
            return ""
        return record.name

    def names_of(self, *parameters: Tensor | None) -> list[str]:
        return list(filter(None, map(self.name_of, parameters)))

    def optimizers(self) -> Sequence[OptimizerRecord]:
        return self.optimizer_records.all

    def optimizer(self, optimizer: Optimizer) -> OptimizerRecord:
        return self.optimizer_records.record_of(optimizer, self.backwards)

    def read_later(self, tensor: Tensor, callback: Callback) -> None:
        self.late_reads.read(tensor, self.dispatcher.guarded(callback))

    def trace_forward(self) -> None:
        if self.backwards and not self.saw_compiled and not self.on_standby:
            self.forward_tracer.want()

    def request_samples(self) -> None:
        self.sampler.request(self.step)

    def keep_sampling(self) -> None:
        self.sampler.extend()

    def request_check(self) -> None:
        self._request_check()

    def count_as_training(self) -> None:
        self.has_training = True
