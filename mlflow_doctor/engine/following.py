"""Follows log files while they grow."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from pathlib import Path

from mlflow_doctor.core.collector import RunContext
from mlflow_doctor.core.diagnosis import Diagnosis
from mlflow_doctor.core.errors import DoctorError, describe
from mlflow_doctor.core.report import Report
from mlflow_doctor.engine.announcer import Announcer, tell_plugins
from mlflow_doctor.engine.files import judge_file, logs_in, reference_collectors
from mlflow_doctor.engine.ruleset import RuleSet


@dataclass(frozen=True)
class Update:
    """What one round of watching found in one run."""

    source: str
    report: Report | None = None
    news: Sequence[Diagnosis] = ()
    error: str | None = None
    show_command: str = ""
    """The command that prints the report, for a run in a store."""


class FileWatcher:
    """Reads a log again, whole, each time that it has changed. One that is missing or still empty is waited for."""

    def __init__(self, paths: Sequence[str], rules: RuleSet) -> None:
        self._paths = paths
        self._rules = rules
        self._references = reference_collectors(RunContext("", rules.config))
        self._announcers: dict[str, Announcer] = {}
        self._stamps: dict[Path, object] = {}

    def poll(self) -> Iterator[Update]:
        for typed in self._paths:
            try:
                logs = logs_in(Path(typed))
            except DoctorError as error:
                yield Update(typed, error=str(error))
                continue
            for log in logs:
                source = str(log)
                if log == Path(typed):
                    source = typed
                try:
                    yield from self._check(log, source)
                except (DoctorError, OSError) as error:
                    yield Update(source, error=describe(error))

    def _check(self, log: Path, source: str) -> Iterator[Update]:
        stamp = _stamp(log)
        if stamp and stamp == self._stamps.get(log):
            return
        for report in judge_file(log, source, self._rules, self._references, finished=False):
            news = self._announcers.setdefault(report.source, Announcer()).news(report, self._rules)
            tell_plugins(RunContext(report.source, self._rules.config, report.source), news)
            yield Update(report.source, replace(report, run=None), news)
        self._stamps[log] = stamp


def _stamp(log: Path) -> list[tuple[int, int]]:
    """Return the size and the time of the last change of each file of a log."""
    files = [log]
    if log.is_dir():
        files = sorted(log.rglob("*"))
    statuses = [file.stat() for file in files if file.is_file()]
    return [(status.st_size, status.st_mtime_ns) for status in statuses]
