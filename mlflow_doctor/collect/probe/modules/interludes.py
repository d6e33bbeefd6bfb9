"""Notices forward passes that no backward follows, and whether they ran in training mode.

A forward hook would disturb compiled code. So a pass is a stretch without gradients, or between two batches of a
loader that is not the training one, and training mode shows as BatchNorm statistics or the random state moving in it.
"""

from __future__ import annotations

import time
import weakref
from collections import Counter, deque
from typing import Any, Literal

from mlflow_doctor.collect.probe.attach.weak_tensors import WeakTensor
from mlflow_doctor.collect.probe.autograd.graph import BATCH_NORMS, Graph, as_roots
from mlflow_doctor.collect.probe.facts import MOST_NAMES, FactBook, user_line
from mlflow_doctor.collect.probe.modules.cast import Cast
from mlflow_doctor.collect.probe.modules.census import children
from mlflow_doctor.collect.probe.modules.models import Model
from mlflow_doctor.collect.probe.tensors import checksum, random_state, sample
from mlflow_doctor.core.loop import Interlude

_FIRST, _LATEST = 10, 30
_MOST_EMPTY = 8
"""Between two backwards. After that many stretches in which nothing moved, as in an EMA update, few are watched."""
_MOST_WALKS = 4


class Pace:
    """Follows a BatchNorm that has had the same number of forward passes before each backward."""

    __slots__ = ("_counter", "_passes", "_version")

    def __init__(self, counter: Any, passes: int) -> None:
        self._counter, self._version, self._passes = WeakTensor(counter), counter._version, passes

    def keeps_pace(self) -> bool:
        self._version += self._passes
        return getattr(self._counter(), "_version", None) == self._version


class InterludeWatch:
    def __init__(self, book: FactBook, cast: Cast) -> None:
        self.counts: Counter[str] = Counter()
        self._other_loader = self._is_held_out = False
        self._leaked_into: Model | None = None
        """The model whose statistics held-out data has moved in this interlude."""
        self.changes = 0
        """How often the grad mode has been set since the latest backward."""
        self._idle_changes: deque[int] = deque([0], maxlen=3)
        """The same between the latest steps, or 0 where a model ran."""
        self._book, self._cast = book, cast
        self.opened: tuple[bytes, list[int | None]] | None = None
        self._counted: Model | None = None
        self._empty = 0
        self._current: Interlude | None = None
        self._drew_in_eval: bool | None = None
        self._first: list[Interlude] = []
        self._latest: deque[Interlude] = deque(maxlen=_LATEST)
        self._versions: tuple[int | None, int | None, int | None] = (None, None, None)
        self._walks, self._passes_vary = 0, False
        self._began = time.time()
        self._has_live_twin = False
        self._last_noisy_step = -2
        self._evaluated_first: weakref.WeakSet[Any] | None = weakref.WeakSet()
        self._put_in_eval: weakref.WeakSet[Any] = weakref.WeakSet()

    def _trained(self) -> list[Model]:
        return [model for model in self._cast.models if model.is_trained and model.root() is not None]

    def eval_called(self, module: Any) -> None:
        self._empty = 0
        if self._evaluated_first is not None:
            self._put_in_eval.add(module)
        elif children(module):  # a single layer is put in eval mode to freeze it
            self._mark("eval")

    def open(self, is_held_out: bool = False) -> None:
        """`is_held_out` if it begins with a batch from a loader that is not the training one."""
        self._empty += 1
        if self._leaked_into is not None and not getattr(self._leaked_into.root(), "training", True):
            self._leaked_into = None  # that was precise BatchNorm, and this is the validation
            self._mark("eval")
        self._is_held_out, self._other_loader = is_held_out, self._other_loader or is_held_out
        if self._evaluated_first is not None:  # nothing has been trained yet, so there is nothing to compare
            self.opened = b"", []
        elif self._empty <= _MOST_EMPTY or self._empty.bit_count() == 1:
            self.opened = random_state(), [model.statistics_version() for model in self._trained()]

    def abandon(self) -> None:
        self.opened = None

    def close(self) -> None:
        if self.opened is None:
            return
        (state, versions), self.opened = self.opened, None
        if self._evaluated_first is not None:
            self._evaluated_first |= {module for module in self._put_in_eval if not module.training}
            self._put_in_eval -= self._evaluated_first
            return
        drew = random_state() != state
        for model, version in zip(self._trained(), versions, strict=False):
            if not getattr(model.root(), "training", True):
                self._mark("eval")
                self._drew_in_eval = drew or bool(self._drew_in_eval)
                if drew and (calls := [each.path for each in model.always_dropping if each.is_training() is False]):
                    self._book.note("eval_dropout", "on", model.label, names=calls, location=user_line())
            elif version is not None and model.statistics_version() not in (None, version):
                self._note_moved_statistics(model)
            elif drew and version is None and model.active_layers("dropout") and not self._twin_is_live(model):
                self._mark("train", model, "random")

    def _note_moved_statistics(self, model: Model) -> None:
        if model.is_recalibrating():
            self._mark("eval")
            return
        if self._is_held_out and self._leaked_into is None:  # whatever else was put in eval mode
            if self._current is not None and self._current["mode"] == "eval":
                self._current["end"] = self._began = time.time()
                self._file(self._current)
                self._current = None
            self._leaked_into = model
        self._mark("train", model, "statistics")

    def _twin_is_live(self, model: Model) -> bool:
        """An averaged copy may be what ran, and drew the numbers. One that never changes is not in use."""
        step, earlier = self._book.step, self._last_noisy_step
        self._last_noisy_step = step
        if model.twins and not self._has_live_twin and step > earlier + 1:
            twins = [(tensor, then) for reference, then in model.twins if (tensor := reference()) is not None]
            self._has_live_twin = any(checksum(sample([tensor])[0]) != then for tensor, then in twins)
        return self._has_live_twin

    def _mark(self, mode: Literal["train", "eval"], model: Model | None = None, moved: Any = "") -> None:
        current = self._current
        if current is None:
            self._current = current = Interlude(
                step=self._book.step, start=self._began, end=None, mode=mode, moved=moved, other_loader=False,
                model="", names=[], location="",
            )  # fmt: skip
            if model is not None:
                names = model.active_layers("BatchNorm" if moved == "statistics" else "dropout")[:MOST_NAMES]
                current["model"], current["names"], current["location"] = model.label, names, user_line()
        elif mode == "eval" and self._leaked_into is None:
            current["mode"] = mode
        current["other_loader"] |= self._other_loader

    def choose_models(self) -> None:
        """Called on sampled steps, so that the others need not search."""
        trained = self._trained()
        self._counted = trained[0] if len(trained) == 1 and trained[0].active_layers("BatchNorm") else None

    def at_backward(self, roots: Any, opens_step: bool) -> bool:
        """Ends any interlude. Returns whether it was one of the first in training mode, and so worth a look."""
        if self._counted is not None:
            # Catches validation that leaves gradients on: more BatchNorm updates than each backward has had so far.
            version, (last, usual, before_that) = self._counted.statistics_version(), self._versions
            count = None if version is None or last is None else version - last
            if count is not None and usual is not None and count > usual == before_that:
                self._note_extra_passes(self._counted, count, roots)
            self._versions = version, count, usual
        ended, self._began = self._current, time.time()
        if opens_step:
            self._idle_changes.append(self.changes if ended is None else 0)
        self.opened = self._current = None
        self._other_loader, self._leaked_into = False, None
        self._empty = self.changes = 0
        if ended is None:
            return False
        ended["end"] = self._began
        self._file(ended)
        return ended["mode"] == "train" and self.counts["train"] <= 2

    @property
    def routine_changes(self) -> int:
        return min(self._idle_changes)

    def is_steady(self) -> bool:
        """Whether the latest backwards each followed the same number of forward passes."""
        version, passes, before = self._versions
        return self._counted is None or version is None or (passes is not None and passes == before)

    def statistics_pace(self) -> Pace | None:
        counter, passes = self._counted and self._counted.statistics_counter(), self._versions[1]
        return None if counter is None or passes is None else Pace(counter, passes)

    def pass_backward(self, at: float) -> None:
        """Stands for `at_backward`, for one that kept pace and followed no interlude."""
        last, passes, _ = self._versions
        self._began = at
        self._versions = (None if last is None or passes is None else last + passes), passes, passes

    def _note_extra_passes(self, model: Model, passes: int, roots: Any) -> None:
        """If they feed this loss, as a batch replayed now and then does, their number says nothing in this loop."""
        if not self._passes_vary and self._walks < _MOST_WALKS:
            self._walks += 1
            with self._book.attempt("graph"):
                in_graph = len(Graph(as_roots(roots)).of(*BATCH_NORMS))
                self._passes_vary = in_graph >= passes * len(model.active_layers("BatchNorm"))
        if not self._passes_vary:
            self._mark("train", model, "statistics")

    def _file(self, interlude: Interlude) -> None:
        self.counts[interlude["mode"]] += 1
        (self._first if len(self._first) < _FIRST else self._latest).append(interlude)
        self.note_evaluation()

    def note_evaluation(self) -> None:
        if self._drew_in_eval is not None:
            self._book.note("eval_random", "draws" if self._drew_in_eval else "none")
        self._drew_in_eval = None

    def note_first_use(self, models: list[Model]) -> None:
        """Spectral norm estimates its scale only in training passes, so before one its output is meaningless."""
        if self._evaluated_first is not None:
            for model in models:
                if model.has_spectral_norm:
                    value = "evaluated" if model.root() in self._evaluated_first else "trained"
                    self._book.note("first_use", value, when="the model has spectral norm", names=[model.label])
            self._evaluated_first = None

    def export(self) -> tuple[list[Interlude], dict[str, int]]:
        current = [self._current] if self._current else []
        counts = self.counts + Counter(each["mode"] for each in current)
        return [each.copy() for each in (*self._first, *self._latest, *current)], dict(counts)
