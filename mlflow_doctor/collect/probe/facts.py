"""Counts the answers to questions that are asked again and again, in space that does not grow with the run."""

from __future__ import annotations

import contextlib
import math
import os
import sys
import sysconfig
import threading
from collections.abc import Iterator, Sequence
from functools import cache
from typing import TypeVar

from mlflow_doctor.collect.probe.recording.schedule import OPENING_STEPS
from mlflow_doctor.core.errors import describe
from mlflow_doctor.core.loop import Fact, Tally

T = TypeVar("T")

MOST_NAMES = 4
_MOST_OF_A_KIND = 120
_MOST_VALUES = 6


class _Answers:
    __slots__ = ("latest", "run", "run_began", "values")

    def __init__(self) -> None:
        self.values: dict[str, Tally] = {}
        self.latest: str | None = None
        self.run = self.run_began = 0


class FactBook:
    def __init__(self) -> None:
        self.lock = threading.RLock()
        """Guards every observation of a run, not only these."""
        self.step = 0
        self.blind: dict[str, str] = {}
        self._has_news = False
        self._kinds: dict[str, dict[tuple[str, str], _Answers]] = {}

    def note(
        self,
        kind: str,
        value: str,
        subject: str = "",
        when: str = "",
        *,
        names: Sequence[str] = (),
        location: str = "",
        detail: str = "",
        measure: float | None = None,
        step: int | None = None,
    ) -> None:
        facts = self._kinds.setdefault(kind, {})
        answers = facts.get((subject, when))
        if answers is None:
            if len(facts) >= _MOST_OF_A_KIND:
                return
            answers = facts[subject, when] = _Answers()
        step = self.step if step is None else step
        if value not in answers.values:
            value = value if len(answers.values) < _MOST_VALUES else "something else"
            answers.values.setdefault(value, Tally(count=0, first=step, streak=0, since=step))
        if value != answers.latest:
            answers.latest, answers.run, answers.run_began = value, 0, step
        answers.run += 1
        tally = answers.values[value]
        tally["count"] += 1
        self._has_news |= tally["first"] > OPENING_STEPS and tally["count"] == answers.run < OPENING_STEPS
        if answers.run > tally["streak"]:
            tally["streak"], tally["since"] = answers.run, answers.run_began
        if names:
            more = [f"{len(names) - MOST_NAMES:,} more"] if len(names) > MOST_NAMES else []
            tally["names"] = [*names[:MOST_NAMES], *more]
        if location:
            tally["location"] = location
        if detail:
            tally["detail"] = detail
        if measure is not None and math.isfinite(measure):
            tally["low"] = min(tally.get("low", math.inf), rounded(measure))
            tally["high"] = max(tally.get("high", -math.inf), rounded(measure))

    def take_news(self) -> bool:
        """Whether, since we last asked, an answer has come that is new, has held so far, and is too young to judge."""
        has_news, self._has_news = self._has_news, False
        return has_news

    @contextlib.contextmanager
    def attempt(self, what: str) -> Iterator[None]:
        """If the block fails, as when torch lacks a private API, the rules that need `what` say why they skip."""
        try:
            yield
        except Exception as error:
            self.blind[what] = f"the probe could not read the {what}: {describe(error)}"

    def export(self) -> list[Fact]:
        return [
            Fact(kind=kind, subject=subject, when=when, values={key: each.copy() for key, each in found.values.items()})
            for kind, facts in self._kinds.items()
            for (subject, when), found in facts.items()
        ]


def rounded(value: float) -> float:
    return float(f"{value:.4g}")


def spread(items: Sequence[T], most: int) -> list[T]:
    """At most that many of the items, evenly spaced, with the first and the last."""
    if len(items) <= most:
        return list(items)
    return [items[position * (len(items) - 1) // (most - 1)] for position in range(most)]


def user_line() -> str:
    """The innermost file and line on the stack that is the user's own."""
    frame = sys._getframe().f_back
    while frame is not None:
        if name := users_file(frame.f_code.co_filename):
            return f"{name}:{frame.f_lineno}"
        frame = frame.f_back
    return ""


@cache
def users_file(path: str) -> str:
    """The path as it is shown, or nothing for a file of ours or of a library."""
    ours = os.path.dirname(os.path.dirname(os.path.dirname(__file__))) + os.sep
    if path.startswith((ours, sysconfig.get_path("stdlib"), "<frozen")) or "-packages" + os.sep in path:
        return ""
    with contextlib.suppress(OSError):  # the working directory was deleted
        return path.removeprefix(os.getcwd() + os.sep)
    return path
