"""Installs the hooks once torch is imported. `import mlflow` imports this module, so it loads nothing until then."""

from __future__ import annotations

import sys
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from importlib.machinery import ModuleSpec
    from types import ModuleType


def when_torch_is_imported(action: Callable[[], None]) -> None:
    when_imported("torch", action)


def when_imported(name: str, action: Callable[[], None]) -> None:
    """Call `action` now if the module is imported, and otherwise when it is."""
    if sys.modules.get(name) is not None:
        action()
    elif not any(isinstance(finder, _Import) and finder.action == action for finder in sys.meta_path):
        sys.meta_path.insert(0, _Import(name, action))


class _Import:
    """An import finder that finds nothing itself, and has the module's own loader tell us when it is done."""

    def __init__(self, name: str, action: Callable[[], None]) -> None:
        self.name, self.action = name, action
        self._searching = False

    def find_spec(self, name: str, path: Any = None, target: Any = None) -> ModuleSpec | None:
        if name != self.name or self._searching:
            return None
        from importlib.util import find_spec

        self._searching = True
        try:
            spec = find_spec(name)
        finally:
            self._searching = False
        loader: Any = spec and spec.loader
        if getattr(loader, "name", None) != name:  # A loader that serves other modules too is not ours to change.
            return spec
        execute = loader.exec_module

        def exec_module(module: ModuleType) -> None:
            vars(loader).pop("exec_module", None)
            execute(module)
            self.action()

        loader.exec_module = exec_module
        return spec
