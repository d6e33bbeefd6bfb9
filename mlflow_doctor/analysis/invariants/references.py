"""The evidence of kind "references": what good runs, their logs and invariants files have to say."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, TypedDict

import numpy as np

from mlflow_doctor.analysis.invariants.infer import Invariant, ReferenceFacts, infer
from mlflow_doctor.core.curves import Curves
from mlflow_doctor.core.evidence import loop_v1
from mlflow_doctor.core.evidence.facts import Fact
from mlflow_doctor.core.evidence.loop import LoopRecord
from mlflow_doctor.core.evidence.updates import OptimizerSteps
from mlflow_doctor.core.run import unavailable

COMPARED_ROLES = ("eval_loss", "eval_score", "loss", "train_score")
_MOST_POINTS = 1000


class Curve(TypedDict):
    name: str
    steps: list[int]
    values: list[float]


class GoodRun(TypedDict):
    name: str
    params: dict[str, str]
    measured: dict[str, str]
    """Hyperparameters that the probe saw, whether or not they were logged."""
    packages: dict[str, str]
    curves: dict[str, Curve]
    """By role."""


class References(TypedDict):
    invariants: list[Invariant]
    runs: list[GoodRun]
    missing: list[str]
    """Why each reference that could not be read could not."""
    unobserved: list[str]
    """The references that have curves, but no record of their loop."""


@dataclass(frozen=True)
class Reference:
    """One that has been read, or could not be."""

    run: GoodRun | None = None
    observations: Sequence[ReferenceFacts] = field(default_factory=tuple)
    problem: str | None = None


def from_run(name: str, curves: Curves, params: Mapping[str, str], evidence: Mapping[str, Any]) -> Reference:
    stored = evidence.get("loop")
    is_observed = isinstance(stored, Mapping) and "unavailable" not in stored
    loop = loop_v1.read(stored, f"The record of the loop of {name}") if is_observed else None
    compared = {}
    for role in COMPARED_ROLES:
        if (series := curves.main(role)) is not None:
            points = series.finite()
            points = points[np.unique(np.linspace(0, len(points) - 1, min(len(points), _MOST_POINTS)).astype(np.int64))]
            compared[role] = Curve(name=series.name, steps=points.steps.tolist(), values=points.values.tolist())
    run = GoodRun(
        name=name,
        params=dict(params),
        measured=measured(loop),
        packages=packages(evidence.get("machine")),
        curves=compared,
    )
    return Reference(run, [ReferenceFacts([name], loop.all(Fact))] if loop else [])


def measured(loop: LoopRecord | None) -> dict[str, str]:
    if loop is None or (first := loop.first(OptimizerSteps)) is None:
        return {}
    found = {
        "number of parameters": loop.parameter_count,
        "batch size": loop.batch_size,
        "number of processes": loop.world_size,
        "optimizer": first.name,
        "learning rate": first.base_rate,
        "scheduler": " and ".join(f"{each.name} {each.horizon or ''}".strip() for each in first.schedulers) or "none",
    }
    return {name: str(value) for name, value in found.items() if value}


def packages(machine: Any) -> dict[str, str]:
    return dict(machine.get("packages", {})) if isinstance(machine, Mapping) else {}


def as_evidence(references: Sequence[Reference]) -> dict[str, Any]:
    """What a collector returns."""
    problems = [each.problem for each in references if each.problem]
    if len(problems) == len(references):
        return {"references": unavailable("; ".join(problems))} if problems else {}
    evidence = References(
        invariants=infer(source for each in references for source in each.observations),
        runs=[each.run for each in references if each.run],
        missing=problems,
        unobserved=[each.run["name"] for each in references if each.run and not each.observations],
    )
    return {"references": evidence}
