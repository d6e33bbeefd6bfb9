"""Compares weights, batches and traced calls between ranks, on steps that every rank chooses alike."""

from __future__ import annotations

import weakref
import zlib
from collections import deque
from collections.abc import Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

import torch.distributed as dist

from mlflow_doctor.collect.probe.attach.audience import AUDIENCE
from mlflow_doctor.collect.probe.facts import spread
from mlflow_doctor.collect.probe.modules.models import Model, Parameter
from mlflow_doctor.collect.probe.ranks.mailbox import Letters, Mailbox
from mlflow_doctor.collect.probe.recording.schedule import OPENING_STEPS
from mlflow_doctor.collect.probe.tensors import checksum, readable, sample
from mlflow_doctor.collect.probe.updates.groups import by_pattern
from mlflow_doctor.collect.probe.updates.optimizers import Optimizer

if TYPE_CHECKING:
    from mlflow_doctor.collect.probe.recording.watch import Watch

_MOST_RANKS = 8
_MOST_PATTERNS = 64
_LONGEST_GAP = 256


def is_distributed() -> bool:
    return bool(dist.is_available() and dist.is_initialized() and dist.get_world_size() > 1)


def _next_exchange(count: int) -> int:
    """The first few steps, then about four for each doubling. A time budget would differ between ranks."""
    if count < OPENING_STEPS:
        return count + 1
    gap = min(1 << (count.bit_length() - 3), _LONGEST_GAP)
    return count + gap - count % gap


@dataclass(eq=False)
class Clock:
    """An optimizer's steps, whichever run was open and whether or not any was."""

    name: str
    is_from_start: bool
    """We have seen all of its steps."""
    steps: int = 0
    is_aligned: bool = False
    """Other ranks have been shown to count from the same step."""


class _Group:
    """What lasts as long as the process group."""

    def __init__(self) -> None:
        self.world = weakref.ref(dist.group.WORLD)
        self.mailbox = Mailbox()
        self._clocks: weakref.WeakKeyDictionary[Any, Clock] = weakref.WeakKeyDictionary()
        self._latest_names: deque[str] = deque(maxlen=64)

    def clock(self, optimizer: Any, records: Sequence[Parameter]) -> Clock:
        if optimizer not in self._clocks:
            # Named by what it trains and by how many collectives came before, which is the same on every rank.
            # A plain count would be thrown off by an optimizer that only one rank makes.
            form = zlib.crc32(" ".join(sorted({each.pattern.rpartition(":")[2] for each in records})).encode())
            name = f"{form:x}.{_collectives_so_far()}"
            self._latest_names.append(name)
            is_from_start = AUDIENCE.woke_before_ranks or _has_stepped_once(optimizer)
            self._clocks[optimizer] = Clock(f"{name}.{self._latest_names.count(name)}", is_from_start)
        return self._clocks[optimizer]


def _collectives_so_far() -> int:
    try:
        return int(dist.group.WORLD._get_sequence_number_for_group())
    except (AttributeError, RuntimeError):  # not every backend counts them
        return 0


def _has_stepped_once(optimizer: Any) -> bool:
    state = next(iter(getattr(optimizer, "state", {}).values()), None)
    return state is None or (isinstance(state, dict) and float(state.get("step", 2)) <= 1)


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
        self.is_active = False
        """Whether there were several ranks at the latest step that we asked at."""
        self._watch, self._book = watch, watch.book
        self._mailbox: Mailbox | None = None
        self._sent: dict[str, _Sent] = {}
        self._compared: deque[tuple[str, int]] = deque(maxlen=32 * _MOST_RANKS)
        self._comparisons = 0
        self.due: dict[Clock, list[Model]] = {}
        """The optimizers that have just taken an exchange step, with the models that they train."""

    def stepped(self, optimizer: Any, records: Sequence[Parameter]) -> None:
        self.is_active = is_distributed()
        if self.is_active:
            self.world_size = dist.get_world_size()
            clock = _current_group().clock(optimizer, records)
            clock.steps += 1
            if _next_exchange(clock.steps - 1) == clock.steps and dist.get_rank() in self._correspondents():
                self.due[clock] = list(dict.fromkeys(record.model for record in records if record.model))

    def clock(self, known: Optimizer) -> Clock | None:
        """Of an optimizer that has stepped. A single process has none."""
        optimizer = known.reference() if self.is_active and is_distributed() else None
        return None if optimizer is None else _current_group().clock(optimizer, known.witnesses)

    def steps_before_exchange(self, known: Optimizer) -> int:
        clock = self.clock(known)
        return _LONGEST_GAP if clock is None else _next_exchange(clock.steps) - clock.steps - 1

    def _correspondents(self) -> list[int]:
        """Neighbours share a tensor-parallel group and distant ranks a data-parallel one, so some of each."""
        return sorted({0, 1, *spread(range(self.world_size), _MOST_RANKS - 1)})

    def publish(self, batch: int | None, calls: dict[str, int], location: str) -> None:
        """At the first backward after a step, by when every rank has finished that step and any broadcast in it."""
        due, self.due = self.due, {}
        if not is_distributed():
            return
        mailbox = self._mailbox = _current_group().mailbox
        others = [] if self._watch.on_standby else [rank for rank in self._correspondents() if rank != mailbox.rank]
        for clock, models in due.items():
            patterns = {
                pattern.removeprefix(model.prefix): members  # a prefix depends on what else the rank has seen
                for model in models
                if not model.is_sharded
                for pattern, members in by_pattern(model.parameters).items()
            }
            promised = {
                pattern: members[0].name
                for pattern, members in patterns.items()
                if all(each.model and each.position in each.model.replicated for each in members)
            }
            peers = frozenset(rank for model in models for rank in model.peers)
            key = f"{clock.name}:{clock.steps}"
            self._sent = dict(
                [*self._sent.items(), (key, _Sent(self._book.step, clock, peers, promised, location))][-32:]
            )
            # Before its first step, a rank without a run was not yet tracing.
            letter = {
                "weights": _checksums(patterns),
                "batch": batch,
                "calls": calls if clock.steps > 1 else {},
                "from_start": clock.is_from_start,
            }
            mailbox.post(key, letter, others, self._read)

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
        # A rank that began to watch late counts from another step. Equal weights rule that out too.
        sent.clock.is_aligned |= (ours["from_start"] and theirs["from_start"]) or not differing
        if not sent.clock.is_aligned:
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


def _checksums(patterns: dict[str, list[Parameter]]) -> dict[str, int]:
    found = {}
    for pattern, records in spread(list(patterns.items()), _MOST_PATTERNS):
        tensors = [each for record in spread(records, 8) if (each := record.tensor()) is not None]
        # The shards of a DTensor are meant to differ, and frozen weights cannot drift.
        if tensors := [each for each in tensors if each.requires_grad and readable(each) is each]:
            found[pattern] = checksum(sample(tensors))
    return found
