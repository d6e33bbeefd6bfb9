"""A crash, a kill or a time limit in the lines that follow the last step."""

from __future__ import annotations

import re
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from mlflow_doctor.collect.logs.console.lines import without_prefix
from mlflow_doctor.core.evidence.process import Ending
from mlflow_doctor.core.secrets import without_secrets

_LONGEST_LINE = 4000
_LONGEST_MESSAGE = 600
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
_LIBRARY = re.compile("-packages|/lib/python|<frozen")
_EXCEPTION = re.compile(r"(?:\w+\.)*([A-Z]\w+)(?::\s*(.*))?")
_SURVIVED = re.compile(r"Exception ignored|Logging error|Exception in thread|Error in atexit")
"""Python itself prints one of these before a traceback that does not end the process."""
_STANDARD_LIBRARY = re.compile(r"[/\\](lib(64)?/python[\d.]+t?|Lib)[/\\](?!.*-packages)")
_WARNED = re.compile(r"WARNING|\b[Rr]etry(ing)?\b(?!=)")
"""A logger's warning may bring a traceback with it, or may just be the last line before a crash."""
_GOES_ON = re.compile(r"(?i)\b(skipp(ing|ed)|ignoring|continuing|retrying|falling back)\b")
"""Beside the traceback of an exception that was caught, this says that the script went on."""
_HYDRA_FAILED = "Error executing job"
"""Hydra prints this, and a traceback without its own frames, and then exits."""
_TOPS = ("<module>", "_run_module_as_main", "_bootstrap", "_wrap")
_CHAINED = ("During handling of the above", "The above exception was")
_LAUNCHERS = ("ChildFailedError", "CalledProcessError", "ProcessExitedException", "ProcessRaisedException")
_INTERRUPTED = re.compile(r"KeyboardInterrupt|SignalException|SIGTERMException|BdbQuit")
_ON_PURPOSE = re.compile(rf"{_INTERRUPTED.pattern}|Pruned|TrainingStopped")


class _Cause(NamedTuple):
    """An exception or a kill that may have ended the process."""

    kind: str
    message: str
    where: str | None = None
    line: int = 0
    reached_top: bool = True
    """A traceback begins at the function that caught the exception, or else at the top of the program."""
    introduction: str = ""
    """The line before its traceback, with the logger's level."""
    is_pythons_own: bool = False
    """Every frame is in the standard library, as when multiprocessing fails to remove a temporary folder."""


def ending(lines: Sequence[str], last_metric: int = -1) -> Ending | None:
    """Return how the process ended, if these lines show a crash or Ctrl-C. `last_metric` is the last with a metric.

    A script that catches an exception and prints it, and then goes on to log or says that it does, has not crashed.
    """
    printed = lines
    lines = [_bare(line) for line in printed]
    raised = [each for each in _exceptions(lines, printed) if not _was_survived(each, lines, last_metric)]
    was_on_purpose = any(_ON_PURPOSE.search(each.kind) for each in raised)
    if was_on_purpose and not any(map(_KILLS["time limit"].search, lines)):
        if any(_INTERRUPTED.search(each.kind) for each in raised):
            return Ending("interrupted")
        return None
    # The first rank to fail holds the cause, and its launcher only says that it failed.
    own = [each for each in raised if each.kind not in _LAUNCHERS and not _ON_PURPOSE.search(each.kind)]
    kills = list(_kills(lines))
    by_scheduler = [each for each in kills if each.kind in ("time limit", "out-of-memory kill")]
    best_first = [*by_scheduler, *own, *kills, *raised]
    if not best_first:
        return None
    cause = best_first[0]
    message = without_secrets(cause.message)[:_LONGEST_MESSAGE]
    if not kills and all(_may_have_gone_on(each, lines) for each in raised):
        return Ending("caught", exception=cause.kind, message=message, where=cause.where)
    return Ending("crash", "FAILED", exception=cause.kind, message=message, where=cause.where)


def _was_survived(cause: _Cause, lines: Sequence[str], last_metric: int) -> bool:
    was_warning = bool(_WARNED.search(cause.introduction))
    if cause.reached_top:
        return was_warning and cause.line <= last_metric
    if was_warning or cause.is_pythons_own:
        return True
    # A later "training finished" proves nothing, since a `finally` prints that after a crash too.
    following = next(filter(None, lines[cause.line + 1 :]), "")
    return cause.line <= last_metric or bool(_GOES_ON.search(cause.introduction) or _GOES_ON.search(following))


def _may_have_gone_on(cause: _Cause, lines: Sequence[str]) -> bool:
    """Return whether the script caught this exception and printed more, as it also does on its way out."""
    is_fatal = cause.reached_top or cause.kind in _LAUNCHERS or _HYDRA_FAILED in cause.introduction
    return not is_fatal and any(lines[cause.line + 1 :])


def _bare(line: str) -> str:
    """Return a line without the prefixes and labels that launchers and loggers put before it."""
    line = without_prefix(line[:_LONGEST_LINE])
    line = _LABELS.sub("", line, count=1)
    return without_prefix(line).rstrip()


def _kills(lines: Sequence[str]) -> Iterator[_Cause]:
    for kind, sign in _KILLS.items():
        for line in filter(sign.search, lines):
            yield _Cause(kind, line)


def _exceptions(lines: Sequence[str], printed: Sequence[str]) -> Iterator[_Cause]:
    """Yield the last exception of each chain of tracebacks. `printed` holds the same lines with their prefixes."""
    found: _Cause | None = None
    frames: list[tuple[str, ...]] = []
    is_in_traceback = False
    introduction = ""
    before = 0
    for number, line in enumerate(lines):
        if not line:
            continue
        if "Traceback (most recent call last)" in line:
            begins_chain = not is_in_traceback and not lines[before].startswith(_CHAINED)
            if begins_chain:
                if found is not None:
                    yield found
                introduction = printed[before][:_LONGEST_LINE]
            found = None
            is_in_traceback = True
        elif is_in_traceback:
            frame = _FRAME.search(line)
            raised = _EXCEPTION.fullmatch(line)
            if frame:
                frames.append(frame.groups())
            elif raised:
                if not _SURVIVED.search(introduction):
                    found = _Cause(
                        kind=raised[1],
                        message=raised[2] or "",
                        where=_where(frames),
                        line=number,
                        reached_top=not frames or frames[0][2] in _TOPS,
                        introduction=introduction,
                        is_pythons_own=all(_STANDARD_LIBRARY.search(file) for file, _, _ in frames),
                    )
                frames = []
                is_in_traceback = False
        before = number
    if found is not None:
        yield found


def _where(frames: Sequence[tuple[str, ...]]) -> str | None:
    """Return the innermost frame of the user's own code or, if there is none, the innermost of all."""
    if not frames:
        return None
    own = [frame for frame in frames if not _LIBRARY.search(frame[0])]
    file, line, function = (own or frames)[-1]
    return f"{file}:{line} in {function}"
