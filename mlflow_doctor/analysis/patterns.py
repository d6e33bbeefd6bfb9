"""The values of a param that go with a kind of failure."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterator, Mapping
from dataclasses import dataclass

from mlflow_doctor.analysis.compare.params import as_number
from mlflow_doctor.analysis.significance import FEWEST_RUNS, Split, is_telling
from mlflow_doctor.core.text import counted

_MOST_VALUES = 64
"""A param with more values than this, such as a path or a seed, is kept only if it is a number."""
_MOST_NUMBERS = 6400
_MOST_PATTERNS = 5


@dataclass(frozen=True)
class Failure:
    """One kind of failure."""

    rule: str
    """A rule, or words such as "the status FAILED"."""
    crash: str = ""
    """What a crash was, since running out of memory has nothing to do with a missing file."""

    def __str__(self) -> str:
        if self.crash:
            return f'the crash "{self.crash}"'
        return self.rule


@dataclass(frozen=True)
class Fate:
    """How one run failed, if it did."""

    failures: tuple[Failure, ...] = ()
    """Causes come before their symptoms."""
    was_cut_short: bool = False

    def has(self, failure: Failure | None) -> bool:
        """Return whether the run had this failure. None stands for any."""
        if failure is None:
            return bool(self.failures)
        return failure in self.failures

    def bears_on(self, failure: Failure | None) -> bool:
        """Return whether the run is evidence for or against a failure. One that died of another never got that far."""
        return self.has(failure) or not self.was_cut_short


@dataclass(frozen=True)
class Pattern:
    """Values of a param that go with a failure: 5 of 5 runs with lr of 0.01 or more had divergence; 0 of 12 below."""

    experiment_id: str
    param: str
    condition: str
    otherwise: str
    failure: Failure | None
    """None where only the failures of all kinds together go with the param."""
    split: Split
    left_out: int
    """The runs that another failure cut short."""

    def __str__(self) -> str:
        split = self.split
        text = (
            f"{split.hits} of {split.runs} runs with {self.param} {self.condition} had "
            f"{self.failure or 'a problem'}; {split.other_hits} of {split.other_runs} {self.otherwise}"
        )
        if self.left_out:
            text += f" (not counting {counted(self.left_out, 'run')} that failed otherwise)"
        return text

    def to_dict(self) -> dict[str, object]:
        return {
            "text": str(self),
            "experiment_id": self.experiment_id,
            "param": self.param,
            "condition": self.condition,
            "otherwise": self.otherwise,
            "rule": self.failure and self.failure.rule,
            "failed": self.split.hits,
            "runs": self.split.runs,
            "failed_otherwise": self.split.other_hits,
            "runs_otherwise": self.split.other_runs,
            "runs_left_out": self.left_out,
            "p_value": self.split.p_value,
        }


_FatesByValue = dict[str, Counter[Fate]]


class PatternFinder:
    """Counts the fates of one experiment's runs by the value of each param."""

    def __init__(self, experiment_id: str) -> None:
        self._experiment_id = experiment_id
        self._fates: Counter[Fate] = Counter()
        self._params: dict[str, _FatesByValue] = {}
        self._given_up: set[str] = set()
        """The params that have too many values."""

    def add(self, params: Mapping[str, str], fate: Fate) -> None:
        self._fates[fate] += 1
        for param, value in params.items():
            if param not in self._given_up:
                self._count(param, value, fate)

    def _count(self, param: str, value: str, fate: Fate) -> None:
        most = _MOST_VALUES
        numeric = as_number(value)
        if numeric is not None:
            value = repr(numeric).removesuffix(".0")
            most = _MOST_NUMBERS
        by_value = self._params.setdefault(param, {})
        by_value.setdefault(value, Counter())[fate] += 1
        if len(by_value) > most:
            del self._params[param]
            self._given_up.add(param)

    def patterns(self) -> list[Pattern]:
        """Return the clearest split of each param for each kind of failure, if that would rarely arise by chance."""
        failures = self._failures_to_test()
        tried = [list(self._splits(param, failure)) for param in self._params for failure in failures]
        tried = list(filter(None, tried))
        telling = []
        for patterns in tried:
            if not any(each.split.is_stark for each in patterns):  # This spares nearly all the p-values.
                continue
            clearest = min(patterns, key=lambda each: each.split.p_value)
            if is_telling(clearest.split, Counter(each.split.runs for each in patterns), len(tried)):
                telling.append(clearest)
        kept: list[Pattern] = []
        for pattern in sorted(telling, key=lambda each: (each.failure is None, each.split.p_value)):
            if not any(self._repeats(pattern, earlier) for earlier in kept):
                kept.append(pattern)
        return kept

    def _failures_to_test(self) -> list[Failure | None]:
        """Return the kinds that enough runs had, and None for all together. Kinds with the same runs are one."""
        by_fates: dict[frozenset[Fate], Failure | None] = {}
        for failure in [*(each for fate in self._fates for each in fate.failures), None]:
            fates = self._fates_with(failure)
            if sum(self._fates[fate] for fate in fates) >= FEWEST_RUNS:
                by_fates.setdefault(fates, failure)
        return list(by_fates.values())

    def _fates_with(self, failure: Failure | None) -> frozenset[Fate]:
        return frozenset(fate for fate in self._fates if fate.has(failure))

    def _repeats(self, pattern: Pattern, earlier: Pattern) -> bool:
        """Return whether an earlier pattern has already blamed the same param for the same runs."""
        if pattern.param != earlier.param:
            return False
        ours = self._fates_with(pattern.failure)
        theirs = self._fates_with(earlier.failure)
        return ours <= theirs or theirs <= ours

    def _splits(self, param: str, failure: Failure | None) -> Iterator[Pattern]:
        tallies: dict[str, _Tally] = {}
        left_out = 0
        for value, fates in self._params[param].items():
            runs = sum(count for fate, count in fates.items() if fate.bears_on(failure))
            left_out += fates.total() - runs
            if runs:
                tallies[value] = _Tally(runs, sum(count for fate, count in fates.items() if fate.has(failure)))
        total = sum(tallies.values(), _Tally())
        for group, condition, otherwise in _groups_of_values(tallies):
            split = Split(group.failed, group.runs, total.failed - group.failed, total.runs - group.runs)
            if split.is_large_enough:
                yield Pattern(self._experiment_id, param, condition, otherwise, failure, split, left_out)


def most_telling(patterns: list[Pattern]) -> list[Pattern]:
    """Return the clearest pattern of every kind of failure, and further ones while there is room."""
    ordered = sorted(patterns, key=lambda each: each.split.p_value)
    clearest: dict[tuple[str, Failure | None], Pattern] = {}
    for pattern in ordered:
        clearest.setdefault((pattern.experiment_id, pattern.failure), pattern)
    first = list(clearest.values())
    further = [pattern for pattern in ordered if pattern not in first]
    return first + further[: max(0, _MOST_PATTERNS - len(first))]


@dataclass(frozen=True)
class _Tally:
    runs: int = 0
    failed: int = 0

    def __add__(self, other: _Tally) -> _Tally:
        return _Tally(self.runs + other.runs, self.failed + other.failed)


def _groups_of_values(tallies: Mapping[str, _Tally]) -> Iterator[tuple[_Tally, str, str]]:
    """Yield the runs of each choice, or of each number and all beyond it, with words for them and for the rest."""
    if any(as_number(value) is None for value in tallies):
        for value, tally in tallies.items():
            yield tally, f"= {value}", "with another value"
        return
    so_far = _Tally()
    for value in sorted(tallies, key=float, reverse=True):
        so_far += tallies[value]
        yield so_far, f"of {value} or more", "below"
    so_far = _Tally()
    for value in sorted(tallies, key=float):
        so_far += tallies[value]
        yield so_far, f"of {value} or less", "above"
