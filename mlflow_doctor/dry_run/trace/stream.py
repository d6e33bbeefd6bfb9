"""Writes a trace's records as they are made, since the process that makes them will be killed, and reads them back."""

from __future__ import annotations

import contextlib
import os
import pickle
import uuid
from dataclasses import is_dataclass
from importlib import import_module
from pathlib import Path
from typing import BinaryIO

_SUFFIX = ".trace"
_PROTOCOL = 4
_MODULES_OF_RECORDS = (
    "mlflow_doctor.core.evidence.experiments",
    "mlflow_doctor.dry_run.trace.fingerprint",
    "mlflow_doctor.dry_run.trace.graph",
    "mlflow_doctor.dry_run.trace.records",
)


class TraceWriter:
    """Gives each process a file of its own."""

    def __init__(self, folder: Path) -> None:
        self._folder = folder
        self._paths: dict[int, Path] = {}

    def write(self, record: object) -> None:
        if os.getpid() not in self._paths:
            self._paths[os.getpid()] = self._folder / f"{uuid.uuid4().hex}{_SUFFIX}"
        # No descriptor is kept, as a script may close all of its own before it starts a worker.
        with self._paths[os.getpid()].open("ab") as file:
            file.write(pickle.dumps(record, _PROTOCOL))


def read_records(folder: Path) -> list[list[object]]:
    """Return each process's records."""
    found = []
    for path in sorted(folder.glob(f"*{_SUFFIX}")):
        with path.open("rb") as file:
            found.append(_records_in(file))
    return found


def _records_in(file: BinaryIO) -> list[object]:
    records = []
    with contextlib.suppress(EOFError, pickle.UnpicklingError):  # The process may have been killed in mid-record.
        while True:
            records.append(_RecordUnpickler(file).load())
    return records


class _RecordUnpickler(pickle.Unpickler):
    """Builds only our records. The file comes from inside the isolation, and is read outside it."""

    def find_class(self, module: str, name: str) -> type:
        found = None
        if module in _MODULES_OF_RECORDS:
            found = getattr(import_module(module), name, None)
        if not (isinstance(found, type) and is_dataclass(found)):
            raise pickle.UnpicklingError(f"{module}.{name} is no record of a trace")
        return found
