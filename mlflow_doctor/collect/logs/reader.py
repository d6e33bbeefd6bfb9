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
from mlflow_doctor.collect.logs.json_logs import is_json, is_only_json, read_json
from mlflow_doctor.collect.logs.params import params_in
from mlflow_doctor.collect.logs.tensorboard import is_event_file, read_events
from mlflow_doctor.core.errors import InputError
from mlflow_doctor.core.log import Log
from mlflow_doctor.core.text import listed


def read_log(path: Path) -> Log:
    """One log: a file, or a folder that holds one run. Raises InputError, with the cause, for anything else."""
    with reading(path):
        run = _only_run(path) if path.is_dir() else Found(path, [path])
        first = run.files[0]
        home = run.path if run.path.is_dir() else first.parent
        log = read_events(run.files, home) if len(run.files) > 1 else _read_file(first, home)
        notes: list[str] = []
        if first != path and len(run.files) == 1:
            notes.append(f"Read {first.relative_to(path)}.")
        params = params_in(home, notes)
        logs = [replace(each, params={**params, **each.params}, notes=[*notes, *each.notes]) for each in log.each_run()]
        return replace(log, runs=logs) if log.runs else logs[0]


def _only_run(folder: Path) -> Found:
    runs = []
    for run in runs_in(folder):
        if run.path == folder:
            return run
        runs.append(run)
    if not runs:
        raise InputError(
            f"{folder} holds no training log: no CSV or JSON file with a loss, trainer_state.json, TensorBoard "
            "event file or .wandb file. To read console output or a file with other columns, name the file itself."
        )
    if len(runs) > 1:
        found = listed([str(run.path.relative_to(folder)) for run in runs])
        raise InputError(f"{folder} holds {len(runs):,} runs: {found}. Name one of them.")
    return runs[0]


def _read_file(path: Path, home: Path) -> Log:
    size_of(path)
    with path.open("rb") as file:
        start = file.read(64)
    if is_event_file(path.name) or b"\rbrain.Event:" in start:
        return read_events([path], home)
    if start.startswith(wandb.MAGIC):
        table, params = wandb.read_wandb(path)
    else:
        head = read_head(path)
        kind = _text_format(path, head)
        if kind == "console":
            limits.check_size(path, limits.LARGEST_CONSOLE_LOG)
            return read_console(path)
        limits.check_size(path, limits.LARGEST_TEXT_FILE)
        table, params = read_json(path, head) if kind == "json" else (read_delimited(path, head), {})
    runs = runs_of(table)
    if len(runs) > 1:
        table.numeric()  # The notes on cells that were left out go with every run.
        for _, part in runs:
            part.notes = list(table.notes)
    logs = [Log(to_series(part), params, part.notes, name) for name, part in runs]
    return logs[0] if len(logs) == 1 else Log([], runs=logs)


def _text_format(path: Path, head: str) -> Literal["json", "table", "console"]:
    suffix = path.suffix.lower()
    if suffix in (".csv", ".tsv") and not head.lstrip().startswith(("{", "[{")):
        return "table"
    if suffix in (".csv", ".tsv", ".json", ".jsonl", ".ndjson"):
        return "json" if is_json(head) else "table"
    return "json" if is_only_json(head) else "table" if is_delimited(path, head) else "console"
