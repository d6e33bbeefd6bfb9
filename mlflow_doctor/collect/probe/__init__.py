"""The probe: plain observations of a PyTorch loop, made from inside it. `core/loop.py` describes them.

`import mlflow` imports this module, so it loads nothing until torch is there.
"""

from __future__ import annotations

import sys
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from importlib.machinery import ModuleSpec
    from types import ModuleType

    from mlflow_doctor.collect.probe.collector import LoopCollector

__all__ = ["LoopCollector", "wake_with_torch"]


def wake_with_torch() -> None:
    """Install the hooks now if torch is imported, and otherwise when it is."""
    if sys.modules.get("torch") is not None:
        _wake()
    elif not any(isinstance(finder, _TorchImport) for finder in sys.meta_path):
        sys.meta_path.insert(0, _TorchImport())


def _wake() -> None:
    from mlflow_doctor.collect.probe.attach.audience import AUDIENCE

    AUDIENCE.wake()


class _TorchImport:
    """An import finder that finds nothing itself, and has torch's own loader tell us when it is done."""

    def __init__(self) -> None:
        self._searching = False

    def find_spec(self, name: str, path: Any = None, target: Any = None) -> ModuleSpec | None:
        if name != "torch" or self._searching:
            return None
        from importlib.util import find_spec

        self._searching = True
        try:
            spec = find_spec(name)
        finally:
            self._searching = False
        loader: Any = spec and spec.loader
        if getattr(loader, "name", None) != name:  # a loader that serves other modules too is not ours to change
            return spec

        def exec_module(module: ModuleType) -> None:
            del loader.exec_module
            loader.exec_module(module)
            _wake()

        loader.exec_module = exec_module
        return spec


def __getattr__(name: str) -> Any:
    if name == "LoopCollector":
        from mlflow_doctor.collect.probe.collector import LoopCollector

        return LoopCollector
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
