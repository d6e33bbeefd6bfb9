"""Finds the edits between two runs' sources, and which of them made the difference.

An edit that changes nothing leaves values that the other run has too. So the suspects are those that ran in time and
left new values, above all where the first differing operation was computed.
"""

from __future__ import annotations

import difflib
import math
import os
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass

from mlflow_doctor.core.evidence.differences import Edit, Parting, Side
from mlflow_doctor.dry_run.diff.operations import Matcher
from mlflow_doctor.dry_run.trace.reading import Trace
from mlflow_doctor.dry_run.trace.records import Execution, Source
from mlflow_doctor.dry_run.trace.statements import statements_of

_MOST_EDITS = 2
_ROUNDING = 1e-5


@dataclass
class _Line:
    """A statement of Python, or a line of a configuration."""

    first: int
    last: int
    meaning: str
    executions: list[Execution]


@dataclass
class _Half:
    """One side of an edit."""

    path: str
    lines: list[_Line]
    gap: int
    """The number of the line at which it stands, even if it has none."""

    def ran(self, step: int) -> list[_Line]:
        return [line for line in self.lines if any(each.step <= step for each in line.executions)]

    def line_among(self, places: list[str]) -> _Line | None:
        for place in places:
            path, _, number = place.rpartition(":")
            for line in self.lines if os.path.abspath(path) == self.path else ():
                if line.first <= int(number) <= line.last:
                    return line
        return None

    def distance_to(self, places: list[str]) -> float:
        numbers = [
            int(each.rpartition(":")[2]) for each in places if os.path.abspath(each.rpartition(":")[0]) == self.path
        ]
        return min((abs(number - self.gap) for number in numbers), default=math.inf)


@dataclass
class _Hunk:
    baseline: _Half
    run: _Half
    is_configuration: bool


def likely_edits(baseline: Trace, run: Trace, parting: Parting) -> list[Edit]:
    """Return the edits that touch the place where the runs part, the likeliest first."""
    hunks = list(_hunks(baseline, run))
    judge = _Judge(baseline, run, hunks, parting)
    ranked = sorted((rank, number) for number, hunk in enumerate(hunks) if (rank := judge.rank(hunk)) is not None)
    if not ranked:
        return []
    # A second is given only where the first is no more than a guess, or the second left new values before it.
    kept = [
        each
        for each in ranked[:_MOST_EDITS]
        if each is ranked[0] or judge.is_rival(hunks[each[1]], hunks[ranked[0][1]])
    ]
    return [judge.edit_of(hunks[number]) for _, number in kept]


class _Judge:
    def __init__(self, baseline: Trace, run: Trace, hunks: list[_Hunk], parting: Parting) -> None:
        self._parting = parting
        self._step = parting.step
        self._baselines_values = _values_of(baseline, [hunk.baseline for hunk in hunks])
        self._runs_values = _values_of(run, [hunk.run for hunk in hunks])

    def rank(self, hunk: _Hunk) -> tuple[int, float] | None:
        """Return a key by which likelier edits sort first, or None for one that cannot be the cause."""
        ours = hunk.baseline.ran(self._step)
        theirs = hunk.run.ran(self._step)
        if not (ours or theirs or hunk.is_configuration):
            return None
        if self._is_at(hunk, depth=1):
            return 0, self._time(hunk)
        if self._changes_values(hunk):
            return 1, self._time(hunk)
        if hunk.is_configuration:
            return 2, hunk.run.gap
        nearness = min(
            hunk.run.distance_to(_lines(self._parting.run)), hunk.baseline.distance_to(_lines(self._parting.baseline))
        )
        keeps_values = (
            self._is_new(ours, self._runs_values) is False and self._is_new(theirs, self._baselines_values) is False
        )
        return (4 if keeps_values else 3), nearness

    def is_rival(self, hunk: _Hunk, best: _Hunk) -> bool:
        if self._is_at(best, depth=1) or self._changes_values(best):
            return self._changes_values(hunk) and self._time(hunk) < self._time(best)
        return True

    def edit_of(self, hunk: _Hunk) -> Edit:
        return Edit(
            line=self._line_of(hunk.run, self._parting.run, self._baselines_values),
            baseline_line=self._line_of(hunk.baseline, self._parting.baseline, self._runs_values),
            is_added=not hunk.baseline.lines,
            is_removed=not hunk.run.lines,
        )

    def _line_of(self, half: _Half, side: Side, others: Matcher) -> str:
        ran = half.ran(self._step)
        with_news = (line for line in ran if self._is_new([line], others))
        line = half.line_among(_lines(side)[:1]) or next(with_news, None) or next(iter(ran), None)
        path = half.path.removeprefix(os.getcwd() + os.sep)
        return f"{path}:{line.first if line else half.gap}"

    def _is_at(self, hunk: _Hunk, depth: int) -> bool:
        parting = self._parting
        return bool(
            hunk.run.line_among(_lines(parting.run)[:depth])
            or hunk.baseline.line_among(_lines(parting.baseline)[:depth])
        )

    def _changes_values(self, hunk: _Hunk) -> bool:
        """Whether the edit replaced lines, and what they leave behind is new on both sides."""
        ours = self._is_new(hunk.baseline.ran(self._step), self._runs_values)
        theirs = self._is_new(hunk.run.ran(self._step), self._baselines_values)
        return bool(ours and theirs)

    def _is_new(self, lines: list[_Line], others: Matcher) -> bool | None:
        """Whether the last of the lines that made values made one that the other run lacks. None if none made any."""
        for line in reversed(lines):
            executions = [each for each in line.executions if each.step <= self._step]
            made = [value.fingerprint for each in executions for value in each.values if value.fingerprint]
            if made:
                return not all(others.has(each, _ROUNDING) for each in made)
        return None

    def _time(self, hunk: _Hunk) -> float:
        return min((each.time for line in hunk.run.lines for each in line.executions), default=math.inf)


def _lines(side: Side) -> list[str]:
    return side.place.lines


def _values_of(trace: Trace, edited: list[_Half]) -> Matcher:
    """Return a matcher of every array that the run made. A plain number counts only if an edited line made it."""
    at_edits = {id(each) for half in edited for line in half.lines for each in line.executions}
    found = [
        [value.fingerprint]
        for _, execution in trace.executions
        for value in execution.values
        if value.fingerprint and (value.fingerprint.size > 1 or id(execution) in at_edits)
    ]
    return Matcher(found, [0.0] * len(found))


def _hunks(baseline: Trace, run: Trace) -> Iterator[_Hunk]:
    for ours, theirs in _paired_sources(baseline, run):
        if ours.text == theirs.text:
            continue
        old = _lines_of(ours, baseline)
        new = _lines_of(theirs, run)
        matcher = difflib.SequenceMatcher(None, [each.meaning for each in old], [each.meaning for each in new], False)
        for kind, old_start, old_end, new_start, new_end in matcher.get_opcodes():
            if kind == "equal":
                continue
            spans = [(old_start, old_end, new_start, new_end)]
            if (
                old_end - old_start == new_end - new_start
            ):  # Each line was probably changed by itself, as by a renaming.
                spans = [
                    (old_start + at, old_start + at + 1, new_start + at, new_start + at + 1)
                    for at in range(old_end - old_start)
                ]
            for span in spans:
                yield _Hunk(_half(ours, old, *span[:2]), _half(theirs, new, *span[2:]), not theirs.path.endswith(".py"))


def _half(source: Source, lines: list[_Line], start: int, end: int) -> _Half:
    gap = lines[min(start, len(lines) - 1)].first if lines else 1
    return _Half(source.path, lines[start:end], gap)


def _paired_sources(baseline: Trace, run: Trace) -> Iterator[tuple[Source, Source]]:
    """Pair files by their paths. One that only a single run read is paired with its likeness, or with nothing."""
    only_ours = [each for path, each in baseline.sources.items() if path not in run.sources]
    for path, theirs in run.sources.items():
        ours = baseline.sources.get(path)
        if ours is None:
            alike = [each for each in only_ours if os.path.splitext(each.path)[1] == os.path.splitext(path)[1]]
            ours = max(alike, key=lambda each: _likeness(each, theirs), default=Source(path, ""))
            if ours in only_ours:
                only_ours.remove(ours)
        yield ours, theirs


def _likeness(first: Source, second: Source) -> int:
    return len(set(first.text.splitlines()) & set(second.text.splitlines()))


def _lines_of(source: Source, trace: Trace) -> list[_Line]:
    if not source.path.endswith(".py"):
        texts = enumerate((line.strip() for line in source.text.splitlines()), 1)
        return [_Line(number, number, text, []) for number, text in texts if text and not text.startswith("#")]

    executions: defaultdict[int, list[Execution]] = defaultdict(list)
    for _, each in trace.executions:
        if each.path == source.path:
            executions[each.line].append(each)
    return [
        _Line(each.first, each.last, f"{len(list(each.ancestors()))} {each.meaning()}", executions[each.first])
        for each in statements_of(source.text)
        if each.is_function or not each.is_idle
    ]
