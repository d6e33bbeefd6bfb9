"""Compares checksums of the weights and of the batch between ranks."""

from __future__ import annotations

import zlib
from dataclasses import dataclass
from typing import Any

from mlflow_doctor.collect.loop import events
from mlflow_doctor.collect.loop.observer import listen
from mlflow_doctor.collect.loop.values import spread
from mlflow_doctor.collect.torch.batch_data import GraphBatch
from mlflow_doctor.collect.torch.compat import SHOWS_SAVED_HOOKS
from mlflow_doctor.collect.torch.graph import Graph
from mlflow_doctor.collect.torch.loop import TorchObserver
from mlflow_doctor.collect.torch.models import Parameter, by_pattern, weights_checksum
from mlflow_doctor.collect.torch.tensors import readable
from mlflow_doctor.core.evidence.questions import RANK_BATCHES, RANK_DATA, RANK_WEIGHTS, REPLICAS, Match

_MOST_PATTERNS, _TENSORS_A_PATTERN = 64, 8
_REMEMBERED = 32


@dataclass(frozen=True)
class _Sent:
    peers: frozenset[int]
    """The ranks that train the same models on other data."""
    patterns: dict[str, str]
    """By the short key under which each was shared."""
    replicated: dict[str, str]
    """For each pattern that a wrapper promises to keep equal, one of its parameters."""
    location: str


class Replicas(TorchObserver):
    measures = (REPLICAS, RANK_BATCHES, RANK_WEIGHTS, RANK_DATA)

    def __init__(self) -> None:
        super().__init__()
        self._sent: dict[str, _Sent] = {}
        self._answers = 0

    @listen(events.ExchangeStarted)
    def share(self, event: events.ExchangeStarted) -> None:
        models = list(
            dict.fromkeys(each.model for each in self.loop.known(event.optimizer).few_parameters if each.model)
        )
        patterns = {
            pattern.removeprefix(model.prefix): records  # A prefix depends on what else the rank has seen.
            for model in models
            if not model.is_sharded
            for pattern, records in by_pattern(model.parameters).items()
        }
        replicated = {
            pattern: records[0].name
            for pattern, records in patterns.items()
            if all(each.model and each.position in each.model.replicated for each in records)
        }
        keys = {f"{zlib.crc32(pattern.encode()):x}": pattern for pattern in spread(list(patterns), _MOST_PATTERNS)}
        chosen = {key: _comparable(patterns[pattern]) for key, pattern in keys.items()}
        event.share("weights", {key: weights_checksum(records) for key, records in chosen.items() if records})
        # Where torch does not show what the graph saved, the batch is known only from the DataLoader.
        graph = event.graph() if SHOWS_SAVED_HOOKS else Graph([])
        event.share("batch", GraphBatch(graph, self.loop.loaders.latest_checksums()).checksum)
        sent = _Sent(
            frozenset(rank for model in models for rank in model.peers), keys, replicated, self.loop.user_line()
        )
        self._sent = dict([*self._sent.items(), (event.key, sent)][-_REMEMBERED:])

    @listen(events.RankAnswered)
    def compare(self, event: events.RankAnswered) -> None:
        loop, ours, theirs, sent = self.loop, event.ours, event.theirs, self._sent.get(event.key)
        if sent is None or "batch" not in ours or "batch" not in theirs:
            return
        about: dict[str, Any] = {"location": sent.location, "step": event.step, "rank": loop.rank, "peer": event.rank}
        shared = [key for key in ours["weights"] if key in theirs["weights"]]
        weights = {sent.patterns[key]: Match.of(ours["weights"][key], theirs["weights"][key]) for key in shared}
        batches = None if None in (ours["batch"], theirs["batch"]) else Match.of(ours["batch"], theirs["batch"])
        if event.rank in sent.peers:
            if not weights.keys().isdisjoint(sent.replicated):
                apart = [name for pattern, name in sent.replicated.items() if weights.get(pattern) is Match.DIFFERENT]
                self.count(REPLICAS, Match.of(apart, []), f"rank {event.rank}", names=apart, **about)
            if batches:
                self.count(RANK_BATCHES, batches, f"rank {event.rank}", **about)
        if event.rank == next(rank for rank in loop.ranks.compared_ranks() if rank != loop.rank):
            for pattern, match in weights.items():
                self.count(RANK_WEIGHTS, match, pattern, **about)
            if batches:
                self.count(RANK_DATA, batches, **about)
        self._answers += 1
        if self._answers.bit_count() == 1 and self._answers >= 8:
            loop.request_check()


def _comparable(records: list[Parameter]) -> list[Parameter]:
    """The shards of a DTensor are meant to differ, and frozen weights cannot drift."""
    chosen = spread(records, _TENSORS_A_PATTERN)
    return [each for each in chosen if each.is_trainable() and readable(each.tensor()) is each.tensor()]
