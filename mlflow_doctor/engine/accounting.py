"""Says what became of each file under a path, so that none is left out of a verdict in silence."""

from __future__ import annotations

import os
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from itertools import islice
from pathlib import Path

from mlflow_doctor.core.errors import DoctorError, NoTraining
from mlflow_doctor.core.given_file import Fate, GivenFile
from mlflow_doctor.core.report import Report
from mlflow_doctor.core.signals import ignoring
from mlflow_doctor.engine.registry import registry


@dataclass
class Reading:
    """What came of one log, which may be a file or a folder."""

    log: Path
    source: str
    """What its reports and its error call it."""
    reports: list[Report] = field(default_factory=list)
    error: DoctorError | None = None

    @property
    def fate(self) -> Fate:
        if any(report.judged or report.diagnoses for report in self.reports):
            return Fate.JUDGED
        if self.reports or isinstance(self.error, NoTraining):
            return Fate.NO_TRAINING
        return Fate.UNREADABLE


def account_for(path: Path, name: str, readings: Sequence[Reading]) -> list[GivenFile]:
    """Return the fate of the file at `path`, or of each file in that folder. `name` is what the user calls it."""
    if not os.path.isdir(path):
        return [GivenFile(name, reading.fate) for reading in readings]
    accounts = {}
    for reading in readings:
        files = _files_of(reading.log)
        for file in files:
            fate = reading.fate
            if fate is Fate.JUDGED and len(files) > 1:
                fate = Fate.MERGED
            run = "" if file == reading.log else reading.source
            accounts[file] = GivenFile(str(file), fate, run)
    others = [GivenFile(str(file), Fate.PASSED_OVER) for file in _files_under(path) if file not in accounts]
    return [*accounts.values(), *others] or [GivenFile(name, reading.fate) for reading in readings]


def _files_of(log: Path) -> list[Path]:
    """Return the files that were read for one log."""
    from mlflow_doctor.collect.logs.folders import runs_in

    if not os.path.isdir(log):
        return [log]
    if registry().has_plugin("doctor_read_log") and registry().plugin_reads(log):
        return _files_under(log)
    with ignoring(DoctorError, OSError):  # Reading the log has raised the same, and that has been reported.
        for run in runs_in(log):
            return run.files
    return []


def _files_under(folder: Path) -> list[Path]:
    """Return the files in a folder and below it, without the hidden ones, and no more than a search would look at."""
    from mlflow_doctor.collect.logs import limits

    def walk() -> Iterator[Path]:
        for place, folders, files in os.walk(folder):
            folders[:] = sorted(name for name in folders if not name.startswith("."))
            yield from (Path(place, name) for name in sorted(files) if not name.startswith("."))

    return list(islice(walk(), limits.MOST_FOLDER_ENTRIES))
