"""Hides passwords, tokens and keys in users' text before it is printed, stored or sent.

Output is hidden as it leaves: text for people in `text.printable`, and JSON in `storage.dumps`. So a new command or
display calls nothing here. The records that plugins and notifications are handed hide their text as they are made.
Only code that cuts a text up needs a call of its own, first: a piece of a secret may no longer be recognised.
"""

from __future__ import annotations

import re
from collections.abc import Mapping
from functools import lru_cache
from typing import Any

from mlflow_doctor.core.secrets.finding import ENVIRONMENT, secret_spans
from mlflow_doctor.core.secrets.names import is_secret
from mlflow_doctor.core.signals import reraise_if_from_signal

HIDDEN = "***"

_LONGEST_CACHED = 1000
COLOUR = re.compile(r"(?:\x1b|\\x1b|\\033|\\u001b)\[[0-9;]{0,40}[mK]")
"""A terminal's colour code, or one that `repr` or JSON has spelled out."""


def without_secrets(text: str) -> str:
    """Return `text` with each secret hidden that its form, the name before it or the environment gives away.

    A text that holds a secret also loses its colours, which may stand between a name and its value.
    """
    if len(text) > _LONGEST_CACHED:
        return _hide(text)
    return _hide_cached(text, ENVIRONMENT.secrets())


@lru_cache(maxsize=4096)  # Each check of a live run repeats most of the sentences of the last.
def _hide_cached(text: str, environment: tuple[str, ...]) -> str:
    """Hide the secrets of a short text. `environment` is given only so that the cache notices when it changes."""
    return _hide(text)


def _hide(text: str) -> str:
    plain = COLOUR.sub("", text)
    spans = secret_spans(plain)
    if not spans:
        return text
    parts = []
    done = 0
    for start, end in spans:
        parts += [plain[done:start], HIDDEN]
        done = end
    return "".join([*parts, plain[done:]])


def error_text(error: BaseException) -> str:
    """Return an exception's message without secrets, ready to be cut short."""
    try:
        text = str(error)
    except Exception:
        reraise_if_from_signal()
        return ""
    return without_secrets(text)


def params_without_secrets(params: Mapping[str, Any]) -> dict[str, str]:
    """Return the params as text. Displays part a name from its value, so this cannot wait until they are shown."""
    return {name: data_without_secrets(str(value), name) for name, value in params.items()}


def data_without_secrets(data: Any, name: str = "") -> Any:
    """Return JSON-ready data with the secrets in its strings and keys hidden. `name` is the key that it is under."""
    if isinstance(data, str):
        if is_secret(name, data):
            return HIDDEN
        return without_secrets(data)
    if isinstance(data, Mapping):
        return _mapping_without_secrets(data)
    if not isinstance(data, list | tuple):
        return data
    if all(map(_is_named_text, data)):  # Headers are often given as a list of pairs.
        return [[data_without_secrets(key, name), _under_both(text, key, name)] for key, text in data]
    if all(isinstance(item, int | float) for item in data):  # A curve has thousands of points.
        return list(data)
    return [data_without_secrets(item, name) for item in data]


def _is_named_text(item: object) -> bool:
    return isinstance(item, list | tuple) and len(item) == 2 and all(isinstance(each, str) for each in item)


def _under_both(text: str, key: str, outer_name: str) -> str:
    if is_secret(outer_name, text):
        return HIDDEN
    return data_without_secrets(text, key)


def _mapping_without_secrets(data: Mapping[Any, Any]) -> dict[str, Any]:
    hidden: dict[str, Any] = {}
    for key, item in data.items():
        shown = without_secrets(str(key))
        if shown in hidden:  # Two keys differed only in their secrets, and neither entry may be lost.
            shown = f"{shown} ({len(hidden) + 1})"
        hidden[shown] = data_without_secrets(item, str(key))
    return hidden
