"""Says, beside a statement, what it made: as in `scores float32[32, 10] -3.1..2.7`."""

from __future__ import annotations

import math
import re
from collections import defaultdict

from mlflow_doctor.dry_run.review.code import Seen
from mlflow_doctor.dry_run.review.privacy import Known, rounded_outwards
from mlflow_doctor.dry_run.trace.records import Value
from mlflow_doctor.dry_run.trace.statements import Statement

_FEWEST_FOR_A_RANGE = 8
"""The range of fewer values says too much about each."""
_FEW_VALUES = 64
"""So few may be one row, and get a coarser range."""
_LARGEST_EXACT_INTEGER = 1000
_KEY = re.compile(r"\['(.*)'\]$", re.DOTALL)
_COLLECTIONS = ("list", "tuple", "dict", "set", "range")
_PLAIN = ("NoneType", "function", "method", "type", "module", "builtin_function_or_method")


def annotation(statement: Statement, seen: Seen, ranks: set[int], known: Known) -> str:
    """Return what the statement made on the first rank that ran it, and how the other ranks differ."""
    by_rank: defaultdict[int, defaultdict[str, list[Value]]] = defaultdict(lambda: defaultdict(list))
    for role, execution in seen:
        made = by_rank[role.rank]
        for value in execution.values:
            made[value.name].append(value)
    first, *others = [by_rank[rank] for rank in sorted(by_rank)]

    notes = []
    for name, values in first.items():
        is_shown = not statement.is_function or values[0].low is not None or values[0].scalar is not None
        if not is_shown:
            continue
        text = _describe(values, known)
        if text:
            between_ranks = _between_ranks(values[0], [each[name][0] for each in others if name in each])
            notes.append(" ".join(filter(None, [_shown_name(name, known), text, between_ranks])))
    if statement.is_function and all(role.is_worker for role, _ in seen):
        notes.append("(in a DataLoader worker)")
    if set(by_rank) != ranks:
        notes.append(f"(only on rank {', '.join(map(str, sorted(by_rank)))})")
    return "; ".join(notes)


def _shown_name(name: str, known: Known) -> str:
    key = _KEY.search(name)
    if key and not known.has_text(key[1]):
        return name[: key.start()] + "[...]"
    return name


def _describe(values: list[Value], known: Known) -> str:
    first = values[0]
    if first.scalar is not None:
        is_constant = all(each.scalar == first.scalar for each in values)
        if is_constant and (isinstance(first.scalar, bool) or known.has_number(first.scalar)):
            return f"= {first.scalar}"
        return first.kind
    if first.shape is None or first.kind == "str":
        return "" if first.kind in _PLAIN else first.kind
    if first.kind in _COLLECTIONS:
        return f"{first.kind} of {first.shape[0]}"

    alike = [each for each in values if each.shape is not None and each.kind == first.kind]
    shapes = dict.fromkeys(f"[{', '.join(map(str, each.shape or ()))}]" for each in alike)
    parts = [first.kind + " or ".join(list(shapes)[:2]), _range(alike)]
    if any(each.has_nan for each in alike):
        parts.append("with NaN")
    return " ".join(filter(None, parts))


def _range(values: list[Value]) -> str:
    lows = [each.low for each in values if each.low is not None]
    highs = [each.high for each in values if each.high is not None]
    count = min(math.prod(each.shape or ()) for each in values)
    is_computed = all(each.is_from_weights for each in values)
    if not lows or (count < _FEWEST_FOR_A_RANGE and not is_computed):
        return ""
    if is_computed and count == 1:
        return f"= {lows[0]:.3g}"

    low = min(lows)
    high = max(highs)
    is_small_integers = "int" in values[0].kind and max(-low, high) < _LARGEST_EXACT_INTEGER
    if not is_small_integers:
        may_be_one_row = count < _FEW_VALUES and not is_computed
        digits = 1 if may_be_one_row else 2
        low, high = rounded_outwards(low, high, digits)
    return f"{low + 0:g}..{high + 0:g}"


def _between_ranks(value: Value, others: list[Value]) -> str:
    if not others or value.fingerprint is None or (value.low is None and value.scalar is None):
        return ""
    if any(each.fingerprint != value.fingerprint for each in others):
        return "(differs by rank)"
    if value.low is None:
        return ""
    return "(same on each rank)"
