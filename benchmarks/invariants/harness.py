"""Observes a training function, and judges it as `scan` would: from what is stored."""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from typing import Any

import torch

from mlflow_doctor import Config, Report, RunContext
from mlflow_doctor.core.evidence import file
from mlflow_doctor.core.evidence.measurement import Measurement
from mlflow_doctor.core.evidence.store import EvidenceStore
from mlflow_doctor.core.run import Run
from mlflow_doctor.engine.judge import judge
from mlflow_doctor.engine.probe import loop_collector
from mlflow_doctor.engine.references import as_evidence, reference_from
from mlflow_doctor.engine.ruleset import RuleSet
from mlflow_doctor.testing import make_run


@dataclass(frozen=True)
class Size:
    """What may differ between a reference and a later run."""

    steps: int = 10
    width: int = 16
    depth: int = 2
    batch: int = 8
    rate: float = 1e-2
    seed: int = 0


SMALL = Size()
FULL = Size(steps=24, width=48, depth=3, batch=16, rate=3e-3, seed=1)

Training = Callable[[Size, bool], Iterable[float]]
"""Given a size and whether to make the error, trains and yields each step's loss."""


def observe(training: Training, size: Size, broken: bool = False, trace: Sequence[str] = ()) -> dict[str, Any]:
    torch.set_num_threads(1)
    torch.manual_seed(size.seed)
    collector = loop_collector(RunContext("", Config(trace=trace)))
    collector.start()
    try:
        losses = list(training(size, broken))
    finally:
        collector.stop()
    return {"loss": losses, "evidence": file.to_text(EvidenceStore(collector.collect(wait=True)))}


def as_run(observed: dict[str, Any], references: Sequence[Measurement] = ()) -> Run:
    evidence = file.from_text(observed["evidence"], "the evidence")
    evidence.put("references", references)
    return make_run(loss=observed["loss"], evidence=evidence)


def as_references(observed: Sequence[dict[str, Any]]) -> list[Measurement]:
    return as_evidence([reference_from(as_run(each), f"run {at + 1}") for at, each in enumerate(observed)])


def verdict(observed: dict[str, Any], references: Sequence[dict[str, Any]]) -> Report:
    return judge(as_run(observed, as_references(references)), RuleSet(Config()))
