"""Each rank's latest status, in a key-value store. A rank overwrites one key, and a reader fetches many at a time."""

from __future__ import annotations

import json
import math
import statistics
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any

from mlflow_doctor.collect.loop.timer import between
from mlflow_doctor.core.evidence.measurement import decode, encode
from mlflow_doctor.core.evidence.time import PHASES, Position, RankPace, RankPaces, StoppedRanks

_KEYS_A_REQUEST = 256
_SILENT_SECONDS = 120.0
"""A rank writes at least twice a minute, so one that has not for this long is dead or frozen."""
_MOST_GROUPS, _MOST_HOSTS = 16, 4


@dataclass
class Status:
    host: str
    number: int
    """It goes up with each status. Clocks differ between hosts, so a reader tells an old status by this."""
    position: Position
    timed_steps: int
    seconds: dict[str, float]
    still_seconds: float = 0.0
    idle_seconds: float = 0.0


class RankStatuses:
    """Used by one thread. No call waits for another rank."""

    def __init__(self, rank: int, world_size: int, connect: Callable[[], Any]) -> None:
        self.rank, self.world_size, self._connect = rank, world_size, connect
        self.latest: dict[int, Status] = {}
        self._first: dict[int, Status] = {}
        self._changed_at: dict[int, float] = {}
        self._texts: dict[int, bytes] = {}

    def share(self, status: Status, now: float, reads: bool) -> None:
        self._keep(self.rank, status, now)
        if self.world_size == 1:
            return
        store = self._connect()
        store.set(_key(self.rank), json.dumps(encode(status)))
        if not reads:
            return
        others = [rank for rank in range(self.world_size) if rank != self.rank]
        known = [rank for rank in others if rank in self.latest]
        known += _present(store, [rank for rank in others if rank not in self.latest])
        for start in range(0, len(known), _KEYS_A_REQUEST):
            ranks = known[start : start + _KEYS_A_REQUEST]
            for rank, text in zip(ranks, store.multi_get([_key(rank) for rank in ranks]), strict=True):
                if self._texts.get(rank) != text:
                    self._texts[rank] = text
                    self._keep(rank, decode(Status, json.loads(text)), now)

    def _keep(self, rank: int, status: Status, now: float) -> None:
        self.latest[rank], self._changed_at[rank] = status, now
        if rank not in self._first or status.timed_steps <= self._first[rank].timed_steps:
            self._first[rank] = status

    def paces(self) -> RankPaces | None:
        """Over the steps since each rank's first status."""
        paces = [
            RankPace(rank, last.host, between((first.timed_steps, first.seconds), (last.timed_steps, last.seconds)))
            for rank, last in sorted(self.latest.items())
            if last.timed_steps > (first := self._first[rank]).timed_steps
        ]
        if len(paces) < 2:
            return None
        typical = {phase: statistics.median(each.stretch.per_step(phase) for each in paces) for phase in PHASES}
        slowest = {max(paces, key=lambda each: each.stretch.per_step(phase)).rank for phase in PHASES}
        return RankPaces(len(paces), typical, [each for each in paces if each.rank in slowest or len(paces) == 2])

    def groups(self, now: float) -> list[StoppedRanks]:
        """The ranks by position. Of many positions, those are kept that moved last and that fewest ranks share."""
        groups: dict[str, StoppedRanks] = {}
        for rank, status in sorted(self.latest.items()):
            if (silence := now - self._changed_at[rank]) > _SILENT_SECONDS:
                position = replace(status.position, stack=[])
                status = replace(status, position=position, still_seconds=silence, idle_seconds=silence)
            group = groups.setdefault(repr(status.position), StoppedRanks([], [], status.position, math.inf, math.inf))
            group.ranks.append(rank)
            group.hosts = list(dict.fromkeys([*group.hosts, status.host]))[:_MOST_HOSTS]
            group.seconds = round(min(group.seconds, status.still_seconds), 1)
            group.idle_seconds = round(min(group.idle_seconds, status.idle_seconds), 1)
        ordered = sorted(groups.values(), key=lambda each: len(each.ranks))
        if len(ordered) <= _MOST_GROUPS:
            return ordered
        liveliest = min(ordered, key=lambda each: each.idle_seconds)
        kept = [liveliest, *ordered[: _MOST_GROUPS - 2], ordered[-1]]
        return [each for each in ordered if any(each is other for other in kept)]


def _key(rank: int) -> str:
    return f"status/{rank}"


def _present(store: Any, ranks: Sequence[int]) -> list[int]:
    """Those that have written. Reading a key that does not exist would block."""
    if not ranks or store.check([_key(rank) for rank in ranks]):
        return list(ranks)
    return [rank for rank in ranks if store.check([_key(rank)])]
