"""A rule's manual, from its docstring and the docstrings of its settings.

A docstring may end with examples: a paragraph `Bad:` and then a block of code indented by four spaces, and a
paragraph `Mended:` likewise. The code is Python, or a shell session whose commands begin with `$ `.
"""

from __future__ import annotations

import ast
import inspect
import re
import textwrap
from collections.abc import Iterator, Sequence
from dataclasses import fields
from itertools import pairwise

from mlflow_doctor.core.detector import Detector
from mlflow_doctor.core.run import Input

_EXAMPLE = re.compile(r"^(Bad|Mended):\n((?:\n+    .*)+)", re.MULTILINE)


def _docstring(detector: Detector) -> str:
    text = type(detector).__doc__ or ""
    is_made_up_by_dataclass = text.startswith(f"{type(detector).__name__}(")
    if is_made_up_by_dataclass:
        return ""
    return inspect.cleandoc(text)


def summary(detector: Detector) -> str:
    """Return the first paragraph of the manual, on one line."""
    first_paragraph = _docstring(detector).partition("\n\n")[0]
    return " ".join(first_paragraph.split())


def examples(detector: Detector) -> list[tuple[str, str]]:
    """Return the label and the code of each example."""
    return [_label_and_code(found) for found in _EXAMPLE.finditer(_docstring(detector))]


def _label_and_code(found: re.Match[str]) -> tuple[str, str]:
    return found[1], textwrap.dedent(found[2]).strip("\n")


def markdown_page(detector: Detector) -> str:
    """Return the manual with each example in a fenced block."""
    return _EXAMPLE.sub(_fenced, page(detector))


def _fenced(example: re.Match[str]) -> str:
    label, code = _label_and_code(example)
    language = "console" if code.startswith("$ ") else "py"
    return f"{label}:\n\n```{language}\n{code}\n```"


def page(detector: Detector) -> str:
    """Return the manual as plain text."""
    facts = "\n".join([*_input_lines(detector), *_setting_lines(detector)])
    return "\n\n".join(filter(None, (_docstring(detector), facts)))


def _input_lines(detector: Detector) -> Iterator[str]:
    for label, names in (
        ("Needs", _names(detector.needs)),
        ("Or else", _names(detector.or_needs)),
        ("Also uses", _names(detector.uses)),
        ("Explains", detector.explains),
    ):
        if names:
            quoted = ", ".join(f"`{name}`" for name in names)
            yield f"- {label}: {quoted}"


def _setting_lines(detector: Detector) -> Iterator[str]:
    notes = _field_notes(type(detector))
    for field in fields(detector):
        if field.name == "cooldown":  # Every rule has it.
            continue
        value = getattr(detector, field.name)
        note = notes.get(field.name, "")
        yield f"- Setting `{field.name} = {value!r}`: {note}".rstrip(": ")


def _names(inputs: Sequence[Input]) -> list[str]:
    """Return the names of roles and metrics, and the kinds of records."""
    return [getattr(each, "kind", str(each)) for each in inputs]


def _field_notes(rule: type) -> dict[str, str]:
    """Return the string that follows each field. Python drops it, so it is read from the source."""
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
