"""Remembers something of the user's objects, without keeping them alive or marking them."""

from __future__ import annotations

import weakref
from collections.abc import Callable
from typing import Generic, TypeVar

T = TypeVar("T")

_MOST_ENTRIES = 64
_MOST_CELLS = 1_500_000


class Memory(Generic[T]):
    """The latest entries, up to a number of them and of the cells that they hold.

    An entry outlasts its object, since rows that a step has made are used after the step is gone.
    """

    def __init__(self, cells_of: Callable[[T], int]) -> None:
        self._cells_of = cells_of
        self._entries: list[T] = []
        self._by_id: dict[int, tuple[weakref.ref[object], T]] = {}

    def add(self, entry: T, *owners: object) -> None:
        kept = [*self._entries, entry][-_MOST_ENTRIES:]
        while len(kept) > 1 and sum(map(self._cells_of, kept)) > _MOST_CELLS:
            del kept[0]
        self._entries = kept
        ids = set(map(id, kept))
        known = {key: pair for key, pair in self._by_id.copy().items() if id(pair[1]) in ids}
        self._by_id = known | {id(owner): (weakref.ref(owner), entry) for owner in owners}

    def of(self, owner: object) -> T | None:
        reference, entry = self._by_id.get(id(owner), (None, None))
        if reference is None or reference() is not owner:
            return None
        return entry

    def forget(self, owner: object) -> None:
        self._by_id.pop(id(owner), None)

    def newest_first(self) -> list[T]:
        return self._entries[::-1]
