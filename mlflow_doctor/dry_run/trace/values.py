"""Describes what a variable holds, without running any code of the user's. It imports no library for anyone."""

from __future__ import annotations

import argparse
import dataclasses
import math
import sys
import zlib
from collections import UserDict
from collections.abc import Iterator
from itertools import islice
from typing import Any

from mlflow_doctor.collect.loop.values import attributes, has_base, is_a
from mlflow_doctor.dry_run.trace.fingerprint import WIDTH, Fingerprint
from mlflow_doctor.dry_run.trace.records import Settings, Value

_MOST_PARTS = 6
_DEEPEST_OPTION = 4
_MOST_READ = 1 << 21
"""The most values that are read of an array. Of a larger one, only the leading rows are."""
_SCALARS = (bool, int, float, str, type(None))


def values_of(name: str, value: Any) -> list[Value]:
    """Return a description of the value, or of each array in a short tuple or dictionary of them."""
    parts = list(islice(_parts(name, value), _MOST_PARTS + 1))
    if len(parts) <= _MOST_PARTS and any(_is_array(each) for _, each in parts):
        return [_describe(path, each) for path, each in parts]
    return [_describe(name, value)]


def settings_in(value: Any) -> Settings | None:
    """Return the options in parsed arguments, in Hydra's configuration, or in a dataclass with a default for each."""
    if is_a(value, argparse.Namespace):
        return Settings(
            _plain_options({name: each for name, each in attributes(value).items() if type(each) is not dict})
        )
    if _is_of("omegaconf", "DictConfig", value):
        return Settings(_plain_options(sys.modules["omegaconf"].OmegaConf.to_container(value)))
    if not dataclasses.is_dataclass(type(value)):
        return None
    fields = dataclasses.fields(value)
    if any(each.default is dataclasses.MISSING and each.default_factory is dataclasses.MISSING for each in fields):
        return None
    options = _plain_options(attributes(value))
    defaults = {each.name: each.default for each in fields if type(each.default) in _SCALARS}
    return Settings(options, may_be_data=[name for name in options if options[name] != defaults.get(name)])


def _plain_options(options: dict[Any, Any], prefix: str = "") -> dict[str, Any]:
    found: dict[str, Any] = {}
    for name, each in options.items():
        if type(each) is dict and prefix.count(".") < _DEEPEST_OPTION:
            found |= _plain_options(each, f"{prefix}{name}.")
        elif type(each) in _SCALARS and not str(name).startswith("_"):
            found[f"{prefix}{name}"] = each
    return found


def _parts(name: str, value: Any) -> Iterator[tuple[str, Any]]:
    if is_a(value, UserDict):
        value = attributes(value).get("data")
    if is_a(value, dict):
        for number, (key, each) in enumerate(dict.items(value)):
            # A key may come from the data. The listing shows it only if the user's code spells it out too.
            label = key if type(key) is str else number
            yield f"{name}[{label!r}]", each
    elif is_a(value, tuple):
        for number, each in enumerate(tuple.__iter__(value)):
            yield f"{name}[{number}]", each
    elif is_a(value, list):
        for number, each in enumerate(list.__iter__(value)):
            yield f"{name}[{number}]", each


def _is_array(value: Any) -> bool:
    return _is_tensor(value) or _is_of("numpy", "ndarray", value) or _is_table(value)


def _is_tensor(value: Any) -> bool:
    return _is_of("torch", "Tensor", value)


def _is_table(value: Any) -> bool:
    return _is_of("pandas", "DataFrame", value) or _is_of("pandas", "Series", value) or has_base(value, "_spbase")


def _is_of(module: str, name: str, value: Any) -> bool:
    kind = getattr(sys.modules.get(module), name, None)
    return kind is not None and is_a(value, kind)


def _describe(name: str, value: Any) -> Value:
    if _is_of("numpy", "number", value) or _is_of("numpy", "bool_", value):
        value = value.item()
    found = Value(name, type(value).__name__)
    if _is_tensor(value):
        _read_tensor(found, value)
    elif _is_table(value):
        found.shape = tuple(value.shape)
        if _is_of("pandas", "Series", value):
            _read_array(found, value.to_numpy())
            found.kind = f"Series of {value.dtype}"
    elif _is_of("numpy", "ndarray", value):
        _read_array(found, value)
    elif type(value) in (bool, int, float):
        found.scalar = value
        found.fingerprint = _of_number(value)
    elif type(value) in (list, tuple, dict, set, str, range):
        found.shape = (len(value),)
        found.fingerprint = _of_plain_parts(value)
    else:
        found.fingerprint = _of_plain_parts(attributes(value))
    return found


def _read_tensor(found: Value, tensor: Any) -> None:
    from mlflow_doctor.dry_run.trace import tensors

    with tensors.unseen():
        found.kind = str(tensor.dtype).removeprefix("torch.")
        found.shape = tuple(tensor.shape)
        found.is_from_weights = tensor.grad_fn is not None
        if type(tensor).__name__ not in ("Tensor", "Parameter") or tensor.is_meta or tensor.is_sparse:
            return
        part = _leading_rows(tensor.detach())
        if part.numel() and not part.is_complex():
            _read_range(found, part, part.isnan())
        found.fingerprint = tensors.fingerprint(part)


def _read_array(found: Value, array: Any) -> None:
    numpy = sys.modules["numpy"]
    found.kind = array.dtype.name if array.dtype.kind in "biuf" else "object"
    found.shape = tuple(array.shape)
    if array.dtype.kind not in "biuf" or not array.size:
        return
    part = numpy.asarray(_leading_rows(array))
    _read_range(found, part, numpy.isnan(part))
    if hasattr(sys.modules.get("torch"), "compile"):  # torch has been imported to its end.
        from mlflow_doctor.dry_run.trace import tensors

        found.fingerprint = tensors.fingerprint(sys.modules["torch"].from_numpy(part.astype("float32")))


def _leading_rows(array: Any) -> Any:
    if math.prod(array.shape) <= _MOST_READ:
        return array
    return array[: max(1, _MOST_READ // math.prod(array.shape[1:]))]


def _read_range(found: Value, values: Any, is_nan: Any) -> None:
    found.has_nan = bool(is_nan.any())
    if found.has_nan:
        values = values[~is_nan]
    if math.prod(values.shape):
        found.low = float(values.min())
        found.high = float(values.max())


def _of_number(number: float) -> Fingerprint | None:
    if abs(number) > sys.float_info.max or math.isnan(number):
        return None
    return Fingerprint((), (float(number),) * WIDTH)


def _of_plain_parts(value: Any) -> Fingerprint | None:
    """Return a checksum of a string, or of the numbers and strings in a collection, such as a layer's options."""
    text = _plain_text(value, depth=3)
    if not text:
        return None
    return Fingerprint(
        (0,), tuple(float(zlib.crc32(f"{seed}{text}".encode(errors="replace"))) for seed in range(WIDTH))
    )


def _plain_text(value: Any, depth: int) -> str:
    if type(value) in (*_SCALARS, range):
        return repr(value)[:1000]
    if not depth or not (is_a(value, dict) or type(value) in (list, tuple)):
        return ""
    items = dict.values(value) if is_a(value, dict) else value
    parts = islice(items, 200)
    return ",".join(filter(None, (_plain_text(each, depth - 1) for each in parts)))
