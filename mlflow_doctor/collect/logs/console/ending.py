"""A crash, a kill or a time limit in the lines that follow the last step."""

from __future__ import annotations

import re
from collections.abc import Iterator, Sequence
from typing import Any

from mlflow_doctor.collect.logs.console.lines import without_prefix
from mlflow_doctor.core.evidence.process import Ending
from mlflow_doctor.core.secrets import without_secrets

_LONGEST_LINE, _LONGEST_MESSAGE = 4000, 600
# What schedulers, shells, launchers and scripts print as they end a job, best sign first.
_KILLS = {
    "time limit": re.compile(r"DUE TO TIME LIMIT|TERM_RUNLIMIT|job killed: walltime"),
    "out-of-memory kill": re.compile(r"oom[-_]kill|OOMKilled|TERM_MEMLIMIT|Out of memory: Kill|: Out Of Memory$"),
    "SIGKILL": re.compile(r"^Killed$|\d+ Killed\b|: Killed$|\(SIGKILL\)|exitcode ?: -9\b|Signals\.SIGKILL"),
    "non-finite loss": re.compile(r"(?i)(loss is (nan|inf)|nan loss|invalid loss)\W+(stop|exit|terminat|abort)"),
    "fatal signal": re.compile(r"Segmentation fault|\(core dumped\)|Bus error|\(SIG(SEGV|BUS|ABRT)\)"),
}
_LABELS = re.compile(r"(?:\[[^\]]{1,60}\]:? ?| {0,4}\d{1,5}: )*")
_FRAME = re.compile(r'File "([^"]+)", line (\d+), in (\S+)')
_EXCEPTION = re.compile(r"(?:\w+\.)*([A-Z]\w+)(?::\s*(.*))?")
_SURVIVED = re.compile(r"Exception ignored|Logging error|Exception in thread|WARNING|[Rr]etry")
"""A traceback that follows one of these did not end the process."""
_CHAINED = ("During handling of the above", "The above exception was")
_LAUNCHERS = ("ChildFailedError", "CalledProcessError", "ProcessExitedException", "ProcessRaisedException")
_ON_PURPOSE = re.compile(r"KeyboardInterrupt|Pruned|TrainingStopped|SignalException|SIGTERMException|BdbQuit")


def ending(lines: Sequence[str]) -> Ending | None:
    """Return how the process ended, if these lines show a crash."""
    lines = [without_prefix(_LABELS.sub("", without_prefix(line[:_LONGEST_LINE]), count=1)).rstrip() for line in lines]
    raised = list(_exceptions(lines))
    if any(_ON_PURPOSE.search(each["type"]) for each in raised) and not any(map(_KILLS["time limit"].search, lines)):
        return None
    # The first rank to fail holds the cause, and its launcher only says that it failed.
    own = [each for each in raised if each["type"] not in _LAUNCHERS and not _ON_PURPOSE.search(each["type"])]
    kills = [{"type": kind, "message": line} for kind, sign in _KILLS.items() for line in lines if sign.search(line)]
    by_scheduler = [each for each in kills if each["type"] in ("time limit", "out-of-memory kill")]
    for found in (*by_scheduler, *own, *kills, *raised):
        message = without_secrets(found["message"])[:_LONGEST_MESSAGE]
        return Ending("crash", "FAILED", exception=found["type"], message=message, where=found.get("where"))
    return None


def _exceptions(lines: Sequence[str]) -> Iterator[dict[str, Any]]:
    """The last exception of each chain of tracebacks."""
    found: dict[str, Any] | None = None
    frames: list[tuple[str, ...]] | None = None
    before, is_survived = "", False
    for line in filter(None, lines):
        if "Traceback (most recent call last)" in line:
            if not before.startswith(_CHAINED) and frames is None:
                yield from filter(None, [found])
                is_survived = bool(_SURVIVED.search(before))
            found, frames = None, frames or []
        elif frames is not None and (frame := _FRAME.search(line)):
            frames.append(frame.groups())
        elif frames is not None and (raised := _EXCEPTION.fullmatch(line)):
            users = [each for each in frames if not re.search("-packages|/lib/python|<frozen", each[0])] or frames
            where = "{}:{} in {}".format(*users[-1]) if users else None
            found = None if is_survived else {"type": raised[1], "message": raised[2] or "", "where": where}
            frames = None
        before = line
    yield from filter(None, [found])
