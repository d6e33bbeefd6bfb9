"""The only place outside the probe that imports it. `import mlflow` imports this module, so it loads nothing."""

from __future__ import annotations

from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from mlflow_doctor.core.collector import Collector, RunContext


def install_probe() -> None:
    """Install the hooks now if torch is imported, and otherwise when it is."""
    from mlflow_doctor.collect.probe import wake_with_torch

    wake_with_torch()


def loop_collector(context: RunContext) -> Collector:
    from mlflow_doctor.collect.probe import LoopCollector

    return LoopCollector(context)
