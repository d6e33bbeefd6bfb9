"""Tells from a name whether the value under it is a secret."""

from __future__ import annotations

import re
from functools import lru_cache


def _words(text: str) -> frozenset[str]:
    return frozenset(text.split())


_SECRET_WORD = re.compile(
    r"\w*(password|passwd|passphrase|secret|credential|(api|access|secret|auth|hf)(key|token))s?"
    r"|pwd|authorization|cookies?|webhook"
)
# With one of these as its last word, a name such as `password_file` describes a secret and does not hold one.
_DESCRIBING_WORDS = frozenset(
    {"file", "path", "dir", "name", "type", "length", "len", "size", "env", "var", "prob", "ratio", "rate", "weight"}
)
# These words stand before "token" in the settings of tokenizers and of text generation.
_TEXT_TOKEN_KINDS = _words(
    "bos eos eot pad padding unk unknown sep cls mask start end stop blank special image video audio class prefix "
    "suffix delimiter placeholder initializer per first last next new unexpected"
)
# "key" and "pass" name a secret only after one of these words: `api_key` does, and `label_key` does not.
_KEY_KINDS = _words(
    "api access private account subscription license encryption signing auth ssh app master client service storage "
    "session db user admin smtp proxy wandb openai"
)
_HOLDING_WORDS = frozenset({"header", "headers", "value", "string"})
"""As its last word, one of these leaves a name as secret as it is without it: `auth_header` holds what `auth` does."""

_NO_VALUE = re.compile(r"(?i)|none|null|true|false|\*+|-?(nan|inf|\d\.\d+|\d(\.\d+)?e[-+]\d+)")
"""A metric such as `secret_loss` is named like a secret, and its value is not one."""
_VERSION = re.compile(r"=?\d{1,4}(\.\d{1,8}){1,3}(\.?(a|b|rc|dev|post)\d{1,8})?")
"""A package such as `google-auth` is named like a secret, and its version is not one."""
TEXT_TOKEN = re.compile(r"-?\d{1,7}(\.\d+)?|<[^<>]{1,40}>|\[[A-Z]{1,20}\]")
_LOOKS_GENERATED = re.compile(r"(?=.*\d)(?=.*[A-Za-z])[A-Za-z0-9+=-]{20,}")


def is_secret(name: str, value: str) -> bool:
    """Return whether a value with this name is a secret: `hub_token` is, and `max_tokens` and `eos_token` are not."""
    words = words_in(name)
    if len(words) > 1 and words[-1] in _HOLDING_WORDS:
        words = words[:-1]
    if not words or words[-1] in _DESCRIBING_WORDS or _NO_VALUE.fullmatch(value) or _VERSION.fullmatch(value):
        return False
    if any(map(_SECRET_WORD.fullmatch, words)):
        return True
    last = words[-1]
    before = "".join(words[-2:-1])
    if last == "token":
        return before not in _TEXT_TOKEN_KINDS and not TEXT_TOKEN.fullmatch(value)
    if last in ("key", "pass"):
        return before in _KEY_KINDS or _LOOKS_GENERATED.fullmatch(value) is not None
    return last in ("auth", "pat", "bearer", "jwt")


@lru_cache(maxsize=1024)
def words_in(name: str) -> tuple[str, ...]:
    """Return the words of a name in any case style, in lower case."""
    name = name.removeprefix("3B")  # In an escaped connection string, a name follows the %3B of a semicolon.
    return tuple(word.lower() for word in re.findall(r"[A-Z]+(?![a-z])|[A-Z]?[a-z]+", name))
