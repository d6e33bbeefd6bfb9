"""Remembers the user's lines that call the model and compute the loss, for each line that calls backward.

Only the first few forward passes are traced. The line of backward, which any step can find, leads back to them.
"""

from __future__ import annotations

from dataclasses import dataclass, field

from mlflow_doctor.collect.loop.location import user_line
from mlflow_doctor.collect.torch.losses import LOSSES, Kind


@dataclass
class _Pass:
    """The lines of one forward pass."""

    model: str = ""
    losses: set[tuple[Kind, str]] = field(default_factory=set)


class ForwardLines:
    """The lines of the traced passes. Where it knows none, it gives that of the call of backward that is running."""

    def __init__(self) -> None:
        self._current = _Pass()
        self._by_backward: dict[str, _Pass] = {}

    def note_model(self) -> None:
        self._current.model = self._current.model or user_line()

    def note_loss(self, function: str) -> None:
        self._current.losses.add((LOSSES[function].kind, user_line()))

    def note_backward(self) -> None:
        if self._current.model or self._current.losses:
            self._by_backward.setdefault(user_line(), self._current)
            self._current = _Pass()

    def model_line(self) -> str:
        backward = user_line()
        return self._by_backward.get(backward, _Pass()).model or backward

    def loss_line(self, kinds: tuple[Kind, ...]) -> str:
        backward = user_line()
        lines = {line for kind, line in self._by_backward.get(backward, _Pass()).losses if kind in kinds}
        if len(lines) != 1:
            return backward
        return lines.pop() or backward
