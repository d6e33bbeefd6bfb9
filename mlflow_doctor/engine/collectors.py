"""The collectors of one live run, called so that a failure in one affects no other."""

from __future__ import annotations

from collections.abc import Iterable
from typing import Any

from mlflow_doctor.core import storage
from mlflow_doctor.core.collector import Collector, RunContext
from mlflow_doctor.engine.notices import harmless
from mlflow_doctor.engine.registry import registry


class CollectorGroup:
    def __init__(self) -> None:
        self._started: list[Collector] = []
        self._running: list[Collector] = []

    def start(self, collectors: Iterable[Collector]) -> None:
        for collector in collectors:
            with harmless(f"starting {type(collector).__name__}"):
                collector.start()
                self._started.append(collector)
                self._running.append(collector)

    def collect(self, wait: bool) -> dict[str, Any]:
        evidence: dict[str, Any] = {}
        for collector in self._started:
            with harmless(type(collector).__name__):
                found = collector.collect(wait)
                if not type(collector).__module__.startswith("mlflow_doctor."):
                    # A plugin's evidence that cannot be stored must not cost the whole report.
                    storage.dumps_verbatim(found)
                evidence.update(found)
        return evidence

    def stop(self) -> None:
        running, self._running = self._running, []
        for collector in running:
            with harmless(f"stopping {type(collector).__name__}"):
                collector.stop()


def plugin_collectors(context: RunContext) -> list[Collector]:
    collectors: list[Collector] = []
    for offered in registry().call("doctor_collectors", context=context):
        with harmless("a plugin's doctor_collectors"):
            collectors += offered
    return collectors
