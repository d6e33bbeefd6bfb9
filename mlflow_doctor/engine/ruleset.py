"""The rules in force for one run: those registered, narrowed and tuned by the settings."""

from __future__ import annotations

import copy
import math
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import fields, replace
from typing import Any

from mlflow_doctor.core.config import Config, parse_switch
from mlflow_doctor.core.detector import Detector
from mlflow_doctor.core.diagnosis import Severity
from mlflow_doctor.core.errors import SettingsError, did_you_mean
from mlflow_doctor.core.roles import ROLES, matches
from mlflow_doctor.engine.notices import say_once
from mlflow_doctor.engine.registry import as_detector, registry


class RuleSet:
    """`detectors` replaces the registered rules.

    With `lenient`, settings for unknown rules are passed over: a run's stored settings may name a plugin
    that is not installed here.
    """

    def __init__(
        self, config: Config, detectors: Iterable[type[Detector] | Detector] | None = None, lenient: bool = False
    ) -> None:
        self.config = config
        self.failures = list(registry().failures) if detectors is None else []
        self.detectors: list[Detector] = []
        self._names: set[str] = set()
        for detector in (entry.detector for entry in registry().rules.values()) if detectors is None else detectors:
            self.add(detector)
        if not lenient:
            if detectors is None and registry().clashes:
                raise SettingsError(registry().clashes[0])
            self.check_names()

    def add(self, rule: type[Detector] | Detector) -> None:
        detector = as_detector(rule)
        if detector.rule in self._names:
            raise SettingsError(f"Two rules are named {detector.rule!r}. Rename one, or pass detectors=[...].")
        self._names.add(detector.rule)
        if self.allows(detector.rule):
            self.detectors.append(_tuned(detector, self.config.rules.get(detector.rule, {})))

    def allows(self, rule: str) -> bool:
        return rule not in self.config.ignore and (not self.config.select or rule in self.config.select)

    def check_names(self) -> None:
        known = self._names | set(registry().rules)
        config = self.config
        severities = [severity.value for severity in Severity]
        for setting, names in (("select", config.select), ("ignore", config.ignore), ("rules", list(config.rules))):
            _check(setting, names, known)
        _check("stop_on", config.stop_on, known.union(severities))

    def wants(self, name: str, role: str | None) -> bool:
        """Whether the points of this metric are kept. Those with a role always are, for the plots."""
        return role is not None or any(
            key not in ROLES and matches(name, key)
            for detector in self.detectors
            for key in (*detector.needs, *detector.uses)
        )


def rules_in_force() -> RuleSet:
    """For a run that the user did not ask us to check. A mistake in the settings costs only one message."""
    try:
        config = Config.load()
    except SettingsError as error:
        say_once(f"{error} The default settings are used.")
        config = Config()
    try:
        return RuleSet(config)
    except SettingsError as error:
        say_once(str(error))
    known = [name for name in config.select if name in registry().rules]
    try:
        return RuleSet(replace(config, select=known), lenient=True)
    except SettingsError:
        return RuleSet(replace(config, select=known, rules={}), lenient=True)


def _check(setting: str, names: Sequence[str], known: set[str]) -> None:
    for name in names:
        if name not in known:
            hint = did_you_mean(name, known) or " `mlflow-doctor rules` lists them."
            raise SettingsError(f"There is no rule {name!r} (in the setting {setting!r}).{hint}")


def _tuned(detector: Detector, settings: Mapping[str, Any]) -> Detector:
    if not settings:
        return detector
    types = {each.name: each.type for each in fields(detector)}
    tuned = copy.copy(detector)
    for name, value in settings.items():
        if name not in types:
            hint = did_you_mean(name, types) or f" It has {', '.join(types)}."
            raise SettingsError(f"The rule {detector.rule} has no setting {name!r}.{hint}")
        setattr(tuned, name, _converted(f"{detector.rule}.{name}", value, types[name], getattr(detector, name)))
    return tuned


def _converted(setting: str, value: Any, annotation: Any, default: Any) -> Any:
    """`value`, which may be text from the environment, as the type that the rule declared."""
    # An annotation is a type or, under `from __future__ import annotations`, its text.
    kinds = set((annotation.__name__ if isinstance(annotation, type) else str(annotation)).split(" | "))
    if "None" in kinds and str(value).lower() == "none":
        return None
    if "bool" in kinds:
        return parse_switch(setting, value)
    if not kinds & {"int", "float"}:
        return value
    try:
        parsed = math.nan if isinstance(value, bool) else float(value)
    except (TypeError, ValueError):
        parsed = math.nan
    whole = "float" not in kinds
    if math.isnan(parsed) or (whole and not parsed.is_integer()):
        raise SettingsError(f"{setting} takes {'a whole number' if whole else 'a number'}, not {value!r}.")
    if parsed < 0 and isinstance(default, int | float) and default >= 0:
        raise SettingsError(f"{setting} cannot be negative.")
    return int(parsed) if whole else parsed
