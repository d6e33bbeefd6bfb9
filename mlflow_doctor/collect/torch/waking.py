"""Acts once a library is imported. `import mlflow` imports this module, so it loads nothing until then."""

from __future__ import annotations

import sys
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from importlib.machinery import ModuleSpec
    from types import ModuleType


def when_imported(name: str, action: Callable[..., None], *arguments: object) -> None:
    """Call `action` with the arguments now if the module is imported, and otherwise when it is."""
    if sys.modules.get(name) is not None:
        action(*arguments)
        return
    finder = _ImportWatcher(name, action, arguments)
    if finder not in sys.meta_path:
        sys.meta_path.insert(0, finder)


@dataclass(unsafe_hash=True)
class _ImportWatcher:
    """An import finder that finds nothing itself, and has the module's own loader tell us when it is done."""

    name: str
    action: Callable[..., None]
    arguments: tuple[object, ...]
    is_searching: bool = field(default=False, compare=False)

    def find_spec(self, name: str, path: Sequence[str] | None, target: ModuleType | None = None) -> ModuleSpec | None:
        if name != self.name or self.is_searching:
            return None
        from importlib.util import find_spec

        self.is_searching = True
        try:
            spec = find_spec(name)
        finally:
            self.is_searching = False
        # A loader that serves other modules too is not ours to change.
        if spec is not None and getattr(spec.loader, "name", None) == name:
            self._act_after(spec.loader)
        return spec

    def _act_after(self, loader: Any) -> None:
        execute = loader.exec_module

        def exec_module(module: ModuleType) -> None:
            vars(loader).pop("exec_module", None)
            execute(module)
            self.action(*self.arguments)

        loader.exec_module = exec_module
