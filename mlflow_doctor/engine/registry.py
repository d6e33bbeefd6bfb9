"""Loads the plugins, our own among them, and calls their hooks so that none can break another."""

from __future__ import annotations

import re
from collections.abc import Callable, Generator
from dataclasses import dataclass
from functools import cache, cached_property, partial
from importlib.metadata import entry_points
from pathlib import Path
from typing import Any

import pluggy

from mlflow_doctor import hookspecs
from mlflow_doctor.core.detector import Detector
from mlflow_doctor.core.errors import DoctorError, describe
from mlflow_doctor.core.log import Log
from mlflow_doctor.core.report import Skip
from mlflow_doctor.core.run import EVIDENCE_KINDS
from mlflow_doctor.core.signals import reraise_if_from_signal
from mlflow_doctor.engine import builtin
from mlflow_doctor.engine.notices import FAILURES, harmless, say_once

BUILT_IN = "built-in"


@dataclass(frozen=True)
class Registered:
    detector: Detector
    origin: str
    """`built-in`, or the plugin's package and version."""


class Registry:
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
                self.add(entry.load(), f"{entry.dist.name} {entry.dist.version}" if entry.dist else entry.name)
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
        """Pluggy ends a call at the first exception, so each implementation is given a function that raises none."""
        function, what = implementation.function, f"{hook} of the plugin {implementation.plugin_name}"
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
        """The results of each implementation of a hook that did not raise, from the last plugin to the first."""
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
        return {name for name, each in self.rules.items() if EVIDENCE_KINDS.keys() & set(each.detector.needs)}

    @property
    def clashes(self) -> list[str]:
        return [
            f"Two rules are named {each.detector.rule!r}: one from {first.origin} and one from {each.origin}. "
            "Rename one, or uninstall its plugin."
            for position, each in enumerate(self._offered)
            for first in self._offered[:position]
            if first.detector.rule == each.detector.rule
        ]

    def has_plugin(self, hook: str) -> bool:
        """Whether anyone but us implements the hook."""
        return any(each.plugin is not builtin for each in getattr(self._manager.hook, hook).get_hookimpls())

    def read_log(self, path: Path) -> Log:
        return self._manager.hook.doctor_read_log(path=path)

    def plugin_reads(self, path: Path) -> bool:
        try:
            return self._manager.subset_hook_caller("doctor_read_log", [builtin])(path=path) is not None
        except FAILURES as error:  # A DoctorError means that the file is the plugin's, and is unusable.
            reraise_if_from_signal()
            return isinstance(error, DoctorError)


def _call_harmlessly(what: str, function: Callable[..., Any], *arguments: Any) -> Any:
    with harmless(what):
        return function(*arguments)
    return None


def _wrap_harmlessly(what: str, function: Callable[..., Any], *arguments: Any) -> Generator[None, Any, Any]:
    """Runs a plugin's hook wrapper. If that fails, the result passes through unchanged."""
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
    detector = rule() if isinstance(rule, type) else rule
    if not isinstance(detector, Detector):
        raise TypeError(f"{rule!r} is not a Detector")
    if not re.fullmatch(r"[a-z0-9]+(-[a-z0-9]+)*", str(getattr(detector, "rule", ""))):
        raise TypeError(f"{type(detector).__name__}.rule must be a name in kebab case, such as 'reward-stuck'")
    for name in ("needs", "uses", "explains"):
        if isinstance(names := getattr(detector, name), str):
            raise TypeError(f"{type(detector).__name__}.{name} must be a tuple, as in ({names!r},)")
    return detector


@cache
def registry() -> Registry:
    """The built-in rules and those of every installed plugin."""
    found = Registry()
    found.load_installed()
    return found
