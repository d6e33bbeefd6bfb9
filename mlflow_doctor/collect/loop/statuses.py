"""Each rank's latest status, in a key-value store. A rank overwrites one key, and a reader fetches many at a time."""

from __future__ import annotations

import json
import math
import statistics
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace

from mlflow_doctor.collect.loop.exchange import Store
from mlflow_doctor.collect.loop.timer import Totals, between
from mlflow_doctor.core.evidence.measurement import decode, encode
from mlflow_doctor.core.evidence.time import PHASES, Position, RankPace, RankPaces, StoppedRanks

_KEYS_A_REQUEST = 256
_SILENT_SECONDS = 120.0
"""A rank writes at least twice a minute, so one that has not for this long is dead or frozen."""
_MOST_GROUPS = 16
_MOST_HOSTS = 4


@dataclass
class Status:
    """Where one rank is, and what it has spent its time on."""

    host: str
    number: int
    """It goes up with each status. Clocks differ between hosts, so a reader tells an old status by this."""
    position: Position
    timed_steps: int
    seconds: dict[str, float]
    still_seconds: float = 0.0
    idle_seconds: float = 0.0

    @property
    def totals(self) -> Totals:
        return Totals(self.timed_steps, self.seconds)


class RankStatuses:
    """The statuses of all ranks, as far as this one has read them. It serves one thread, and never waits for a rank."""

    def __init__(self, rank: int = 0, world_size: int = 1, connect: Callable[[], Store] | None = None) -> None:
        self.rank = rank
        self.world_size = world_size
        self.latest: dict[int, Status] = {}
        self._connect = connect
        self._first: dict[int, Status] = {}
        self._changed_at: dict[int, float] = {}
        self._texts: dict[int, bytes] = {}

    def share(self, status: Status, now: float, reads: bool) -> None:
        """Write this rank's status, and if `reads`, fetch those of the others."""
        self._keep(self.rank, status, now)
        if self._connect is None:
            return
        store = self._connect()
        store.set(_key(self.rank), json.dumps(encode(status)))
        if reads:
            self._read_others(store, now)

    def paces(self) -> RankPaces | None:
        """Return how the ranks spent the steps since their first statuses, or None if too few have taken any."""
        paces = []
        for rank, latest in sorted(self.latest.items()):
            first = self._first[rank]
            if latest.timed_steps > first.timed_steps:
                paces.append(RankPace(rank, latest.host, between(first.totals, latest.totals)))
        if len(paces) < 2:
            return None

        typical = {}
        slowest_ranks = set()
        for phase in PHASES:
            seconds = {pace.rank: pace.stretch.per_step(phase) for pace in paces}
            typical[phase] = statistics.median(seconds.values())
            slowest_ranks.add(max(seconds, key=seconds.__getitem__))
        slowest = [pace for pace in paces if pace.rank in slowest_ranks or len(paces) == 2]
        return RankPaces(len(paces), typical, slowest)

    def groups(self, now: float) -> list[StoppedRanks]:
        """Return the ranks, grouped by their positions, with the smallest group first."""
        groups: dict[str, StoppedRanks] = {}
        for rank in sorted(self.latest):
            status = self._status_at(rank, now)
            empty = StoppedRanks([], [], status.position, seconds=math.inf, idle_seconds=math.inf)
            group = groups.setdefault(repr(status.position), empty)
            group.ranks.append(rank)
            if status.host not in group.hosts and len(group.hosts) < _MOST_HOSTS:
                group.hosts.append(status.host)
            group.seconds = round(min(group.seconds, status.still_seconds), 1)
            group.idle_seconds = round(min(group.idle_seconds, status.idle_seconds), 1)
        return _most_telling(sorted(groups.values(), key=lambda group: len(group.ranks)))

    def _read_others(self, store: Store, now: float) -> None:
        others = [rank for rank in range(self.world_size) if rank != self.rank]
        present = [rank for rank in others if rank in self.latest]
        present += _that_have_written(store, [rank for rank in others if rank not in self.latest])
        for start in range(0, len(present), _KEYS_A_REQUEST):
            ranks = present[start : start + _KEYS_A_REQUEST]
            texts = store.multi_get([_key(rank) for rank in ranks])
            for rank, text in zip(ranks, texts, strict=True):
                if self._texts.get(rank) != text:
                    self._texts[rank] = text
                    self._keep(rank, decode(Status, json.loads(text)), now)

    def _keep(self, rank: int, status: Status, now: float) -> None:
        self.latest[rank] = status
        self._changed_at[rank] = now
        if rank not in self._first or status.timed_steps <= self._first[rank].timed_steps:
            self._first[rank] = status

    def _status_at(self, rank: int, now: float) -> Status:
        """Return the rank's latest status. A rank that has fallen silent counts as still and idle, with no stack."""
        status = self.latest[rank]
        silence = now - self._changed_at[rank]
        if silence <= _SILENT_SECONDS:
            return status
        return replace(status, position=replace(status.position, stack=[]), still_seconds=silence, idle_seconds=silence)


def _key(rank: int) -> str:
    return f"status/{rank}"


def _that_have_written(store: Store, ranks: Sequence[int]) -> list[int]:
    if not ranks or store.check([_key(rank) for rank in ranks]):
        return list(ranks)
    return [rank for rank in ranks if store.check([_key(rank)])]


def _most_telling(groups: list[StoppedRanks]) -> list[StoppedRanks]:
    """Of very many groups in order of size, return the smallest, the largest, and the one that moved last."""
    if len(groups) <= _MOST_GROUPS:
        return groups
    liveliest = min(groups, key=lambda group: group.idle_seconds)
    kept = [liveliest, *groups[: _MOST_GROUPS - 2], groups[-1]]
    return [group for group in groups if group in kept]
