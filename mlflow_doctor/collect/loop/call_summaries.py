"""Reduces the arguments and result of a traced call to types and sizes. No text and no element is kept."""

from __future__ import annotations

import inspect
import re
import zlib
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from enum import Enum
from typing import Any

from mlflow_doctor.collect.loop.values import has_base, is_a, is_array, leaves
from mlflow_doctor.core.evidence import questions
from mlflow_doctor.core.evidence.facts import Question

_MOST_PARTS = 8
_LIMIT = re.compile(r"(^|_)(max|limit|top_k|maxlen)(_|$)")
"""The keywords by which a function's signature declares a limit, as `max_new_tokens` does."""


@dataclass(frozen=True)
class Summary:
    """All that is kept of one value."""

    form: str
    """What should not change with the size of the model or the batch."""
    shape: tuple[int, ...] = ()
    number: int | None = None


@dataclass(frozen=True)
class Finding:
    """One answer that a call gives to a question."""

    question: Question[Any]
    answer: str
    subject: str
    details: dict[str, Any] = field(default_factory=dict)


def named(
    signature: inspect.Signature | None, args: tuple[object, ...], kwargs: Mapping[str, object]
) -> dict[str, object]:
    """Return the arguments by name, without a method's receiver, and with those of `**kwargs` spread out again."""
    names = []
    if signature is not None:
        positional = (inspect.Parameter.POSITIONAL_ONLY, inspect.Parameter.POSITIONAL_OR_KEYWORD)
        names = [parameter.name for parameter in signature.parameters.values() if parameter.kind in positional]
    names += [f"argument {position + 1}" for position in range(len(names), len(args))]
    arguments = {**dict(zip(names, args, strict=False)), **kwargs}
    return {name: value for name, value in arguments.items() if name not in ("self", "cls")}


def target(arguments: Mapping[str, object]) -> object:
    """Return the module or parameter that a call such as an initialiser's works on, if it is given first, or None."""
    first = next(iter(arguments.values()), None)
    if not has_base(first, "Module", "Parameter"):
        return None
    return first


def summarise(value: Any) -> Summary:
    """Return the value's form and its size."""
    if is_array(value) and not getattr(value, "is_nested", False):
        shape = tuple(int(size or 0) for size in value.shape)
        return Summary(f"{str(value.dtype).removeprefix('torch.')} with {len(shape)} dimensions", shape)
    for sequence in (list, tuple):
        if is_a(value, sequence):
            return Summary("a sequence", (sequence.__len__(value),))
    if value is None or type(value) is bool:
        return Summary(str(value))
    if is_a(value, Enum) or hasattr(type(value), "__members__"):  # The second kind is pybind11's.
        return Summary(str(value.name))
    if type(value) is int:
        return Summary("a number", number=value)
    if is_a(value, float):
        return Summary("a number")
    if is_a(value, str):
        return Summary("text")
    return Summary("an object")


def of_arguments(arguments: Mapping[str, object]) -> dict[str, Summary]:
    """Return a summary of the first few fields of the arguments, by their paths."""
    parts = [part for name, value in arguments.items() for part in leaves(name, value)]
    return {path: summarise(value) for path, value in parts[: 2 * _MOST_PARTS]}


def checksum(summary: Mapping[str, Summary], earlier: int) -> int:
    return zlib.crc32(repr(sorted(summary.items())).encode(), earlier)


def findings(arguments: Mapping[str, Summary], result: object) -> Iterator[Finding]:
    """Yield the form of each argument and result, and how their sizes compare."""
    for path, argument in arguments.items():
        yield Finding(questions.TRACE_FORM, argument.form, path)
    for path, value in list(leaves("result", result))[:_MOST_PARTS]:
        output = summarise(value)
        yield Finding(questions.TRACE_FORM, output.form, path)
        if output.shape:
            yield from _lengths(path, output, arguments)
            yield from _limits(path, output, arguments)


def _lengths(path: str, output: Summary, arguments: Mapping[str, Summary]) -> Iterator[Finding]:
    for name, argument in arguments.items():
        # One result for one input says nothing: it holds whether or not the others would have been dropped.
        if not argument.shape or output.shape[0] == argument.shape[0] == 1:
            continue
        answer = "different"
        if output.shape[0] == argument.shape[0]:
            answer = "equal"
        details = {"result": output.shape[0], "argument": argument.shape[0]}
        yield Finding(questions.TRACE_LENGTH, answer, f"{path} and {name}", details)


def _limits(path: str, output: Summary, arguments: Mapping[str, Summary]) -> Iterator[Finding]:
    lengths = {f"the length of {path}": output.shape[-1]}
    for name, argument in arguments.items():
        if len(argument.shape) == len(output.shape):
            lengths[f"what {path} adds to {name}"] = output.shape[-1] - argument.shape[-1]
    for name, argument in arguments.items():
        if argument.number is None or not _LIMIT.search(name):
            continue
        for what, length in lengths.items():
            answer = _against_limit(length, argument.number)
            details = {"length": length, "name": name, "limit": argument.number}
            yield Finding(questions.TRACE_LIMIT, answer, f"the limit of {name} on {what}", details)


def _against_limit(length: int, limit: int) -> str:
    if length > limit:
        return "over"
    if length == limit:
        return "reached"
    return "under"
