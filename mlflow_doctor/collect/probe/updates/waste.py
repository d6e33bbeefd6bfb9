"""Notices batches whose gradients are zeroed before any step has used them, by following one parameter's."""

from __future__ import annotations

from collections.abc import Sequence

from mlflow_doctor.collect.probe.data.batches import Loader
from mlflow_doctor.collect.probe.facts import FactBook, user_line
from mlflow_doctor.collect.probe.modules.models import Parameter
from mlflow_doctor.collect.probe.tensors import Mark, checksum, readable, sample
from mlflow_doctor.collect.probe.updates.optimizers import Optimizer


class WasteWatch:
    """Many methods zero between two backwards on purpose. Each differs from the bug in one of three ways.

    The second backward is on the same batch (adversarial training, SAM), the weights have moved in between
    (meta-learning), or the step is given a gradient that was put together by hand (PCGrad, DP-SGD).
    """

    def __init__(self, book: FactBook) -> None:
        self._book = book
        self._witness: Parameter | None = None
        self._weights: int | None = None
        self._gradient: Mark | None = None
        self._fed: tuple[Loader | None, int] = None, 0
        self._wasted = self._rescalings = 0
        self._location = ""

    def begin(self, reached: Sequence[Parameter]) -> None:
        """At the first backward of a step that may have several."""
        self.abandon()
        held = [record for record in reached if record.optimizer is not None]
        if held:
            self._witness = min(held, key=lambda record: record.size)
            self._weights = _checksum(self._witness)

    def abandon(self) -> None:
        self._witness, self._gradient, self._wasted, self._location = None, None, 0, ""

    def before_backward(self, count: int, loader: Loader | None) -> None:
        """For a later backward of the step, if `zero_grad` has been called since the one before."""
        witness, (earlier, fed) = self._witness, self._fed
        if witness is None or loader is None or self._gradient is None:
            return
        is_next_batch = loader is earlier and loader.fed == fed + 1
        if is_next_batch and not self._gradient.is_untouched(witness.gradient()):
            if not self._wasted and _checksum(witness) != self._weights:
                self.abandon()
            else:
                self._wasted, self._location = count - 1, self._location or user_line()

    def after_backward(self, loader: Loader | None) -> None:
        if self._witness is not None and loader is not None:
            self._fed = loader, loader.fed
            gradient = self._witness.gradient()
            self._gradient, self._rescalings = None if gradient is None else Mark(gradient), 0

    def note_rescaling(self) -> None:
        self._rescalings += 1

    def at_step(self, optimizer: Optimizer, backwards: int) -> None:
        witness, mark = self._witness, self._gradient
        if witness is not None and witness.optimizer is optimizer and mark is not None and backwards > 1:
            if 2 * self._wasted >= backwards and mark.changes(witness.gradient()) <= self._rescalings:
                detail = f"{self._wasted:,} of the {backwards:,} batches"
                self._book.note(
                    "accumulated",
                    "zeroed",
                    optimizer.subject,
                    location=self._location,
                    detail=detail,
                    measure=backwards,
                )
            else:
                self._book.note("accumulated", "kept", optimizer.subject)
        self.abandon()


def _checksum(record: Parameter) -> int | None:
    values = readable(record.tensor())
    return None if values is None else checksum(sample([values]))
