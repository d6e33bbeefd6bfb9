"""Finds the edits between the sources of two runs, statement by statement. A renaming is no edit."""

from __future__ import annotations

import difflib
import os
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass, field

from mlflow_doctor.dry_run.trace.reading import Trace
from mlflow_doctor.dry_run.trace.records import Execution, Source
from mlflow_doctor.dry_run.trace.statements import Statement, bound_names, statements_of


@dataclass
class Line:
    """A statement of Python, or a line of a configuration."""

    first: int
    last: int
    words: tuple[str, ...]
    executions: list[Execution] = field(default_factory=list)
    is_always_run: bool = False
    """Whether it runs when its file is imported, which was not traced."""


@dataclass
class Half:
    """One side of an edit."""

    path: str
    lines: list[Line]
    gap: int
    """The number of the line at which it stands, even if it has none."""

    def ran_by(self, step: int) -> list[Line]:
        return [line for line in self.lines if line.is_always_run or any(each.step <= step for each in line.executions)]

    def numbers_among(self, places: list[str]) -> list[int]:
        """Return the line numbers of those places, such as "train.py:12", that are in this file."""
        parts = (place.rpartition(":") for place in places)
        return [int(number) for path, _, number in parts if os.path.abspath(path) == self.path]

    def line_at(self, place: str) -> Line | None:
        numbers = self.numbers_among([place] if place else [])
        return next((line for line in self.lines for number in numbers if line.first <= number <= line.last), None)


@dataclass
class Hunk:
    """Lines that replace others. Either side may have none."""

    baseline: Half
    run: Half

    @property
    def is_configuration(self) -> bool:
        return not _is_python(self.run.path)


def hunks_between(baseline: Trace, run: Trace) -> list[Hunk]:
    pairs = [(ours, theirs) for ours, theirs in _paired_sources(baseline, run) if ours.text != theirs.text]
    old_names = bound_names([each for ours, _ in pairs for each in _statements(ours)])
    new_names = bound_names([each for _, theirs in pairs for each in _statements(theirs)])

    found = []
    for ours, theirs in pairs:
        old = _lines_of(ours, baseline)
        new = _lines_of(theirs, run)
        for old_span, new_span in _changed_spans(old, new):
            hunk = Hunk(_half(ours, old, old_span), _half(theirs, new, new_span))
            if not _is_renaming(hunk, old_names, new_names - old_names):
                found.append(hunk)
    return found


def _changed_spans(old: list[Line], new: list[Line]) -> Iterator[tuple[range, range]]:
    matcher = difflib.SequenceMatcher(None, [each.words for each in old], [each.words for each in new], autojunk=False)
    for kind, old_start, old_end, new_start, new_end in matcher.get_opcodes():
        if kind != "equal":
            yield from _split(old, new, range(old_start, old_end), range(new_start, new_end))


def _split(old: list[Line], new: list[Line], olds: range, news: range) -> Iterator[tuple[range, range]]:
    """Take lines that look alike off both ends of a hunk, as each was probably edited by itself."""
    while olds and news and (len(olds) == len(news) or _are_alike(old[olds[0]], new[news[0]])):
        yield olds[:1], news[:1]
        olds = olds[1:]
        news = news[1:]
    while olds and news and _are_alike(old[olds[-1]], new[news[-1]]):
        yield olds[-1:], news[-1:]
        olds = olds[:-1]
        news = news[:-1]
    if olds or news:
        yield olds, news


def _are_alike(old: Line, new: Line) -> bool:
    return difflib.SequenceMatcher(None, old.words, new.words, autojunk=False).ratio() > 0.85


def _is_renaming(hunk: Hunk, old_names: set[str], new_names: set[str]) -> bool:
    old = [word for line in hunk.baseline.lines for word in line.words]
    new = [word for line in hunk.run.lines for word in line.words]
    if len(old) != len(new):
        return False
    return all(
        ours == theirs or (ours in old_names and theirs in new_names) for ours, theirs in zip(old, new, strict=True)
    )


def _half(source: Source, lines: list[Line], span: range) -> Half:
    gap = lines[min(span.start, len(lines) - 1)].first if lines else 1
    return Half(source.path, lines[span.start : span.stop], gap)


def _paired_sources(baseline: Trace, run: Trace) -> Iterator[tuple[Source, Source]]:
    """Pair files by their paths. One that only a single run read is paired with its likeness, or with nothing."""
    only_ours = [each for path, each in baseline.sources.items() if path not in run.sources]
    for path, theirs in run.sources.items():
        ours = baseline.sources.get(path)
        if ours is None:
            alike = [each for each in only_ours if _is_python(each.path) == _is_python(path)]
            ours = max(alike, key=lambda each: _shared_lines(each, theirs), default=Source(path, ""))
            only_ours = [each for each in only_ours if each is not ours]
        yield ours, theirs


def _shared_lines(first: Source, second: Source) -> int:
    return len(set(first.text.splitlines()) & set(second.text.splitlines()))


def _is_python(path: str) -> bool:
    return path.endswith(".py")


def _statements(source: Source) -> list[Statement]:
    return statements_of(source.text) if _is_python(source.path) else []


def _configuration_lines(source: Source) -> list[Line]:
    """Return the lines that are neither blank nor comments."""
    lines = []
    for number, text in enumerate(source.text.splitlines(), 1):
        words = tuple(text.split())
        if words and not words[0].startswith("#"):
            lines.append(Line(number, number, words))
    return lines


def _lines_of(source: Source, trace: Trace) -> list[Line]:
    if not _is_python(source.path):
        return _configuration_lines(source)

    executions: defaultdict[int, list[Execution]] = defaultdict(list)
    for _, each in trace.executions:
        if each.path == source.path:
            executions[each.line].append(each)
    statements = _statements(source)
    is_traced_at_top = any(executions[each.first] for each in statements if not each.parent and not each.is_function)
    lines = []
    for statement in statements:
        if statement.is_function or not statement.is_idle:
            depth = str(len(list(statement.ancestors())))  # A statement that leaves a loop has been edited.
            line = Line(statement.first, statement.last, (depth, *statement.words()), executions[statement.first])
            line.is_always_run = statement.parent is None and not statement.is_function and not is_traced_at_top
            lines.append(line)
    return lines
