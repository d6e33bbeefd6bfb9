"""An MLflow run as the store of a `LiveRun`."""

from __future__ import annotations

import functools
import tempfile
from collections.abc import Callable, Mapping
from dataclasses import replace
from pathlib import Path

from mlflow import MlflowClient
from mlflow.entities import Run as MlflowRun

from mlflow_doctor.collect.fits.collector import FitCollector
from mlflow_doctor.collect.source.collector import SourceCollector
from mlflow_doctor.core.collector import Collector, RunContext
from mlflow_doctor.core.errors import InputError
from mlflow_doctor.core.report import Report
from mlflow_doctor.core.signals import ignoring
from mlflow_doctor.engine.builder import Saved
from mlflow_doctor.engine.notices import harmless, say
from mlflow_doctor.engine.probe import probe_collectors
from mlflow_doctor.engine.store import StoredRun
from mlflow_doctor.tracking import reading, stored, sweeps, tags
from mlflow_doctor.tracking.artifacts import replace_file
from mlflow_doctor.tracking.client import RunClient, TrackedRun
from mlflow_doctor.tracking.dataset_points import DatasetPointsCollector
from mlflow_doctor.tracking.dialects import run_url
from mlflow_doctor.tracking.forks import between_forks
from mlflow_doctor.tracking.importance import ImportanceCollector
from mlflow_doctor.tracking.references import ReferenceCollector, logged_datasets
from mlflow_doctor.tracking.show_command import show_command


class LiveStore:
    """Reads and writes one run of a tracking store, and lists the collectors that such a run has."""

    def __init__(self, tracking_uri: str, run_id: str, is_resumed: bool) -> None:
        self._client = RunClient(MlflowClient(tracking_uri))
        self._run_id = run_id
        self._tracked = TrackedRun(self._client, run_id, tracking_uri)
        self.dataset_points = DatasetPointsCollector()
        self.fits = FitCollector()
        self.is_resumed = is_resumed
        self.show_command = show_command(run_id, tracking_uri)
        self.allows_threads = self._client.allows_threads
        self._saved: Saved | None = None
        """What was stored with the run before. A resumed run has yet to read it."""
        if not is_resumed:
            self._saved = Saved()
        self._our_state: str | None = None
        """The value that we last gave the `doctor.checked` tag."""

    def remember(self, run: MlflowRun) -> None:
        """Keep the run as MLflow gave it to the user, which spares the collectors a call."""
        self._tracked = replace(self._tracked, known=run)

    def url_of(self, run: MlflowRun) -> str | None:
        with self._client.in_workspace():
            return run_url(self._client, run)

    def collectors(self, context: RunContext) -> list[Collector]:
        collectors: list[Collector] = [ImportanceCollector(self._tracked), SourceCollector(), self.dataset_points]
        with harmless("setting up the machine checks"):
            from mlflow_doctor.tracking import preflight

            collectors += preflight.collectors(context, self._tracked)
        with harmless("setting up the reference checks"):
            collectors.append(ReferenceCollector(context, self._tracked))
        if context.config.probe:
            collectors.append(self.fits)
            with harmless("setting up the loop checks"):
                collectors += probe_collectors(context)
        return collectors

    def prepare(self) -> None:
        _load_templates()

    def read(self, wants: Callable[[str], bool], is_behind: Callable[[str, int], bool], files: bool) -> StoredRun:
        with self._client.in_workspace():
            run = self._client.get_run(self._run_id)
            saved = self._saved
            if saved is None or run.data.tags.get(tags.CHECKED) != self._our_state:
                if files:
                    saved = self._saved = stored.read_saved(self._client, run)
                else:
                    saved = stored.from_tags(run, "the artifact store did not answer")
            latest = reading.latest_metrics(run)
            wanted = reading.worth_reading(wants, latest)
            behind = [name for name in wanted if is_behind(name, latest[name][1])]
            series = [reading.read_series(self._client, self._run_id, name) for name in behind]
        summaries = reading.summaries_of_unread(latest, wanted, earlier=(saved.report or Report()).metrics)
        return StoredRun(
            name=run.info.run_name or "",
            url=self.url_of(run),
            params=run.data.params,
            tags=run.data.tags,
            series=series,
            summaries=summaries,
            saved=saved,
            evidence=[logged_datasets(run)],
        )

    def claim(self) -> None:
        tags.set_tags(self._client, self._run_id, {tags.CHECKED: tags.LIVE})
        self._our_state = tags.LIVE
        earlier = self._saved and self._saved.report
        if earlier and earlier.is_healthy and earlier.health_score is not None:
            # If this attempt is killed, the run must not keep the score of the last one.
            with ignoring(Exception):  # The tag may be gone already.
                self._client.delete_tag(self._run_id, tags.SCORE)

    def write(self, report: Report, closing: bool, files: bool = True) -> None:
        may_replace = self._saved is not None and self._saved.may_replace
        with self._client.in_workspace():
            run = self._client.get_run(self._run_id)
            report = replace(report, name=run.info.run_name or "")
            if closing and files and not report.judged:
                with ignoring(Exception):  # This user may not be allowed to search.
                    report = sweeps.with_sweep(report, sweeps.sweep_under(self._client, run))
            self._our_state = tags.LIVE
            if closing:
                self._our_state = tags.CLOSED
            stored.write(self._client, run, report, self._our_state, with_evidence=True, files=files and may_replace)
        if closing and files and not may_replace:
            raise InputError(f"its stored files were left as they are, because {self._saved and self._saved.lost}")

    def restore(self, report: Report) -> Mapping[str, str]:
        with self._client.in_workspace():
            run = self._client.get_run(self._run_id)
            if run.data.tags.get(tags.CHECKED) == tags.LIVE and tags.lacks_section(run, report):
                tags.write_description(self._client, run, report)
        return run.data.tags

    def save_locally(self, report: Report, trouble: str) -> None:
        failure = f"the report could not be written to run {self._run_id} ({trouble})."
        files = stored.files_of(report, with_evidence=True)
        for parent in (Path(), Path(tempfile.gettempdir())):
            with ignoring(OSError):
                folder = (parent / "mlflow-doctor-reports" / self._run_id).absolute()
                for name, text in files.items():
                    replace_file(folder / name, text)
                say(f"{failure} It is saved in {folder / 'report.json'}")
                return
        say(f"{failure} No local folder would take it either. The run is {report.status}: {report.summary}")


@functools.cache
def _load_templates() -> None:
    with between_forks():  # A child must not inherit the lock of a half-finished import.
        stored.files_of(Report(), with_evidence=False)
