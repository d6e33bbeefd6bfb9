"""The collectors that measure the machine, the data and resource use of a live MLflow run."""

from __future__ import annotations

import threading
from dataclasses import replace
from typing import Any

from mlflow_doctor.collect.machine.disks import Destinations, find_places, mounts
from mlflow_doctor.collect.machine.snapshot import take_snapshot, with_job_now
from mlflow_doctor.collect.machine.ticker import ticker
from mlflow_doctor.collect.machine.usage import UsageCollector
from mlflow_doctor.core.collector import Collector, RunContext
from mlflow_doctor.core.errors import describe
from mlflow_doctor.core.evidence.machine import DiskPlace, Machine
from mlflow_doctor.core.evidence.measurement import Measurement, Missing
from mlflow_doctor.core.run import Run
from mlflow_doctor.core.signals import ignoring, reraise_if_from_signal
from mlflow_doctor.tracking import earlier_machines
from mlflow_doctor.tracking.client import TrackedRun
from mlflow_doctor.tracking.datasets import DatasetCollector

_SNAPSHOT_WAIT = 3.0
_STORE_WAIT = 1.0
_OUTPUT_PARAMS = ("output_dir", "out_dir", "save_dir", "checkpoint_dir", "ckpt_dir", "default_root_dir", "work_dir")


def collectors(context: RunContext, tracked: TrackedRun) -> list[Collector]:
    machine = MachineCollector(context, tracked)
    return [machine, UsageCollector(context, machine.places), DatasetCollector(context)]


class MachineCollector(Collector):
    """Takes the snapshot in a thread, and again when the job has had time to log its params."""

    name = Machine.kind

    def __init__(self, context: RunContext, tracked: TrackedRun) -> None:
        self._context = context
        self._tracked = tracked
        self._machine: Machine | None = None
        self._why_not = "the inspection of the machine had not finished"
        self._destinations = Destinations(tracking_uri=tracked.tracking_uri)
        self._lock = threading.Lock()
        self._taken = threading.Event()
        self._compared = threading.Event()
        self._started = False
        self._stopped = False
        self._settling = False

    def start(self) -> None:
        self._stopped = False
        if not self._started:
            self._started = True
            ticker.add(self._settle)
            self._tracked.in_background(self._inspect, "mlflow-doctor-machine")

    def stop(self) -> None:
        ticker.remove(self._settle)
        self._update()
        self._stopped = True

    def places(self) -> list[DiskPlace]:
        """Return the places that the run writes to, as far as they are known yet."""
        if not self._machine:
            return []
        return self._machine.places

    def collect(self, wait: bool) -> list[Measurement]:
        if wait:
            self._wait_for_inspection()
        if not self._stopped:
            self._update()
        # Until the comparison, a warning that this sweep has already had would be printed again.
        if self._machine and self._compared.is_set():
            return [self._machine]
        return [Missing(Machine.kind, self._why_not)]

    def _wait_for_inspection(self) -> None:
        if not self._taken.wait(_SNAPSHOT_WAIT):
            return
        self._compared.wait(_STORE_WAIT)
        self._compared.set()  # A slow store costs only the comparison with earlier runs.
        is_rented = self._machine and self._machine.provider
        ended_unsettled = self._stopped and not self._settling
        if is_rented and ended_unsettled:
            thread = self._tracked.in_background(self._settle, "mlflow-doctor-machine")
            if thread:
                thread.join(_STORE_WAIT)

    def _update(self, **changes: Any) -> None:
        with self._lock:
            if self._machine:
                self._machine = with_job_now(replace(self._machine, **changes))

    def _inspect(self) -> None:
        try:
            if self._tracked.known is not None:  # Otherwise it takes a call to the store, which `_settle` makes.
                self._destinations = replace(self._destinations, artifact_uri=self._tracked.artifact_uri)
            machine = take_snapshot(self._destinations, asked=self._context.config.strict)
            self._machine = machine
        except Exception as error:
            reraise_if_from_signal()
            self._why_not = f"the inspection of the machine failed: {describe(error)}"
        else:
            self._taken.set()
            self._compare_with_earlier_runs(machine)
        self._taken.set()
        self._compared.set()
        self._context.request_check()

    def _compare_with_earlier_runs(self, machine: Machine) -> None:
        # Other runs may be unreadable or forbidden to this user. The rules then do without them.
        with ignoring(Exception):
            self._update(already_raised=earlier_machines.already_raised(self._tracked, machine, self._context.config))
        with ignoring(Exception):
            self._update(baseline=earlier_machines.baseline(self._tracked, machine))

    def _settle(self) -> None:
        """Find the places that the run writes to again, now that its params may name an output folder."""
        if self._machine is None:
            return
        self._settling = True
        ticker.remove(self._settle)
        places = self._machine.places
        with ignoring(Exception):  # Without the store, the working folder stands for the output folder.
            stored = self._tracked.client.get_run(self._tracked.run_id)
            output = Run(params=stored.data.params).param(*_OUTPUT_PARAMS)
            if output and "://" in output:
                places = [place for place in places if place.kind != "working"]
            elif output or not self._destinations.artifact_uri:
                destinations = replace(self._destinations, output=output, artifact_uri=stored.info.artifact_uri)
                places = find_places(destinations, mounts())
        self._update(places=places, settled=True)
        self._context.request_check()
