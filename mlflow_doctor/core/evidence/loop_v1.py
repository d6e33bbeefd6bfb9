"""The adapter for version 1 of the loop's evidence, which held phrases where version 2 holds numbers.

`read` opens what either version stored. `as_version_1` gives `run.loop` the shape that it was released with.
"""

from __future__ import annotations

import contextlib
import json
import re
from collections.abc import Mapping
from string import Formatter
from typing import Any

from mlflow_doctor.core import storage
from mlflow_doctor.core.evidence.facts import Fact
from mlflow_doctor.core.evidence.forward import ForwardOnlyCounts, ForwardOnlyPass, InputScale, SameBatch, SilentUnits
from mlflow_doctor.core.evidence.loop import SCHEMA_VERSION, LoopRecord
from mlflow_doctor.core.evidence.measurement import decode
from mlflow_doctor.core.evidence.questions import DETAILS, INPUT_SCALE, precondition
from mlflow_doctor.core.evidence.updates import (
    GradientChange,
    NonFiniteOrigin,
    OptimizerSteps,
    ParameterGroup,
    PendingGradients,
)

_COUNTS = ("steps", "backwards", "sampled_steps", "epochs", "batch_size", "world_size", "devices", "parameter_count")
_MORE_DATA: dict[str, dict[str, Any]] = {
    "the DataLoader is used up, and is not started again": {"loader": "used-up"},
    "the DataLoader went on to other batches, which the model never got": {"loader": "moved-on"},
    "the DataLoader has {loader_length:,} batches": {"loader": "not-advanced"},
    "the batch is a slice of a tensor {storage_ratio:,} times its size": {"is_first_slice": True},
    "the batch was taken from {source} of {source_rows:,} {unit}": {},
}
# Version 1 did not compare parameters to find copies, and told them by their names.
_COPY = re.compile(r"(?i)(?<![a-z])(pooler|teacher|target|ema|ref|reference|momentum|aux[a-z]*)(?![a-z])")
_ORIGINS = {"input": "the input of {name}", "target": "the targets", "loss": "the loss itself", "weight": "{name}"}
# Version 1 listed a layer only beyond these ratios.
_CHANGES = {"gradient-explosion": ("rise", 20.0), "gradient-vanishing": ("fall", 1e-8)}


def read(stored: Any, what: str = "The record of the loop") -> LoopRecord:
    stored = storage.check_version(stored, SCHEMA_VERSION, what)
    return decode(LoopRecord, _upgraded(stored) if stored["schema_version"] == 1 else stored)


def _upgraded(old: Mapping[str, Any]) -> dict[str, Any]:
    optimizers, affected = list(enumerate(old["optimizers"])), old["first_affected"]
    measurements = {
        Fact.kind: [_fact(each) for each in old["facts"]],
        ParameterGroup.kind: [_group(each) for each in old["parameters"]],
        OptimizerSteps.kind: [each | {"number": number} for number, each in optimizers],
        PendingGradients.kind: [each["waiting"] | {"optimizer": at} for at, each in optimizers if each["waiting"]],
        ForwardOnlyPass.kind: old["interludes"],
        ForwardOnlyCounts.kind: [old["interlude_counts"]],
        SameBatch.kind: [_same_batch(old["repeats"])] if old["repeats"] else [],
        InputScale.kind: [_scale(each) for each in _of_kind(old, "input_size") or _of_kind(old, INPUT_SCALE.kind)],
        SilentUnits.kind: old["units"],
        GradientChange.kind: [
            affected[rule] | {"direction": direction, "ratio": ratio}
            for rule, (direction, ratio) in _CHANGES.items()
            if rule in affected
        ],
        NonFiniteOrigin.kind: [_origin(affected["non-finite"])] if "non-finite" in affected else [],
    }
    return {**old, "measurements": measurements, "unobserved": old["blind"]}


def _of_kind(old: Mapping[str, Any], kind: str) -> list[Any]:
    return [fact for fact in old["facts"] if fact["kind"] == kind]


def _parsed(template: str, phrase: str) -> dict[str, Any] | None:
    """The values that the template was filled with, or None if the phrase did not come from it."""
    parts = [re.escape(text) + (f"(?P<{name}>.+?)" if name else "") for text, name, _, _ in Formatter().parse(template)]
    found = re.fullmatch("".join(parts) + "(?:, from data of size .*)?", phrase)
    return found and {name: _value(text) for name, text in found.groupdict().items()}


def _value(text: str) -> Any:
    with contextlib.suppress(ValueError):
        return json.loads(re.sub(r",(?=\d)", "", text))
    return text


def _fact(old: Mapping[str, Any]) -> dict[str, Any]:
    answers = {}
    for answer, tally in old["values"].items():
        details = _parsed(DETAILS.get(old["kind"], ""), tally.get("detail", ""))
        answers[answer] = tally | {"details": details or {}}
    among = _parsed("there are {among} of them", old["when"]) or {}
    return {"question": old["kind"], "subject": old["subject"], "answers": answers, **among}


def _group(old: Mapping[str, Any]) -> dict[str, Any]:
    inside_stack = old["ran"] and (old["place"] == "among" or old.get("scored", False))
    return {**old, "is_copy": bool(_COPY.search(old["names"][0])), "inside_stack": inside_stack}


def _same_batch(old: Mapping[str, Any]) -> dict[str, Any]:
    for template, more in _MORE_DATA.items():
        if not old.get("may_be_meant") and (values := _parsed(template, old["more_data"])) is not None:
            return {**old, **values, **more}
    return dict(old)


def _scale(old: Mapping[str, Any]) -> dict[str, Any]:
    tallies = sorted(old["values"].values(), key=lambda tally: tally["since"])
    samples = [(tallies[0]["first"], tallies[0]["high"])]
    samples += [(tally["since"], tally["low"]) for tally in tallies for _ in range(min(tally["streak"], 16))]
    latest = tallies[-1]
    values = _parsed(DETAILS[INPUT_SCALE.kind], latest["detail"]) or {}
    layer, location = "".join(latest.get("names", ())), latest.get("location", "")
    return {"layer": layer, "is_normalised": bool(old["when"]), "samples": samples, "location": location, **values}


def _origin(old: Mapping[str, Any]) -> dict[str, Any]:
    place = next(place for place, template in _ORIGINS.items() if _parsed(template, old["name"]) is not None)
    values = _parsed(_ORIGINS[place], old["name"]) or {}
    return {"step": old["step"], "place": "unknown" if place == "weight" else place, **values}


def as_version_1(stored: Any) -> Any:
    if stored.get("schema_version") != SCHEMA_VERSION:
        return stored
    found: dict[str, list[Any]] = stored["measurements"]
    optimizers = found.get(OptimizerSteps.kind, [])
    positions = {each["number"]: position for position, each in enumerate(optimizers)}
    waiting = {each["optimizer"]: each for each in found.get(PendingGradients.kind, [])}
    return {
        "schema_version": 1,
        **{name: stored[name] for name in (*_COUNTS, "series")},
        "facts": [_old_fact(each) for each in found.get(Fact.kind, [])],
        "parameters": [
            each | {"optimizer": positions.get(each["optimizer"])} for each in found.get(ParameterGroup.kind, [])
        ],
        "optimizers": [each | {"waiting": waiting.get(each["number"])} for each in optimizers],
        "interludes": found.get(ForwardOnlyPass.kind, []),
        "interlude_counts": next(iter(found.get(ForwardOnlyCounts.kind, [])), {}),
        "repeats": next((each | {"more_data": _more_data(each)} for each in found.get(SameBatch.kind, [])), None),
        "units": found.get(SilentUnits.kind, []),
        "blind": stored.get("unobserved", {}),
        "first_affected": _first_affected(found),
    }


def _old_fact(fact: Mapping[str, Any]) -> dict[str, Any]:
    values = {
        answer: tally | ({"detail": DETAILS[fact["question"]].format(**tally["details"])} if "details" in tally else {})
        for answer, tally in fact["answers"].items()
    }
    when = precondition(fact["question"], fact.get("among", 0))
    return {"kind": fact["question"], "subject": fact["subject"], "when": when, "values": values}


def _more_data(same: Mapping[str, Any]) -> str:
    for template, more in _MORE_DATA.items():
        is_slice = "storage_ratio" in template and same.get("storage_ratio", 0) >= 11
        if is_slice or more.get("loader", "none") == same.get("loader"):
            return template.format(**same)
    return ""


def _first_affected(found: Mapping[str, list[Any]]) -> dict[str, Any]:
    affected = {
        rule: {"name": change["name"], "step": change["step"]}
        for change in found.get(GradientChange.kind, [])
        for rule, (direction, limit) in _CHANGES.items()
        if change["direction"] == direction and (float(change["ratio"]) > limit) == (direction == "rise")
    }
    for origin in found.get(NonFiniteOrigin.kind, []):
        name = origin.get("name", "").removesuffix(".weight" if origin["place"] == "input" else "")
        if phrase := _ORIGINS.get(origin["place"], "{name}").format(name=name):
            affected["non-finite"] = {"name": phrase, "step": origin["step"]}
    return affected
