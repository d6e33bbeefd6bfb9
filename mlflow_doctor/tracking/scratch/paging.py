"""Merges the results of one search in the real store and in the scratch store, a page at a time."""

from __future__ import annotations

import itertools
import json
from collections.abc import Callable, Iterator
from typing import Generic, NamedTuple, TypeVar

from mlflow.store.entities.paged_list import PagedList

Item = TypeVar("Item")


class Position(NamedTuple):
    """A place in one store's results: the token of a page, and how many results to skip from there."""

    token: str | None = None
    skip: int = 0


class Results(Generic[Item]):
    """One store's results. `fetch` gives the page and the next token for a token, and `shows` picks from them."""

    def __init__(
        self,
        fetch: Callable[[str | None], tuple[list[Item], str | bytes | None]],
        shows: Callable[[Item], bool] = lambda item: True,
    ) -> None:
        self._fetch = fetch
        self._shows = shows

    def __iter__(self) -> Iterator[Item]:
        return (item for item, _ in self.following(Position()))

    def following(self, position: Position | None) -> Iterator[tuple[Item, Position | None]]:
        """Yield each result from `position` on, with the position after it. None is the end."""
        while position is not None:
            page, token = self._fetch(position.token)
            if isinstance(token, bytes):
                token = token.decode()
            next_page = None
            if token:
                next_page = Position(token, max(0, position.skip - len(page)))
            for index in range(position.skip, len(page)):
                after: Position | None = Position(position.token, index + 1)
                if index + 1 == len(page):
                    after = next_page
                if self._shows(page[index]):
                    yield page[index], after
            position = next_page


def merged_page(
    stores: list[Results[Item]],
    sort: Callable[[list[Item]], list[Item]],
    size: int,
    token: str | None,
) -> PagedList:
    """Return a page of the results of all `stores`. Its token holds the position that was reached in each."""
    positions: list[Position | None] = [Position() for _ in stores]
    if token:
        positions = [each and Position(*each) for each in json.loads(token)]
    heads = [
        list(itertools.islice(results.following(position), size))
        for results, position in zip(stores, positions, strict=True)
    ]

    def in_order(parts: list[list[Item]]) -> list[Item]:
        together = list(itertools.chain(*parts))
        if len([part for part in parts if part]) > 1:
            return sort(together)
        return together

    # Each store gives a run of its own first results, even if it breaks a tie in another way than `sort` does.
    best = {id(item) for item in in_order([[item for item, _ in head] for head in heads])[:size]}
    taken = []
    for number, head in enumerate(heads):
        count = len([item for item, _ in head if id(item) in best])
        taken.append([item for item, _ in head[:count]])
        if count == len(head) and count < size:
            positions[number] = None
        elif count > 0:
            positions[number] = head[count - 1][1]
    next_token = None
    if any(position is not None for position in positions):
        next_token = json.dumps(positions)
    return PagedList(in_order(taken), next_token)
