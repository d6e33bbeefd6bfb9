"""Counts the rows that evaluations read, from a DataLoader or from slices of a tensor. `LoaderRows` uses these."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import replace

from torch import Tensor

from mlflow_doctor.core.evidence.rows import EvaluationPass
from mlflow_doctor.observing import LoaderPass, Slice, SlicedPass, base_of, rows_in_dataset, rows_in_sampler

_MOST_SLICED_PASSES = 4
_MOST_SLICES = 100
"""Following a slice takes a trace. With more slices than this, the last one is under a hundredth of the rows."""
_MOST_CALLS = 3 * _MOST_SLICES
"""Slices may repeat or overlap without end, as in a test of latency or a rolling forecast."""


class LoaderPasses:
    """The passes over one held-out dataset. The longest counts, since a quick validation may stand beside it."""

    def __init__(self) -> None:
        self._longest: EvaluationPass | None = None
        self._current: EvaluationPass | None = None
        self._source: LoaderPass | None = None
        self._taken = 0
        self._listed = 0
        self._in_dataset = 0

    def is_new(self, source: LoaderPass) -> bool:
        return source is not self._source or source.taken <= self._taken

    def begin(self, source: LoaderPass, location: str, step: int) -> None:
        self._longest = self.longest(is_over=True)
        self._source = source
        self._listed = rows_in_sampler(source) or 0
        self._in_dataset = rows_in_dataset(source) or 0
        self._current = EvaluationPass(location, "loader", total=0, rows=0, batches=0, batch_size=0, step=step)

    def add(self, source: LoaderPass, step: int) -> None:
        self._taken = source.taken
        found = self._current
        indices = source.latest and source.latest.indices
        # A pass that goes on between the steps of training is no single evaluation.
        if found is None or not indices or step != found.step or source.taken != found.batches + 1:
            self._current = None
            return
        found.batches += 1
        found.rows += len(indices)
        found.batch_size = max(found.batch_size, len(indices))
        found.total = self._listed
        if found.rows >= self._listed:
            found.total = max(found.rows, self._in_dataset)
        if source.dropped and source.taken == source.length:
            found.through = "drop_last"
            found.total = found.rows + source.dropped
            found.is_over = True

    def end_before(self, step: int) -> None:
        """Take the current pass to be over, if training has gone on since."""
        if self._current is not None and self._current.step != step:
            self._current.is_over = True

    def longest(self, is_over: bool = False) -> EvaluationPass | None:
        current = self._current
        if current is None or (self._longest is not None and self._longest.rows >= current.rows):
            return self._longest
        return replace(current, is_over=current.is_over or is_over)


class SlicedPasses:
    """The first few evaluations that give a model one slice of a tensor after another."""

    def __init__(self) -> None:
        self._passes: list[SlicedPass] = []
        self._current: SlicedPass | None = None
        self._model = 0
        """The `id` of the module that the current pass calls."""
        self._calls = 0
        """Those of the current pass."""
        self._begun = 0
        self._gave_up_at: int | None = None
        """The step whose slices were too many to follow."""

    def add(self, model: int, inputs: Tensor, step: int) -> bool:
        """Count the input of a model's call, and return whether it belongs to the current pass."""
        current = self._current
        if current is None or current.found.step != step:
            return False
        part = _slice_of(inputs)
        if part is not None and current.add(part):
            self._calls += 1
            if self._calls <= _MOST_CALLS:
                return True
            self._gave_up_at = step
            self._drop(current)
        elif part is None and model == self._model:  # These may be the last rows, padded to a full batch.
            self._drop(current)
        return False

    def _drop(self, current: SlicedPass) -> None:
        """Forget a pass whose end will not be seen."""
        self._passes.remove(current)
        self._current = None

    def begin(self, model: int, inputs: Tensor, location: str, step: int) -> bool:
        """Begin a pass and return True, if the input is a slice whose size does not divide the rest of its tensor."""
        part = _slice_of(inputs)
        if part is None or self._begun >= _MOST_SLICED_PASSES or step == self._gave_up_at:
            return False
        batches, rest = divmod(part.rows - part.start, part.stop - part.start)
        if not rest or batches > _MOST_SLICES:
            return False
        self._begun += 1
        self._calls = 1
        self._model = model
        self._current = SlicedPass(part, location, step)
        self._passes.append(self._current)
        return True

    def records(self, step: int) -> Iterator[EvaluationPass]:
        for each in self._passes:
            if each.found.batches > 1:
                yield replace(each.found, is_over=each.found.step != step)


def _slice_of(tensor: Tensor) -> Slice | None:
    """Return where a tensor's rows lie in the one that it is a view of, or None if it is no slice of rows."""
    base = base_of(tensor)
    if base is None or not tensor.numel() or not tensor.dim() or tensor.stride(0) <= 0:
        return None
    if base.stride()[:1] != tensor.stride()[:1]:
        return None
    start = (tensor.storage_offset() - base.storage_offset()) // tensor.stride(0)
    return Slice((id(base), base.numel()), start, start + len(tensor), len(base))
