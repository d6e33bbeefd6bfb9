"""What the user's code says about things that running it does not show. Nothing is run, and no local is read."""

from __future__ import annotations

import ast
import dis
import inspect
import re
import sys
import textwrap
from dataclasses import dataclass
from functools import lru_cache
from itertools import pairwise
from types import CodeType
from typing import Any

from mlflow_doctor.collect.probe.facts import users_file

_NOT_A_SCHEDULER = re.compile(r"(?i)^(?!.*sched).*(opt|scaler|env)")
_DROPOUTS = frozenset({"dropout", "dropout1d", "dropout2d", "dropout3d", "alpha_dropout"})


def steps_something_else() -> bool:
    """Whether the code that is stepping an optimizer has another `.step`, which may be a scheduler's."""
    running: set[str] = set()
    named: set[str] = set()
    frame = sys._getframe().f_back
    while frame is not None:
        if "step" in frame.f_code.co_names and users_file(frame.f_code.co_filename):
            for name, line in _stepped_names(frame.f_code):
                (running if line == frame.f_lineno else named).add(name)
        frame = frame.f_back
    return any(not _NOT_A_SCHEDULER.match(name) for name in named - running)


@lru_cache(maxsize=32)
def _stepped_names(code: CodeType) -> list[tuple[str, int | None]]:
    """Each `name` in a `name.step()`, with its line."""
    found = []
    for owner, attribute in pairwise(dis.get_instructions(code)):
        is_method = attribute.opname == "LOAD_METHOD" or "NULL" in attribute.argrepr  # as Python 3.12 marks one
        if attribute.argval == "step" and is_method:
            line = next((line for start, end, line in code.co_lines() if start <= attribute.offset < end), None)
            found.append((str(owner.argval), line))
    return [(name, line) for name, line in found if name != "self"]


@dataclass(frozen=True)
class DropoutCall:
    """A call of `F.dropout` in a module's `forward`, where there is no layer to ask."""

    rate_field: str
    """The module's attribute that holds the rate, or nothing if it is a constant above 0."""
    follows_mode: bool
    """Otherwise `training` was left out, and is then always True."""


def dropout_calls(module: Any) -> list[DropoutCall]:
    code = getattr(inspect.getattr_static(type(module), "forward", None), "__code__", None)
    is_worth_parsing = isinstance(code, CodeType) and not _DROPOUTS.isdisjoint(code.co_names)
    return _dropout_calls(code) if is_worth_parsing and users_file(code.co_filename) else []  # type: ignore[union-attr]


@lru_cache(maxsize=128)
def _dropout_calls(code: CodeType) -> list[DropoutCall]:
    try:
        tree = ast.parse(textwrap.dedent(inspect.getsource(code)))
    except (OSError, SyntaxError):  # typed at a prompt
        return []
    is_guarded = any(isinstance(node, ast.If | ast.IfExp) for node in ast.walk(tree))
    found, own = [], f"{code.co_varnames[0]}."
    for call in ast.walk(tree):
        if not (isinstance(call, ast.Call) and _is_functional_dropout(ast.unparse(call.func))):
            continue
        given = dict(zip(("input", "p", "training"), call.args, strict=False))
        given |= {each.arg or "": each.value for each in call.keywords}
        rate = given.get("p", ast.Constant(0.5))
        field = ast.unparse(rate).removeprefix(own) if isinstance(rate, ast.Attribute) else ""
        is_rate_known = field.isidentifier() or (isinstance(rate, ast.Constant) and bool(rate.value))
        follows_mode = "training" in given and ast.unparse(given["training"]) == f"{own}training"
        if is_rate_known and (follows_mode or not (is_guarded or {"training", ""} & given.keys())):
            found.append(DropoutCall(field, follows_mode))
    return found


def _is_functional_dropout(callee: str) -> bool:
    owner, _, name = callee.rpartition(".")
    return name in _DROPOUTS and (owner == "F" or owner.endswith("functional"))
