"""Notices forward passes that no backward follows, and whether they ran in training mode.

A forward hook would disturb compiled code. So a pass is a stretch without gradients, or between two batches of a
loader that is not the training one, and training mode shows as BatchNorm statistics or the random state moving in it.
"""

from __future__ import annotations

import time
from collections import Counter, deque
from collections.abc import Iterable
from typing import Any

from mlflow_doctor.collect.loop import events
from mlflow_doctor.collect.loop.facts import MOST_NAMES
from mlflow_doctor.collect.loop.observer import listen
from mlflow_doctor.collect.loop.values import WeakTensor
from mlflow_doctor.collect.torch.compat import children, local_part, plain_version
from mlflow_doctor.collect.torch.graph import BATCH_NORMS
from mlflow_doctor.collect.torch.loop import TorchObserver
from mlflow_doctor.collect.torch.models import Model
from mlflow_doctor.collect.torch.tensors import checksum, random_state, sample
from mlflow_doctor.core.evidence.forward import ForwardOnlyCounts, ForwardOnlyPass
from mlflow_doctor.core.evidence.measurement import Measurement
from mlflow_doctor.core.evidence.questions import EVAL_RANDOM, Mode, Randomness

_KEPT_FIRST, _KEPT_LAST = 10, 30
_MOST_STARTS = 8
"""Between two backwards. After that many stretches in which nothing moved, as in an EMA update, few are watched."""
_MOST_WALKS = 4


class EvaluationMode(TorchObserver):
    measures = (ForwardOnlyPass, ForwardOnlyCounts, EVAL_RANDOM)

    def __init__(self) -> None:
        super().__init__()
        self._counts: Counter[Mode] = Counter()
        self._first: list[ForwardOnlyPass] = []
        self._latest: deque[ForwardOnlyPass] = deque(maxlen=_KEPT_LAST)
        self._current: ForwardOnlyPass | None = None
        self._began = time.time()
        self._starts = 0
        self._at_start: tuple[bytes, dict[Model, int | None]] | None = None
        """The random state, and the version of each trained model's statistics."""
        self._other_loader = self._is_held_out = False
        self._leaked_into: Model | None = None
        """The model whose statistics held-out data has moved since the latest backward."""
        self._drew_in_eval: bool | None = None
        self._copy_is_used, self._last_draw = False, -2
        self._counted: Model | None = None
        """The model whose forward passes are counted by its BatchNorm."""
        self._passes: tuple[int | None, int | None, int | None] = None, None, None
        """Its count at the latest backward, and the passes before each of the latest two."""
        self._counter: WeakTensor | None = None
        self._hears_backward = False
        self._walks, self._passes_vary = 0, False

    def _hear_next_backward(self, is_wanted: bool) -> None:
        self._hears_backward = is_wanted
        self.loop.dispatcher.hear_every_step(self.resume_training, is_wanted)

    def _leave_training(self) -> None:
        if not self._hears_backward:
            self._began = time.time()
            self._hear_next_backward(True)

    def _keeps_pace(self) -> bool:
        """Whether the BatchNorm has had as many passes before this backward as before each of the last two."""
        version, usual, before_that = self._passes
        if self._counted is None or version is None or self._hears_backward:
            return True
        counter = self._counter and self._counter()
        if (
            usual is not None
            and usual == before_that
            and counter is not None
            and plain_version(counter) == version + usual
        ):
            self._passes, self._began = (version + usual, usual, usual), time.time()
            return True
        self._hear_next_backward(True)
        return False

    @listen(events.EvalModeSet)
    def note_eval_call(self, event: events.EvalModeSet) -> None:
        self._leave_training()
        self._starts = 0
        if self.loop.backwards and children(event.module):  # A single layer is put in eval mode to freeze it.
            self._mark(Mode.EVAL)

    @listen(events.EvaluationStarted)
    def start(self, event: events.EvaluationStarted) -> None:
        self._leave_training()
        self._starts += 1
        if self._leaked_into is not None and not self._leaked_into.is_training():
            self._leaked_into = None  # That was precise BatchNorm, and this is the validation.
            self._mark(Mode.EVAL)
        self._is_held_out, self._other_loader = event.held_out, self._other_loader or event.held_out
        if self._starts <= _MOST_STARTS or self._starts.bit_count() == 1:
            self._at_start = random_state(), {each: each.statistics_version() for each in self.loop.registry.trained()}
        else:
            self._at_start = None

    @listen(events.EvaluationEnded)
    def end(self, event: events.EvaluationEnded) -> None:
        if self._at_start is None:
            return
        (state, versions), self._at_start = self._at_start, None
        drew = random_state() != state
        for model, version in versions.items():
            if not model.is_training():
                self._mark(Mode.EVAL)
                self._drew_in_eval = drew or bool(self._drew_in_eval)
            elif version is not None and model.statistics_version() not in (None, version):
                self._note_moved_statistics(model)
            elif drew and version is None and model.active_layers("dropout") and not self._has_used_copy(model):
                self._mark(Mode.TRAIN, model, "random")

    def _note_moved_statistics(self, model: Model) -> None:
        if model.is_recalibrating():
            self._mark(Mode.EVAL)
            return
        if self._is_held_out and self._leaked_into is None:  # It counts whatever else was put in eval mode.
            if self._current is not None and self._current.mode is Mode.EVAL:
                self._close()
            self._leaked_into = model
        self._mark(Mode.TRAIN, model, "statistics")

    def _has_used_copy(self, model: Model) -> bool:
        """An averaged copy may be what ran, and drew the numbers. One that never changes is not in use."""
        earlier, self._last_draw = self._last_draw, self.loop.step
        if not self._copy_is_used and self.loop.step > earlier + 1:
            copies = [(tensor, then) for reference, then in model.copies if (tensor := reference()) is not None]
            self._copy_is_used = any(checksum(sample([tensor])[0]) != then for tensor, then in copies)
        return self._copy_is_used

    def _mark(self, mode: Mode, model: Model | None = None, moved: Any = "") -> None:
        if (current := self._current) is None:
            current = self._current = ForwardOnlyPass(self.loop.step, self._began, None, mode, moved, False, "", [], "")
            if model is not None:
                current.names = model.active_layers("BatchNorm" if moved == "statistics" else "dropout")[:MOST_NAMES]
                current.model, current.location = model.label, self.loop.user_line()
        elif mode is Mode.EVAL and self._leaked_into is None:
            current.mode = mode
        current.other_loader |= self._other_loader

    @listen(events.StepFinished)
    def choose_model(self, event: events.StepFinished) -> None:
        trained = self.loop.registry.trained()
        self._counted = trained[0] if len(trained) == 1 and trained[0].active_layers("BatchNorm") else None
        counter = self._counted.statistics_counter() if self._counted else None
        self._counter = None if counter is None else WeakTensor(local_part(counter))
        if self._counted is not None and self._keeps_pace not in self.loop.expectations:
            self.loop.expectations.append(self._keeps_pace)

    @listen(events.BackwardStarted)
    def resume_training(self, event: events.BackwardStarted) -> None:
        self._hear_next_backward(False)
        if self._counted is not None:
            self._count_passes(self._counted, event)
        if self._current is not None:
            self._close()
        self._began, self._starts, self._other_loader, self._leaked_into = time.time(), 0, False, None

    def _count_passes(self, model: Model, event: events.BackwardStarted) -> None:
        """Validation that leaves gradients on shows as more BatchNorm updates than each backward has had so far."""
        version, (last, usual, before_that) = model.statistics_version(), self._passes
        passes = None if version is None or last is None else version - last
        self._passes = version, passes, usual
        if passes is None or usual is None or not passes > usual == before_that:
            return
        # If they feed this loss, as a batch that is replayed now and then does, their number says nothing in this loop.
        if not self._passes_vary and self._walks < _MOST_WALKS:
            self._walks += 1
            self._passes_vary = len(event.graph().of(*BATCH_NORMS)) >= passes * len(model.active_layers("BatchNorm"))
        if not self._passes_vary:
            self._mark(Mode.TRAIN, model, "statistics")

    def _close(self) -> None:
        ended, self._current = self._current, None
        assert ended is not None
        ended.end = self._began = time.time()
        self._counts[ended.mode] += 1
        (self._first if len(self._first) < _KEPT_FIRST else self._latest).append(ended)
        self.count_randomness()
        if ended.mode is Mode.TRAIN and self._counts[Mode.TRAIN] <= 2:
            self.loop.request_check()

    @listen(events.RunEnded)
    def count_randomness(self, event: events.Event | None = None) -> None:
        if self._drew_in_eval is not None:
            self.count(EVAL_RANDOM, Randomness.DRAWS if self._drew_in_eval else Randomness.NONE)
        self._drew_in_eval = None

    def measurements(self) -> Iterable[Measurement]:
        current = [self._current] if self._current else []
        counts = self._counts + Counter(each.mode for each in current)
        totals = ForwardOnlyCounts(counts[Mode.TRAIN], counts[Mode.EVAL])
        return [*super().measurements(), *self._first, *self._latest, *current, totals]
