"""Compares weights, batches and traced calls between ranks, on steps that every rank chooses alike."""

from __future__ import annotations

import weakref
import zlib
from collections import deque
from collections.abc import Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

import torch.distributed as dist

from mlflow_doctor.collect.probe.facts import spread
from mlflow_doctor.collect.probe.groups import by_pattern
from mlflow_doctor.collect.probe.models import Model, Parameter
from mlflow_doctor.collect.probe.schedule import OPENING_STEPS
from mlflow_doctor.collect.probe.tensors import checksum, readable, sample

if TYPE_CHECKING:
    from mlflow_doctor.collect.probe.mailbox import Letters, Mailbox
    from mlflow_doctor.collect.probe.watch import Watch

_MOST_RANKS = 8
_MOST_PATTERNS = 64
_LONGEST_GAP = 256


def is_distributed() -> bool:
    return bool(dist.is_available() and dist.is_initialized() and dist.get_world_size() > 1)


def is_exchange_step(count: int) -> bool:
    """The first few, then about four for each doubling. A time budget would differ between ranks."""
    return count <= OPENING_STEPS or count % min(1 << (count.bit_length() - 3), _LONGEST_GAP) == 0


@dataclass
class Clock:
    """An optimizer's steps since the process group began, whichever run was open and whether or not any was."""

    name: str
    was_new: bool
    """It had no state when we met it, so we have seen all of its steps."""
    steps: int = 0
    are_aligned: bool | None = None


class _Group:
    def __init__(self) -> None:
        from mlflow_doctor.collect.probe.mailbox import Mailbox

        self.world = weakref.ref(dist.group.WORLD)
        self.mailbox = Mailbox()
        self.clocks: weakref.WeakKeyDictionary[Any, Clock] = weakref.WeakKeyDictionary()
        self.met: dict[int, int] = {}

    def clock(self, optimizer: Any, records: Sequence[Parameter]) -> Clock:
        if optimizer not in self.clocks:
            # Named by what it trains, so that an extra optimizer on one rank does not shift the others' names.
            form = zlib.crc32(" ".join(sorted({record.pattern for record in records})).encode())
            self.met[form] = self.met.get(form, 0) + 1
            self.clocks[optimizer] = Clock(f"{form:x}.{self.met[form]}", not getattr(optimizer, "state", None))
        return self.clocks[optimizer]


_group: _Group | None = None


def _current_group() -> _Group:
    global _group
    if _group is None or _group.world() is not dist.group.WORLD:
        _group = _Group()
    return _group


@dataclass(frozen=True)
class _Sent:
    """What the comparison needs to know of a letter of ours."""

    step: int
    clock: Clock
    peers: frozenset[int]
    names: dict[str, str]
    """For each pattern that a wrapper promises to keep equal, one of its parameters."""
    location: str


class ReplicaWatch:
    def __init__(self, watch: Watch) -> None:
        self.world_size = 1
        self._watch, self._book = watch, watch.book
        self._mailbox: Mailbox | None = None
        self._sent: dict[str, _Sent] = {}
        self._compared: deque[tuple[str, int]] = deque(maxlen=32 * _MOST_RANKS)
        self._weights: dict[str, int] | None = None
        self._batch: int | None = None
        self._calls: dict[str, int] = {}
        self._models: list[Model] = []
        self._location = ""
        self._comparisons = 0

    def is_due(self, leader: Any) -> bool:
        """Asked at the first backward of a step, when every rank has finished the step before."""
        if not is_distributed():
            return False
        self.world_size = dist.get_world_size()
        clock = None if leader is None else _current_group().clocks.get(leader)
        return (clock is None or is_exchange_step(clock.steps)) and dist.get_rank() in self._correspondents()

    def _correspondents(self) -> list[int]:
        """Neighbours share a tensor-parallel group and distant ranks a data-parallel one, so some of each."""
        return sorted({0, 1, *spread(range(self.world_size), _MOST_RANKS - 1)})

    def read(self, models: list[Model], batch: int | None, is_sharded: bool, location: str) -> None:
        patterns = by_pattern([] if is_sharded else [record for model in models for record in model.parameters])
        self._weights = {}
        for pattern, records in spread(list(patterns.items()), _MOST_PATTERNS):
            tensors = [each for record in spread(records, 8) if (each := record.tensor()) is not None]
            # The shards of a DTensor are meant to differ, and frozen weights cannot drift.
            if tensors := [each for each in tensors if each.requires_grad and readable(each) is each]:
                self._weights[pattern] = checksum(sample(tensors))
        self._batch, self._models, self._location = batch, models, location

    def stepped(self, optimizer: Any, records: Sequence[Parameter], calls: dict[str, int]) -> None:
        """After each step of the leading optimizer."""
        if not is_distributed():
            return
        group = _current_group()
        clock = group.clock(optimizer, records)
        weights, self._weights = self._weights, None
        if weights is not None and is_exchange_step(clock.steps):
            models = self._models or list({record.model for record in records if record.model})
            key = f"{clock.name}:{clock.steps}"
            names = {
                pattern: members[0].name
                for model in models
                for pattern, members in by_pattern(model.parameters).items()
                if all(each.position in model.replicated for each in members)
            }
            peers = frozenset(rank for model in models for rank in model.peers)
            sent = _Sent(self._book.step, clock, peers, names, self._location)
            self._sent = dict([*self._sent.items(), (key, sent)][-32:])
            letter = {"weights": weights, "batch": self._batch, "calls": calls if clock.steps else {}}
            others = [rank for rank in self._correspondents() if rank != group.mailbox.rank]
            self._mailbox = group.mailbox
            group.mailbox.post(
                key, {**letter, "new": clock.was_new}, [] if self._watch.on_standby else others, self._read
            )
        clock.steps += 1

    def met(self, optimizer: Any, records: Sequence[Parameter]) -> None:
        """Before an optimizer's first step that we see, while its state still says whether it has had others."""
        if is_distributed():
            _current_group().clock(optimizer, records)

    def _read(self, peer: int, ours: Letters, theirs: Letters) -> None:
        with self._book.lock:
            for key in ours:
                if key in theirs and key in self._sent and (key, peer) not in self._compared:
                    self._compared.append((key, peer))
                    self._compare(peer, self._sent[key], ours[key], theirs[key])
                    self._comparisons += 1
                    if self._comparisons.bit_count() == 1 and self._comparisons >= 8:
                        self._watch.request_look()

    def _compare(self, peer: int, sent: _Sent, ours: Any, theirs: Any) -> None:
        def note(kind: str, is_same: bool, subject: str = "", when: str = "", names: Sequence[str] = ()) -> None:
            value, detail = (
                "same" if is_same else "different",
                f"ranks {self._mailbox and self._mailbox.rank} and {peer}",
            )
            self._book.note(
                kind, value, subject, when, names=names, detail=detail, location=sent.location, step=sent.step
            )

        shared = [pattern for pattern in ours["weights"] if pattern in theirs["weights"]]
        differing = [pattern for pattern in shared if ours["weights"][pattern] != theirs["weights"][pattern]]
        # A rank that began to watch late counts from another step. Equal weights or fresh optimizers rule that out.
        if not sent.clock.are_aligned:
            sent.clock.are_aligned = (ours["new"] and theirs["new"]) or not differing
        if not sent.clock.are_aligned:
            self._book.blind["ranks"] = "the ranks could not be shown to be at the same step"
            return
        if peer in sent.peers:
            if any(pattern in sent.names for pattern in shared):
                drifted = [sent.names[pattern] for pattern in differing if pattern in sent.names]
                note("replicas", not drifted, f"rank {peer}", names=drifted)
            if ours["batch"] is not None and theirs["batch"] is not None:
                note("rank_batches", ours["batch"] == theirs["batch"], f"rank {peer}")
        if peer == next(rank for rank in self._correspondents() if self._mailbox and rank != self._mailbox.rank):
            for pattern in shared:
                note("rank_weights", pattern not in differing, pattern)
            if ours["batch"] is not None and theirs["batch"] is not None:
                note("rank_data", ours["batch"] == theirs["batch"])
        for name in ours["calls"].keys() | theirs["calls"].keys():
            note("trace_ranks", ours["calls"].get(name) == theirs["calls"].get(name), name)

    def wait(self) -> None:
        if self._mailbox is not None:
            self._mailbox.wait()

    def silence(self) -> str | None:
        """Why nothing has been compared, if nothing has."""
        if self.world_size == 1 or self._comparisons:
            return None
        unanswered = "no other rank answered; each must import mlflow before it trains"
        return (self._mailbox and self._mailbox.failure) or unanswered
