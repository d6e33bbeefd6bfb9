"""The list of trials. Each is a function of a seed that trains inside an open MLflow run."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any


@dataclass(frozen=True)
class Case:
    train: Callable[[int], object]
    causes: tuple[str, ...]
    """The run's one cause must be among these. With none, it must be healthy."""
    says: str = ""
    """Words that the report must hold."""
    reference: Callable[[int], object] | None = None


CASES: dict[str, Case] = {}


def case(name: str, *causes: str, says: str = "", reference: dict[str, Any] | None = None, **options: Any) -> Callable:
    """Registers a training with these options. `reference` holds the options of a good run to tag beside it."""

    def register(train: Callable) -> Callable:
        good = None if reference is None else partial(train, **reference)
        CASES[name] = Case(partial(train, **options), causes, says, good)
        return train

    return register
