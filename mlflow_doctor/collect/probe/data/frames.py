"""Lists what the user's code on the stack has at hand. The garbage collector knows nothing of NumPy arrays."""

from __future__ import annotations

import gc
import inspect
import sys
from types import FrameType, FunctionType, ModuleType
from typing import Any

_LIBRARIES = frozenset({*sys.stdlib_module_names, "torch", "mlflow_doctor"})
_READS_ITS_LOCALS = frozenset({"locals", "vars", "exec", "eval", "f_locals"})
_CONTAINERS = (list, tuple, dict, set)
_MOST_PARTS = 256
_MOST_VALUES = 20_000
_DEPTH = 2


def values_at_hand() -> list[Any]:
    """Variables, and their attributes and items. No code of theirs runs, and the caller must keep none."""
    level: list[Any] = []
    frame: FrameType | None = sys._getframe()
    while frame is not None:
        name = dict.get(frame.f_globals, "__name__")
        is_library = type(name) is str and name.partition(".")[0] in _LIBRARIES
        if not is_library and "-packages" not in frame.f_code.co_filename:
            level += _locals_of(frame) + list(dict.values(frame.f_globals))
        frame = frame.f_back
    found = {id(each): each for each in level}
    for _ in range(_DEPTH):
        parts = {id(part): part for each in level[:_MOST_VALUES] for part in _parts(each) if id(part) not in found}
        level = list(parts.values())
        found |= parts
    return list(found.values())


def _locals_of(frame: FrameType) -> list[Any]:
    code = frame.f_code
    if not code.co_flags & inspect.CO_OPTIMIZED:  # a module's are its globals
        return []
    if sys.version_info >= (3, 13):
        return list(frame.f_locals.values())
    # Reading them rewrites a dictionary on the frame, which a debugger edits and `locals()` hands out.
    is_traced = sys.gettrace() is not None or sys.getprofile() is not None or frame.f_trace is not None
    if is_traced or not _READS_ITS_LOCALS.isdisjoint(code.co_names):
        return []
    snapshot = frame.f_locals
    # Left there, the values would outlive a `del`.
    return [snapshot.pop(name, None) for name in (*code.co_varnames, *code.co_cellvars, *code.co_freevars)]


def _parts(value: Any) -> list[Any]:
    kind = type(value)
    if issubclass(kind, type | ModuleType | FunctionType | FrameType):
        return []
    if any(issubclass(kind, each) and each.__len__(value) > _MOST_PARTS for each in _CONTAINERS):
        return []
    return gc.get_referents(value)[:_MOST_PARTS]
