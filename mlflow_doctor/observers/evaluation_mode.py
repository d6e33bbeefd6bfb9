"""Notices forward passes that no backward follows, and whether they ran in training mode.

A forward hook would disturb compiled code. So a pass is a stretch without gradients, or between two batches of a
loader that is not the training one, and training mode shows as BatchNorm statistics or the random state moving in it.
"""

from __future__ import annotations

import time
from collections import Counter, deque
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Literal, NamedTuple

from mlflow_doctor import events
from mlflow_doctor.core.evidence.forward import ForwardOnlyCounts, ForwardOnlyPass, LeftInEvalMode
from mlflow_doctor.core.evidence.measurement import Measurement
from mlflow_doctor.core.evidence.questions import EVAL_RANDOM, Mode, Randomness
from mlflow_doctor.observing import (
    MOST_NAMES,
    Graph,
    LoopObserver,
    ModelRecord,
    checksum,
    descendants,
    is_in_training,
    listen,
    operations,
    random_state,
    sample,
)

_KEPT_FIRST = 10
_KEPT_LAST = 30
_MOST_STARTS = 8
"""After this many stretches between two backwards, as in an EMA update, ever fewer are watched."""
_MOST_WALKS = 4


class _Start(NamedTuple):
    """What is read when a stretch begins."""

    random_state: bytes
    statistics_versions: dict[ModelRecord, int | None]
    is_held_out: bool


@dataclass
class _Gap:
    """What has happened since the latest backward."""

    began: float
    has_left_training: bool = False
    starts: int = 0
    has_other_loader: bool = False
    leaked_into: ModelRecord | None = None
    """The model whose statistics held-out data has moved."""


class _PassCounter:
    """Counts a model's forward passes between two backwards, by the updates of its BatchNorm."""

    def __init__(self) -> None:
        self.model: ModelRecord | None = None
        self._version: int | None = None
        self._backwards = 0
        """The version of its statistics at the latest backward that was noted, and the number of that backward."""
        self._usual: int | None = None
        self._before_that: int | None = None
        """The passes before each of the latest two backwards."""
        self._walks = 0
        self._do_passes_vary = False

    def keeps_pace(self, backwards: int) -> bool:
        """Return whether each backward up to this one has had the usual passes. Then it need not be noted."""
        if self.model is None or self._version is None:
            return True
        if self._usual is None or self._usual != self._before_that:
            return False
        return self.model.statistics_version() == self._version + self._usual * (backwards - self._backwards)

    def has_extra_passes(self, model: ModelRecord, backwards: int, graph: Callable[[], Graph]) -> bool:
        """Note a backward. Return whether more passes came before it than usual, and do not feed its loss."""
        version = model.statistics_version()
        usual = self._usual
        was_steady = usual == self._before_that
        passes = None
        if version is not None and self._version is not None:
            passed_over = backwards - self._backwards - 1
            passes = version - self._version - (usual or 0) * passed_over
        self._version = version
        self._backwards = backwards
        self._before_that = usual
        self._usual = passes
        if passes is None or usual is None or not was_steady or passes <= usual:
            return False
        # If they feed this loss, as a batch that is replayed now and then does, their number says nothing in this loop.
        if not self._do_passes_vary and self._walks < _MOST_WALKS:
            self._walks += 1
            norms_in_graph = len(graph().of(*operations.BATCH_NORMS))
            self._do_passes_vary = norms_in_graph >= passes * len(model.active_layers("BatchNorm"))
        return not self._do_passes_vary


class EvaluationMode(LoopObserver):
    """Records the mode of the forward passes between each two training batches, and who left eval mode on."""

    measures = (ForwardOnlyPass, ForwardOnlyCounts, LeftInEvalMode, EVAL_RANDOM)

    def __init__(self) -> None:
        self._counts: Counter[Mode] = Counter()
        self._first: list[ForwardOnlyPass] = []
        self._latest: deque[ForwardOnlyPass] = deque(maxlen=_KEPT_LAST)
        self._current: ForwardOnlyPass | None = None
        self._gap = _Gap(began=time.time())
        self._start: _Start | None = None
        self._pass_counter = _PassCounter()
        self._randomness: Randomness | None = None
        """Whether the current passes in eval mode have drawn random numbers."""
        self._is_copy_used = False
        self._last_draw = -2
        """The latest step at which numbers were drawn while the model was in training mode."""
        self._left_in_eval_mode: dict[str, LeftInEvalMode] = {}

    @listen(events.EvalModeSet)
    def note_eval_call(self, event: events.EvalModeSet) -> None:
        self._leave_training()
        self._gap.starts = 0
        has_parts = any(path for path, _ in descendants(event.module))  # One layer is put in eval mode to freeze it.
        if self.loop.backwards and has_parts:
            self._mark_eval()

    @listen(events.EvaluationStarted)
    def start(self, event: events.EvaluationStarted) -> None:
        self._leave_training()
        gap = self._gap
        gap.starts += 1
        if gap.leaked_into is not None and not gap.leaked_into.is_training():
            gap.leaked_into = None  # That was precise BatchNorm, and this is the validation.
            self._mark_eval()
        if event.held_out:
            gap.has_other_loader = True
        self._start = None
        if gap.starts <= _MOST_STARTS or gap.starts.bit_count() == 1:
            versions = {model: model.statistics_version() for model in self.loop.trained_models()}
            self._start = _Start(random_state(), versions, event.held_out)

    @listen(events.EvaluationEnded)
    def end(self, event: events.EvaluationEnded) -> None:
        start = self._start
        if start is None:
            return
        self._start = None
        has_drawn = random_state() != start.random_state
        for model, version in start.statistics_versions.items():
            if not model.is_training():
                self._mark_eval()
                if has_drawn:
                    self._randomness = Randomness.DRAWS
                self._randomness = self._randomness or Randomness.NONE
            elif version is not None:
                if model.statistics_version() not in (None, version):
                    self._note_moved_statistics(model, start.is_held_out)
            elif has_drawn and model.active_layers("dropout") and not self._has_used_copy(model):
                self._mark_train(model, "random", model.active_layers("dropout"))

    @listen(events.StepFinished)
    def choose_model(self, event: events.StepFinished) -> None:
        models = self.loop.trained_models()
        self._pass_counter.model = None
        if len(models) == 1 and models[0].active_layers("BatchNorm"):
            self._pass_counter.model = models[0]

    def _may_have_left_training(self) -> bool:
        if self._gap.has_left_training or not self._pass_counter.keeps_pace(self.loop.backwards):
            return True
        self._gap.began = time.time()
        return False

    @listen(events.BackwardStarted, when=_may_have_left_training)
    def resume_training(self, event: events.BackwardStarted) -> None:
        model = self._pass_counter.model
        # Validation that leaves gradients on shows only as more passes than each backward has had so far.
        if model is not None and self._pass_counter.has_extra_passes(model, self.loop.backwards, event.graph):
            self._mark_train(model, "statistics", model.active_layers("BatchNorm"))
        if self._current is not None:
            self._close(self._current)
        self._gap = _Gap(began=time.time())

    @listen(events.BackwardStarted)
    def find_eval_calls(self, event: events.BackwardStarted) -> None:
        for model in self.loop.models():
            if any(layer.is_training() is False for layer in model.layers):
                subject = model.prefix.removesuffix(":")
                self._left_in_eval_mode[subject] = LeftInEvalMode(subject, model.label, list(self._eval_lines(model)))

    def _eval_lines(self, model: ModelRecord) -> Iterator[tuple[str, str]]:
        """Yield the path and the line of each call of `eval` on the model that has not been undone."""
        for called, line in self.loop.eval_calls():
            # It may have been called on a wrapper such as DDP.
            part = next((module for _, module in descendants(called) if id(module) in model.places), None)
            if part is not None and not is_in_training(part):
                yield model.places[id(part)].path, line

    @listen(events.RunEnded)
    def finish(self, event: events.RunEnded) -> None:
        self._count_randomness()

    def measurements(self) -> Iterator[Measurement]:
        yield from self._left_in_eval_mode.values()
        yield from self._first
        yield from self._latest
        counts = self._counts.copy()
        if self._current is not None:
            counts[self._current.mode] += 1
            yield self._current
        yield ForwardOnlyCounts(train=counts[Mode.TRAIN], eval=counts[Mode.EVAL])

    def _leave_training(self) -> None:
        if not self._gap.has_left_training:
            self._gap.has_left_training = True
            self._gap.began = time.time()

    def _note_moved_statistics(self, model: ModelRecord, is_held_out: bool) -> None:
        # `update_bn` and its kin turn the momentum off while they estimate the statistics afresh.
        if model.momentum() in (None, 1) and model.momentum() != model.usual_momentum:
            self._mark_eval()
            return
        if is_held_out and self._gap.leaked_into is None:  # It counts whatever else was put in eval mode.
            if self._current is not None and self._current.mode is Mode.EVAL:
                self._close(self._current)
            self._gap.leaked_into = model
        self._mark_train(model, "statistics", model.active_layers("BatchNorm"))

    def _has_used_copy(self, model: ModelRecord) -> bool:
        """Return whether an averaged copy may be what ran and drew the numbers. One that never changes is not used."""
        is_new_evaluation = self.loop.step > self._last_draw + 1
        self._last_draw = self.loop.step
        if is_new_evaluation and not self._is_copy_used:
            for reference, first_checksum in model.copies:
                tensor = reference()
                if tensor is not None and checksum(sample([tensor])) != first_checksum:
                    self._is_copy_used = True
        return self._is_copy_used

    def _mark_eval(self) -> None:
        current = self._current_pass(Mode.EVAL)
        if self._gap.leaked_into is None:
            current.mode = Mode.EVAL

    def _mark_train(self, model: ModelRecord, moved: Literal["statistics", "random"], layers: list[str]) -> None:
        is_new = self._current is None
        current = self._current_pass(Mode.TRAIN)
        if is_new:
            current.moved = moved
            current.model = model.label
            current.names = layers[:MOST_NAMES]
            current.location = self.loop.user_line()

    def _current_pass(self, mode: Mode) -> ForwardOnlyPass:
        """Return the record of the current passes. If there is none yet, begin one in this mode."""
        if self._current is None:
            self._current = ForwardOnlyPass(
                step=self.loop.step,
                start=self._gap.began,
                end=None,
                mode=mode,
                moved="",
                other_loader=False,
                model="",
                names=[],
                location="",
            )
        if self._gap.has_other_loader:
            self._current.other_loader = True
        return self._current

    def _close(self, ended: ForwardOnlyPass) -> None:
        self._current = None
        ended.end = time.time()
        self._gap.began = ended.end
        self._counts[ended.mode] += 1
        if len(self._first) < _KEPT_FIRST:
            self._first.append(ended)
        else:
            self._latest.append(ended)
        self._count_randomness()
        if ended.mode is Mode.TRAIN and self._counts[Mode.TRAIN] <= 2:
            self.loop.request_check()

    def _count_randomness(self) -> None:
        if self._randomness is not None:
            self.count(EVAL_RANDOM, self._randomness)
        self._randomness = None
