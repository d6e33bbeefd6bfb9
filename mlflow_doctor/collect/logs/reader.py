"""Picks the reader for a path."""

from dataclasses import replace
from pathlib import Path
from typing import Literal

from mlflow_doctor.collect.files import read_head, reading, size_of
from mlflow_doctor.collect.logs import limits, wandb
from mlflow_doctor.collect.logs.axes import to_series
from mlflow_doctor.collect.logs.console.reader import read_console
from mlflow_doctor.collect.logs.delimited import is_delimited, read_delimited
from mlflow_doctor.collect.logs.exports import runs_of
from mlflow_doctor.collect.logs.folders import Found, runs_in
from mlflow_doctor.collect.logs.gaps import loss_that_stops
from mlflow_doctor.collect.logs.json_logs import is_json, is_only_json, read_json
from mlflow_doctor.collect.logs.params import params_in
from mlflow_doctor.collect.logs.table import Table
from mlflow_doctor.collect.logs.tensorboard import is_event_file, read_events
from mlflow_doctor.core.errors import InputError, NoTraining
from mlflow_doctor.core.evidence.measurement import points_left_out
from mlflow_doctor.core.log import Log
from mlflow_doctor.core.text import listed

_SIGNATURE_BYTES = 64
"""This much of a file tells a binary format."""
_TABLE_SUFFIXES = (".csv", ".tsv")
_JSON_SUFFIXES = (".json", ".jsonl", ".ndjson")


def read_log(path: Path) -> Log:
    """Read one log: a file, or a folder that holds one run. Raises InputError, with the cause, for anything else."""
    with reading(path):
        if path.is_dir():
            run = _only_run(path)
        else:
            run = Found(path, [path])
        first = run.files[0]
        home = run.path if run.path.is_dir() else first.parent
        notes: list[str] = []
        if len(run.files) > 1:
            log = read_events(run.files, home)
        else:
            log = _read_file(first, home)
            if first != path:
                notes.append(f"Read {first.relative_to(path)}.")
        params = params_in(home, notes)
        return _with_context(log, params, notes)


def _with_context(log: Log, params: dict[str, str], notes: list[str]) -> Log:
    """Return a log with these params and notes in each of its runs. A run's own params win."""
    runs = [replace(run, params={**params, **run.params}, notes=[*notes, *run.notes]) for run in log.each_run()]
    if log.runs:
        return replace(log, runs=runs)
    return runs[0]


def _only_run(folder: Path) -> Found:
    runs = []
    for run in runs_in(folder):
        if run.path == folder:
            return run
        runs.append(run)
    if not runs:
        raise NoTraining(
            f"{folder} holds no training log: no CSV or JSON file with a loss, trainer_state.json, TensorBoard "
            "event file or .wandb file. To read console output or a file with other columns, name the file itself."
        )
    if len(runs) > 1:
        found = listed([str(run.path.relative_to(folder)) for run in runs])
        raise InputError(f"{folder} holds {len(runs):,} runs: {found}. Name one of them.")
    return runs[0]


def _read_file(path: Path, home: Path) -> Log:
    size_of(path)  # This refuses a pipe, a device and an empty file.
    with path.open("rb") as file:
        start = file.read(_SIGNATURE_BYTES)
    if is_event_file(path.name) or b"\rbrain.Event:" in start:
        return read_events([path], home)
    if start.startswith(wandb.MAGIC):
        table, params = wandb.read_wandb(path)
        return _log_of(table, params)
    return _read_text(path)


def _read_text(path: Path) -> Log:
    head = read_head(path)
    kind = _text_format(path, head)
    if kind == "console":
        limits.check_size(path, limits.LARGEST_CONSOLE_LOG)
        return read_console(path)
    limits.check_size(path, limits.LARGEST_TEXT_FILE)
    if kind == "json":
        table, params = read_json(path, head)
        return _log_of(table, params)
    return _log_of(read_delimited(path, head), params={})


def _log_of(table: Table, params: dict[str, str]) -> Log:
    runs = runs_of(table)
    if len(runs) > 1:
        table.numeric()  # The notes on cells that were left out go with every run.
        for _, part in runs:
            part.notes = list(table.notes)
    logs = [_log_of_run(name, part, params) for name, part in runs]
    if len(logs) == 1:
        return logs[0]
    return Log([], runs=logs)


def _log_of_run(name: str, table: Table, params: dict[str, str]) -> Log:
    series = to_series(table)
    reasons = filter(None, [*table.unread, loss_that_stops(table)])
    return Log(series, params, table.notes, name, evidence=[points_left_out(reason) for reason in reasons])


def _text_format(path: Path, head: str) -> Literal["json", "table", "console"]:
    suffix = path.suffix.lower()
    if suffix in _TABLE_SUFFIXES and not head.lstrip().startswith(("{", "[{")):
        return "table"
    if suffix in _TABLE_SUFFIXES or suffix in _JSON_SUFFIXES:
        return "json" if is_json(head) else "table"
    if is_only_json(head):
        return "json"
    if is_delimited(path, head):
        return "table"
    return "console"
