"""Has every rank share values on the same steps, and pairs the other ranks' values with ours."""

from __future__ import annotations

import itertools
import os
import weakref
import zlib
from collections import deque
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import psutil
import torch.distributed as dist

from mlflow_doctor.collect.loop.events import Event, ExchangeStarted, RankAnswered
from mlflow_doctor.collect.loop.exchange import Messages, RankExchange
from mlflow_doctor.collect.loop.sampler import OPENING_STEPS
from mlflow_doctor.collect.loop.values import spread
from mlflow_doctor.collect.torch import compat
from mlflow_doctor.collect.torch.models import weights_checksum
from mlflow_doctor.collect.torch.optimizers import OptimizerRecord
from mlflow_doctor.collect.torch.router import ROUTER, has_process_group

_MOST_RANKS = 8
_LONGEST_GAP = 256
_REMEMBERED = 32
_generations = itertools.count()


def _is_exchange_step(count: int) -> bool:
    """The first few steps, then four for each doubling. A time budget would differ between ranks."""
    return count <= OPENING_STEPS or not count % min(1 << (count.bit_length() - 3), _LONGEST_GAP)


@dataclass(eq=False)
class _StepCount:
    """An optimizer's steps, whichever run was open and whether or not any was."""

    name: str
    is_from_start: bool
    steps: int = 0
    is_aligned: bool = False
    """Other ranks have been shown to count from the same step."""


class _ProcessGroup:
    """What lasts as long as the process group."""

    def __init__(self) -> None:
        self.world = weakref.ref(dist.group.WORLD)
        # torchrun's store outlives a process group and a restart, and what was left in it must not be read again.
        self._prefix = f"mlflow-doctor/2/{os.environ.get('TORCHELASTIC_RESTART_COUNT', 0)}/{next(_generations)}"
        self._connection: Any = None
        self._port = compat.store_port()
        self.exchange = RankExchange(dist.get_rank(), self.connect, has_process_group)
        self._counts: weakref.WeakKeyDictionary[Any, _StepCount] = weakref.WeakKeyDictionary()
        self._latest_names: deque[str] = deque(maxlen=64)

    def exists(self) -> bool:
        return has_process_group() and self.world() is dist.group.WORLD and not self._has_lost_store()

    def _has_lost_store(self) -> bool:
        """Without torchrun, rank 0 holds the store, and may end first. Using it then prints a native stack."""
        if self._port is None or os.environ.get("TORCHELASTIC_USE_AGENT_STORE") == "True":
            return False
        sockets = psutil.Process().net_connections("tcp")
        return any(each.status == psutil.CONN_CLOSE_WAIT and each.raddr.port == self._port for each in sockets)

    def connect(self) -> Any:
        store = self._connection or compat.own_store(self._prefix)
        # A FileStore removes its file only when nobody holds it, and a later group may use the same path.
        self._connection = store if self._port else None
        return store

    def count_of(self, known: OptimizerRecord) -> _StepCount:
        optimizer = known.reference()
        if optimizer not in self._counts:
            # It is named by what it trains and by how many collectives came before, which is the same on every rank.
            # A plain number would be thrown off by an optimizer that only one rank makes.
            patterns = " ".join(sorted({each.pattern.rpartition(":")[2] for each in known.few_parameters}))
            self._latest_names.append(name := f"{zlib.crc32(patterns.encode()):x}.{compat.collectives_so_far()}")
            is_from_start = ROUTER.woke_before_ranks or _has_stepped_once(optimizer)
            self._counts[optimizer] = _StepCount(f"{name}.{self._latest_names.count(name)}", is_from_start)
        return self._counts[optimizer]


def _has_stepped_once(optimizer: Any) -> bool:
    state = next(iter(getattr(optimizer, "state", {}).values()), None)
    return state is None or (isinstance(state, dict) and float(state.get("step", 2)) <= 1)


_group: _ProcessGroup | None = None


def _current_group() -> _ProcessGroup:
    global _group
    if _group is None or _group.world() is not dist.group.WORLD:
        _group = _ProcessGroup()
    return _group


class Ranks:
    def __init__(self, emit: Callable[[Event], None], lock: Any, on_standby: bool) -> None:
        self.rank, self.world_size = 0, 1
        self.due: dict[_StepCount, OptimizerRecord] = {}
        """The optimizers that have just taken a step on which ranks exchange values."""
        self._emit, self._lock, self._on_standby = emit, lock, on_standby
        self.is_active = self._has_answer = self._is_unaligned = False
        self._exchange: RankExchange | None = None
        self._count: _StepCount | None = None
        self._sent: dict[str, tuple[int, _StepCount]] = {}
        self._answered: deque[tuple[str, int]] = deque(maxlen=_REMEMBERED * _MOST_RANKS)

    def note_step(self, known: OptimizerRecord) -> bool:
        """Returns whether an exchange is due."""
        self.is_active = (self.is_active or known.steps <= 1) and has_process_group() and dist.get_world_size() > 1
        if self.is_active:
            self.rank, self.world_size = dist.get_rank(), dist.get_world_size()
            count = _current_group().count_of(known)
            count.steps += 1
            if self._count is None or count.steps >= self._count.steps or known.steps == 1:
                self._count = count
            if _is_exchange_step(count.steps) and self.rank in self.compared_ranks():
                self.due[count] = known
        return bool(self.due)

    def group(self) -> _ProcessGroup | None:
        return _current_group() if self.is_active and has_process_group() else None

    def counted_steps(self) -> tuple[str, int] | None:
        """A name that is equal on ranks which count from the same step, and the steps of the busiest optimizer."""
        count = self._count
        return None if count is None else (count.name if count.is_from_start else "", count.steps)

    def compared_ranks(self) -> list[int]:
        """Neighbours share a tensor-parallel group and distant ranks a data-parallel one, so some of each."""
        return sorted({0, 1, *spread(range(self.world_size), _MOST_RANKS - 1)})

    def publish(self, step: int, graph: Callable[[], Any]) -> None:
        """Called at the first backward after a step, when every rank has finished that step and any broadcast in it."""
        due, self.due = self.due, {}
        if not has_process_group():
            return
        exchange = self._exchange = _current_group().exchange
        others = [] if self._on_standby else [rank for rank in self.compared_ranks() if rank != self.rank]
        for count, known in due.items():
            if (optimizer := known.reference()) is None:  # That was the last step of an earlier training.
                continue
            event = ExchangeStarted(f"{count.name}:{count.steps}", optimizer, graph)
            self._emit(event)
            self._sent = dict([*self._sent.items(), (event.key, (step, count))][-_REMEMBERED:])
            weights = weights_checksum(known.few_parameters)
            message = {"from_start": count.is_from_start, "weights": weights, "shared": event.shared}
            exchange.publish(event.key, message, others, self._read)

    def _read(self, peer: int, ours: Messages, theirs: Messages) -> None:
        with self._lock:
            for key in [key for key in ours if key in theirs and key in self._sent]:
                if (key, peer) in self._answered:
                    continue
                self._answered.append((key, peer))
                (step, count), own, other = self._sent[key], ours[key], theirs[key]
                # A rank that began to watch late counts from another step. Equal weights rule that out too.
                count.is_aligned |= (own["from_start"] and other["from_start"]) or own["weights"] == other["weights"]
                self._has_answer, self._is_unaligned = True, not count.is_aligned
                if count.is_aligned:
                    self._emit(RankAnswered(key, step, peer, own["shared"], other["shared"]))

    def wait(self) -> None:
        if self._exchange is not None:
            self._exchange.wait()

    def why_not_compared(self) -> str | None:
        if self._is_unaligned:
            return "the ranks could not be shown to be at the same step"
        if self.world_size == 1 or self._has_answer:
            return None
        unanswered = "no other rank answered; each must import mlflow before it trains"
        return (self._exchange and self._exchange.failure) or unanswered
