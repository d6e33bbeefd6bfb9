"""Turns the record of each parameter into facts and groups, whose number does not grow with a model's depth."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, Literal

from mlflow_doctor.collect.probe.facts import MOST_NAMES, FactBook, rounded
from mlflow_doctor.collect.probe.modules.models import Model, Parameter
from mlflow_doctor.core.loop import ParameterGroup

_MOST_GROUPS = 100
_NOT_REACHED = ("no-gradient", "no-optimizer", "erased", "unused", "not-stepped")


def by_pattern(records: Sequence[Parameter]) -> dict[str, list[Parameter]]:
    found: dict[str, list[Parameter]] = {}
    for record in records:
        if record.pattern:
            found.setdefault(record.pattern, []).append(record)
    return found


def note_parameters(book: FactBook, model: Model, settled: set[Parameter], rate_is_full: bool) -> None:
    """Facts about the parameters whose state this step has settled."""
    for pattern, records in by_pattern(model.parameters).items():
        if settled.isdisjoint(records):
            continue
        frozen = [record.name for record in records if record.state == "frozen"]
        trainable = "none" if len(frozen) == len(records) else "some" if frozen else "all"
        book.note("trainable", trainable, pattern, names=frozen)
        if len(records) > 1:
            book.note("frozen_count", str(len(frozen)), pattern, f"there are {len(records)} of them", names=frozen)
        states = {record.state for record in records} - {"frozen"}
        # Rounding depends on the rate and on the weights, which may differ from a reference's.
        is_stuck = states == {"unmoved"} and rate_is_full and records[0].dtype in ("float32", "float64")
        if not states.isdisjoint(("updated", "moved-elsewhere")):
            book.note("updates", "updated", pattern)
        elif states and (is_stuck or states.issubset(_NOT_REACHED)):
            book.note("updates", "not updated", pattern, names=[each.name for each in records])


def note_structure(book: FactBook, model: Model) -> None:
    for pattern, records in by_pattern(model.parameters).items():
        if aliases := [alias for record in records for alias in record.aliases]:
            book.note("tied", "tied", pattern, names=aliases)
        elif len(records[0].shape) > 1:
            book.note("tied", "separate", pattern)
    label = model.prefix.removesuffix(":")
    book.note("weight_dtype", " and ".join(sorted({record.dtype for record in model.parameters})), label)
    book.note("device", " and ".join(sorted({record.device for record in model.parameters})), label)


def export_groups(records: Sequence[Parameter], optimizers: Sequence[Any]) -> list[ParameterGroup]:
    records = [record for record in records if record.streak]
    updated = [record for record in records if record.ever_updated]
    forms = {_form(record) for record in updated}
    spans: dict[Model | None, tuple[tuple[int, int], tuple[int, int]]] = {}
    for record in updated:
        first, last = spans.get(record.model, (_order(record), _order(record)))
        spans[record.model] = min(first, _order(record)), max(last, _order(record))
    last_layers = {(each.model, each.pattern): each.position for each in updated if ".*." in each.pattern}
    places = {record: _place(record, updated, spans, last_layers) for record in records if record.state in _NOT_REACHED}

    def grouped(with_pattern: bool) -> dict[Any, list[Parameter]]:
        groups: dict[Any, list[Parameter]] = {}
        for each in records:
            has_peer = each in places and _form(each) in forms
            traits = (each.state, each.optimizer, each.ever_updated, each.training, each.dtype)
            history = (each.ran, each.scored, each.was_frozen)
            key = (
                places.get(each, "among"),
                has_peer,
                each.model,
                each.pattern if with_pattern else "",
                *traits,
                *history,
            )
            groups.setdefault((*key, each.streak.bit_length()), []).append(each)
        return groups

    groups = grouped(with_pattern=True)
    groups = groups if len(groups) <= _MOST_GROUPS else grouped(with_pattern=False)
    return [_group(members, key[0], key[1], optimizers) for key, members in list(groups.items())[-_MOST_GROUPS:]]


def _group(members: list[Parameter], place: Any, has_peer: bool, optimizers: Sequence[Any]) -> ParameterGroup:
    first = members[0]
    pushed = sum(each.size for each in members if each.pushed)
    moving = sum(
        each.size * (each.moved & each.pushed).bit_count() / each.pushed.bit_count() for each in members if each.pushed
    )
    return ParameterGroup(
        model=first.model.label if first.model else "",
        names=[each.name for each in members[:MOST_NAMES]],
        tensors=len(members),
        size=sum(each.size for each in members),
        dtype=first.dtype,
        state=first.state,
        streak=min(each.streak for each in members),
        since=max(each.since for each in members),
        optimizer=optimizers.index(first.optimizer) if first.optimizer in optimizers else None,
        ever_updated=first.ever_updated,
        moving_share=rounded(moving / pushed) if pushed else None,
        gradient_norm=rounded(max(each.gradient_norm for each in members)),
        update_size=rounded(max(each.update_size for each in members)),
        training=first.training,
        ran=first.ran,
        scored=first.scored,
        was_frozen=first.was_frozen,
        place=place,
        has_peer=has_peer,
    )


def _form(record: Parameter) -> tuple[Any, ...]:
    return record.name.count("."), record.name.rpartition(".")[2], record.shape[1:]


def _order(record: Parameter) -> tuple[int, int]:
    return record.used_at, record.position


def _place(
    record: Parameter, updated: Sequence[Parameter], spans: Any, last_layers: dict[Any, int]
) -> Literal["before", "among", "after", "apart"]:
    """By the order of the forward pass if backward reached it, and otherwise by the order of definition."""
    if record.model is None or record.model not in spans:
        is_upstream = record.state == "no-optimizer" and spans and record.used_at
        return "before" if is_upstream and record.used_at < min(first[0] for first, _ in spans.values()) else "apart"
    if record.state == "no-optimizer":
        (first, last), own = spans[record.model], _order(record)
        return "before" if own < first else "after" if own > last else "among"
    if last_layers.get((record.model, record.pattern), record.position) < record.position:
        return "after"  # the top of a stack, as when features are taken from the layer below it
    ends = [each.position for each in (updated[0], updated[-1]) if each.model is record.model]
    ends = ends if len(ends) == 2 else [each.position for each in updated if each.model is record.model]
    return "before" if record.position < min(ends) else "after" if record.position > max(ends) else "among"
