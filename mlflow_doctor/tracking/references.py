"""References in a tracking store: the runs that the settings name, or else those tagged `doctor.reference=true`."""

from __future__ import annotations

import contextlib
import hashlib
import os
import threading
from pathlib import Path
from typing import Any

from mlflow.entities import Run as MlflowRun

from mlflow_doctor.analysis.compare.profile import COMPARED_ROLES
from mlflow_doctor.core.by_dataset import split_by_dataset
from mlflow_doctor.core.by_training import last_training
from mlflow_doctor.core.collector import Collector, RunContext
from mlflow_doctor.core.config import Config
from mlflow_doctor.core.errors import InputError, describe
from mlflow_doctor.core.evidence.data import LoggedDatasets
from mlflow_doctor.core.evidence.measurement import Measurement, Missing
from mlflow_doctor.core.evidence.references import References
from mlflow_doctor.core.roles import recognise
from mlflow_doctor.core.run import Run
from mlflow_doctor.core.signals import reraise_if_from_signal
from mlflow_doctor.engine.notices import say_once
from mlflow_doctor.engine.references import Reference, as_evidence, read_file, reference_from
from mlflow_doctor.engine.run_ids import is_run_id
from mlflow_doctor.tracking import dialects, reading, stored
from mlflow_doctor.tracking.client import TrackedRun
from mlflow_doctor.tracking.run_names import NoSuchRun, SeveralRuns, find_run

REFERENCE_TAG = "doctor.reference"
_MOST_TAGGED = 10
"""The newest are used."""
_MOST_CURVES = 12
_CLOSING_WAIT = 6.0
"""Seconds. The report must still be written within the time that the end of a run may take."""


class ReferenceCollector(Collector):
    """Looks up the references afresh for one live run, in the background."""

    name = References.kind

    def __init__(self, context: RunContext, tracked: TrackedRun) -> None:
        self._context = context
        self._tracked = tracked
        self._evidence: list[Measurement] = [Missing(References.kind, "the references had not been read yet")]
        # A thread that was kept here would be freed by the garbage collector, in the user's thread. Its finaliser would
        # then discard the exception of any signal that came during the collection.
        self._is_read = threading.Event()
        self._is_started = False

    def start(self) -> None:
        if not self._is_started:
            finder = ReferenceFinder(self._tracked.client)
            self._is_started = True
            self._tracked.in_background(lambda: self._look_up(finder), "mlflow-doctor-references")

    def _look_up(self, finder: ReferenceFinder) -> None:
        tracked = self._tracked
        try:
            found = finder.evidence_for(tracked.run_id, tracked.experiment_id, self._context.config)
        except Exception as error:
            reraise_if_from_signal()
            found = [Missing(References.kind, f"the references could not be looked up: {describe(error)}")]
        self._evidence = found or [Missing(References.kind, References.when_missing)]
        self._is_read.set()
        if found:
            self._context.request_check()

    def collect(self, wait: bool) -> list[Measurement]:
        if wait and self._is_started:
            self._is_read.wait(_CLOSING_WAIT)
        return self._evidence


class ReferenceFinder:
    """Reads each reference once, however many runs are judged against it. Safe to share between threads."""

    def __init__(self, client: Any) -> None:
        self._client = client
        self._folder = Path.cwd()  # The script may change directory before a file is read.
        self._lock = threading.RLock()
        self._tagged: dict[str, list[str]] = {}
        self._runs: dict[str, MlflowRun | None] = {}
        self._meant: dict[tuple[str, str], str] = {}
        """By the entry, and the experiment that it was given for."""
        self._unresolved: dict[tuple[str, str], str] = {}
        """Why each of these entries is neither a file nor one run."""
        self._read: dict[tuple[str, str], Reference] = {}

    def evidence_for(self, run_id: str, experiment_id: str, config: Config) -> list[Measurement]:
        entries = [entry for entry in self.entries(experiment_id, config) if entry != run_id]
        return as_evidence([self.read(entry, config, experiment_id) for entry in entries])

    def fingerprint(self, experiment_id: str, config: Config) -> str:
        """Return a hash that changes when the references, or what they hold, do. It is empty if there are none."""
        states = [(entry, self._state(entry)) for entry in self.entries(experiment_id, config)]
        if not states:
            return ""
        return hashlib.sha256(repr(sorted(states)).encode()).hexdigest()[:16]

    def resolve(self, entry: str, experiment_id: str = "") -> str:
        """Return the id of the run that an entry names. A path stays as it is, and so does what names no one run.

        A name is looked up in this experiment first.
        """
        if is_run_id(entry) or os.path.exists(self._folder / os.path.expanduser(entry)):
            return entry
        with self._lock:
            if (entry, experiment_id) not in self._meant:
                self._meant[entry, experiment_id] = self._look_up(entry, experiment_id)
            return self._meant[entry, experiment_id]

    def _look_up(self, entry: str, experiment_id: str) -> str:
        try:
            run = find_run(self._client, entry, home=experiment_id)
        except NoSuchRun:
            problem = f"The reference {entry} is neither a file nor a run."
        except SeveralRuns as error:
            problem = f"The reference {entry} is ambiguous, since {error}"
            if experiment_id:  # The runs are judged all the same, so nothing else would tell the user.
                say_once(problem)
        except InputError as error:
            problem = str(error)
        else:
            self._runs[run.info.run_id] = run
            return run.info.run_id
        self._unresolved[entry, experiment_id] = problem.removesuffix(".")
        return entry

    def read(self, entry: str, config: Config, experiment_id: str = "") -> Reference:
        """Return the reference for an entry that has been resolved. One that cannot be read says why."""
        key = (entry, repr(sorted(config.roles.items())))
        with self._lock:
            if (entry, experiment_id) in self._unresolved:
                return Reference(problem=self._unresolved[entry, experiment_id])
            if key not in self._read:
                self._read[key] = self._read_afresh(entry, config)
            return self._read[key]

    def _read_afresh(self, entry: str, config: Config) -> Reference:
        try:
            if self._is_run(entry):
                return self._read_run(entry, config)
            return read_file(entry, config, self._folder)
        except InputError as error:
            return Reference(problem=str(error).removesuffix("."))
        except Exception as error:
            reraise_if_from_signal()
            return Reference(problem=f"The reference {entry} could not be read: {describe(error)}")

    def entries(self, experiment_id: str, config: Config) -> list[str]:
        """Return the run ids and paths of the references."""
        if config.reference:
            return list(dict.fromkeys(self.resolve(entry, experiment_id) for entry in config.reference))
        with self._lock:
            if experiment_id not in self._tagged:
                runs = [
                    run
                    for wanted in dialects.true_tag_filters(self._client.tracking_uri, REFERENCE_TAG)
                    for run in self._client.search_runs([experiment_id], wanted, max_results=_MOST_TAGGED)
                ]
                self._runs |= {run.info.run_id: run for run in runs}
                self._tagged[experiment_id] = [run.info.run_id for run in runs]
            return self._tagged[experiment_id]

    def _run(self, run_id: str) -> MlflowRun | None:
        with self._lock:
            if run_id not in self._runs:
                try:
                    self._runs[run_id] = self._client.get_run(run_id)
                except Exception as error:
                    reraise_if_from_signal()
                    if getattr(error, "error_code", None) != "RESOURCE_DOES_NOT_EXIST":
                        raise
                    self._runs[run_id] = None
            return self._runs[run_id]

    def _is_run(self, entry: str) -> bool:
        return entry in self._runs or is_run_id(entry)

    def _state(self, entry: str) -> str:
        if self._is_run(entry):
            run = self._run(entry)
            return repr(run and (run.info.lifecycle_stage, run.info.end_time, sorted(run.data.metrics.items())))
        try:
            status = (self._folder / Path(entry).expanduser()).stat()
        except OSError:
            reraise_if_from_signal()
            return "missing"
        return f"{status.st_size} {status.st_mtime_ns}"

    def _read_run(self, run_id: str, config: Config) -> Reference:
        client = self._client
        run = self._run(run_id)
        if run is None:
            raise InputError(f"The reference run {run_id} does not exist.")
        name = f"run {run_id}"
        if run.info.run_name:
            name = f"run {run.info.run_name} ({run_id[:8]})"
        if run.info.lifecycle_stage == "deleted":
            raise InputError(f"The reference {name} has been deleted.")
        losses = [key for key in run.data.metrics if recognise(key, config.roles).role in COMPARED_ROLES]
        losses.sort(key=lambda key: recognise(key, config.roles).rank)
        series = [reading.read_series(client, run_id, key) for key in losses[:_MOST_CURVES]]
        params = run.data.params
        last = reading.summaries_of_unread(reading.latest_metrics(run), (), {})
        evidence = stored.read_evidence(client, run)
        evidence.put("store", [logged_datasets(run)])
        diagnoses = None
        with contextlib.suppress(InputError):  # Without its report, only the diagnoses go uncompared.
            report = stored.read_report(client, run)
            if report:
                diagnoses = report.diagnoses
        curves = last_training(split_by_dataset(series, evidence), config.roles)
        whole = Run(run_id, name, curves, last, params, run.data.tags, evidence)
        return reference_from(whole, name, diagnoses)


def logged_datasets(run: MlflowRun) -> LoggedDatasets:
    """Return the name and digest of each dataset that was given to `log_input`, by its context."""
    described: dict[str, set[str]] = {}
    if not run.inputs:
        return LoggedDatasets({})
    for logged in run.inputs.dataset_inputs:
        context = next((tag.value for tag in logged.tags if tag.key == "mlflow.data.context"), "logged")
        described.setdefault(f"{context} dataset", set()).add(f"{logged.dataset.name} {logged.dataset.digest}")
    return LoggedDatasets({context: ", ".join(sorted(names)) for context, names in described.items()})
