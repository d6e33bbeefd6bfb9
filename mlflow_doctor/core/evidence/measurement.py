"""The base of what a loop observer returns, and its conversion to and from JSON-ready data."""

from __future__ import annotations

import types
import typing
from collections.abc import Callable
from dataclasses import MISSING, dataclass, fields, is_dataclass
from enum import Enum
from functools import cache
from typing import Any, ClassVar, TypeVar

T = TypeVar("T")
_PLAIN = frozenset({str, int, float, bool, types.NoneType})


@dataclass
class Measurement:
    """A record of numbers and names. Subclass it as a dataclass, and give it a `kind`.

    A field is a number, a string, a bool, an enum, another dataclass, or a list, tuple, dict or optional of those.
    Give each field that is added later a default, so that the records of earlier runs still open.
    """

    kind: ClassVar[str]
    """The name under which these records are stored, in kebab case."""


def encode(value: Any) -> Any:
    """A copy as plain data. A field that has its default value is left out."""
    if type(value) in _PLAIN:
        return value
    if isinstance(value, Enum):
        return value.value
    if isinstance(value, list | tuple):
        return [encode(item) for item in value]
    if isinstance(value, dict):
        return {str(key): encode(item) for key, item in value.items()}
    if is_dataclass(value):
        return {
            name: item if type(item) in _PLAIN else encode(item)
            for name, default in _defaults(value.__class__).items()
            if (item := getattr(value, name)) is not default and (default is MISSING or item != default)
        }
    if isinstance(value, str | int | float):
        return value
    if type(value).__module__ == "numpy":
        return value.tolist()
    raise TypeError(f"a measurement cannot hold a {type(value).__name__}")


def decode(kind: type[T], data: Any) -> T:
    """The record that `data` was made from. Fields that the class does not have are passed over."""
    return _decoder(kind)(data)  # type: ignore[arg-type]


@cache
def _defaults(kind: Any) -> dict[str, Any]:
    return {
        each.name: each.default if each.default_factory is MISSING else each.default_factory() for each in fields(kind)
    }


@cache
def _decoder(hint: Any) -> Callable[[Any], Any]:
    origin, arguments = typing.get_origin(hint), typing.get_args(hint)
    if is_dataclass(hint):
        hints, record = typing.get_type_hints(hint), typing.cast(Any, hint)
        parts = {each.name: _decoder(hints[each.name]) for each in fields(hint)}
        return lambda data: record(**{name: parts[name](item) for name, item in data.items() if name in parts})
    if origin in (typing.Union, types.UnionType):
        options = [each for each in arguments if each is not types.NoneType]
        only = _decoder(options[0] if len(options) == 1 else Any)
        return lambda data: None if data is None else only(data)
    if origin is tuple and ... not in arguments:
        return lambda data: tuple(_decoder(each)(item) for each, item in zip(arguments, data, strict=True))
    if origin in (list, tuple):
        return lambda data: origin(map(_decoder(arguments[0]), data))
    if origin is dict:
        key, item = map(_decoder, arguments)
        return lambda data: {key(name): item(each) for name, each in data.items()}
    # `float` also reads the strings that stand for NaN and infinity, and `int` reads a dictionary's keys.
    is_converted = hint in (float, int) or (origin is None and isinstance(hint, type) and issubclass(hint, Enum))
    return hint if is_converted else lambda data: data
