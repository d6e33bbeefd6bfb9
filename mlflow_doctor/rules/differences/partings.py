"""Puts the place where two runs part into words."""

from __future__ import annotations

from mlflow_doctor.core.diagnosis import Evidence
from mlflow_doctor.core.evidence.differences import Edit, Parting, Side, Stage
from mlflow_doctor.core.text import listed, number

_PERCENT = 100
"""A share is shown as a percentage."""
_STAGES = {
    Stage.INITIAL_WEIGHTS: "in the initial weights",
    Stage.DATA: "in the data",
    Stage.FORWARD: "in the forward pass",
    Stage.LOSS: "in the loss",
    Stage.BACKWARD: "in the backward pass",
    Stage.UPDATE: "in the update",
    Stage.EVALUATION: "in the evaluation",
}
_UNNAMED_OPERATIONS = {"given": "a tensor that is first used", "weight": "a weight that is used"}


def where(parting: Parting) -> str:
    """Return a phrase such as "in the forward pass, at blocks.0.attn (Attention)"."""
    part = parting.subject or parting.run.place.module or parting.baseline.place.module
    if not part or parting.stage is Stage.DATA:
        return _STAGES[parting.stage]
    return f"{_STAGES[parting.stage]}, at {part}"


def location(parting: Parting) -> str:
    """Return the likeliest edit, or else the line of the operation."""
    if parting.edits:
        return parting.edits[0].line
    return parting.run.place.line or parting.baseline.place.line


def evidence(parting: Parting, run: str, baseline: str) -> list[Evidence]:
    """Return what each side did and how far apart they are. `run` and `baseline` are the names of the sides."""
    found = []
    for side_name, side in ((run, parting.run), (baseline, parting.baseline)):
        text = _did(side)
        if text:
            found.append(Evidence(side_name, text))
    if parting.settings:
        changes = [f"{name} is {ours} and not {theirs}" for name, (ours, theirs) in parting.settings.items()]
        found.append(Evidence("the optimizer", listed(changes)))
    size = _size(parting, baseline)
    if size:
        found.append(Evidence("the difference", size))
    if parting.edits:
        found.append(Evidence("the edit", " or ".join(map(_edited, parting.edits))))
    return found


def _did(side: Side) -> str:
    line = side.place.line
    if side.place.library_line:
        line = " from ".join(filter(None, [side.place.library_line, line]))
    parts = []
    if side.operation:
        parts.append(_UNNAMED_OPERATIONS.get(side.operation, side.operation))
    if side.value is not None:
        parts.append(f"with a value of {side.value:.6g}")
    if line:
        parts.append(f"at {line}")
    if side.shape and side.operation != "weight":
        parts.append(f"(shape {side.shape})")
    return " ".join(parts).removeprefix("with a value of ")


def _size(parting: Parting, baseline: str) -> str:
    if parting.ratio and number(parting.ratio) != "1":
        return f"the values are {number(parting.ratio)} times those of {baseline}"
    if parting.difference is None:
        return ""
    size = f"about {number(_PERCENT * parting.difference)}% of the values' size"
    if not parting.rounding:
        return size
    return f"{size}, where rounding explains {number(_PERCENT * parting.rounding)}%"


def _edited(edit: Edit) -> str:
    if edit.is_added:
        return f"{edit.line} was added"
    if edit.is_removed:
        return f"the baseline's {edit.baseline_line} was removed"
    if edit.line == edit.baseline_line:
        return f"{edit.line} was changed"
    return f"{edit.line} replaces the baseline's {edit.baseline_line}"
