"""Tells which of the edits between two runs made the difference.

An edit that changes nothing leaves values that the other run has too. So the first suspect is the earliest edit that
left new numbers behind, and the next is one at the line where the runs part.
"""

from __future__ import annotations

import math
import os
from enum import IntEnum

from mlflow_doctor.core.evidence.differences import Edit, Parting, Side
from mlflow_doctor.dry_run.diff.hunks import Half, Hunk, Line, hunks_between
from mlflow_doctor.dry_run.diff.operations import Matcher
from mlflow_doctor.dry_run.trace.fingerprint import Fingerprint
from mlflow_doctor.dry_run.trace.reading import Trace
from mlflow_doctor.dry_run.trace.records import Execution, Value

_ROUNDING = 1e-5


class _Suspicion(IntEnum):
    """Why an edit may be the cause, the strongest reason first."""

    NEW_NUMBERS = 0
    AT_THE_LINE = 1
    NEW_OPTIONS = 2
    """It left another string, or an object with other attributes."""
    CONFIGURATION = 3
    RAN = 4
    SAME_VALUES = 5


def likely_edits(baseline: Trace, run: Trace, parting: Parting) -> list[Edit]:
    """Return the edit that touches the place where the runs part, and a second if that is about as likely."""
    hunks = hunks_between(baseline, run)
    judge = _Judge(baseline, run, hunks, parting)
    suspects = [hunk for hunk in hunks if hunk.is_configuration or judge.has_run(hunk)]
    suspects.sort(key=judge.rank)
    kept = suspects[:1]
    if len(suspects) > 1:
        best, second = (judge.suspicion(hunk) for hunk in suspects[:2])
        if second <= max(best, _Suspicion.NEW_OPTIONS):
            kept.append(suspects[1])
    return [judge.edit_of(hunk) for hunk in kept]


class _Judge:
    def __init__(self, baseline: Trace, run: Trace, hunks: list[Hunk], parting: Parting) -> None:
        self._parting = parting
        self._step = parting.step
        self._baselines_values = _values_of(baseline, [hunk.baseline for hunk in hunks])
        self._runs_values = _values_of(run, [hunk.run for hunk in hunks])

    def has_run(self, hunk: Hunk) -> bool:
        return bool(hunk.baseline.ran_by(self._step) or hunk.run.ran_by(self._step))

    def suspicion(self, hunk: Hunk) -> _Suspicion:
        ours = self._last_values(hunk.baseline.lines)
        theirs = self._last_values(hunk.run.lines)
        lost = _unknown(ours, self._runs_values)
        new = _unknown(theirs, self._baselines_values)
        if any(each.size for each in lost) and any(each.size for each in new):
            return _Suspicion.NEW_NUMBERS
        if hunk.run.line_at(self._parting.run.place.line) or hunk.baseline.line_at(self._parting.baseline.place.line):
            return _Suspicion.AT_THE_LINE
        if lost and new:
            return _Suspicion.NEW_OPTIONS
        if hunk.is_configuration:
            return _Suspicion.CONFIGURATION
        if (ours or theirs) and not lost and not new:
            return _Suspicion.SAME_VALUES
        return _Suspicion.RAN

    def rank(self, hunk: Hunk) -> tuple[_Suspicion, float]:
        """Return a key by which likelier edits sort first: the earliest of those with new values, else the nearest."""
        suspicion = self.suspicion(hunk)
        if suspicion <= _Suspicion.NEW_OPTIONS:
            times = (each.time for line in hunk.run.lines for each in line.executions)
            return suspicion, min(times, default=math.inf)
        numbers = hunk.run.numbers_among(self._parting.run.place.lines)
        return suspicion, min((abs(number - hunk.run.gap) for number in numbers), default=math.inf)

    def edit_of(self, hunk: Hunk) -> Edit:
        return Edit(
            line=self._line_of(hunk.run, self._parting.run, self._baselines_values),
            baseline_line=self._line_of(hunk.baseline, self._parting.baseline, self._runs_values),
            is_added=not hunk.baseline.lines,
            is_removed=not hunk.run.lines,
        )

    def _line_of(self, half: Half, side: Side, others: Matcher) -> str:
        ran = half.ran_by(self._step)
        with_news = [line for line in ran if _unknown(self._last_values([line]), others)]
        line = half.line_at(side.place.line) or next(iter(with_news + ran), None)
        path = half.path.removeprefix(os.getcwd() + os.sep)
        return f"{path}:{line.first if line else half.gap}"

    def _last_values(self, lines: list[Line]) -> list[Fingerprint]:
        """Return what the last of the lines that made values made, until the runs parted."""
        for line in reversed(lines):
            values = [value for each in line.executions for value in each.values if self._matters(each, value)]
            made = [value.fingerprint for value in values if value.fingerprint]
            if made:
                return made
        return []

    def _matters(self, execution: Execution, value: Value) -> bool:
        """Whether the value may be the cause. What the model computed in a step that ended alike has done no harm."""
        return execution.step == self._step or (execution.step < self._step and not value.is_from_weights)


def _unknown(values: list[Fingerprint], others: Matcher) -> list[Fingerprint]:
    return [each for each in values if not others.has(each, _ROUNDING)]


def _values_of(trace: Trace, edited: list[Half]) -> Matcher:
    """Return a matcher of every array that the run made. A plain value counts only if an edited line made it."""
    at_edits = {id(each) for half in edited for line in half.lines for each in line.executions}
    found = [
        [value.fingerprint]
        for _, execution in trace.executions
        for value in execution.values
        if value.fingerprint and (value.fingerprint.size > 1 or id(execution) in at_edits)
    ]
    return Matcher(found, [0.0] * len(found))
