"""Strict, versioned JSON: the form of everything that we store."""

import json
import math
from collections.abc import Mapping
from typing import Any

from mlflow_doctor.core.errors import InputError, NewerFormat
from mlflow_doctor.core.secrets import data_without_secrets


def strict(value: object) -> Any:
    """Return `value` with each non-finite number as "nan", "inf" or "-inf". `float()` reads those back."""
    if isinstance(value, float):
        if math.isfinite(value):
            return float(value)
        return str(float(value))
    if isinstance(value, Mapping):
        return {str(key): strict(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [strict(item) for item in value]
    if hasattr(value, "tolist"):  # NumPy's arrays and scalars have this.
        return strict(value.tolist())
    return value


def for_output(value: object) -> Any:
    """Return `value` as strict JSON-ready data, without secrets."""
    return data_without_secrets(strict(value))


def dumps(value: object, indent: int | None = 2) -> str:
    """Return `value` as JSON without secrets. All JSON that is printed or stored passes through here."""
    if indent:
        return json.dumps(for_output(value), indent=indent, allow_nan=False)
    return json.dumps(for_output(value), allow_nan=False, separators=(",", ":"))


def dumps_verbatim(value: object) -> str:
    """Return `value` as JSON with its secrets, for our own use only: a checksum, or the orders of a worker."""
    return json.dumps(strict(value), allow_nan=False, separators=(",", ":"))


def loads(text: str | bytes, what: str) -> Any:
    try:
        return json.loads(text)
    except (ValueError, RecursionError) as error:
        raise InputError(f"{what} is not valid JSON: {error}") from error


def check_version(data: object, newest: int, what: str) -> dict[str, Any]:
    """Return `data`, if it is a document whose `schema_version` this release can read."""
    if not isinstance(data, dict) or not isinstance(data.get("schema_version"), int):
        raise InputError(f"{what} has no schema_version, so mlflow-doctor did not write it.")
    version = data["schema_version"]
    if version > newest:
        raise NewerFormat(f"{what} has schema_version {version}; this release reads up to {newest}. Upgrade it.")
    return data
