"""The probe, as a run's collector."""

from collections.abc import Mapping
from typing import Any

from mlflow_doctor.collect.probe import wake_with_torch
from mlflow_doctor.collect.probe.attach.audience import AUDIENCE
from mlflow_doctor.collect.probe.recording.watch import Watch
from mlflow_doctor.core.collector import Collector, RunContext
from mlflow_doctor.core.run import unavailable


class LoopCollector(Collector):
    """The newest one that is started owns what is seen. Started again after `stop`, it carries on."""

    def __init__(self, context: RunContext) -> None:
        self._watch = Watch(context.config, context.request_look)

    def start(self) -> None:
        self._watch.begin()
        AUDIENCE.open(self._watch)
        wake_with_torch()
        self._watch.start_tracing()

    def collect(self, wait: bool) -> Mapping[str, Any]:
        if failure := AUDIENCE.failure or self._watch.failure:
            return {"loop": unavailable(failure)}
        loop = self._watch.observations(wait)
        return {} if loop is None else {"loop": loop}

    def stop(self) -> None:
        AUDIENCE.close(self._watch)
        self._watch.end()
