"""`check` as an assertion, for a project's own tests."""

from __future__ import annotations

import os
import shlex
import sys
from collections.abc import Mapping, Sequence
from typing import Any, Literal

from mlflow_doctor.core.config import Config
from mlflow_doctor.core.errors import InputError
from mlflow_doctor.core.report import Report
from mlflow_doctor.dry_run.check.verdict import Effort, run_check
from mlflow_doctor.dry_run.launch import Launch
from mlflow_doctor.render.console import plain_summary

Word = str | os.PathLike[str]


def assert_checks_out(
    command: Word | Sequence[Word],
    *,
    steps: int | None = None,
    timeout: float = Launch.timeout,
    fail_on: Literal["warning", "critical"] = "warning",
    config: Config | Mapping[str, Any] | None = None,
) -> Report:
    """Check a training script as `mlflow-doctor check` does, and return its report. No file is changed.

        def test_training():
            mlflow_doctor.assert_checks_out("train.py --epochs 1")

    A command that begins with a `.py` file is run by this Python. Raises AssertionError, with the findings, if one of
    them reaches `fail_on`, and also if the script crashed or could not be fully checked.
    """
    __tracebackhide__ = True  # With this, pytest shows the failure at the line of the test.
    if fail_on not in ("warning", "critical"):
        raise InputError(f"fail_on is 'warning' or 'critical', not {fail_on!r}.")
    if steps is not None and steps < 1:
        raise InputError(f"steps is at least 1, not {steps!r}.")
    if not isinstance(config, Config):
        config = Config.load(config)
    report, trouble = run_check(Launch(_words(command), timeout), Effort(steps), config)

    complaints = []
    if report is not None and (report.flagged_rules or trouble is None) and not _passes(report, fail_on):
        complaints.append(plain_summary(report, shows_source=True))
    if trouble is not None:
        complaints.append(trouble.for_terminal())
    if complaints or report is None:
        raise AssertionError("\n\n".join(complaints) or "No training was seen, so nothing was checked.")
    return report


def _passes(report: Report, fail_on: str) -> bool:
    if report.gaps:  # Anything may be hiding there.
        return False
    return report.is_healthy or (report.status == "warning" and fail_on == "critical")


def _words(command: Word | Sequence[Word]) -> list[str]:
    if isinstance(command, str):
        words = shlex.split(command)
    elif isinstance(command, os.PathLike):
        words = [os.fspath(command)]
    else:
        words = [str(word) for word in command]
    if not words:
        raise InputError("The command is empty. Give one such as 'train.py --epochs 1'.")
    if words[0].endswith(".py"):
        return [sys.executable, *words]
    return words
