"""The rules in force for one run: those registered, narrowed and tuned by the settings."""

from __future__ import annotations

import copy
import math
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import fields, replace
from typing import Any

from mlflow_doctor.core.config import Config, parse_switch
from mlflow_doctor.core.detector import Detector, metrics_among
from mlflow_doctor.core.diagnosis import Severity
from mlflow_doctor.core.errors import SettingsError, did_you_mean
from mlflow_doctor.core.report import Skip
from mlflow_doctor.core.roles import ROLES, matches
from mlflow_doctor.engine.notices import say_once
from mlflow_doctor.engine.registry import as_detector, registry


class RuleSet:
    """The rules that the settings allow, tuned as they say. `detectors` replaces the registered rules.

    With `lenient`, settings for unknown rules are passed over: a run's stored settings may name a plugin
    that is not installed here.
    """

    def __init__(
        self, config: Config, detectors: Iterable[type[Detector] | Detector] | None = None, lenient: bool = False
    ) -> None:
        self.config = config
        self.failures: list[Skip] = []
        """The plugins that could not be loaded."""
        self.detectors: list[Detector] = []
        self.excluded: list[Detector] = []
        """The rules that the settings leave out."""
        self._names: set[str] = set()
        if detectors is None:
            if not lenient and registry().clashes:
                raise SettingsError(registry().clashes[0])
            self.failures = list(registry().failures)
            detectors = [entry.detector for entry in registry().rules.values()]
        for detector in detectors:
            self.add(detector)
        if not lenient:
            self.check_names()

    def add(self, rule: type[Detector] | Detector) -> None:
        detector = as_detector(rule)
        if detector.rule in self._names:
            raise SettingsError(f"Two rules are named {detector.rule!r}. Rename one, or pass detectors=[...].")
        self._names.add(detector.rule)
        if self.allows(detector.rule):
            self.detectors.append(_tuned(detector, self.config.rules.get(detector.rule, {})))
        else:
            self.excluded.append(detector)

    def narrowed(self, is_wanted: Callable[[Detector], bool]) -> RuleSet:
        """Return a copy with only some of the rules."""
        narrowed = copy.copy(self)
        narrowed.detectors = list(filter(is_wanted, self.detectors))
        narrowed.excluded = list(filter(is_wanted, self.excluded))
        return narrowed

    def allows(self, rule: str) -> bool:
        return rule not in self.config.ignore and (not self.config.select or rule in self.config.select)

    def check_names(self) -> None:
        known = self._names | set(registry().rules)
        config = self.config
        severities = [severity.value for severity in Severity]
        _check("select", config.select, known)
        _check("ignore", config.ignore, known)
        _check("rules", list(config.rules), known)
        _check("accept", list(config.accept), known)
        _check("stop_on", config.stop_on, known.union(severities))

    def wants(self, name: str, role: str | None) -> bool:
        """Return whether the points of this metric are kept. Those with a role always are, for the plots."""
        if role is not None:
            return True
        inputs = {each for detector in self.detectors for each in (*detector.needs, *detector.uses)}
        return any(matches(name, pattern) for pattern in metrics_among(inputs) if pattern not in ROLES)


def rules_in_force() -> RuleSet:
    """Return the rules for a run that nobody asked us to check. A mistake in the settings costs only one message."""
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


def _converted(setting: str, value: Any, annotation: object, default: object) -> object:
    """Return `value`, which may be text from the environment, as the type that the rule declared."""
    # An annotation is a type or, under `from __future__ import annotations`, its text.
    if isinstance(annotation, type):
        annotation = annotation.__name__
    kinds = set(str(annotation).split(" | "))
    if "None" in kinds and str(value).lower() == "none":
        return None
    if "bool" in kinds:
        return parse_switch(setting, value)
    if not kinds & {"int", "float"}:
        return value

    parsed = _as_float(value)
    is_whole = "float" not in kinds
    if is_whole and not parsed.is_integer():
        raise SettingsError(f"{setting} takes a whole number, not {value!r}.")
    if math.isnan(parsed):
        raise SettingsError(f"{setting} takes a number, not {value!r}.")
    if parsed < 0 and isinstance(default, int | float) and default >= 0:
        raise SettingsError(f"{setting} cannot be negative.")
    if is_whole:
        return int(parsed)
    return parsed


def _as_float(value: Any) -> float:
    """Return the number, or NaN for anything else."""
    if isinstance(value, bool):
        return math.nan
    try:
        return float(value)
    except (TypeError, ValueError):
        return math.nan
