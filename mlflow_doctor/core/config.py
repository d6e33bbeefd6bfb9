"""Settings: from arguments, then `MLFLOW_DOCTOR_*`, then `[tool.mlflow-doctor]` in pyproject.toml."""

from __future__ import annotations

import os
import sys
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, fields, replace
from difflib import get_close_matches
from pathlib import Path
from typing import Any

from mlflow_doctor.core.acceptance import Acceptance
from mlflow_doctor.core.diagnosis import Severity
from mlflow_doctor.core.errors import SettingsError, did_you_mean
from mlflow_doctor.core.roles import NO_ROLE, ROLES
from mlflow_doctor.core.signals import reraise_if_from_signal

if sys.version_info >= (3, 11):
    import tomllib
else:
    import tomli as tomllib

DRY_RUN_VARIABLE = "CHECKED_BY_MLFLOW_DOCTOR"
"""In a script whose writes are thrown away, it holds the path of its workspace. A script may test for it."""
_PREFIX = "MLFLOW_DOCTOR_"
# The settings that decide a verdict. A report records these, and no other, so it never holds a plugin's secrets.
_JUDGING = ("select", "ignore", "roles", "rules", "reference", "accept")


@dataclass(frozen=True)
class Config:
    """The settings, each described in docs/settings.md. Lists may be given as comma-separated text."""

    select: Sequence[str] = ()
    ignore: Sequence[str] = ()
    roles: Mapping[str, Sequence[str]] = field(default_factory=dict)
    rules: Mapping[str, Mapping[str, Any]] = field(default_factory=dict)
    reference: Sequence[str] = ()
    trace: Sequence[str] = ()
    stop_on: Sequence[str] = ()
    probe: bool = True
    strict: bool = False
    store_examples: bool = False
    plugins: Mapping[str, Mapping[str, Any]] = field(default_factory=dict, repr=False)
    accept: Mapping[str, str] = field(default_factory=dict)

    def __post_init__(self) -> None:
        self.__dict__.update({name: parse(name, getattr(self, name)) for name, parse in _PARSERS.items()})

    @classmethod
    def load(cls, arguments: Mapping[str, Any] | None = None) -> Config:
        """Return the settings in force here, with `arguments` on top."""
        return cls().updated(_from_pyproject()).updated(_from_environment()).updated(arguments or {})

    @staticmethod
    def overrides(arguments: Mapping[str, Any]) -> dict[str, Any]:
        """Return what arguments or the environment ask for this time. It overrules a run's stored settings.

        So does what the project accepts, because a finding is usually accepted after the runs that have it. An
        empty table takes back what was accepted when they ran.
        """
        asked = Config().updated(_from_environment()).updated(arguments)
        overrides = {name: getattr(asked, name) for name in _JUDGING if name in {*_from_environment(), *arguments}}
        if "accept" in {*_from_pyproject(), *_from_environment(), *arguments}:
            overrides["accept"] = Config.load(arguments).accept
        return overrides

    def updated(self, changes: Mapping[str, Any]) -> Config:
        """Return a copy with `changes` on top. Tables are merged, and lists are replaced."""
        merged = {each.name: getattr(self, each.name) for each in fields(self)}
        for key, value in changes.items():
            name = str(key).replace("-", "_")
            if name not in _PARSERS:
                raise SettingsError(f"There is no setting {key!r}.{did_you_mean(name, _PARSERS)}")
            merged[name] = _merge(merged[name], _PARSERS[name](name, value))
        return Config(**merged)

    def overruled(self, overrides: Mapping[str, Any]) -> Config:
        """Return a run's stored settings under `overrides`. What those accept replaces what it accepted."""
        if "accept" in overrides:
            return replace(self, accept={}).updated(overrides)
        return self.updated(overrides)

    def for_judging(self) -> dict[str, Any]:
        return {name: getattr(self, name) for name in _JUDGING if getattr(self, name)}


def _merge(old: Any, new: Any) -> Any:
    if isinstance(old, Mapping) and isinstance(new, Mapping):
        return {**old, **{key: _merge(old.get(key), value) for key, value in new.items()}}
    return new


def _names(setting: str, value: object) -> tuple[str, ...]:
    if value is None:
        return ()
    if isinstance(value, os.PathLike):
        return (os.fspath(value),)
    if isinstance(value, str):
        return tuple(name.strip() for name in value.split(",") if name.strip())
    if isinstance(value, list | tuple | set | frozenset) and all(isinstance(v, str | os.PathLike) for v in value):
        return tuple(map(os.fspath, value))
    raise SettingsError(f"The setting {setting!r} takes a list of names, not {value!r}.")


def parse_switch(setting: str, value: object) -> bool:
    text = str(value).strip().lower()
    if text in ("true", "on", "yes", "1"):
        return True
    if text in ("false", "off", "no", "0"):
        return False
    raise SettingsError(f"The setting {setting!r} takes true or false, not {value!r}.")


def _pairs(setting: str, value: object, example: str) -> list[tuple[str, Any]]:
    if isinstance(value, Mapping):
        return list(value.items())
    if not isinstance(value, str | list | tuple) or not all(isinstance(item, str) for item in value):
        raise SettingsError(f"The setting {setting!r} takes a table.")
    pairs = [item.partition("=") for item in _names(setting, value)]
    if not all(equals for _, equals, _ in pairs):
        raise SettingsError(f"The setting {setting!r} takes pairs such as {example}.")  # A value may be a secret.
    return [(key.strip(), text.strip()) for key, _, text in pairs]


def _roles(setting: str, value: object) -> dict[str, tuple[str, ...]]:
    roles: dict[str, tuple[str, ...]] = {}
    for role, names in _pairs(setting, value, "loss=my_metric"):
        if role not in (*ROLES, NO_ROLE) and names in (*ROLES, NO_ROLE):  # The pair was written in reverse.
            role, names = names, role
        if role not in ROLES and role != NO_ROLE:
            hint = did_you_mean(role, ROLES) or f" Write ROLE=METRIC, with one of {', '.join(ROLES)} or {NO_ROLE}."
            raise SettingsError(f"There is no metric role {role!r}.{hint}")
        if isinstance(names, str):  # A metric's name may hold a comma.
            names = [names]
        roles[role] = roles.get(role, ()) + _names(setting, names)
    return roles


def _tables(setting: str, value: object) -> dict[str, dict[str, Any]]:
    tables: dict[str, dict[str, Any]] = {}
    for key, entry in _pairs(setting, value, "loss-spike.window=100"):
        name, dot, option = key.partition(".")
        table = entry
        if dot:
            table = {option: entry}
        if not isinstance(table, Mapping):
            raise SettingsError(f"{setting}.{key} needs the name of an option, as in {key}.OPTION=VALUE.")
        tables.setdefault(name, {}).update({option.replace("-", "_"): item for option, item in table.items()})
    return tables


def _reasons(setting: str, value: object) -> dict[str, str]:
    reasons = dict(_pairs(setting, value, "loss-spike=REASON"))
    for rule, text in reasons.items():
        if not isinstance(text, str) or not Acceptance.parse(text, Severity.WARNING).reason:
            raise SettingsError(f'{setting}.{rule} needs a reason, as in {rule} = "why it is all right".')
    return reasons


_PARSERS: dict[str, Callable[[str, Any], Any]] = {
    **dict.fromkeys(("select", "ignore", "reference", "trace", "stop_on"), _names),
    **dict.fromkeys(("probe", "strict", "store_examples"), parse_switch),
    **dict.fromkeys(("rules", "plugins"), _tables),
    "roles": _roles,
    "accept": _reasons,
}


def _from_environment() -> dict[str, str]:
    found = {}
    for variable in [name for name in os.environ if name.startswith(_PREFIX)]:
        name = variable.removeprefix(_PREFIX).lower()
        if name in _PARSERS:
            if os.environ[variable].strip():
                found[name] = os.environ[variable]
            continue
        close = get_close_matches(name, _PARSERS, n=1, cutoff=0.75)
        if close:  # Any other name may be a plugin's.
            raise SettingsError(f"There is no setting {variable}. Did you mean {_PREFIX}{close[0].upper()}?")
    return found


def _from_pyproject() -> Mapping[str, Any]:
    """Return the table in the nearest pyproject.toml that has one, from the working directory upwards."""
    try:
        here = Path.cwd()
    except OSError:  # The working directory was deleted.
        reraise_if_from_signal()
        return {}
    for folder in (here, *here.parents):
        path = folder / "pyproject.toml"
        try:
            text = path.read_text(encoding="utf-8-sig", errors="replace")
        except OSError:
            reraise_if_from_signal()
            continue
        if "mlflow-doctor" not in text and "mlflow_doctor" not in text:
            continue
        try:
            tools = tomllib.loads(text).get("tool", {})
        except tomllib.TOMLDecodeError as error:
            raise SettingsError(f"{path} is not valid TOML: {error}") from error
        table = tools.get("mlflow-doctor", tools.get("mlflow_doctor"))
        if isinstance(table, Mapping):
            return table
    return {}
