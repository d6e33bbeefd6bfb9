"""Loads the plugins, our own among them, and calls their hooks so that none can break another."""

from __future__ import annotations

import re
from dataclasses import dataclass
from functools import cache
from importlib.metadata import entry_points
from pathlib import Path
from typing import Any

import pluggy

from mlflow_doctor import hookspecs
from mlflow_doctor.core.detector import Detector
from mlflow_doctor.core.errors import describe
from mlflow_doctor.core.log import Log
from mlflow_doctor.core.report import Skip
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
        self.rules: dict[str, Registered] = {}
        self.failures: list[Skip] = []
        """The plugins that could not be loaded."""
        self.clashes: list[str] = []
        self._manager = pluggy.PluginManager(hookspecs.PROJECT)
        self._manager.add_hookspecs(hookspecs)
        self.add(builtin, BUILT_IN)

    def load_installed(self) -> None:
        for entry in sorted(entry_points(group=hookspecs.PROJECT), key=lambda entry: entry.name):
            try:
                self.add(entry.load(), f"{entry.dist.name} {entry.dist.version}" if entry.dist else entry.name)
            except FAILURES as error:
                self.failures.append(Skip(f"plugin:{entry.name}", f"it failed to load: {describe(error)}"))
                say_once(f"the plugin {entry.name} failed to load, and is skipped: {describe(error)}")

    def add(self, plugin: object, origin: str) -> None:
        try:
            self._manager.register(plugin)
            offered = [
                as_detector(rule)
                for implementation in self._manager.hook.doctor_detectors.get_hookimpls()
                if implementation.plugin is plugin
                for rule in implementation.function() or ()  # type: ignore[attr-defined]
            ]
        except FAILURES:
            if self._manager.is_registered(plugin):
                self._manager.unregister(plugin)
            raise
        for detector in offered:
            if first := self.rules.get(detector.rule):
                self.clashes.append(
                    f"Two rules are named {detector.rule!r}: one from {first.origin} and one from {origin}. "
                    "Rename one, or uninstall its plugin."
                )
            else:
                self.rules[detector.rule] = Registered(detector, origin)

    def call(self, hook: str, **arguments: Any) -> list[Any]:
        """The results of each implementation of a hook that did not raise."""
        results = []
        for implementation in reversed(getattr(self._manager.hook, hook).get_hookimpls()):
            with harmless(f"{hook} of the plugin {implementation.plugin_name}"):
                results.append(implementation.function(*(arguments[name] for name in implementation.argnames)))
        return [result for result in results if result is not None]

    def has_plugin(self, hook: str) -> bool:
        """Whether anyone but us implements the hook."""
        return any(each.plugin is not builtin for each in getattr(self._manager.hook, hook).get_hookimpls())

    def read_log(self, path: Path) -> Log:
        return self._manager.hook.doctor_read_log(path=path)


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
