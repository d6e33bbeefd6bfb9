"""Looks at the user's objects without running any of their code, which could be slow or change the results.

`isinstance`, `getattr`, `len`, indexing and iteration can all call the user's methods, so these use the base classes'.
"""

from __future__ import annotations

import re
import weakref
from collections import UserDict
from collections.abc import Iterator, Sequence
from itertools import islice
from types import UnionType
from typing import Any, TypeVar

T = TypeVar("T")
K = TypeVar("K")

_MOST_FIELDS = 16
_FIELD_NAME = re.compile(r"[A-Za-z]\w{0,30}")
_ARRAY_PACKAGES = frozenset({"torch", "numpy", "jax", "jaxlib", "tensorflow", "pandas", "cupy"})


class WeakTensor(weakref.ref[Any]):
    """A weak reference to a tensor, which is the only kind that may be kept from one event to the next.

    `torch.utils.swap_tensors` refuses a tensor that has a weak reference, and is made to overlook these.
    """

    __slots__ = ()


def is_a(value: object, kind: type | UnionType) -> bool:
    """Return what `isinstance` would, without asking the value for its class."""
    return issubclass(type(value), kind)


def has_base(value: object, *class_names: str) -> bool:
    """Return whether the value is an instance of one of a library's classes, which may be slow to import or missing."""
    return any(base.__name__ in class_names for base in type(value).__mro__)


def attributes(value: object) -> dict[str, Any]:
    """Return the object's own attributes."""
    try:
        found = object.__getattribute__(value, "__dict__")
    except AttributeError:
        return {}
    if type(found) is not dict:
        return {}
    return found


def is_array(value: object) -> bool:
    """Return whether it has the `shape` and `dtype` of an array library, and not those of a class of the user's."""
    return all(_package_that_defines(name, type(value)) in _ARRAY_PACKAGES for name in ("shape", "dtype"))


def _package_that_defines(attribute: str, kind: type) -> str:
    for base in kind.__mro__:
        if attribute in vars(base):
            return base.__module__.partition(".")[0]
    return ""


def items(value: Any) -> list[Any] | None:
    """Return the first items of a list or a tuple, or None for anything else."""
    for base in (list, tuple):
        if is_a(value, base):
            return list(islice(base.__iter__(value), _MOST_FIELDS + 1))
    return None


def leaves(path: str, value: object, depth: int = 2) -> Iterator[tuple[str, Any]]:
    """Yield the fields of a dictionary, a dataclass or a short tuple, or else the value itself, each with its path.

    A key that is not a plain name may be data, and is left out.
    """
    parts = None
    if depth:
        parts = _parts_of(value)
    if parts is None:
        yield path, value
        return
    for suffix, part in parts.items():
        yield from leaves(path + suffix, part, depth - 1)


def _parts_of(value: object) -> dict[str, object] | None:
    """Return the value's fields by what each adds to its path, or None if it is not a container of fields."""
    fields: Any = value
    if "__dataclass_fields__" in vars(type(value)):
        fields = attributes(value)
    elif is_a(value, UserDict):
        fields = attributes(value).get("data")

    if is_a(fields, dict):
        first_fields = islice(dict.items(fields), _MOST_FIELDS)
        return {f".{key}": part for key, part in first_fields if type(key) is str and _FIELD_NAME.fullmatch(key)}
    if is_a(value, tuple):
        parts = items(value) or []
        if len(parts) <= _MOST_FIELDS and any(is_array(part) or is_a(part, dict | UserDict) for part in parts):
            return {f"[{position}]": part for position, part in enumerate(parts)}
    return None


def rounded(value: float) -> float:
    """Return the number to the four digits that are worth storing."""
    return float(f"{value:.4g}")


def spread(sequence: Sequence[T], most: int) -> list[T]:
    """Return at most that many of the items, evenly spaced, with the first and the last."""
    if len(sequence) <= most:
        return list(sequence)
    last = len(sequence) - 1
    return [sequence[position * last // max(1, most - 1)] for position in range(most)]


def newest(table: dict[K, T], most: int) -> dict[K, T]:
    """Return a copy of the dictionary with at most that many entries, those that were added last."""
    return dict(list(table.items())[-most:])
