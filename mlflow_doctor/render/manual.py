"""A rule's manual, from its docstring and the docstrings of its settings.

A docstring may end with examples: a paragraph `Bad:` and then a block of code indented by four spaces, and a
paragraph `Mended:` likewise. The code is Python, or a shell session whose commands begin with `$ `.
"""

from __future__ import annotations

import ast
import inspect
import re
import textwrap
from collections.abc import Sequence
from dataclasses import fields
from itertools import pairwise

from mlflow_doctor.core.detector import Detector
from mlflow_doctor.core.run import Input

_EXAMPLE = re.compile(r"^(Bad|Mended):\n((?:\n+    .*)+)", re.MULTILINE)


def _docstring(detector: Detector) -> str:
    text = type(detector).__doc__ or ""
    made_up_by_dataclass = text.startswith(f"{type(detector).__name__}(")
    return "" if made_up_by_dataclass else inspect.cleandoc(text)


def summary(detector: Detector) -> str:
    return " ".join(_docstring(detector).partition("\n\n")[0].split())


def examples(detector: Detector) -> list[tuple[str, str]]:
    """The label and the code of each example."""
    return [_label_and_code(found) for found in _EXAMPLE.finditer(_docstring(detector))]


def _label_and_code(found: re.Match[str]) -> tuple[str, str]:
    return found[1], textwrap.dedent(found[2]).strip("\n")


def markdown_page(detector: Detector) -> str:
    """The manual with each example in a fenced block."""

    def fenced(found: re.Match[str]) -> str:
        label, code = _label_and_code(found)
        return f"{label}:\n\n```{'console' if code.startswith('$ ') else 'py'}\n{code}\n```"

    return _EXAMPLE.sub(fenced, page(detector))


def page(detector: Detector) -> str:
    """The manual as plain text."""
    inputs = (("Needs", _names(detector.needs)), ("Also uses", _names(detector.uses)), ("Explains", detector.explains))
    facts = [f"- {label}: {', '.join(f'`{name}`' for name in names)}" for label, names in inputs if names]
    notes = _field_notes(type(detector))
    settings = [
        f"- Setting `{field.name} = {getattr(detector, field.name)!r}`: {notes.get(field.name, '')}".rstrip(": ")
        for field in fields(detector)
        if field.name != "cooldown"  # Every rule has it.
    ]
    return "\n\n".join(filter(None, (_docstring(detector), "\n".join(facts + settings))))


def _names(inputs: Sequence[Input]) -> list[str]:
    """Return the names of roles and metrics, and the kinds of records."""
    return [getattr(each, "kind", str(each)) for each in inputs]


def _field_notes(rule: type) -> dict[str, str]:
    """Python drops the string that follows a field, so it is read from the source."""
    notes: dict[str, str] = {}
    for owner in reversed(rule.__mro__):
        try:
            (definition,) = ast.parse(textwrap.dedent(inspect.getsource(owner))).body
        except (OSError, TypeError, SyntaxError):
            continue
        for field, following in pairwise(getattr(definition, "body", ())):
            is_noted = isinstance(following, ast.Expr) and isinstance(following.value, ast.Constant)
            if isinstance(field, ast.AnnAssign) and is_noted:
                notes[ast.unparse(field.target)] = " ".join(str(following.value.value).split())
    return notes
