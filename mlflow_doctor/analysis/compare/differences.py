"""What differs between two runs, with the likeliest cause of the gap first."""

from __future__ import annotations

import math
from collections.abc import Container, Iterator
from enum import IntEnum, auto

from mlflow_doctor.analysis.compare.params import ParamKind, as_number, is_equal, kind_of_param
from mlflow_doctor.analysis.compare.profile import RunProfile
from mlflow_doctor.core.comparison import Difference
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
    COMMIT = auto()
    MAIN_PACKAGE = auto()
    TIME = auto()
    OTHER_TEXT = auto()
    HARDWARE = auto()
    CURVE_DIAGNOSIS = auto()
    OTHER_PACKAGE = auto()
    UNLIKELY = auto()


_PARAM_RANKS: dict[ParamKind, tuple[Rank, Rank]] = {
    "learning": (Rank.HYPERPARAMETER, Rank.HYPERPARAMETER),
    "input": (Rank.DATA, Rank.DATA),
    "number": (Rank.OTHER_NUMBER, Rank.OTHER_NUMBER),
    "version": (Rank.COMMIT, Rank.COMMIT),
    "text": (Rank.OTHER_TEXT, Rank.OTHER_TEXT),
    "speed": (Rank.UNLIKELY, Rank.SPEED_SETTING),
    "bookkeeping": (Rank.UNLIKELY, Rank.OTHER_TEXT),
    "seed": (Rank.UNLIKELY, Rank.UNLIKELY),
}
"""If the results differ, and if only the speed does."""
_MAIN_PACKAGES = frozenset(
    {
        "Python", "torch", "torchvision", "tensorflow", "jax", "keras", "transformers", "trl", "peft", "accelerate",
        "deepspeed", "bitsandbytes", "flash-attn", "lightning", "pytorch-lightning", "tokenizers", "datasets",
        "xgboost", "lightgbm", "scikit-learn", "numpy", "pandas",
    }
)  # fmt: skip
_MEASURED = ("learning rate", "highest learning rate", "batch size", "optimizer", "scheduler", "number of parameters")
_ABOUT_OTHER_RUNS = ("worse-than-reference", "invariant-violated")
_LARGE_RATIO = 2
"""Two measurements of one thing, such as a time, differ if one is this many times the other."""
_NOT_SET = "not set"
_LONGEST_VALUE = 120

Ranked = tuple[Rank, float, Difference]
"""With the size of the change, which orders those of one rank."""


def differences(
    run: RunProfile, baseline: RunProfile, about_speed: bool, direct_rules: Container[str]
) -> list[Difference]:
    """With `about_speed`, the runs differ in speed alone, which has other causes than a worse result has."""
    found = [
        *_settings(run, baseline, about_speed),
        *_amounts(run, baseline, about_speed),
        *_diagnoses(run, baseline, direct_rules),
    ]
    set_values = {_values(each) for _, _, each in found if each.kind == "param"}
    kept = []
    for _, _, each in sorted(found, key=lambda ranked: (ranked[0], -ranked[1], ranked[2].name)):
        if each.kind == "loop" and each.name in (*_MEASURED, "epochs"):
            if _values(each) in set_values:  # A param already says so.
                continue
            set_values.add(_values(each))
        kept.append(Difference(each.kind, each.name, each.value[:_LONGEST_VALUE], each.baseline[:_LONGEST_VALUE]))
    return kept


def may_differ_in_speed(run: RunProfile, baseline: RunProfile) -> bool:
    """Whether any setting differs that could make one run slower."""
    return any(rank < Rank.TIME for rank, _, _ in _settings(run, baseline, about_speed=True))


def _values(difference: Difference) -> tuple[str, ...]:
    texts = difference.value, difference.baseline
    return tuple(text.lower() if (value := as_number(text)) is None else number(value) for text in texts)


def _settings(run: RunProfile, baseline: RunProfile, about_speed: bool) -> Iterator[Ranked]:
    # What only one run recorded is a difference only for params, and only if the other logged params too.
    both_have_params = all(any(kind == "param" for kind, _ in each.settings) for each in (run, baseline))
    for key in run.settings.keys() | baseline.settings.keys():
        kind, name = key
        is_in_both = key in run.settings and key in baseline.settings
        now, then = run.settings.get(key, _NOT_SET), baseline.settings.get(key, _NOT_SET)
        if not (is_in_both or (kind == "param" and both_have_params)) or is_equal(now, then):
            continue
        if kind != "param":
            rank = _rank(kind, name, about_speed)
        elif about := kind_of_param(name, now, then):
            rank = _PARAM_RANKS[about][about_speed]
        else:
            continue
        yield rank if is_in_both else max(rank, Rank.OTHER_NUMBER), _size(now, then), Difference(*key, now, then)


def _rank(kind: str, name: str, about_speed: bool) -> Rank:
    if kind == "package":
        return Rank.MAIN_PACKAGE if name in _MAIN_PACKAGES else Rank.OTHER_PACKAGE
    if kind == "hardware":
        return Rank.SPEED_SETTING if about_speed else Rank.HARDWARE
    if kind == "loop":
        return Rank.MEASURED_HYPERPARAMETER if name in _MEASURED else Rank.LOOP
    return Rank.DATA if kind == "data" else Rank.COMMIT if name == "commit" else Rank.UNLIKELY


def _amounts(run: RunProfile, baseline: RunProfile, about_speed: bool) -> Iterator[Ranked]:
    for key in run.amounts.keys() & baseline.amounts.keys():
        now, then = run.amounts[key], baseline.amounts[key]
        if max(now, then) > _LARGE_RATIO * min(now, then) >= 0 and (about_speed or key[0] != "time"):
            shown = number(now), number(then)
            yield Rank.TIME if key[0] == "time" else Rank.DATA, _size(*shown), Difference(*key, *shown)


def _diagnoses(run: RunProfile, baseline: RunProfile, direct_rules: Container[str]) -> Iterator[Ranked]:
    if run.diagnoses is None or baseline.diagnoses is None:
        return
    ours, theirs = ({found.rule: found for found in reversed(each)} for each in (run.diagnoses, baseline.diagnoses))
    for rule in (ours.keys() ^ theirs.keys()).difference(_ABOUT_OTHER_RUNS):
        found = ours.get(rule) or theirs[rule]
        # A finding on the curves is the gap itself in other words. One in the loop or the data may be its cause.
        is_direct = rule in direct_rules
        rank = Rank.DIRECT_DIAGNOSIS if is_direct and not found.explained_by else Rank.CURVE_DIAGNOSIS
        texts = (found.problem, "not found") if rule in ours else ("not found", found.problem)
        yield rank, found.severity.rank - bool(found.explained_by), Difference("diagnosis", rule, *texts)


def _size(now: str, then: str) -> float:
    """The logarithm of the ratio. Any other change counts as a tenfold one."""
    first, second = as_number(now), as_number(then)
    return abs(math.log10(abs(first)) - math.log10(abs(second))) if first and second else 1.0
