"""The base of every kind of evidence, and its conversion to and from JSON-ready data."""

from __future__ import annotations

import types
import typing
from collections.abc import Callable
from dataclasses import MISSING, dataclass, fields, is_dataclass
from enum import Enum
from functools import cache
from typing import Any, ClassVar, TypeVar

T = TypeVar("T")
_Decoder = Callable[[Any], Any]

CURVES = "curves"
"""What is `Missing` when points of the metrics were left out."""

_PLAIN = frozenset({str, int, float, bool, types.NoneType})
_classes: dict[str, type[Measurement]] = {}


@dataclass
class Measurement:
    """A record of numbers and names. Subclass it as a dataclass, and give it a `kind`.

    A field is a number, a string, a bool, an enum, another dataclass, or a list, tuple, dict or optional of those.
    Give each field that is added later a default, so that the records of earlier runs still open.

    The class attributes are all that the engine knows of a kind, so a new kind is declared nowhere else.
    """

    kind: ClassVar[str]
    """The name under which these records are stored, in kebab case."""
    when_missing: ClassVar[str] = ""
    """The reason that is listed for a rule that must do without it. With one, `needs` may also name it by `kind`."""
    name_in_summary: ClassVar[str] = ""
    """With a name such as "the machine", a healthy run's summary says so if this could not be checked."""
    shows_training: ClassVar[bool] = False
    """Whether a run that has such a record has training to judge, even with no curve."""
    is_on_request: ClassVar[bool] = False
    """Whether only a command of its own gathers it. Other reports then do not list its rules as skipped."""
    is_stored: ClassVar[bool] = True
    """False for what is gathered afresh for each verdict. Such a record is not copied, and may hold anything."""

    def __init_subclass__(cls, **options: object) -> None:
        super().__init_subclass__(**options)
        if "kind" in vars(cls):
            _classes.setdefault(cls.kind, cls)


@dataclass
class Missing(Measurement):
    """Something that a collector or a reader left out, and why. The rules that need it are skipped with this reason.

    Beside records of the same kind, it says that those are incomplete.
    """

    kind = "missing"

    what: str
    """The `kind` of a record, CURVES, or the name of anything finer that a rule asks about."""
    reason: str
    may_hide_fault: bool = False
    """If so, no rule that reads it can pass, and the run is not called healthy."""


def points_left_out(reason: str) -> Missing:
    """Return the record of a reader that left out points of the metrics, among which a fault could lie."""
    return Missing(CURVES, reason, may_hide_fault=True)


def class_of(kind: str) -> type[Measurement] | None:
    """Return the class of the records of that kind, or None if it is a plugin's that is not installed."""
    return _classes.get(kind)


def encode(value: object) -> Any:
    """Return a copy as plain data. A field that has its default value is left out."""
    if type(value) in _PLAIN:
        return value
    if isinstance(value, Enum):
        return value.value
    if isinstance(value, list | tuple):
        return [encode(item) for item in value]
    if isinstance(value, dict):
        return {str(key): encode(item) for key, item in value.items()}
    if is_dataclass(value):
        return _encode_fields(value)
    if isinstance(value, str | int | float):
        return value
    if type(value).__module__ == "numpy" and hasattr(value, "tolist"):
        return value.tolist()
    raise TypeError(f"a measurement cannot hold a {type(value).__name__}")


def _encode_fields(record: object) -> dict[str, Any]:
    encoded = {}
    for name, default in _defaults(typing.cast(type, type(record))).items():
        value = getattr(record, name)
        if default is MISSING or value != default:
            encoded[name] = encode(value)
    return encoded


@cache
def _defaults(record_class: type) -> dict[str, object]:
    defaults = {}
    for each in fields(record_class):
        if each.default_factory is MISSING:
            defaults[each.name] = each.default
        else:
            defaults[each.name] = each.default_factory()
    return defaults


def decode(record_class: type[T], data: object) -> T:
    """Return the record that `data` was made from. Fields that the class does not have are passed over."""
    return _decoder(typing.cast(type, record_class))(data)


@cache
def _decoder(hint: Any) -> _Decoder:
    """Return the function that turns plain data into a value of this type."""
    origin = typing.get_origin(hint)
    arguments = typing.get_args(hint)
    if is_dataclass(hint):
        return _record_decoder(typing.cast(type, hint))
    if origin in (typing.Union, types.UnionType):
        return _union_decoder(arguments)
    if origin is tuple and ... not in arguments:
        return lambda data: tuple(_decoder(each)(item) for each, item in zip(arguments, data, strict=True))
    if origin in (list, tuple):
        return lambda data: origin(map(_decoder(arguments[0]), data))
    if origin is dict:
        decode_key, decode_item = map(_decoder, arguments)
        return lambda data: {decode_key(key): decode_item(item) for key, item in data.items()}
    # `float` also reads the strings that stand for NaN and infinity, and `int` reads a dictionary's keys.
    is_enum = origin is None and isinstance(hint, type) and issubclass(hint, Enum)
    if is_enum or hint in (float, int):
        return hint
    return _unchanged


def _record_decoder(record_class: type) -> _Decoder:
    hints = typing.get_type_hints(record_class)
    decoders = {each.name: _decoder(hints[each.name]) for each in fields(record_class)}

    def decode_record(data: dict[str, object]) -> object:
        values = {name: decoders[name](item) for name, item in data.items() if name in decoders}
        return record_class(**values)

    return decode_record


def _union_decoder(arguments: tuple[object, ...]) -> _Decoder:
    options = [each for each in arguments if each is not types.NoneType]
    if len(options) > 1:  # The data does not say which of them it was.
        return _unchanged
    decode_value = _decoder(options[0])

    def decode_optional(data: object) -> object:
        if data is None:
            return None
        return decode_value(data)

    return decode_optional


def _unchanged(data: object) -> object:
    return data
