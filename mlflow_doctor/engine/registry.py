"""Loads the plugins, our own among them, and calls their hooks so that none can break another."""

from __future__ import annotations

import re
from collections.abc import Callable, Generator, Sequence
from dataclasses import dataclass
from functools import cache, cached_property, partial
from importlib.metadata import EntryPoint, entry_points
from pathlib import Path
from typing import Any

import pluggy

from mlflow_doctor import hookspecs
from mlflow_doctor.core.detector import Detector, records_among
from mlflow_doctor.core.errors import DoctorError, describe
from mlflow_doctor.core.evidence.measurement import Measurement
from mlflow_doctor.core.log import Log
from mlflow_doctor.core.report import Skip
from mlflow_doctor.core.signals import reraise_if_from_signal
from mlflow_doctor.engine import builtin
from mlflow_doctor.engine.notices import FAILURES, harmless, say_once

BUILT_IN = "built-in"


@dataclass(frozen=True)
class Registered:
    """A rule, and who offered it."""

    detector: Detector
    origin: str
    """`built-in`, or the plugin's package and version."""


class Registry:
    """The plugins, and the rules that they offer."""

    def __init__(self) -> None:
        self.failures: list[Skip] = []
        """The plugins that could not be loaded."""
        self._origins: dict[int, str] = {}
        """By the `id` of each rule that a plugin offered."""
        self._manager = pluggy.PluginManager(hookspecs.PROJECT)
        self._manager.add_hookspecs(hookspecs)
        self.add(builtin, BUILT_IN)

    def load_installed(self) -> None:
        for entry in sorted(entry_points(group=hookspecs.PROJECT), key=lambda entry: entry.name):
            try:
                self.add(entry.load(), _origin_of(entry))
            except FAILURES as error:
                reraise_if_from_signal()
                self.failures.append(Skip(f"plugin:{entry.name}", f"it failed to load: {describe(error)}"))
                say_once(f"the plugin {entry.name} failed to load, and is skipped: {describe(error)}")

    def add(self, plugin: object, origin: str) -> None:
        try:
            self._manager.register(plugin)
            for hook in self._manager.get_hookcallers(plugin) or ():
                for implementation in hook.get_hookimpls():
                    if implementation.plugin is plugin:
                        self._prepare(hook.name, implementation, origin)
        except FAILURES:
            if self._manager.is_registered(plugin):
                self._manager.unregister(plugin)
            raise
        for cached in ("_offered", "rules"):
            self.__dict__.pop(cached, None)

    def _prepare(self, hook: str, implementation: Any, origin: str) -> None:
        """Give an implementation a function that raises nothing, since pluggy ends a call at the first exception."""
        function = implementation.function
        what = f"{hook} of the plugin {implementation.plugin_name}"
        if hook == "doctor_read_log":  # Its errors are about the user's file, and are shown as such.
            return
        if implementation.wrapper or implementation.hookwrapper:
            implementation.function = partial(_wrap_harmlessly, what, function)
        elif hook == "doctor_detectors":
            offered = [as_detector(rule) for rule in function() or ()]
            self._origins |= dict.fromkeys(map(id, offered), origin)
            implementation.function = offered.copy
        else:
            implementation.function = partial(_call_harmlessly, what, function)

    def call(self, hook: str, **arguments: Any) -> list[Any]:
        """Return the result of each implementation of a hook that did not raise, from the last plugin to the first."""
        return getattr(self._manager.hook, hook)(**arguments) or []

    @cached_property
    def _offered(self) -> list[Registered]:
        found: list[Registered] = []
        for offered in reversed(self.call("doctor_detectors")):
            with harmless("a wrapper of doctor_detectors"):
                found += [Registered(as_detector(each), self._origins.get(id(each), "a wrapper")) for each in offered]
        return found

    @cached_property
    def rules(self) -> dict[str, Registered]:
        rules: dict[str, Registered] = {}
        for each in self._offered:
            rules.setdefault(each.detector.rule, each)
        return rules

    @property
    def direct_rules(self) -> set[str]:
        """The rules that judge evidence other than curves."""
        return {name for name, each in self.rules.items() if records_among(each.detector.needs)}

    @property
    def clashes(self) -> list[str]:
        """A message for each pair of rules that have one name."""
        return [
            f"Two rules are named {each.detector.rule!r}: one from {first.origin} and one from {each.origin}. "
            "Rename one, or uninstall its plugin."
            for position, each in enumerate(self._offered)
            for first in self._offered[:position]
            if first.detector.rule == each.detector.rule
        ]

    def has_plugin(self, hook: str) -> bool:
        """Return whether anyone but us implements the hook."""
        return any(each.plugin is not builtin for each in getattr(self._manager.hook, hook).get_hookimpls())

    def read_log(self, path: Path) -> Log:
        return self._manager.hook.doctor_read_log(path=path)

    def plugin_reads(self, path: Path) -> bool:
        try:
            return self._manager.subset_hook_caller("doctor_read_log", [builtin])(path=path) is not None
        except FAILURES as error:  # A DoctorError means that the file is the plugin's, and is unusable.
            reraise_if_from_signal()
            return isinstance(error, DoctorError)


def _origin_of(entry: EntryPoint) -> str:
    if entry.dist is None:
        return entry.name
    return f"{entry.dist.name} {entry.dist.version}"


def _call_harmlessly(what: str, function: Callable[..., Any], *arguments: Any) -> Any:
    with harmless(what):
        return function(*arguments)
    return None


def _wrap_harmlessly(what: str, function: Callable[..., Any], *arguments: Any) -> Generator[None, Any, Any]:
    """Run a plugin's hook wrapper. If that fails, the result passes through unchanged."""
    wrapper = None
    with harmless(what):
        started = function(*arguments)
        next(started)
        wrapper = started
    result = yield
    with harmless(what):
        try:
            if wrapper is not None:
                wrapper.send(result)
        except StopIteration as end:
            return end.value
    return result


def as_detector(rule: type[Detector] | Detector) -> Detector:
    """Return an instance of a rule, or raise TypeError with what is wrong with its declaration."""
    detector = rule
    if isinstance(rule, type):
        detector = rule()
    if not isinstance(detector, Detector):
        raise TypeError(f"{rule!r} is not a Detector")
    if not re.fullmatch(r"[a-z0-9]+(-[a-z0-9]+)*", str(getattr(detector, "rule", ""))):
        raise TypeError(f"{type(detector).__name__}.rule must be a name in kebab case, such as 'reward-stuck'")
    for name in ("needs", "uses", "explains"):
        _check_declared(f"{type(detector).__name__}.{name}", getattr(detector, name))
    return detector


def _check_declared(attribute: str, declared: Sequence[object]) -> None:
    if isinstance(declared, str):
        raise TypeError(f"{attribute} must be a tuple, as in ({declared!r},)")
    if isinstance(declared, type):
        raise TypeError(f"{attribute} must be a tuple, as in ({declared.__name__},)")
    for each in declared:
        is_record_class = isinstance(each, type) and issubclass(each, Measurement) and hasattr(each, "kind")
        if not (isinstance(each, str) or is_record_class):
            raise TypeError(f"{attribute} holds {each!r}, which is neither a name nor a Measurement class with a kind")


@cache
def registry() -> Registry:
    """Return the built-in rules and those of every installed plugin."""
    found = Registry()
    found.load_installed()
    return found
