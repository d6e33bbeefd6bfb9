"""Decides what a listing may show: the user's code and settings, but no secret and no value of their data."""

from __future__ import annotations

import ast
import math
import re
from collections.abc import Iterable
from typing import TypeGuard

from mlflow_doctor.core.secrets import HIDDEN, data_without_secrets
from mlflow_doctor.core.secrets.code import code_without_secrets
from mlflow_doctor.dry_run.trace.records import Settings
from mlflow_doctor.dry_run.trace.statements import Statement

_NUMBER = re.compile(r"(?<![\w.])\d[\d_]*\.?\d*(?:e[-+]?\d+)?", re.IGNORECASE)
_MOST_CONSTANTS = 40
_LONGEST_STRING = 600
"""A longer string, or a literal with more constants, is data that was pasted into the code."""
_SHORTEST_SECRET = 6


class Known:
    """What the user has written themselves: in their command, their configuration and their code."""

    def __init__(self, texts: Iterable[str], sizes: Iterable[int], settings: Iterable[Settings]) -> None:
        self._text = "\n".join(texts)
        self._numbers = {float(each.replace("_", "")) for each in _NUMBER.findall(self._text)} | set(map(float, sizes))
        self._secrets: set[str] = set()
        for each in settings:
            for name, value in each.values.items():
                if isinstance(value, str) and _is_secret(name, value):
                    self._secrets.add(value)
                if isinstance(value, int | float) and name not in each.may_be_data:
                    self._numbers.add(abs(float(value)))

    def has_text(self, text: str) -> bool:
        return text in self._text

    def has_number(self, number: float) -> bool:
        """Whether it is written somewhere, or is the size of some array. Any other may be a value of a row."""
        return abs(number) in self._numbers

    def without_secret_settings(self, text: str) -> str:
        for secret in self._secrets:
            text = text.replace(secret, HIDDEN)
        return text


def _is_secret(name: str, value: str) -> bool:
    return len(value) >= _SHORTEST_SECRET and data_without_secrets(value, name) != value


def shown_lines(statement: Statement, lines: list[str], known: Known) -> list[str]:
    """Return the statement's lines without secrets. One that holds pasted data is cut to its first words."""
    own = lines[statement.first - 1 : statement.last]
    pasted = next(filter(_is_pasted_data, statement.parts()), None)
    if pasted is not None:
        own = own[: pasted.lineno - statement.first + 1]
        own[-1] = own[-1].encode()[: pasted.col_offset].decode(errors="ignore") + "...  # The data is left out."
    return known.without_secret_settings(code_without_secrets("\n".join(own))).split("\n")


def _is_pasted_data(node: ast.AST) -> TypeGuard[ast.expr]:
    if isinstance(node, ast.Constant):
        return isinstance(node.value, str | bytes) and len(node.value) > _LONGEST_STRING
    if not isinstance(node, ast.List | ast.Tuple | ast.Set | ast.Dict):
        return False
    parts = list(ast.walk(node))
    is_literal = not any(isinstance(each, ast.Name | ast.Call) for each in parts)
    return is_literal and sum(isinstance(each, ast.Constant) for each in parts) > _MOST_CONSTANTS


def rounded_outwards(low: float, high: float, digits: int) -> tuple[float, float]:
    """Return a range that holds the given one, and whose ends are therefore no values of the data."""
    return -_rounded_up(-low, digits), _rounded_up(high, digits)


def _rounded_up(value: float, digits: int) -> float:
    if not value or not math.isfinite(value):
        return value
    unit = 10.0 ** (math.floor(math.log10(abs(value))) - digits + 1)
    return math.ceil(round(value / unit, 6)) * unit
