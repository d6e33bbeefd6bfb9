"""Has every rank share values on the same steps, and pairs the other ranks' values with ours."""

from __future__ import annotations

from collections import deque
from collections.abc import Callable
from contextlib import AbstractContextManager

import torch.distributed as dist

from mlflow_doctor.collect.loop.exchange import Messages, RankExchange
from mlflow_doctor.collect.loop.sampler import OPENING_STEPS
from mlflow_doctor.collect.loop.values import newest, spread
from mlflow_doctor.collect.torch.events import Event, ExchangeStarted, RankAnswered
from mlflow_doctor.collect.torch.graph import Graph
from mlflow_doctor.collect.torch.probe import Probe, has_process_group
from mlflow_doctor.collect.torch.process_group import ProcessGroup, StepCount
from mlflow_doctor.collect.torch.records.training import OptimizerRecord, weights_checksum

_MOST_RANKS = 8
_LONGEST_GAP = 256
_REMEMBERED = 32


class Ranks:
    """One run's exchanges with the other ranks."""

    def __init__(
        self, probe: Probe, emit: Callable[[Event], None], lock: AbstractContextManager[object], on_standby: bool
    ) -> None:
        self.rank = 0
        self.world_size = 1
        self.due: dict[StepCount, OptimizerRecord] = {}
        """The optimizers that have just taken a step on which ranks exchange values."""
        self._probe = probe
        self._emit = emit
        self._lock = lock
        self._on_standby = on_standby
        self._is_active = False
        self._has_answer = False
        self._is_unaligned = False
        self._exchange: RankExchange | None = None
        self._busiest: StepCount | None = None
        self._sent: dict[str, tuple[int, StepCount]] = {}
        """The run's step and the optimizer's count, by the key of each exchange."""
        self._answered: deque[tuple[str, int]] = deque(maxlen=_REMEMBERED * _MOST_RANKS)

    def note_step(self, optimizer: OptimizerRecord) -> None:
        if not self._is_active and optimizer.steps > 1:
            return
        self._is_active = has_process_group() and dist.get_world_size() > 1
        if not self._is_active:
            return
        self.rank = dist.get_rank()
        self.world_size = dist.get_world_size()
        count = self._current_group().count_of(optimizer)
        count.steps += 1
        if self._busiest is None or count.steps >= self._busiest.steps or optimizer.steps == 1:
            self._busiest = count
        if _is_exchange_step(count.steps) and self.rank in self._compared_ranks():
            self.due[count] = optimizer

    def group(self) -> ProcessGroup | None:
        """Return the process group that the loop trains in, if it has one."""
        if not (self._is_active and has_process_group()):
            return None
        return self._current_group()

    def counted_steps(self) -> tuple[str, int] | None:
        """Return a name that is equal on ranks which count from the same step, and the busiest optimizer's steps."""
        count = self._busiest
        if count is None:
            return None
        if not count.is_from_start:
            return "", count.steps
        return count.name, count.steps

    def publish(self, step: int, graph: Callable[[], Graph]) -> None:
        """Share what is due. At the first backward after a step, every rank has finished any broadcast in that step."""
        due = self.due
        self.due = {}
        if not has_process_group():
            return
        self._exchange = self._current_group().exchange
        for count, record in due.items():
            optimizer = record.reference()
            if optimizer is None:  # That was the last step of an earlier training.
                continue
            event = ExchangeStarted(f"{count.name}:{count.steps}", optimizer, graph)
            self._emit(event)
            self._sent = newest({**self._sent, event.key: (step, count)}, _REMEMBERED)
            message = {
                "from_start": count.is_from_start,
                "weights": weights_checksum(record.few_parameters),
                "shared": event.shared,
            }
            self._exchange.publish(event.key, message, self._peers(), self._read)

    def wait(self) -> None:
        if self._exchange is not None:
            self._exchange.wait()

    def why_not_compared(self) -> str | None:
        if self._is_unaligned:
            return "the ranks could not be shown to be at the same step"
        if self.world_size == 1 or self._has_answer:
            return None
        if self._exchange is not None and self._exchange.failure:
            return self._exchange.failure
        return "no other rank answered; each must import mlflow before it trains"

    def _current_group(self) -> ProcessGroup:
        probe = self._probe
        if probe.process_group is None:
            probe.process_group = ProcessGroup(0, probe.woke_before_ranks)
        elif not probe.process_group.is_current():
            probe.process_group = ProcessGroup(probe.process_group.generation + 1, probe.woke_before_ranks)
        return probe.process_group

    def _compared_ranks(self) -> list[int]:
        """Return some neighbours, which share a tensor-parallel group, and some distant ranks, which do not."""
        return sorted({0, 1, *spread(range(self.world_size), _MOST_RANKS - 1)})

    def _peers(self) -> list[int]:
        if self._on_standby:
            return []
        return [rank for rank in self._compared_ranks() if rank != self.rank]

    def _read(self, peer: int, ours: Messages, theirs: Messages) -> None:
        with self._lock:
            for key, own in ours.items():
                if key not in theirs or key not in self._sent or (key, peer) in self._answered:
                    continue
                self._answered.append((key, peer))
                step, count = self._sent[key]
                other = theirs[key]
                # A rank that began to watch late counts from another step. Equal weights rule that out too.
                if (own["from_start"] and other["from_start"]) or own["weights"] == other["weights"]:
                    count.is_aligned = True
                self._has_answer = True
                self._is_unaligned = not count.is_aligned
                if count.is_aligned:
                    is_first_peer = peer == self._peers()[0]
                    self._emit(RankAnswered(key, step, peer, own["shared"], other["shared"], is_first_peer))


def _is_exchange_step(count: int) -> bool:
    """Choose the first few steps, and then four for each doubling. A time budget would differ between ranks."""
    if count <= OPENING_STEPS:
        return True
    gap = min(2 ** (count.bit_length() - 3), _LONGEST_GAP)
    return count % gap == 0
