"""The settings of a run, which give rules their context: warm-up, `max_steps`, precision and the like."""

from collections.abc import Iterator, Mapping
from itertools import islice
from pathlib import Path

from mlflow_doctor.collect.files import open_text
from mlflow_doctor.collect.logs import limits
from mlflow_doctor.core.signals import reraise_if_from_signal

# Ultralytics, YOLOv5 and Lightning.
_SETTINGS_FILES = ("args.yaml", "opt.yaml", "hparams.yaml")
_MOST_ENTRIES = 5000
_DEEPEST = 4


def as_params(settings: object) -> dict[str, str]:
    """Return the scalars in nested settings, as text under dotted names."""
    # YAML aliases can make a small file endless.
    entries = islice(_entries(settings, prefix="", depth=1), _MOST_ENTRIES)
    return {name: _text(value) for name, value in entries if isinstance(value, str | int | float)}


def _entries(settings: object, prefix: str, depth: int) -> Iterator[tuple[str, object]]:
    if not isinstance(settings, Mapping) or depth > _DEEPEST:
        return
    for key, value in settings.items():
        yield f"{prefix}{key}", value
        yield from _entries(value, f"{prefix}{key}.", depth + 1)


def _text(value: str | int | float) -> str:
    if isinstance(value, float) and value.is_integer():
        return str(int(value))
    return str(value)


def params_in(folder: Path, notes: list[str]) -> dict[str, str]:
    """Return the settings that a training tool saved beside its log. A file that cannot be read gets a note."""
    params: dict[str, str] = {}
    for name in _SETTINGS_FILES:
        path = folder / name
        if path.is_file() and path.stat().st_size <= limits.LARGEST_SETTINGS_FILE:
            params |= _read_yaml(path, notes)
    return params


def _read_yaml(path: Path, notes: list[str]) -> dict[str, str]:
    import yaml

    try:
        with open_text(path) as file:
            # This loader makes only text, lists and tables, and passes over Lightning's Python tags.
            found = as_params(yaml.load(file, yaml.BaseLoader))
    except (yaml.YAMLError, RecursionError, OSError):
        reraise_if_from_signal()
        notes.append(f"{path.name} could not be read as YAML, so its settings were not used.")
        return {}
    return {name: value for name, value in found.items() if value not in ("null", "~", "")}
