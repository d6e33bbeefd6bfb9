"""Finds and judges the stored runs that `compare` and `review` are asked about."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from itertools import islice
from pathlib import PureWindowsPath
from typing import Any

from mlflow import MlflowClient
from mlflow.entities import Run as MlflowRun

from mlflow_doctor.analysis.compare.profile import profile_of
from mlflow_doctor.core.config import Config
from mlflow_doctor.core.errors import InputError
from mlflow_doctor.core.evidence.measurement import Measurement
from mlflow_doctor.core.evidence.references import RunProfile
from mlflow_doctor.core.report import Report
from mlflow_doctor.tracking import dialects, stored, tags
from mlflow_doctor.tracking.references import ReferenceFinder
from mlflow_doctor.tracking.run_names import find_run
from mlflow_doctor.tracking.scan import Scanner, reports_for_itself

_SCRIPT = "mlflow.source.name"
_MOST_EARLIER = 1000
"""The last healthy run is looked for among this many earlier runs."""
_MOST_JUDGED = 20
"""This many of them are read in full."""


class StoredRuns:
    """The runs of a tracking store, as commands name them."""

    def __init__(self, client: MlflowClient, experiments: Sequence[str], settings: Mapping[str, Any]) -> None:
        self._client = client
        self._experiments = experiments
        self._config = Config.load(settings)
        self._scanner = Scanner(client, Config.load(), Config.overrides(settings), dry_run=True)

    def find(self, typed: str) -> MlflowRun:
        return find_run(self._client, typed, self._experiments)

    def judge(self, run: MlflowRun) -> tuple[Report, RunProfile]:
        saved = stored.read_saved(self._client, run, refuse_newer=True)
        builder = self._scanner.builder_for(run, self._scanner.rules_for(saved.report), saved)
        self._scanner.read_into(builder, run)
        report = self._scanner.judge(builder, run)
        assert report.run is not None
        return report, profile_of(report.run, report.name or report.source, report.diagnoses)

    def add_evidence(self, run: MlflowRun, record: Measurement) -> None:
        """Store a record with the run, and write the report that it leads to."""
        if reports_for_itself(run):
            raise InputError(f"Run {run.info.run_id} is still going, so nothing was written to it.")
        saved = stored.read_saved(self._client, run, refuse_newer=True)
        if not saved.may_replace:
            raise InputError(f"Nothing was written to run {run.info.run_id}, because {saved.lost}.")
        builder = self._scanner.builder_for(run, self._scanner.rules_for(saved.report), saved)
        builder.evidence.put(record.kind, [record])
        self._scanner.read_into(builder, run)
        report = self._scanner.judge(builder, run)
        stored.write(self._client, self._client.get_run(run.info.run_id), report, with_evidence=True)

    def baseline_for(self, run: MlflowRun) -> tuple[str, str]:
        """Return the id or path of the run's reference, or else of its script's last healthy run, and which it is."""
        for entry in ReferenceFinder(self._client).entries(run.info.experiment_id, self._config):
            if entry != run.info.run_id:
                return entry, "the reference"
        finished = dialects.status_filter(self._client.tracking_uri, "FINISHED")
        earlier = self._client.search_runs(
            [run.info.experiment_id],
            f"{finished} AND attributes.start_time <= {run.info.start_time}",
            max_results=_MOST_EARLIER,
        )
        alike = (
            each
            for each in earlier
            if each.info.run_id != run.info.run_id
            and _script(each) == _script(run)
            and each.data.tags.get(tags.STATUS, "healthy") == "healthy"
        )
        for each in islice(alike, _MOST_JUDGED):
            if tags.STATUS in each.data.tags or self.judge(each)[0].is_healthy:
                return each.info.run_id, "the last healthy run of the same script"
        raise InputError(
            f"Run {run.info.run_name or run.info.run_id} has no reference, and its script has no earlier healthy run "
            "in the experiment. Name a second run."
        )


def _script(run: MlflowRun) -> str:
    """Return the script without its folder, which differs between checkouts. A Windows path knows both slashes."""
    return PureWindowsPath(run.data.tags.get(_SCRIPT, "")).name
