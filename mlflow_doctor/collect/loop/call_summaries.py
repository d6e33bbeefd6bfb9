"""Reduces the arguments and result of a traced call to types and sizes. No text and no element is kept."""

from __future__ import annotations

import inspect
import re
import zlib
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from enum import Enum
from typing import Any

from mlflow_doctor.collect.loop.values import has_base, is_a, is_array, leaves
from mlflow_doctor.core.evidence import questions
from mlflow_doctor.core.evidence.facts import Question

Finding = tuple[Question[Any], str, str, dict[str, Any]]
"""A question, its answer, what it is about, and its details."""

_MOST_PARTS = 8
_LIMIT = re.compile(r"(^|_)(max|limit|top_k|maxlen)(_|$)")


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
    return first if has_base(first, "Module", "Parameter") else None


def summarise(value: Any) -> Summary:
    if is_array(value) and not getattr(value, "is_nested", False):
        shape = tuple(int(size or 0) for size in value.shape)
        return Summary(f"{str(value.dtype).removeprefix('torch.')} with {len(shape)} dimensions", shape)
    if is_a(value, list | tuple):
        return Summary("a sequence", ((list if is_a(value, list) else tuple).__len__(value),))
    if value is None or type(value) is bool:
        return Summary(str(value))
    if is_a(value, Enum) or hasattr(type(value), "__members__"):  # The second kind is pybind11's.
        return Summary(str(value.name))
    if type(value) is int:
        return Summary("a number", number=value)
    return Summary("a number" if is_a(value, float) else "text" if is_a(value, str) else "an object")


def of_arguments(arguments: Mapping[str, Any]) -> dict[str, Summary]:
    found = [part for name, value in arguments.items() if name not in ("self", "cls") for part in leaves(name, value)]
    return {path: summarise(value) for path, value in found[: 2 * _MOST_PARTS]}


def checksum(summary: Mapping[str, Summary], earlier: int) -> int:
    return zlib.crc32(repr(sorted(summary.items())).encode(), earlier)


def answers(arguments: Mapping[str, Summary], result: Any) -> Iterator[Finding]:
    for path, argument in arguments.items():
        yield questions.TRACE_FORM, argument.form, path, {}
    for path, value in list(leaves("result", result))[:_MOST_PARTS]:
        output = summarise(value)
        yield questions.TRACE_FORM, output.form, path, {}
        if output.shape:
            yield from _relations(path, output, arguments)


def _relations(path: str, output: Summary, arguments: Mapping[str, Summary]) -> Iterator[Finding]:
    sized = {name: each.shape for name, each in arguments.items() if each.shape}
    for name, shape in sized.items():
        count, given = output.shape[0], shape[0]
        # One result for one input says nothing: it holds whether or not the others would have been dropped.
        if (count, given) != (1, 1):
            answer = "equal" if count == given else "different"
            yield questions.TRACE_LENGTH, answer, f"{path} and {name}", {"result": count, "argument": given}
    lengths = {f"the length of {path}": output.shape[-1]}
    for name, shape in sized.items():
        if len(shape) == len(output.shape):
            lengths[f"what {path} adds to {name}"] = output.shape[-1] - shape[-1]
    for name, argument in arguments.items():
        if (limit := argument.number) is not None and _LIMIT.search(name):
            for what, length in lengths.items():
                answer = "over" if length > limit else "reached" if length == limit else "under"
                details = {"length": length, "name": name, "limit": limit}
                yield questions.TRACE_LIMIT, answer, f"the limit of {name} on {what}", details
