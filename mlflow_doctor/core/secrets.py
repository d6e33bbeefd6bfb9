"""Hides passwords, tokens and keys in users' text before it is printed, stored or sent.

Call these before cutting a text short: a secret that has lost its end may no longer be recognised.
"""

from __future__ import annotations

import os
import re
from collections.abc import Mapping
from functools import lru_cache
from typing import Any

from mlflow_doctor.core.signals import reraise_if_from_signal

HIDDEN = "***"

_SECRET_WORD = re.compile(
    r"\w*(password|passwd|passphrase|secret|credential|(api|access|secret|auth|hf)(key|token))s?"
    r"|pwd|authorization|cookies?|webhook"
)
# With one of these as its last word, a name such as `password_file` describes a secret and does not hold one.
_DESCRIBING_WORDS = frozenset(
    {"file", "path", "dir", "name", "type", "length", "len", "size", "env", "var", "prob", "ratio", "rate", "weight"}
)
# These words stand before "token" in the settings of tokenizers and of text generation.
_TEXT_TOKEN_KINDS = frozenset(
    {
        "bos", "eos", "eot", "pad", "padding", "unk", "unknown", "sep", "cls", "mask", "start", "end", "stop", "blank",
        "special", "image", "video", "audio", "class", "prefix", "suffix", "delimiter", "placeholder", "initializer",
        "per", "first", "last", "next", "new", "unexpected",
    }
)  # fmt: skip
# "key" and "pass" name a secret only after one of these words: `api_key` does, and `label_key` does not.
_KEY_KINDS = frozenset(
    {
        "api", "access", "private", "account", "subscription", "license", "encryption", "signing", "auth", "ssh", "app",
        "master", "client", "service", "storage", "session", "db", "user", "admin", "smtp", "proxy", "wandb", "openai",
    }
)  # fmt: skip
_URL_PARAMETERS = frozenset({"key", "sig", "signature", "code", "pass", "sas", "jwt"})
"""Last words that name a secret in the query of a URL, and ordinary things elsewhere."""

_NO_VALUE = re.compile(r"(?i)|none|null|true|false|\*+")
_VERSION = re.compile(r"=?\d{1,4}(\.\d{1,8}){1,3}(\.?(a|b|rc|dev|post)\d{1,8})?")
"""A package such as `google-auth` is named like a secret, and its version is not one."""
_TEXT_TOKEN = re.compile(r"-?\d{1,7}(\.\d+)?|<[^<>]{1,40}>|\[[A-Z]{1,20}\]")
_LOOKS_GENERATED = re.compile(r"(?=.*\d)(?=.*[A-Za-z])[A-Za-z0-9+=-]{20,}")

# A name and what parts it from its value: `name=`, `'name': `, `--name ` or `'--name', `.
_NAME = re.compile(
    r"""(?<![\w.-])(?:(?P<option>--?[A-Za-z][\w.-]{0,80})(?:['"],[ ]?|[ ]+|=)"""
    r"""|(?P<name>[\w.-]{1,80})(?:\\?['"])?(?:[ ]?=[ ]?|:[ ]{0,2}(?!//)|%3[Dd]))"""
)
_QUOTED = re.compile(r"""b?(\\?['"])(?P<value>(?:(?!\1)(?:\\.|.))*)""")
# An unquoted value ends at a space, or where the next pair of a query or a connection string begins.
_UNQUOTED = re.compile(r"(?i:(?:bearer|basic|token) +)?(?P<value>(?:(?![&;,][\w.-]{1,80}=)\S)*)")
_REST_OF_LINE = re.compile(r"(?P<value>[^\n'\"]*)")

_URL_CREDENTIALS = re.compile(r"(?<![\w+])(?P<scheme>[\w+]{1,40})://(?P<user>[^\s/:@]*)(?P<password>:(?:(?!://)\S)*)?@")
_PORT_AND_PATH = re.compile(r":\d{1,5}/")
_SCHEMES_WITH_PUBLIC_USER = ("abfs", "wasb", "ssh", "sftp", "git+ssh")

# Each pattern keeps its first group, and hides the rest of the match.
_SELF_EVIDENT = [
    re.compile(pattern)
    for pattern in (
        r"(?s)(-----BEGIN [A-Z ]{0,30}PRIVATE KEY-----).*?(?:(?=-----END)|\Z)",
        r"(\b[Bb]earer +)(?!tokens?\b)[\w.~+/=-]{4,}",
        r"((?:\s|')(?:-u|--user)(?: +|', ')[^\s:']{1,80}:)[^\s']+",
        r"(\b(?:wandb|docker|hf|huggingface-cli) login (?:\S+ ){0,4}?)(?=\S*\d)[\w-]{20,}",
        r"(hooks\.slack\.com/\w+/|discord(?:app)?\.com/api/webhooks/|webhook\.office\.com/|telegram\.org/bot)[\w/:@-]+",
        r"(\b(?:hf|gh[pousr]|npm)_)[A-Za-z0-9]{20,}",
        r"(\b(?:github_pat_|glpat-|sk-|xox[abeprs]-|wandb_v1_|pypi-|AIza|ya29\.))(?=[\w-]{0,200}\d)[\w-]{20,}",
        r"(\b(?:AKIA|ASIA))[A-Z0-9]{16}\b",
        r"(\bdapi)[0-9a-f]{32}",
        r"((?<![\w-])eyJ)[\w-]{8,}\.[\w-]{8,}\.[\w-]*",
    )
]
_VALUE_HEAD = 48
"""So many characters of a value decide whether it is a secret, which keeps the time linear in any text."""
_SHORTEST_VARIABLE = 8
"""A shorter value of an environment variable could be an ordinary word of the text."""


@lru_cache(maxsize=1024)  # Each check of a live run repeats most of the sentences of the last.
def without_secrets(text: str) -> str:
    """`text` with each secret hidden that its own form, or the name before it, gives away."""
    if "://" in text:
        text = _URL_CREDENTIALS.sub(_hide_credentials, text)
    for pattern in _SELF_EVIDENT:
        text = pattern.sub(rf"\1{HIDDEN}", text)
    return _hide_named_values(text) if "=" in text or ":" in text or "-" in text else text


def error_text(error: BaseException) -> str:
    """An exception's message without secrets, including the values of environment variables named like one."""
    try:
        text = str(error)
    except Exception:
        reraise_if_from_signal()
        return ""
    for name, value in dict(os.environ).items():
        if len(value) >= _SHORTEST_VARIABLE and value in text and name != "PWD" and is_secret(name, value):
            text = text.replace(value, HIDDEN)
    return without_secrets(text)


def params_without_secrets(params: Mapping[str, Any]) -> dict[str, str]:
    return {name: data_without_secrets(str(value), name) for name, value in params.items()}


def data_without_secrets(data: Any, name: str = "") -> Any:
    """JSON-ready data with the secrets in its strings hidden. `name` is the key that it is stored under."""
    if isinstance(data, str):
        return HIDDEN if is_secret(name, data) else without_secrets(data)
    if isinstance(data, Mapping):
        return {key: data_without_secrets(item, str(key)) for key, item in data.items()}
    if isinstance(data, list | tuple):
        return [item if isinstance(item, int | float) else data_without_secrets(item, name) for item in data]
    return data


def is_secret(name: str, value: str) -> bool:
    """Whether a value with this name is a secret: `hub_token` is one, and `max_tokens` and `eos_token` are not."""
    words = _words(name)
    if not words or words[-1] in _DESCRIBING_WORDS or _NO_VALUE.fullmatch(value) or _VERSION.fullmatch(value):
        return False
    if any(map(_SECRET_WORD.fullmatch, words)):
        return True
    last, before = words[-1], words[-2] if len(words) > 1 else ""
    if last == "token":
        return before not in _TEXT_TOKEN_KINDS and not _TEXT_TOKEN.fullmatch(value)
    if last in ("key", "pass"):
        return before in _KEY_KINDS or _LOOKS_GENERATED.fullmatch(value) is not None
    return last in ("auth", "pat")


@lru_cache(maxsize=1024)
def _words(name: str) -> tuple[str, ...]:
    return tuple(word.lower() for word in re.findall(r"[A-Z]+(?![a-z])|[A-Z]?[a-z]+", name))


def _hide_credentials(found: re.Match[str]) -> str:
    scheme, user, password = found["scheme"], found["user"], found["password"]
    if "http" in scheme.lower():  # Git hosts take a token in place of the user's name.
        return found[0] if password and _PORT_AND_PATH.match(password) else f"{scheme}://{HIDDEN}@"
    if password:
        return f"{scheme}://{user}:{HIDDEN}@"
    return found[0] if scheme.startswith(_SCHEMES_WITH_PUBLIC_USER) else f"{scheme}://{HIDDEN}@"


def _hide_named_values(text: str) -> str:
    parts, done = [], 0
    for found in _NAME.finditer(text):
        name = found["name"] or found["option"]
        if found.start() < done or not (words := _words(name)):
            continue
        in_query = text[found.start() - 1 : found.start()] in ("?", "&", ";") and words[-1] in _URL_PARAMETERS
        head = text[found.end() : found.end() + _VALUE_HEAD]
        is_next_option = bool(found["option"]) and head.startswith("--")
        if not is_next_option and (in_query or is_secret(name, head[slice(*_value_span(head, 0))])):
            start, end = _value_span(text, found.end(), whole_line=words[-1] == "cookie")
            parts += [text[done:start], HIDDEN * (start < end)]
            done = end
    return "".join([*parts, text[done:]])


def _value_span(text: str, position: int, whole_line: bool = False) -> tuple[int, int]:
    if quoted := _QUOTED.match(text, position):
        return quoted.span("value")
    found = (_REST_OF_LINE if whole_line else _UNQUOTED).match(text, position)
    assert found is not None
    value = found["value"]
    # Closing punctuation belongs to the sentence around the value.
    kept = value if _TEXT_TOKEN.fullmatch(value) else value.rstrip(".,;)]}'\"`")
    return found.start("value"), found.start("value") + len(kept)
