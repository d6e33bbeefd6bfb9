"""Gathers parameters to which the same has happened into groups, whose number does not grow with a model's depth."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple

from mlflow_doctor.collect.loop.facts import MOST_NAMES
from mlflow_doctor.collect.loop.values import rounded
from mlflow_doctor.collect.torch.models import Model, Parameter
from mlflow_doctor.core.evidence.updates import ParameterGroup, Place, Update

NOT_REACHED = frozenset({Update.NO_GRADIENT, Update.NO_OPTIMIZER, Update.ERASED, Update.UNUSED, Update.NOT_STEPPED})
_MOST_GROUPS = 100


@dataclass(slots=True)
class History:
    """Of one parameter. `ParameterGroup` describes the fields that it shares."""

    state: Update = Update.UNKNOWN
    streak: int = 0
    since: int = 0
    ever_updated: bool = False
    was_frozen: bool = False
    training: bool = True
    ran: bool = False
    checksum: int | None = None
    pushed: int = 0
    moved: int = 0
    """A bit for each sampled element that has ever had a gradient, and for each that a step has ever changed."""
    gradient_norm: float = 0.0
    update_size: float = 0.0


class _Relation(NamedTuple):
    place: Place = "among"
    has_peer: bool = False
    is_copy: bool = False
    inside_stack: bool = False


class _Learners:
    """The parameters that have been updated."""

    def __init__(self, histories: Mapping[Parameter, History]) -> None:
        records = [each for each, past in histories.items() if past.ever_updated]
        self._forms = {_form(each) for each in records}
        self._likenesses = {
            key for each in records if histories[each].state not in NOT_REACHED for key in _likenesses(each)
        }
        self._last_layers = {
            (each.model, each.pattern): each.position for each in records if ".*." in f".{each.pattern}"
        }
        by_model: dict[Model | None, list[Parameter]] = {}
        for each in records:
            by_model.setdefault(each.model, []).append(each)
        self._used = {model: (min(map(_order, own)), max(map(_order, own))) for model, own in by_model.items()}
        self._defined = {model: (own[0].position, own[-1].position) for model, own in by_model.items()}

    def relation(self, record: Parameter, state: Update) -> _Relation:
        if state not in NOT_REACHED:
            return _Relation()
        is_copy = not self._likenesses.isdisjoint(_likenesses(record))
        inside_stack = self._last_layers.get((record.model, record.pattern), 0) > record.position
        return _Relation(self._place(record, state), _form(record) in self._forms, is_copy, inside_stack)

    def _place(self, record: Parameter, state: Update) -> Place:
        """By the order of the forward pass if backward reached it, and otherwise by the order of definition."""
        was_reached = state is Update.NO_OPTIMIZER
        if record.model is None or record.model not in self._used:
            starts = [first[0] for first, _ in self._used.values()]
            return "before" if was_reached and 0 < record.used_at < min(starts, default=0) else "apart"
        if was_reached:
            first, last = self._used[record.model]
            return "before" if _order(record) < first else "after" if _order(record) > last else "among"
        start, end = self._defined[record.model]
        end = min(end, self._last_layers.get((record.model, record.pattern), end))  # The top of a stack may be spare.
        return "before" if record.position < start else "after" if record.position > end else "among"


def grouped(histories: Mapping[Parameter, History]) -> list[ParameterGroup]:
    learners = _Learners(histories)
    relations = {each: learners.relation(each, past.state) for each, past in histories.items()}

    def groups(with_pattern: bool) -> list[list[Parameter]]:
        found: dict[Any, list[Parameter]] = {}
        for each, past in histories.items():
            traits = past.state, past.ever_updated, past.training, past.ran, past.was_frozen, past.streak.bit_length()
            key = relations[each], each.model, with_pattern and each.pattern, each.optimizer, each.dtype, traits
            found.setdefault(key, []).append(each)
        return list(found.values())

    members = groups(with_pattern=True)
    members = members if len(members) <= _MOST_GROUPS else groups(with_pattern=False)[-_MOST_GROUPS:]
    return [_group(each, [histories[record] for record in each], relations[each[0]]) for each in members]


def _group(members: list[Parameter], pasts: list[History], relation: _Relation) -> ParameterGroup:
    first, past = members[0], pasts[0]
    pushed = [(each.size, own) for each, own in zip(members, pasts, strict=True) if own.pushed]
    moving = sum(size * (own.moved & own.pushed).bit_count() / own.pushed.bit_count() for size, own in pushed)
    return ParameterGroup(
        model=first.model.label if first.model else "",
        names=[each.name for each in members[:MOST_NAMES]],
        tensors=len(members),
        size=sum(each.size for each in members),
        dtype=first.dtype,
        state=past.state,
        streak=min(each.streak for each in pasts),
        since=max(each.since for each in pasts),
        optimizer=first.optimizer and first.optimizer.number,
        ever_updated=past.ever_updated,
        moving_share=rounded(moving / sum(size for size, _ in pushed)) if pushed else None,
        gradient_norm=rounded(max(each.gradient_norm for each in pasts)),
        update_size=rounded(max(each.update_size for each in pasts)),
        training=past.training,
        ran=past.ran,
        was_frozen=past.was_frozen,
        **relation._asdict(),
    )


def _form(record: Parameter) -> tuple[Any, ...]:
    return record.name.count("."), record.name.rpartition(".")[2], record.shape[1:]


def _likenesses(record: Parameter) -> Iterator[tuple[Any, ...]]:
    """A copy of a network differs from it at most in the name of one container."""
    words = record.name.split(".")
    yield record.shape, *words
    for at, word in enumerate(words[:-2]):
        if not word.isdigit():
            yield record.shape, *words[:at], "", *words[at + 1 :]


def _order(record: Parameter) -> tuple[int, int]:
    return record.used_at, record.position
