"""What the probe keeps for as long as torch's process group lasts, whichever runs open and close meanwhile."""

from __future__ import annotations

import os
import weakref
import zlib
from collections import deque
from dataclasses import dataclass

import psutil
import torch.distributed as dist
from torch.optim import Optimizer

from mlflow_doctor.collect.loop.exchange import RankExchange
from mlflow_doctor.collect.torch import compat
from mlflow_doctor.collect.torch.records.training import OptimizerRecord

_REMEMBERED_NAMES = 64


@dataclass(eq=False)
class StepCount:
    """An optimizer's steps, whichever run was open and whether or not any was."""

    name: str
    """It is the same on every rank."""
    is_from_start: bool
    steps: int = 0
    is_aligned: bool = False
    """Whether other ranks have been shown to count from the same step."""


class ProcessGroup:
    """Our connection to the other ranks, and the counts of steps that they can compare."""

    def __init__(self, generation: int, is_seen_from_start: bool) -> None:
        self.generation = generation
        """How many process groups came before it."""
        self.exchange = RankExchange(dist.get_rank(), self.connect, dist.is_initialized)
        self._is_seen_from_start = is_seen_from_start
        self._world = weakref.ref(dist.group.WORLD)
        # torchrun's store outlives a process group and a restart, and what was left in it must not be read again.
        self._prefix = f"mlflow-doctor/2/{os.environ.get('TORCHELASTIC_RESTART_COUNT', 0)}/{generation}"
        self._connection: dist.Store | None = None
        self._port = compat.store_port()
        self._counts: weakref.WeakKeyDictionary[Optimizer, StepCount] = weakref.WeakKeyDictionary()
        self._latest_names: deque[str] = deque(maxlen=_REMEMBERED_NAMES)

    def is_current(self) -> bool:
        return dist.is_initialized() and self._world() is dist.group.WORLD

    def is_reachable(self) -> bool:
        return self.is_current() and not self._has_lost_store()

    def connect(self) -> dist.Store:
        store = self._connection or compat.own_store(self._prefix)
        # A FileStore removes its file only when nobody holds it, and a later group may use the same path.
        if self._port:
            self._connection = store
        return store

    def count_of(self, record: OptimizerRecord) -> StepCount:
        optimizer = record.reference()
        if optimizer not in self._counts:
            is_from_start = self._is_seen_from_start or compat.unnoticed(_has_stepped_once, optimizer)
            self._counts[optimizer] = StepCount(self._name_for(record), is_from_start)
        return self._counts[optimizer]

    def _name_for(self, record: OptimizerRecord) -> str:
        """Name an optimizer by what it trains and by how many collectives came before.

        A plain number would be thrown off by an optimizer that only one rank makes.
        """
        patterns = sorted({parameter.pattern.rpartition(":")[2] for parameter in record.few_parameters})
        name = f"{zlib.crc32(' '.join(patterns).encode()):x}.{compat.collectives_so_far()}"
        self._latest_names.append(name)
        return f"{name}.{self._latest_names.count(name)}"

    def _has_lost_store(self) -> bool:
        """Return whether rank 0, which holds the store without torchrun, has ended. Using it prints a native stack."""
        if self._port is None or os.environ.get("TORCHELASTIC_USE_AGENT_STORE") == "True":
            return False
        sockets = psutil.Process().net_connections("tcp")
        return any(socket.status == psutil.CONN_CLOSE_WAIT and socket.raddr.port == self._port for socket in sockets)


def _has_stepped_once(optimizer: Optimizer) -> bool:
    state = next(iter(getattr(optimizer, "state", {}).values()), None)
    if state is None:
        return True
    return isinstance(state, dict) and float(state.get("step", 2)) <= 1
