"""Gathers parameters to which the same has happened into groups, whose number does not grow with a model's depth."""

from __future__ import annotations

from collections.abc import Hashable, Iterator, Mapping
from dataclasses import dataclass
from typing import NamedTuple

from mlflow_doctor.core.evidence.updates import ParameterGroup, Place, Update
from mlflow_doctor.core.series import Floats
from mlflow_doctor.observing import MOST_NAMES, ModelRecord, ParameterRecord, checksum, rounded

NOT_REACHED = frozenset({Update.NO_GRADIENT, Update.NO_OPTIMIZER, Update.ERASED, Update.UNUSED, Update.NOT_STEPPED})
_MOST_GROUPS = 100


@dataclass(slots=True)
class History:
    """What has happened to one parameter. `ParameterGroup` describes the fields that it shares."""

    state: Update = Update.UNKNOWN
    streak: int = 0
    since: int = 0
    ever_updated: bool = False
    was_frozen: bool = False
    training: bool = True
    ran: bool = False
    ran_without_gradients: bool = False
    was_read_at_end: bool = False
    checksum: int | None = None
    pushed: int = 0
    moved: int = 0
    """A bit for each sampled element that has ever had a gradient, and for each that a step has ever changed."""
    gradient_norm: float = 0.0
    update_size: float = 0.0

    def differs_from(self, values: Floats) -> bool:
        """Return whether the parameter's sampled elements were other than these when they were last read."""
        return self.checksum is not None and self.checksum != checksum(values)


class _Relation(NamedTuple):
    """How a parameter stands to those that are being updated."""

    place: Place = "among"
    has_peer: bool = False
    is_copy: bool = False
    inside_stack: bool = False


class _Learners:
    """The parameters that have been updated."""

    def __init__(self, histories: Mapping[ParameterRecord, History]) -> None:
        self._forms: set[Hashable] = set()
        self._likenesses: set[Hashable] = set()
        self._last_layers: dict[tuple[ModelRecord | None, str], int] = {}
        """The position of the last learner of each stack of like layers."""
        by_model: dict[ModelRecord | None, list[ParameterRecord]] = {}
        for parameter, history in histories.items():
            if not history.ever_updated:
                continue
            by_model.setdefault(parameter.model, []).append(parameter)
            self._forms.add(_form(parameter))
            if history.state not in NOT_REACHED:
                self._likenesses.update(_likenesses(parameter))
            if "*" in parameter.pattern.split(".")[:-1]:
                self._last_layers[parameter.model, parameter.pattern] = parameter.position
        self._used = {model: (min(map(_order, own)), max(map(_order, own))) for model, own in by_model.items()}
        self._defined = {model: (own[0].position, own[-1].position) for model, own in by_model.items()}

    def relation(self, parameter: ParameterRecord, state: Update) -> _Relation:
        if state not in NOT_REACHED:
            return _Relation()
        return _Relation(
            place=self._place(parameter, was_reached=state is Update.NO_OPTIMIZER),
            has_peer=_form(parameter) in self._forms,
            is_copy=not self._likenesses.isdisjoint(_likenesses(parameter)),
            inside_stack=self._last_layers.get((parameter.model, parameter.pattern), 0) > parameter.position,
        )

    def _place(self, parameter: ParameterRecord, was_reached: bool) -> Place:
        """Go by the order of the forward pass if backward reached it, and otherwise by the order of definition."""
        if parameter.model is None or parameter.model not in self._used:
            first_use = min((used_at for (used_at, _), _ in self._used.values()), default=0)
            if was_reached and 0 < parameter.used_at < first_use:
                return "before"
            return "apart"
        if was_reached:
            return _relative_to(*self._used[parameter.model], _order(parameter))
        first, last = self._defined[parameter.model]
        # The top of a stack may be spare.
        last = min(last, self._last_layers.get((parameter.model, parameter.pattern), last))
        return _relative_to((first,), (last,), (parameter.position,))


def grouped(histories: Mapping[ParameterRecord, History]) -> list[ParameterGroup]:
    """Return a group for each pattern of names and each fate. If those are too many, go by the fate alone."""
    learners = _Learners(histories)
    relations = {parameter: learners.relation(parameter, history.state) for parameter, history in histories.items()}
    by_pattern: dict[Hashable, list[ParameterRecord]] = {}
    by_fate: dict[Hashable, list[ParameterRecord]] = {}
    for parameter, history in histories.items():
        fate = (relations[parameter], parameter.model, parameter.optimizer, parameter.dtype, _traits(history))
        by_pattern.setdefault((fate, parameter.pattern), []).append(parameter)
        by_fate.setdefault(fate, []).append(parameter)
    groups = list(by_pattern.values())
    if len(groups) > _MOST_GROUPS:
        groups = list(by_fate.values())[-_MOST_GROUPS:]
    return [_group({member: histories[member] for member in members}, relations[members[0]]) for members in groups]


def _traits(history: History) -> Hashable:
    rough_streak = history.streak.bit_length()
    return history.state, history.ever_updated, history.training, history.ran, history.was_frozen, rough_streak


def _group(members: dict[ParameterRecord, History], relation: _Relation) -> ParameterGroup:
    first, shared = next(iter(members.items()))
    histories = members.values()
    return ParameterGroup(
        model=getattr(first.model, "label", ""),
        names=[parameter.name for parameter in members][:MOST_NAMES],
        tensors=len(members),
        size=sum(parameter.size for parameter in members),
        dtype=first.dtype,
        state=shared.state,
        streak=min(history.streak for history in histories),
        since=max(history.since for history in histories),
        optimizer=getattr(first.optimizer, "number", None),
        ever_updated=shared.ever_updated,
        moving_share=_moving_share(members),
        gradient_norm=rounded(max(history.gradient_norm for history in histories)),
        update_size=rounded(max(history.update_size for history in histories)),
        training=shared.training,
        ran=shared.ran,
        ran_without_gradients=all(history.ran_without_gradients for history in histories),
        was_read_at_end=all(history.was_read_at_end for history in histories),
        was_frozen=shared.was_frozen,
        **relation._asdict(),
    )


def _moving_share(members: dict[ParameterRecord, History]) -> float | None:
    pushed = 0
    moving = 0.0
    for parameter, history in members.items():
        if history.pushed:
            pushed += parameter.size
            moving += parameter.size * (history.moved & history.pushed).bit_count() / history.pushed.bit_count()
    if not pushed:
        return None
    return rounded(moving / pushed)


def _relative_to(first: tuple[int, ...], last: tuple[int, ...], own: tuple[int, ...]) -> Place:
    if own < first:
        return "before"
    if own > last:
        return "after"
    return "among"


def _form(parameter: ParameterRecord) -> Hashable:
    """Return what experts and heads share: their depth in the model, their field, and the size of their input."""
    return parameter.name.count("."), parameter.name.rpartition(".")[2], parameter.shape[1:]


def _likenesses(parameter: ParameterRecord) -> Iterator[Hashable]:
    """Yield keys of which it shares one with its twin in a copy, whose path differs at most in one container."""
    words = parameter.name.split(".")
    yield parameter.shape, *words
    for position, word in enumerate(words[:-2]):
        if not word.isdigit():
            yield parameter.shape, *words[:position], "", *words[position + 1 :]


def _order(parameter: ParameterRecord) -> tuple[int, int]:
    return parameter.used_at, parameter.position
