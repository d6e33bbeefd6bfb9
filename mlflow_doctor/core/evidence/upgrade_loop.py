"""Upgrades the loop's part of version 1 of `evidence.json`. That part had two versions of its own.

Its version 2 holds today's records, nested inside the loop's counts. Its version 1 held phrases in place of numbers.
"""

from __future__ import annotations

import json
import re
from collections.abc import Iterator, Mapping
from dataclasses import fields
from string import Formatter
from typing import Any

from mlflow_doctor.core import storage
from mlflow_doctor.core.evidence.facts import Fact
from mlflow_doctor.core.evidence.forward import ForwardOnlyCounts, ForwardOnlyPass, InputScale, SameBatch, SilentUnits
from mlflow_doctor.core.evidence.loop import LoopCounts
from mlflow_doctor.core.evidence.measurement import Missing
from mlflow_doctor.core.evidence.questions import DETAILS, INPUT_SCALE
from mlflow_doctor.core.evidence.store import Encoded, Fields, Gathered
from mlflow_doctor.core.evidence.updates import (
    GradientChange,
    NonFiniteOrigin,
    OptimizerSteps,
    ParameterGroup,
    PendingGradients,
)

_LAST_VERSION = 2
_MORE_DATA: dict[str, Fields] = {
    "the DataLoader is used up, and is not started again": {"loader": "used-up"},
    "the DataLoader went on to other batches, which the model never got": {"loader": "moved-on"},
    "the DataLoader has {loader_length:,} batches": {"loader": "not-advanced"},
    "the batch is a slice of a tensor {storage_ratio:,} times its size": {"is_first_slice": True},
    "the batch was taken from {source} of {source_rows:,} {unit}": {},
}
_COPY = re.compile(r"(?i)(?<![a-z])(pooler|teacher|target|ema|ref|reference|momentum|aux[a-z]*)(?![a-z])")
"""Version 1 did not compare parameters to find copies, and told them by their names."""
_ORIGINS = {"the input of {name}": "input", "the targets": "target", "the loss itself": "loss"}
_CHANGES = {
    "gradient-explosion": {"direction": "rise", "ratio": 20.0},
    "gradient-vanishing": {"direction": "fall", "ratio": 1e-8},
}
"""Version 1 listed a layer only beyond these ratios, and did not say how far beyond."""
_MOST_SAMPLES = 16


def upgrade_loop(old: Fields) -> Iterator[Gathered]:
    """Yield the loop's counts, what its observers measured, and what they could not see."""
    storage.check_version(old, _LAST_VERSION, "The record of the loop")
    if old["schema_version"] == 1:
        measurements = _measurements(old)
        unobserved = old["blind"]
    else:
        measurements = old["measurements"]
        unobserved = old.get("unobserved", {})

    yield Encoded(LoopCounts.kind, {each.name: old[each.name] for each in fields(LoopCounts) if each.name in old})
    for kind, records in measurements.items():
        for record in records:
            yield Encoded(kind, record)
    for what, reason in unobserved.items():
        if what == "probe":
            yield Missing(LoopCounts.kind, reason)
        else:
            yield Missing(what, reason)


def _measurements(old: Fields) -> dict[str, list[Fields]]:
    optimizers = list(enumerate(old["optimizers"]))
    affected = old["first_affected"]
    scales = _facts_of_kind(old, "input_size") or _facts_of_kind(old, INPUT_SCALE.kind)
    measurements = {
        Fact.kind: [_fact(each) for each in old["facts"]],
        ParameterGroup.kind: [_group(each) for each in old["parameters"]],
        OptimizerSteps.kind: [each | {"number": number} for number, each in optimizers],
        PendingGradients.kind: [each["waiting"] | {"optimizer": at} for at, each in optimizers if each["waiting"]],
        ForwardOnlyPass.kind: old["interludes"],
        ForwardOnlyCounts.kind: [old["interlude_counts"]],
        InputScale.kind: [_scale(each) for each in scales],
        SilentUnits.kind: old["units"],
        GradientChange.kind: [affected[rule] | change for rule, change in _CHANGES.items() if rule in affected],
    }
    if old["repeats"]:
        measurements[SameBatch.kind] = [_same_batch(old["repeats"])]
    if "non-finite" in affected:
        measurements[NonFiniteOrigin.kind] = [_origin(affected["non-finite"])]
    return measurements


def _facts_of_kind(old: Fields, kind: str) -> list[Fields]:
    return [fact for fact in old["facts"] if fact["kind"] == kind]


def _parsed(template: str, phrase: str) -> Fields | None:
    """Return the values that the template was filled with, or None if the phrase did not come from it."""
    pattern = ""
    for text, name, _, _ in Formatter().parse(template):
        pattern += re.escape(text)
        if name:
            pattern += f"(?P<{name}>.+?)"
    found = re.fullmatch(pattern + "(?:, from data of size .*)?", phrase)
    if found is None:
        return None
    return {name: _value(text) for name, text in found.groupdict().items()}


def _value(text: str) -> object:
    try:
        return json.loads(re.sub(r",(?=\d)", "", text))
    except ValueError:
        return text


def _fact(old: Mapping[str, Any]) -> Fields:
    answers = {}
    for answer, tally in old["values"].items():
        details = _parsed(DETAILS.get(old["kind"], ""), tally.get("detail", ""))
        answers[answer] = tally | {"details": details or {}}
    among = _parsed("there are {among} of them", old["when"]) or {}
    return {"question": old["kind"], "subject": old["subject"], "answers": answers, **among}


def _group(old: Mapping[str, Any]) -> Fields:
    inside_stack = old["ran"] and (old["place"] == "among" or old.get("scored", False))
    return {**old, "is_copy": bool(_COPY.search(old["names"][0])), "inside_stack": inside_stack}


def _same_batch(old: Mapping[str, Any]) -> Fields:
    if old.get("may_be_meant"):
        return dict(old)
    for template, more in _MORE_DATA.items():
        values = _parsed(template, old["more_data"])
        if values is not None:
            return {**old, **values, **more}
    return dict(old)


def _scale(old: Mapping[str, Any]) -> Fields:
    tallies = sorted(old["values"].values(), key=lambda tally: tally["since"])
    samples = [(tallies[0]["first"], tallies[0]["high"])]
    for tally in tallies:
        samples += [(tally["since"], tally["low"])] * min(tally["streak"], _MOST_SAMPLES)
    latest = tallies[-1]
    values = _parsed(DETAILS[INPUT_SCALE.kind], latest["detail"]) or {}
    return {
        "layer": "".join(latest.get("names", ())),
        "is_normalised": bool(old["when"]),
        "samples": samples,
        "location": latest.get("location", ""),
        **values,
    }


def _origin(old: Mapping[str, Any]) -> Fields:
    for template, place in _ORIGINS.items():
        values = _parsed(template, old["name"])
        if values is not None:
            return {"step": old["step"], "place": place, **values}
    return {"step": old["step"], "place": "unknown", "name": old["name"]}
