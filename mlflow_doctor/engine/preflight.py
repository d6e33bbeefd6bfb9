"""Checks the machine, and a dataset, before any run."""

from __future__ import annotations

import contextlib
import os
import time
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, Any

from mlflow_doctor.collect.dataset.columns import Choices
from mlflow_doctor.collect.files import reading
from mlflow_doctor.collect.machine import software
from mlflow_doctor.collect.machine.disks import Destinations
from mlflow_doctor.collect.machine.snapshot import take_snapshot
from mlflow_doctor.core.config import Config
from mlflow_doctor.core.dataset import Data
from mlflow_doctor.core.errors import InputError
from mlflow_doctor.core.machine import Machine
from mlflow_doctor.core.report import Report
from mlflow_doctor.core.run import EVIDENCE_KINDS, Run, unavailable
from mlflow_doctor.core.text import counted
from mlflow_doctor.engine.judge import judge
from mlflow_doctor.engine.ruleset import RuleSet

if TYPE_CHECKING:
    from mlflow_doctor.collect.dataset.inspector import Inspector
    from mlflow_doctor.collect.dataset.sources import Source

Watcher = Callable[["Inspector", int], contextlib.AbstractContextManager[Any]]
"""Entered while datasets are read, with their size in bytes."""

_KINDS = {"machine", "data"}


def preflight(
    dataset: Any = None,
    *,
    eval_dataset: Any = None,
    label_column: str | None = None,
    input_column: str | Sequence[str] = (),
    output_dir: str | os.PathLike[str] | None = None,
    tracking_uri: str | None = None,
    accelerate_config: str | os.PathLike[str] | None = None,
    test_cuda: bool = False,
    config: Config | Mapping[str, Any] | None = None,
) -> Report:
    """Check this machine, and a dataset if one is given, and return the report. Nothing is printed or logged.

    A dataset is a CSV, TSV, JSON Lines or Parquet file, a folder or pattern of them, a list of these, or a pandas
    DataFrame. With `test_cuda`, a child process runs a small computation on each GPU. Raises DoctorError for a
    dataset that cannot be read.
    """
    rules = rules_for_preflight(config if isinstance(config, Config) else Config.load(config))
    data = inspect_data(dataset, eval_dataset, label_column, input_column)
    return verdict(inspect_machine(output_dir, tracking_uri, accelerate_config, test_cuda), data, rules)


def rules_for_preflight(config: Config, lenient: bool = False) -> RuleSet:
    """Those in force that can judge the machine or the data, and need nothing else."""
    rules = RuleSet(config, lenient=lenient)
    rules.detectors = [
        each for each in rules.detectors if _KINDS.issuperset(each.needs) and (each.needs or "data" in each.uses)
    ]
    return rules


def verdict(machine: Machine, data: Data | None, rules: RuleSet, without_data: str = EVIDENCE_KINDS["data"]) -> Report:
    evidence = {"machine": machine, "data": data or unavailable(without_data)}
    run = Run("preflight", evidence=evidence, finished=False, observed_at=time.time())
    facts = [*machine["facts"].items(), *(data["facts"].items() if data else ())]
    return replace(judge(run, rules, [f"{label}: {text}" for label, text in facts]), judged=True, finished=True)


def inspect_machine(
    output_dir: str | os.PathLike[str] | None,
    tracking_uri: str | None,
    accelerate_config: str | os.PathLike[str] | None,
    test_cuda: bool,
) -> Machine:
    uri = tracking_uri or os.environ.get("MLFLOW_TRACKING_URI") or "sqlite:///mlflow.db"
    destinations = Destinations(None if output_dir is None else os.fspath(output_dir), uri)
    machine = take_snapshot(destinations, True, None if accelerate_config is None else Path(accelerate_config))
    if accelerate_config is not None and machine["accelerate"] is None:
        raise InputError(f"{os.fspath(accelerate_config)} is missing, or is not an Accelerate config.")
    machine["by_hand"] = machine["settled"] = True
    if test_cuda and machine["torch"] and machine["torch"]["cuda"]:
        machine["cuda_test"] = software.try_cuda()
    return machine


def inspect_data(
    dataset: Any,
    eval_dataset: Any,
    label_column: str | None,
    input_column: str | Sequence[str],
    watch: Watcher = lambda inspector, size: contextlib.nullcontext(),
) -> Data | None:
    if dataset is None:
        if eval_dataset is not None or label_column or input_column:
            raise InputError("An evaluation set or a column was named, but no dataset. Name one too.")
        return None
    from mlflow_doctor.collect.dataset.inspector import Inspector

    choices = Choices(label_column, [input_column] if isinstance(input_column, str) else input_column)
    train = _open(dataset, "the dataset")
    held_out = None if eval_dataset is None else _open(eval_dataset, "the evaluation set")
    size = sum(source.size for source in [*train[1], *(held_out[1] if held_out else ())])
    with contextlib.closing(Inspector(asked=True, keep_cells=True)) as inspector, watch(inspector, size):
        inspector.add(*train, choices)
        if held_out:
            inspector.add(*held_out, choices, "held_out")
        return inspector.evidence()


def _open(given: Any, description: str) -> tuple[str, list[Source]]:
    from mlflow_doctor.collect.dataset.sources import Frame, find_files, open_file

    if hasattr(given, "iloc") and hasattr(given, "columns"):
        return description, [Frame(description, given)]
    paths = given if isinstance(given, list | tuple) else [given]
    if not paths or not all(isinstance(path, str | os.PathLike) for path in paths):
        raise InputError(
            f"Give {description} as a path, a list of paths or a pandas DataFrame, not {type(given).__name__}."
        )
    sources = []
    for path in find_files(paths):
        with reading(path):
            sources.append(open_file(path))
    name = os.fspath(paths[0]) + (f" and {counted(len(paths) - 1, 'other')}" if len(paths) > 1 else "")
    return name, sources
