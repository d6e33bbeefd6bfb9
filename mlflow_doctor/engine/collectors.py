"""The collectors of one live run, called so that a failure in one affects no other."""

from __future__ import annotations

from collections.abc import Iterable

from mlflow_doctor.core.collector import Collector, RunContext
from mlflow_doctor.core.evidence.store import EvidenceStore, Gathered, checked
from mlflow_doctor.engine.notices import harmless
from mlflow_doctor.engine.registry import registry


class CollectorGroup:
    """Starts, asks and stops collectors."""

    def __init__(self) -> None:
        self._by_name: dict[str, list[Collector]] = {}
        self._running: list[Collector] = []

    def start(self, collectors: Iterable[Collector]) -> None:
        """Start these. They take the place of any earlier ones of their names, as a second trainer's callback does."""
        started: dict[str, list[Collector]] = {}
        for collector in collectors:
            with harmless(f"starting {type(collector).__name__}"):
                name = collector.name or type(collector).__name__
                collector.start()
                self._running.append(collector)
                started.setdefault(name, []).append(collector)
        self._by_name = self._by_name | started

    def collect(self, wait: bool) -> EvidenceStore:
        evidence = EvidenceStore()
        for name, collectors in self._by_name.items():
            gathered: list[Gathered] = []
            for collector in collectors:
                with harmless(type(collector).__name__):
                    gathered += checked(collector.collect(wait))
            evidence.put(name, gathered)
        return evidence

    def stop(self) -> None:
        running = self._running
        self._running = []
        for collector in running:
            with harmless(f"stopping {type(collector).__name__}"):
                collector.stop()


def plugin_collectors(context: RunContext) -> list[Collector]:
    collectors: list[Collector] = []
    for offered in registry().call("doctor_collectors", context=context):
        with harmless("a plugin's doctor_collectors"):
            collectors += offered
    return collectors
