"""Finds, reads and judges log files."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from itertools import islice
from pathlib import Path

from mlflow_doctor.collect.files import reading
from mlflow_doctor.core.collector import Collector, RunContext
from mlflow_doctor.core.detector import metrics_among
from mlflow_doctor.core.errors import DoctorError, InputError, NoTraining, describe, did_you_mean
from mlflow_doctor.core.evidence.process import Ending
from mlflow_doctor.core.log import Log
from mlflow_doctor.core.report import Report
from mlflow_doctor.core.roles import matches, recognise
from mlflow_doctor.core.signals import ignoring, reraise_if_from_signal
from mlflow_doctor.core.text import listed
from mlflow_doctor.engine.builder import RunBuilder
from mlflow_doctor.engine.notices import FAILURES
from mlflow_doctor.engine.registry import registry
from mlflow_doctor.engine.ruleset import RuleSet

_CURVES = ("loss", "eval_loss", "train_score", "eval_score")


def logs_in(path: Path) -> list[Path]:
    """Return one path for each run in a file or folder."""
    from mlflow_doctor.collect.logs import find_logs
    from mlflow_doctor.collect.logs.folders import runs_in

    theirs: list[Path] = []
    if registry().has_plugin("doctor_read_log") and path.is_dir():
        theirs = list(_plugins_logs(path))
    if not theirs:
        return find_logs(path) or [path]
    if theirs == [path]:
        return theirs
    with reading(path):
        found = [run.path for run in runs_in(path)]
    ours = [log for log in found if not any(log.is_relative_to(each) for each in theirs)]
    return sorted({*theirs, *ours})


def only_log_in(path: Path) -> Path:
    logs = logs_in(path)
    if len(logs) > 1:
        raise InputError(f"{path} holds {len(logs)} runs: {listed([str(log) for log in logs])}. Give one of them.")
    return logs[0]


def _plugins_logs(root: Path) -> Iterator[Path]:
    """Yield the files and folders that a plugin reads. A folder that one reads is not searched further."""
    from mlflow_doctor.collect.logs import limits

    waiting = [root]
    for path in islice(waiting, limits.MOST_FOLDER_ENTRIES):
        if registry().plugin_reads(path):
            yield path
        elif path.is_dir() and (path is root or not path.is_symlink()):
            with ignoring(OSError):
                waiting += sorted(entry for entry in path.iterdir() if not entry.name.startswith("."))


def read_training_log(path: Path, rules: RuleSet) -> Log:
    """Return the log, or raise InputError if it holds nothing that the rules can judge."""
    try:
        log = registry().read_log(path)
    except DoctorError:
        raise
    except FAILURES as error:
        reraise_if_from_signal()
        raise InputError(f"{path} could not be read: {describe(error)}") from error
    names = list(dict.fromkeys(series.name for run in log.each_run() for series in run.series if len(series)))
    for pattern in rules.config.roles.get("loss", ()):
        if not any(matches(name, pattern) for name in names) and not _has_loss(names, rules):
            raise InputError(f"{path} has no column {pattern!r}.{did_you_mean(pattern, names)} {_seen(names)}")
    needs = [need for detector in rules.detectors for need in metrics_among(detector.needs)]
    by_name = (name for name in names if recognise(name, rules.config.roles).role is None)
    if not _has_loss(names, rules) and not any(matches(name, need) for name in by_name for need in needs):
        raise NoTraining(
            f"No loss found in {path}. {_seen(names)} Name the loss with --role loss=COLUMN, "
            'or with config={"roles": {"loss": "COLUMN"}} in Python.'
        )
    return log


def _has_loss(names: list[str], rules: RuleSet) -> bool:
    return any(recognise(name, rules.config.roles).role in _CURVES for name in names)


def _seen(names: list[str]) -> str:
    if not names:
        return "No column holds numbers."
    return f"Columns seen: {listed(names, 20)}."


def reference_collectors(context: RunContext) -> list[Collector]:
    if not context.config.reference:
        return []
    from mlflow_doctor.engine.references import FileReferences

    return [FileReferences(context)]


def judge_file(
    path: Path, source: str, rules: RuleSet, references: Sequence[Collector], finished: bool = True
) -> Iterator[Report]:
    """Yield a report for each run in the file. The source of the second is `source#2`, so the first keeps its own."""
    for number, log in enumerate(read_training_log(path, rules).each_run(), 1):
        builder = RunBuilder(rules, source, log.name)
        if number > 1:
            builder.source = f"{source}#{number}"
        builder.add_log(log)
        for collector in references:
            builder.evidence.put(collector.name, collector.collect(wait=True))
        yield builder.judge(finished or Ending in builder.evidence)
