"""What differs between two runs, with the likeliest cause of the gap first."""

from __future__ import annotations

import math
from collections.abc import Container, Iterator
from dataclasses import replace
from enum import IntEnum, auto
from typing import NamedTuple

from mlflow_doctor.analysis.compare.params import ParamKind, as_number, is_equal, kind_of_param
from mlflow_doctor.analysis.compare.profile import MEASURED_HYPERPARAMETERS, SCRIPT
from mlflow_doctor.core.comparison import Difference
from mlflow_doctor.core.evidence.references import Key, RunProfile
from mlflow_doctor.core.text import number


class Rank(IntEnum):
    """The likeliest first. What was set comes before what was seen, and that before what might matter."""

    SPEED_SETTING = auto()
    HYPERPARAMETER = auto()
    MEASURED_HYPERPARAMETER = auto()
    DIRECT_DIAGNOSIS = auto()
    DATA = auto()
    LOOP = auto()
    OTHER_NUMBER = auto()
    SOURCE_FILE = auto()
    COMMIT = auto()
    MAIN_PACKAGE = auto()
    TIME = auto()
    OTHER_TEXT = auto()
    HARDWARE = auto()
    CURVE_DIAGNOSIS = auto()
    OTHER_PACKAGE = auto()
    UNLIKELY = auto()
    HARMLESS = auto()


class _Ranked(NamedTuple):
    rank: Rank
    size: float
    """Of the change. It orders the differences of one rank."""
    difference: Difference


class Differences(NamedTuple):
    """All that differs between two runs."""

    causes: list[Difference]
    """What could explain a gap, the likeliest first."""
    harmless: list[Difference]


_PARAM_RANKS: dict[ParamKind, Rank] = {
    "learning": Rank.HYPERPARAMETER,
    "input": Rank.DATA,
    "number": Rank.OTHER_NUMBER,
    "version": Rank.COMMIT,
    "text": Rank.OTHER_TEXT,
    "speed": Rank.UNLIKELY,
    "bookkeeping": Rank.HARMLESS,
    "seed": Rank.UNLIKELY,
}
_PARAM_RANKS_FOR_SPEED: dict[ParamKind, Rank] = {
    **_PARAM_RANKS,
    "speed": Rank.SPEED_SETTING,
    "bookkeeping": Rank.OTHER_TEXT,
}
_SET_BY_USER = ("param", "option")
"""An option is an argument of the script that it did not log as a param."""
_BEARING_ON_LEARNING = ("learning", "input", "number", "text")
MAIN_PACKAGES = frozenset(
    {
        *("Python", "numpy", "pandas", "scikit-learn", "xgboost", "lightgbm"),
        *("torch", "torchvision", "tensorflow", "jax", "keras", "lightning", "pytorch-lightning"),
        *("transformers", "trl", "peft", "accelerate", "tokenizers", "datasets"),
        *("deepspeed", "bitsandbytes", "flash-attn"),
    }
)
_MEASURED = ("learning rate", "highest learning rate", "batch size", "optimizer", "scheduler", "number of parameters")
_ABOUT_OTHER_RUNS = ("worse-than-reference", "invariant-violated")
_LARGE_RATIO = 2
"""Two measurements of one thing, such as a time, differ if one is this many times the other."""
_NOT_SET = "not set"
_LONGEST_VALUE = 120


def differences(run: RunProfile, baseline: RunProfile, about_speed: bool, direct_rules: Container[str]) -> Differences:
    """Return all that differs. With `about_speed`, the runs differ in speed alone, which has other causes."""
    found = [
        *_settings(run, baseline, about_speed),
        *_amounts(run, baseline, about_speed),
        *_diagnoses(run, baseline, direct_rules),
    ]
    found.sort(key=lambda each: (each.rank, -each.size, each.difference.name))
    harmless = [_as_shown(each.difference, run, baseline) for each in found if each.rank is Rank.HARMLESS]
    suspects = [each.difference for each in found if each.rank is not Rank.HARMLESS]
    told = {_values(each) for each in suspects if each.kind in _SET_BY_USER}
    causes = []
    for each in suspects:
        if each.kind == "loop" and each.name in (*_MEASURED, "epochs"):
            if _values(each) in told:  # A param already says so.
                continue
            told.add(_values(each))
        causes.append(_as_shown(each, run, baseline))
    return Differences(causes, harmless)


def _as_shown(change: Difference, run: RunProfile, baseline: RunProfile) -> Difference:
    def shown(value: str, profile: RunProfile) -> str:
        if change.kind == "file" and change.name in profile.uncommitted:
            return f"{value}, uncommitted"
        return value[:_LONGEST_VALUE]

    return replace(change, value=shown(change.value, run), baseline=shown(change.baseline, baseline))


def changed_settings(run: RunProfile, baseline: RunProfile) -> list[Difference]:
    """Return what both runs recorded and was set otherwise, but for the params that differ between any two runs."""
    changed = []
    for kind, name in sorted(run.settings.keys() & baseline.settings.keys()):
        change = Difference(kind, name, run.settings[kind, name], baseline.settings[kind, name])
        if _is_a_change(change):
            changed.append(change)
    return changed


def changed_params(run: RunProfile, baseline: RunProfile) -> list[Difference]:
    """Return the changed params that were logged, and then those that the probe saw."""
    changed = changed_settings(run, baseline)
    logged = [each for each in changed if each.kind in _SET_BY_USER]
    measured = [each for each in changed if each.kind == "loop" and each.name in MEASURED_HYPERPARAMETERS]
    return logged + measured


def changed_hyperparameters(run: RunProfile, baseline: RunProfile) -> list[Difference]:
    """Return the changed params that bear on how well a run should learn."""
    return [each for each in changed_params(run, baseline) if _kind_of(each) in _BEARING_ON_LEARNING]


def may_differ_in_speed(run: RunProfile, baseline: RunProfile) -> bool:
    """Return whether any setting differs that could make one run slower."""
    return any(each.rank < Rank.TIME for each in _settings(run, baseline, about_speed=True))


def _kind_of(change: Difference) -> ParamKind | None:
    return kind_of_param(change.name, change.value, change.baseline)


def _is_a_change(change: Difference) -> bool:
    if is_equal(change.value, change.baseline):
        return False
    return change.kind not in _SET_BY_USER or _kind_of(change) is not None


def _values(difference: Difference) -> tuple[str, str]:
    return _in_one_spelling(difference.value), _in_one_spelling(difference.baseline)


def _in_one_spelling(text: str) -> str:
    value = as_number(text)
    if value is None:
        return text.lower()
    return number(value)


def _settings(run: RunProfile, baseline: RunProfile, about_speed: bool) -> Iterator[_Ranked]:
    for change in changed_settings(run, baseline):
        yield _Ranked(_rank(change, about_speed), _size(change), change)
    for key in _set_in_one_run(run, baseline):
        change = Difference(*key, run.settings.get(key, _NOT_SET), baseline.settings.get(key, _NOT_SET))
        if _is_a_change(change):
            yield _Ranked(max(_rank(change, about_speed), Rank.OTHER_NUMBER), _size(change), change)


def _set_in_one_run(run: RunProfile, baseline: RunProfile) -> list[Key]:
    """Return the params and options that only one run has, if both recorded theirs. Nothing else counts so."""
    kinds = []
    if all(any(kind == "param" for kind, _ in each.settings) for each in (run, baseline)):
        kinds.append("param")
    if SCRIPT in run.settings and SCRIPT in baseline.settings:
        kinds.append("option")
    return [(kind, name) for kind, name in run.settings.keys() ^ baseline.settings.keys() if kind in kinds]


def _rank(change: Difference, about_speed: bool) -> Rank:
    match change.kind:
        case "param" | "option" if about_speed:
            return _PARAM_RANKS_FOR_SPEED[_kind_of(change) or "text"]
        case "param" | "option":
            return _PARAM_RANKS[_kind_of(change) or "text"]
        case "package" if change.name in MAIN_PACKAGES:
            return Rank.MAIN_PACKAGE
        case "package":
            return Rank.OTHER_PACKAGE
        case "hardware" if about_speed:
            return Rank.SPEED_SETTING
        case "hardware":
            return Rank.HARDWARE
        case "loop" if change.name in _MEASURED:
            return Rank.MEASURED_HYPERPARAMETER
        case "loop":
            return Rank.LOOP
        case "data":
            return Rank.DATA
        case "script" | "file":
            return Rank.SOURCE_FILE
        case "commit" if change.name == "commit":
            return Rank.COMMIT
    return Rank.UNLIKELY


def _amounts(run: RunProfile, baseline: RunProfile, about_speed: bool) -> Iterator[_Ranked]:
    for kind, name in run.amounts.keys() & baseline.amounts.keys():
        now = run.amounts[kind, name]
        then = baseline.amounts[kind, name]
        if not max(now, then) > _LARGE_RATIO * min(now, then) >= 0:
            continue
        change = Difference(kind, name, number(now), number(then))
        if kind != "time":
            yield _Ranked(Rank.DATA, _size(change), change)
        elif about_speed:
            yield _Ranked(Rank.TIME, _size(change), change)


def _diagnoses(run: RunProfile, baseline: RunProfile, direct_rules: Container[str]) -> Iterator[_Ranked]:
    if run.diagnoses is None or baseline.diagnoses is None:
        return
    ours, theirs = ({found.rule: found for found in reversed(each)} for each in (run.diagnoses, baseline.diagnoses))
    for rule in (ours.keys() ^ theirs.keys()).difference(_ABOUT_OTHER_RUNS):
        if rule in ours:
            found = ours[rule]
            change = Difference("diagnosis", rule, found.problem, "not found")
        else:
            found = theirs[rule]
            change = Difference("diagnosis", rule, "not found", found.problem)
        # A finding on the curves is the gap itself in other words. One in the loop or the data may be its cause.
        if found.explained_by:
            yield _Ranked(Rank.CURVE_DIAGNOSIS, found.severity.rank - 1, change)
        elif rule in direct_rules:
            yield _Ranked(Rank.DIRECT_DIAGNOSIS, found.severity.rank, change)
        else:
            yield _Ranked(Rank.CURVE_DIAGNOSIS, found.severity.rank, change)


def _size(change: Difference) -> float:
    """Return the logarithm of the ratio. Any other change counts as a tenfold one."""
    if change.kind == "file":  # A hash may spell a number.
        return 1.0
    now = as_number(change.value)
    then = as_number(change.baseline)
    if not now or not then:
        return 1.0
    return abs(math.log10(abs(now)) - math.log10(abs(then)))
