"""Connects the PyTorch probe to the plugins. `import mlflow` imports this module, so it loads nothing until asked."""

from __future__ import annotations

from collections.abc import Callable
from typing import TYPE_CHECKING

from mlflow_doctor.collect.torch.router import ROUTER
from mlflow_doctor.collect.torch.waking import when_torch_is_imported

if TYPE_CHECKING:
    from mlflow_doctor.collect.loop.observer import LoopObserver
    from mlflow_doctor.collect.torch.collector import LoopCollector
    from mlflow_doctor.core.collector import RunContext


def install_probe(open_resumed: Callable[[], None] | None = None) -> None:
    """Install the hooks now if torch is imported, and otherwise when it is."""
    ROUTER.open_resumed = open_resumed or ROUTER.open_resumed
    when_torch_is_imported(_wake)


def _wake() -> None:
    from mlflow_doctor.collect.torch.collector import wake
    from mlflow_doctor.engine.notices import say_failed

    wake(loop_observers, say_failed)


def loop_collector(context: RunContext) -> LoopCollector:
    from mlflow_doctor.collect.torch.collector import LoopCollector
    from mlflow_doctor.engine.notices import say_failed

    return LoopCollector(context, loop_observers, say_failed)


def loop_observers(context: RunContext) -> list[LoopObserver]:
    from mlflow_doctor.collect.loop.observer import LoopObserver
    from mlflow_doctor.engine.notices import harmless
    from mlflow_doctor.engine.registry import registry

    observers: list[LoopObserver] = []
    for offered in reversed(registry().call("doctor_loop_observers", context=context)):
        with harmless("a plugin's doctor_loop_observers"):
            for observer in offered:
                if not isinstance(observer, LoopObserver):
                    raise TypeError(f"{observer!r} is not an instance of LoopObserver")
                observers.append(observer)
    return observers
