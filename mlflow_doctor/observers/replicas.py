"""Compares checksums of the weights and of the batch between ranks."""

from __future__ import annotations

import zlib
from dataclasses import dataclass
from functools import partial

from mlflow_doctor import events
from mlflow_doctor.core.evidence.questions import RANK_BATCHES, RANK_DATA, RANK_WEIGHTS, REPLICAS, Match
from mlflow_doctor.observers.graph_batch import GraphBatch
from mlflow_doctor.observing import LoopObserver, ModelRecord, ParameterRecord, listen, newest, spread, weights_checksum

_MOST_PATTERNS = 64
_TENSORS_A_PATTERN = 8
_REMEMBERED = 32
_FEWEST_ANSWERS = 8


@dataclass(frozen=True)
class _Sent:
    peers: frozenset[int]
    """The ranks that train the same models on other data."""
    patterns: dict[str, str]
    """By the short key under which each was shared."""
    replicated: dict[str, str]
    """For each pattern that a wrapper promises to keep equal, one of its parameters."""
    model_line: str
    loader_line: str


class Replicas(LoopObserver):
    """Shares this rank's checksums, and counts whether those of the others match."""

    measures = (REPLICAS, RANK_BATCHES, RANK_WEIGHTS, RANK_DATA)

    def __init__(self) -> None:
        self._sent: dict[str, _Sent] = {}
        self._answers = 0

    @listen(events.ExchangeStarted)
    def share(self, event: events.ExchangeStarted) -> None:
        few_parameters = self.loop.optimizer(event.optimizer).few_parameters
        models = list(dict.fromkeys(parameter.model for parameter in few_parameters if parameter.model))
        patterns = _whole_patterns(models)
        keys = {f"{zlib.crc32(pattern.encode()):x}": pattern for pattern in spread(list(patterns), _MOST_PATTERNS)}
        chosen = {key: _comparable(patterns[pattern]) for key, pattern in keys.items()}
        event.share("weights", {key: weights_checksum(members) for key, members in chosen.items() if members})
        event.share("batch", GraphBatch(event.graph(), self.loop.feeding).checksum())
        self._sent[event.key] = _Sent(
            peers=frozenset(rank for model in models for rank in model.peers),
            patterns=keys,
            replicated={
                pattern: members[0].name for pattern, members in patterns.items() if all(map(_is_replicated, members))
            },
            model_line=self.loop.model_line(),
            loader_line=self.loop.loader_line(),
        )
        self._sent = newest(self._sent, _REMEMBERED)

    @listen(events.RankAnswered)
    def compare(self, event: events.RankAnswered) -> None:
        sent = self._sent.get(event.key)
        if sent is None or "batch" not in event.ours or "batch" not in event.theirs:
            return
        ours = event.ours["weights"]
        theirs = event.theirs["weights"]
        weights = {sent.patterns[key]: Match.of(ours[key], theirs[key]) for key in ours if key in theirs}
        batches = None
        if event.ours["batch"] is not None and event.theirs["batch"] is not None:
            batches = Match.of(event.ours["batch"], event.theirs["batch"])

        count = partial(self.count, location=sent.model_line, step=event.step, rank=self.loop.rank, peer=event.rank)
        if event.rank in sent.peers:
            if not weights.keys().isdisjoint(sent.replicated):
                apart = [name for pattern, name in sent.replicated.items() if weights.get(pattern) is Match.DIFFERENT]
                count(REPLICAS, Match.of(apart, []), f"rank {event.rank}", names=apart)
            if batches is not None:
                count(RANK_BATCHES, batches, f"rank {event.rank}", location=sent.loader_line)
        if event.is_first_peer:
            for pattern, match in weights.items():
                count(RANK_WEIGHTS, match, pattern)
            if batches is not None:
                count(RANK_DATA, batches, location=sent.loader_line)
        self._answers += 1
        if self._answers >= _FEWEST_ANSWERS and self._answers.bit_count() == 1:  # That is at each doubling.
            self.loop.request_check()


def _whole_patterns(models: list[ModelRecord]) -> dict[str, list[ParameterRecord]]:
    """Return the parameters of the models that are not sharded, by patterns that are the same on every rank."""
    patterns = {}
    for model in models:
        if not model.is_sharded:
            for pattern, parameters in model.by_pattern().items():
                patterns[pattern.removeprefix(model.prefix)] = (
                    parameters  # A prefix depends on what else a rank has seen.
                )
    return patterns


def _is_replicated(parameter: ParameterRecord) -> bool:
    return parameter.model is not None and parameter.position in parameter.model.replicated


def _comparable(parameters: list[ParameterRecord]) -> list[ParameterRecord]:
    """Return a few that should be equal. The shards of a DTensor are meant to differ, and frozen ones cannot drift."""
    chosen = spread(parameters, _TENSORS_A_PATTERN)
    return [parameter for parameter in chosen if parameter.is_trainable() and parameter.is_whole()]
