"""Reduces the arguments and result of a traced call to types and sizes. No text and no element is kept."""

from __future__ import annotations

import inspect
import re
import zlib
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from enum import Enum
from typing import Any

from mlflow_doctor.collect.probe.facts import FactBook

_MOST_PARTS = 8
_LIMIT = re.compile(r"(^|_)(max|limit|top_k|maxlen)(_|$)")
_FIELD_NAME = re.compile(r"[A-Za-z_]\w{0,30}")


@dataclass(frozen=True)
class Summary:
    form: str
    """What should not change with the size of the model or the batch."""
    shape: tuple[int, ...] = ()
    number: int | None = None


def named(signature: inspect.Signature | None, args: Any, kwargs: Any) -> dict[str, Any]:
    """The arguments by name, with those that `**kwargs` gathers spread out again."""
    parameters = signature.parameters.values() if signature else ()
    names = [each.name for each in parameters if each.kind in (each.POSITIONAL_ONLY, each.POSITIONAL_OR_KEYWORD)]
    names += [f"argument {position + 1}" for position in range(len(names), len(args))]
    return {**dict(zip(names, args, strict=False)), **kwargs}


def target(arguments: Mapping[str, Any]) -> Any:
    """The module or parameter that a call such as an initialiser's works on, if it is given first."""
    first = next((value for name, value in arguments.items() if name not in ("self", "cls")), None)
    classes = {(each.__module__.partition(".")[0], each.__name__) for each in type(first).__mro__}
    return first if classes & {("torch", "Module"), ("torch", "Parameter")} else None


def parts(path: str, value: Any, depth: int = 2) -> Iterator[tuple[str, Any]]:
    """The value, or the fields of a mapping or a short tuple. A key that is not a plain name may be data."""
    if depth and isinstance(value, Mapping) and len(value) <= 32:
        for key in [key for key in value if isinstance(key, str) and _FIELD_NAME.fullmatch(key)][:_MOST_PARTS]:
            yield from parts(f"{path}.{key}", value[key], depth - 1)
    elif depth and isinstance(value, tuple) and 0 < len(value) <= _MOST_PARTS and any(map(is_array, value)):
        for position, item in enumerate(value):
            yield from parts(f"{path}[{position}]", item, depth - 1)
    else:
        yield path, value


def is_array(value: Any) -> bool:
    kind = type(value)
    return hasattr(kind, "shape") and hasattr(kind, "dtype") and not getattr(value, "is_nested", False)


def summarise(value: Any) -> Summary:
    if is_array(value):
        shape = tuple(int(size or 0) for size in value.shape)
        return Summary(f"{str(value.dtype).removeprefix('torch.')} with {len(shape)} dimensions", shape)
    if isinstance(value, list | tuple):
        return Summary("a sequence", (len(value),))
    if value is None or isinstance(value, bool):
        return Summary(str(value))
    if isinstance(value, Enum) or hasattr(type(value), "__members__"):  # the second kind is pybind11's
        return Summary(str(value.name))
    if isinstance(value, int):
        return Summary("a number", number=value)
    return Summary("a number" if isinstance(value, float) else "text" if isinstance(value, str) else "an object")


def of_arguments(arguments: Mapping[str, Any]) -> dict[str, Summary]:
    found = [part for name, value in arguments.items() if name not in ("self", "cls") for part in parts(name, value)]
    return {path: summarise(value) for path, value in found[: 2 * _MOST_PARTS]}


def checksum(summary: Mapping[str, Summary], earlier: int) -> int:
    return zlib.crc32(repr(sorted(summary.items())).encode(), earlier)


def note_call(book: FactBook, name: str, arguments: Mapping[str, Summary], result: Any, location: str) -> None:
    for path, argument in arguments.items():
        book.note("trace_form", argument.form, f"{name}: {path}", location=location)
    for path, value in parts("result", result):
        output = summarise(value)
        book.note("trace_form", output.form, f"{name}: {path}", location=location)
        if output.shape:
            for subject, kind, answer, detail in _relations(path, output, arguments):
                book.note(kind, answer, f"{name}: {subject}", location=location, detail=detail)


def _relations(path: str, output: Summary, arguments: Mapping[str, Summary]) -> Iterator[tuple[str, str, str, str]]:
    sized = {name: each.shape for name, each in arguments.items() if each.shape}
    for name, shape in sized.items():
        count, given = output.shape[0], shape[0]
        # One result for one input says nothing: it holds whether or not the others would have been dropped.
        if (count, given) != (1, 1):
            answer = "equal" if count == given else "different"
            yield f"{path} and {name}", "trace_length", answer, f"{count:,} for {given:,}"
    lengths = {f"the length of {path}": output.shape[-1]}
    for name, shape in sized.items():
        if len(shape) == len(output.shape):
            lengths[f"what {path} adds to {name}"] = output.shape[-1] - shape[-1]
    for name, argument in arguments.items():
        if argument.number is not None and _LIMIT.search(name):
            for what, length in lengths.items():
                answer = "over" if length > argument.number else "reached" if length == argument.number else "under"
                yield (
                    f"the limit of {name} on {what}",
                    "trace_limit",
                    answer,
                    f"{length:,} with {name}={argument.number:,}",
                )
