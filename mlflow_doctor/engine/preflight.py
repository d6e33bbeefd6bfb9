"""Checks the machine, and a dataset, before any run."""

from __future__ import annotations

import contextlib
import os
import time
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, Any

from mlflow_doctor.collect.dataset.columns import Choices, Split
from mlflow_doctor.collect.files import reading
from mlflow_doctor.collect.machine import software
from mlflow_doctor.collect.machine.disks import Destinations
from mlflow_doctor.collect.machine.snapshot import take_snapshot
from mlflow_doctor.core.config import Config
from mlflow_doctor.core.detector import Detector, needs_only, records_among
from mlflow_doctor.core.errors import InputError
from mlflow_doctor.core.evidence.data import Data
from mlflow_doctor.core.evidence.machine import Machine
from mlflow_doctor.core.evidence.measurement import Missing
from mlflow_doctor.core.evidence.store import EvidenceStore
from mlflow_doctor.core.report import Report
from mlflow_doctor.core.run import Run
from mlflow_doctor.core.text import counted
from mlflow_doctor.engine.judge import judge
from mlflow_doctor.engine.ruleset import RuleSet

if TYPE_CHECKING:
    from mlflow_doctor.collect.dataset.inspector import Inspector
    from mlflow_doctor.collect.dataset.sources import Source

Watcher = Callable[["Inspector", int], contextlib.AbstractContextManager[object]]
"""Entered while datasets are read, with their size in bytes."""


def preflight(
    dataset: object = None,
    *,
    eval_dataset: object = None,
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
    if not isinstance(config, Config):
        config = Config.load(config)
    rules = rules_for_preflight(config)
    data = inspect_data(dataset, eval_dataset, label_column, input_column)
    return verdict(inspect_machine(output_dir, tracking_uri, accelerate_config, test_cuda), data, rules)


def rules_for_preflight(config: Config, lenient: bool = False) -> RuleSet:
    """Return the rules in force that can judge the machine or the data, and need nothing else."""
    return RuleSet(config, lenient=lenient).narrowed(_suits_preflight)


def _suits_preflight(detector: Detector) -> bool:
    if detector.needs:
        return needs_only(detector, (Machine, Data))
    return Data in records_among(detector.uses)


def verdict(machine: Machine, data: Data | None, rules: RuleSet, without_data: str = Data.when_missing) -> Report:
    """Judge the machine and the data, for a job that has yet to run."""
    facts = list(machine.facts.items())
    if data:
        facts += data.facts.items()
    evidence = EvidenceStore([machine, data or Missing(Data.kind, without_data)])
    run = Run("preflight", evidence=evidence, finished=False, observed_at=time.time())
    report = judge(run, rules, notes=[f"{label}: {text}" for label, text in facts])
    return replace(report, judged=True, finished=True, judged_at=None)


def inspect_machine(
    output_dir: str | os.PathLike[str] | None,
    tracking_uri: str | None,
    accelerate_config: str | os.PathLike[str] | None,
    test_cuda: bool,
) -> Machine:
    destinations = Destinations(
        tracking_uri=tracking_uri or os.environ.get("MLFLOW_TRACKING_URI") or "sqlite:///mlflow.db"
    )
    if output_dir is not None:
        destinations = replace(destinations, output=os.fspath(output_dir))
    if accelerate_config is None:
        machine = take_snapshot(destinations, asked=True)
    else:
        machine = take_snapshot(destinations, asked=True, accelerate_config=Path(accelerate_config))
        if machine.accelerate is None:
            raise InputError(f"{os.fspath(accelerate_config)} is missing, or is not an Accelerate config.")
    machine.by_hand = True
    machine.settled = True
    if test_cuda and machine.torch and machine.torch.cuda:
        machine.cuda_test = software.try_cuda()
    return machine


def inspect_data(
    dataset: object,
    eval_dataset: object,
    label_column: str | None,
    input_column: str | Sequence[str],
    watch: Watcher = lambda inspector, size: contextlib.nullcontext(),
) -> Data | None:
    if dataset is None:
        if eval_dataset is not None or label_column or input_column:
            raise InputError("An evaluation set or a column was named, but no dataset. Name one too.")
        return None
    from mlflow_doctor.collect.dataset.inspector import Inspector

    if isinstance(input_column, str):
        input_column = [input_column]
    choices = Choices(label_column, input_column)
    opened: dict[Split, tuple[str, list[Source]]] = {"train": _open(dataset, "the dataset")}
    if eval_dataset is not None:
        opened["held_out"] = _open(eval_dataset, "the evaluation set")
    size = sum(source.size for _, sources in opened.values() for source in sources)
    with contextlib.closing(Inspector(asked=True, keep_cells=True)) as inspector, watch(inspector, size):
        for split, (name, sources) in opened.items():
            inspector.add(name, sources, choices, split)
        inspector.examine_samples()
        return inspector.evidence()


def _open(given: object, description: str) -> tuple[str, list[Source]]:
    """Return the name of a dataset, and its files or its frame."""
    from mlflow_doctor.collect.dataset.sources import Frame, find_files, open_file

    if hasattr(given, "iloc") and hasattr(given, "columns"):
        return description, [Frame(description, given)]
    paths: Sequence[Any] = [given]
    if isinstance(given, list | tuple):
        paths = given
    if not paths or not all(isinstance(path, str | os.PathLike) for path in paths):
        raise InputError(
            f"Give {description} as a path, a list of paths or a pandas DataFrame, not {type(given).__name__}."
        )
    sources = []
    for path in find_files(paths):
        with reading(path):
            sources.append(open_file(path))
    name = os.fspath(paths[0])
    if len(paths) > 1:
        name += f" and {counted(len(paths) - 1, 'other')}"
    return name, sources
