"""Connects the PyTorch probe to the plugins. `import mlflow` imports this module, so it loads nothing until asked."""

from __future__ import annotations

import os
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING

from mlflow_doctor.collect.torch.probe import Probe
from mlflow_doctor.collect.torch.waking import when_imported

if TYPE_CHECKING:
    from mlflow_doctor.collect.torch.collector import LoopCollector
    from mlflow_doctor.collect.torch.observer import LoopObserver
    from mlflow_doctor.core.collector import Collector, RunContext

PROBE = Probe()
"""A process has one torch to patch, and so one probe. Nothing in `collect` can reach it unless it is passed in."""

if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=PROBE.forget_runs)


def install_probe(open_resumed: Callable[[], None] | None = None) -> None:
    """Patch torch now if it is imported, and otherwise when it is."""
    if open_resumed is not None:
        PROBE.open_resumed = open_resumed
    when_imported("torch", _wake)


def loop_collector(context: RunContext, extra_observers: Sequence[LoopObserver] = ()) -> LoopCollector:
    """Return a collector that watches the run's loop with the observers of all plugins, and with these."""
    from mlflow_doctor.collect.torch.collector import LoopCollector
    from mlflow_doctor.engine.notices import say_failed

    def make_observers(context: RunContext) -> list[LoopObserver]:
        return [*_plugin_observers(context), *extra_observers]

    return LoopCollector(PROBE, context, make_observers, say_failed)


def probe_collectors(context: RunContext) -> list[Collector]:
    """Return all the collectors that the probe feeds."""
    from mlflow_doctor.collect.torch.collector import InferenceCollector

    loop = loop_collector(context)
    return [loop, InferenceCollector(loop)]


def _wake() -> None:
    from mlflow_doctor.collect.torch.collector import wake
    from mlflow_doctor.engine.notices import say_failed

    wake(PROBE, _plugin_observers, say_failed)


def _plugin_observers(context: RunContext) -> list[LoopObserver]:
    from mlflow_doctor.collect.torch.observer import LoopObserver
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
