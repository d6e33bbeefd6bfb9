"""Hides the secrets in Python source."""

from __future__ import annotations

import contextlib
import io
import re
import tokenize
from collections.abc import Iterator

from mlflow_doctor.core.secrets import COLOUR, HIDDEN
from mlflow_doctor.core.secrets.finding import secret_spans


def code_without_secrets(code: str) -> str:
    """Return the code with the secrets in its strings and comments hidden. `key = self.key(x)` is no secret."""
    without_colours = COLOUR.sub("", code)  # They may stand between a name and its value.
    if secret_spans(without_colours):
        code = without_colours
    texts = list(_strings_and_comments(code))
    for start, end in reversed(secret_spans(code)):
        if any(first <= start < last for first, last in texts):
            code = code[:start] + HIDDEN + "\n" * code.count("\n", start, end) + code[end:]
    return code


def _strings_and_comments(code: str) -> Iterator[tuple[int, int]]:
    starts = [0, *(found.end() for found in re.finditer("\n", code))]
    with contextlib.suppress(tokenize.TokenError, SyntaxError):  # The head of a statement may end in mid-air.
        for token in tokenize.generate_tokens(io.StringIO(code).readline):
            if tokenize.tok_name[token.type] in ("STRING", "COMMENT", "FSTRING_MIDDLE"):
                yield starts[token.start[0] - 1] + token.start[1], starts[token.end[0] - 1] + token.end[1]
