"""Looks at the user's objects without running any of their code, which could be slow or change the results.

`isinstance`, `getattr`, `len`, indexing and iteration can all call the user's methods, so these use the base classes'.
"""

from __future__ import annotations

import re
import weakref
from collections import UserDict
from collections.abc import Iterator, Sequence
from itertools import islice
from typing import Any, TypeVar

T = TypeVar("T")

_MOST_FIELDS = 16
_FIELD_NAME = re.compile(r"[A-Za-z]\w{0,30}")
_ARRAY_PACKAGES = frozenset({"torch", "numpy", "jax", "jaxlib", "tensorflow", "pandas", "cupy"})


class WeakTensor(weakref.ref[Any]):
    """The only way in which the probe may refer to a tensor from one event to the next.

    `torch.utils.swap_tensors` refuses a tensor that has a weak reference, and is made to overlook these.
    """

    __slots__ = ()


def is_a(value: Any, kind: Any) -> bool:
    return issubclass(type(value), kind)


def has_base(value: Any, *class_names: str) -> bool:
    """`isinstance` by name, for a library's classes that are slow to import or may be missing."""
    return any(each.__name__ in class_names for each in type(value).__mro__)


def attributes(value: Any) -> dict[str, Any]:
    """The object's own attributes."""
    try:
        found = object.__getattribute__(value, "__dict__")
    except AttributeError:
        return {}
    return found if type(found) is dict else {}


def is_array(value: Any) -> bool:
    """Whether it has the `shape` and `dtype` of an array library, and not those of a class of the user's."""
    owners = [next((base for base in type(value).__mro__ if name in vars(base)), object) for name in ("shape", "dtype")]
    return all(each.__module__.partition(".")[0] in _ARRAY_PACKAGES for each in owners)


def items(value: Any) -> list[Any] | None:
    """The first items of a list or a tuple, or None for anything else."""
    base: Any = list if is_a(value, list) else tuple if is_a(value, tuple) else None
    return base and list(islice(base.__iter__(value), _MOST_FIELDS + 1))


def leaves(path: str, value: Any, depth: int = 2) -> Iterator[tuple[str, Any]]:
    """The value, or the fields of a dictionary, a dataclass or a short tuple, each with its path.

    A key that is not a plain name may be data, and is left out.
    """
    fields: Any = attributes(value).get("data") if is_a(value, UserDict) else value
    fields = attributes(value) if "__dataclass_fields__" in vars(type(value)) else fields
    if depth and is_a(fields, dict):
        for key, item in list(islice(dict.items(fields), _MOST_FIELDS)):
            if type(key) is str and _FIELD_NAME.fullmatch(key):
                yield from leaves(f"{path}.{key}", item, depth - 1)
    elif depth and is_a(value, tuple) and len(found := items(value) or []) <= _MOST_FIELDS and _holds_fields(found):
        for position, item in enumerate(found):
            yield from leaves(f"{path}[{position}]", item, depth - 1)
    else:
        yield path, value


def _holds_fields(found: list[Any]) -> bool:
    return any(is_array(each) or is_a(each, dict | UserDict) for each in found)


def rounded(value: float) -> float:
    return float(f"{value:.4g}")


def spread(sequence: Sequence[T], most: int) -> list[T]:
    """At most that many of the items, evenly spaced, with the first and the last."""
    if len(sequence) <= most:
        return list(sequence)
    return [sequence[position * (len(sequence) - 1) // max(1, most - 1)] for position in range(most)]
