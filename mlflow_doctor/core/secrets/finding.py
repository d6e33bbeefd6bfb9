"""Finds the places in a text that hold secrets: by their own form, the name before them, or the environment."""

from __future__ import annotations

import os
import re
import string
from collections.abc import Iterator, Mapping
from typing import Any

from mlflow_doctor.core.secrets.names import TEXT_TOKEN, is_secret, words_in

Span = tuple[int, int]

_URL_PARAMETERS = frozenset({"key", "sig", "signature", "code", "pass", "sas", "jwt"})
"""Last words that name a secret in the query of a URL, and ordinary things elsewhere."""

# A name and what parts it from its value: `name=`, `'name': `, `--name ` or `'--name', `.
_NAME = re.compile(
    r"""(?<![\w.-])(?:(?P<option>--?[A-Za-z][\w.-]{0,80})(?:['"],[ ]?|[ ]+|=)"""
    r"""|(?P<name>[\w.-]{1,80})(?:\\?['"])?(?:[ ]?=[ ]?|:[ ]{0,2}(?!//)|%3[Dd]))"""
)
# The same as two items: `('name', 'value')`, `[['name', 'value']]` or `{'name': 'name', 'value': 'value'}`.
_PAIR = re.compile(
    r"""(?:\(|(?:\[|\],)\s{0,20}\[|(?:name|key)\\?['"]:)\s{0,20}b?\\?['"](?P<name>[\w.-]{1,80})\\?['"],\s{0,20}"""
    r"""(?:\\?['"]value\\?['"]: ?)?(?=b?\\?['"])"""
)
_QUOTED = re.compile(r"""b?(\\?['"])(?P<value>(?:(?!\1)(?:\\.|.))*)""")
_BRACKETED = re.compile(r"""(?P<value>[(\[{]{1,2}(?=b?\\?['"])[^)\]}\n]*[)\]}]?)""")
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
        r"(?m)(^[ \t]{0,40})(?=[\w+/]*[a-z])(?=(?:[a-z\d+/]*[A-Z]){10})[A-Za-z\d+/]{64,76}\r?$",  # A line of a key.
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
_PLAIN_WORD = re.compile(r"[A-Za-z][a-z]{0,14}")

_KEY_END = re.compile(r"-----END [A-Z ]{0,30}PRIVATE KEY-----")
_LINE = re.compile(r"(?:(?!\\[rn])[^\r\n])+")
"""A line ends at a line break, or at one that `repr` has spelled out."""
_BASE64 = string.ascii_letters + string.digits + "+/="
_LONGEST_KEY = 16_384
_SHORTEST_UNMISTAKABLE = 16
"""So many characters at the end of a line are part of the key, whatever stands before them."""


def secret_spans(text: str) -> list[Span]:
    """Return where the secrets are, in order and without overlaps."""
    found = [
        *_by_form(text),
        *_in_urls(text),
        *_by_name(text),
        *_in_pairs(text),
        *_cut_keys(text),
        *_from_environment(text),
    ]
    merged: list[Span] = []
    for start, end in sorted(found):
        if merged and start <= merged[-1][1]:
            earlier_start, earlier_end = merged.pop()
            merged.append((earlier_start, max(earlier_end, end)))
        elif start < end:
            merged.append((start, end))
    return merged


def _by_form(text: str) -> Iterator[Span]:
    for pattern in _SELF_EVIDENT:
        for found in pattern.finditer(text):
            yield found.end(1), found.end()


def _in_urls(text: str) -> Iterator[Span]:
    if "://" not in text:
        return
    for found in _URL_CREDENTIALS.finditer(text):
        scheme = found["scheme"]
        password = found["password"]
        user_and_password = found.start("user"), found.end() - len("@")
        if "http" in scheme.lower():  # Git hosts take a token in place of the user's name.
            if not (password and _PORT_AND_PATH.match(password)):
                yield user_and_password
        elif password:
            yield found.start("password") + len(":"), found.end("password")
        elif not scheme.startswith(_SCHEMES_WITH_PUBLIC_USER):
            yield user_and_password


def _by_name(text: str) -> Iterator[Span]:
    done = 0
    for found in _NAME.finditer(text):
        name = found["name"] or found["option"]
        words = words_in(name)
        if found.start() < done or not words:
            continue
        if found["option"] and text.startswith("--", found.end()):  # The next option follows, and no value.
            continue
        is_in_query = text[found.start() - 1 : found.start()] in ("?", "&", ";")
        if (is_in_query and words[-1] in _URL_PARAMETERS) or _names_a_secret(name, text, found.end()):
            start, done = _value_span(text, found.end(), whole_line=words[-1] == "cookie")
            yield start, done


def _in_pairs(text: str) -> Iterator[Span]:
    done = 0
    for found in _PAIR.finditer(text):
        if found.start() >= done and _names_a_secret(found["name"], text, found.end()):
            start, done = _value_span(text, found.end())
            yield start, done


def _names_a_secret(name: str, text: str, value_position: int) -> bool:
    head = text[value_position : value_position + _VALUE_HEAD]
    start, end = _value_span(head, 0)
    return is_secret(name, head[start:end])


def _value_span(text: str, position: int, whole_line: bool = False) -> Span:
    enclosed = _QUOTED.match(text, position) or _BRACKETED.match(text, position)
    if enclosed:
        return enclosed.span("value")
    pattern = _UNQUOTED
    if whole_line:
        pattern = _REST_OF_LINE
    found = pattern.match(text, position)
    assert found is not None
    value = found["value"]
    if not TEXT_TOKEN.fullmatch(value):
        value = value.rstrip(".,;)]}'\"`")  # Closing punctuation belongs to the sentence around the value.
    return found.start("value"), found.start("value") + len(value)


def _cut_keys(text: str) -> Iterator[Span]:
    """Find the lines above the end of a private key. In the tail of a log, its first line may be gone."""
    done = 0
    for key_end in _KEY_END.finditer(text):
        *above, own_line = _LINE.finditer(text, max(done, key_end.start() - _LONGEST_KEY), key_end.end())
        label_words = len(text[own_line.start() : key_end.start()].split())
        start = key_end.start()
        for line in reversed(above):
            # Each line may have the label that the last one has, such as a time or a rank.
            content = line[0].rstrip()
            label = content.rstrip(_BASE64)
            length = len(content) - len(label)
            is_labelled_alike = label[-1:].isspace() and len(label.split()) <= label_words
            if not length or (label and not is_labelled_alike and length < _SHORTEST_UNMISTAKABLE):
                break
            start = line.start() + len(label)
        yield start, key_end.start()
        done = key_end.end()


def _from_environment(text: str) -> Iterator[Span]:
    for value in ENVIRONMENT.secrets():
        if value not in text:
            continue
        pattern = re.escape(value)
        if _PLAIN_WORD.fullmatch(value):
            # A password such as `postgres` is hidden in a sentence. A name that has the same word must stay whole.
            if " " not in text:
                continue
            pattern = rf"(?<![\w-]){pattern}(?![\w-])"
        for found in re.finditer(pattern, text):
            yield found.span()


class _Environment:
    """The values of the environment variables that are named like secrets."""

    def __init__(self) -> None:
        self._known: tuple[Mapping[Any, Any], tuple[str, ...]] = {}, ()

    def secrets(self) -> tuple[str, ...]:
        """Return them as they are now, since a script may set one at any time."""
        # This is asked for each piece of text. Comparing the undecoded table takes a microsecond, and reading it 100.
        table = getattr(os.environ, "_data", os.environ)
        seen, values = self._known
        if table != seen:
            seen = dict(table)
            variables = [(os.fsdecode(name), os.fsdecode(value).strip()) for name, value in seen.items()]
            values = tuple(value for name, value in variables if _is_secret_variable(name, value))
            self._known = seen, values
        return values


def _is_secret_variable(name: str, value: str) -> bool:
    if name == "PWD" or len(value) < _SHORTEST_VARIABLE or not is_secret(name, value):
        return False
    is_path = os.path.isabs(value) and os.path.exists(value)  # As in GOOGLE_APPLICATION_CREDENTIALS.
    return not is_path


ENVIRONMENT = _Environment()
