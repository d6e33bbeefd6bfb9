"""Finds and judges the stored runs that `compare` and `review` are asked about."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from itertools import islice
from pathlib import PureWindowsPath
from typing import Any

from mlflow_doctor.analysis.compare.profile import profile_of
from mlflow_doctor.core.config import Config
from mlflow_doctor.core.errors import InputError
from mlflow_doctor.core.evidence.measurement import Measurement
from mlflow_doctor.core.evidence.references import RunProfile
from mlflow_doctor.core.report import Report
from mlflow_doctor.core.text import counted, listed
from mlflow_doctor.engine.references import is_run_id
from mlflow_doctor.tracking import dialects, stored, tags
from mlflow_doctor.tracking.connect import active_run, find_experiments, find_runs
from mlflow_doctor.tracking.references import ReferenceFinder
from mlflow_doctor.tracking.scan import Scanner, reports_for_itself

_SCRIPT = "mlflow.source.name"
_MOST_EARLIER, _MOST_JUDGED = 1000, 20
"""The last healthy run is looked for among this many earlier runs, of which this many are read in full."""


class StoredRuns:
    def __init__(self, client: Any, experiments: Sequence[str], settings: Mapping[str, Any]) -> None:
        self._client, self._experiments = client, experiments
        self._config = Config.load(settings)
        self._scanner = Scanner(client, Config.load(), Config.overrides(settings), dry_run=True)

    def find(self, typed: str) -> Any:
        """A run by its id or its name."""
        if is_run_id(typed):
            return active_run(self._client, typed)
        ids = [each.experiment_id for each in find_experiments(self._client, self._experiments or None)]
        quote = next((quote for quote in "'\"" if quote not in typed), None)
        wanted = f"tags.`mlflow.runName` = {quote}{typed}{quote}" if quote else ""
        runs = [run for run in find_runs(self._client, ids, wanted) if run.info.run_name == typed]
        if not runs:
            where = f" in {listed(self._experiments)}" * bool(self._experiments)
            raise InputError(f"{typed} is neither a file, a run id nor the name of a run{where}.")
        if len(runs) > 1:
            remedy = "Give its id" + ", or --experiment" * (len({run.info.experiment_id for run in runs}) > 1)
            shown = listed([run.info.run_id for run in runs])
            raise InputError(f"{counted(len(runs), 'run')} are named {typed}: {shown}. {remedy}.")
        return self._client.get_run(runs[0].info.run_id)

    def judge(self, run: Any) -> tuple[Report, RunProfile]:
        saved = stored.read_saved(self._client, run, refuse_newer=True)
        builder = self._scanner.builder_for(run, self._scanner.rules_for(saved.report), saved)
        self._scanner.read_into(builder, run)
        report = self._scanner.judge(builder, run)
        assert report.run is not None
        return report, profile_of(report.run, report.name or report.source, report.diagnoses)

    def add_evidence(self, run: Any, record: Measurement) -> None:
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

    def baseline_for(self, run: Any) -> tuple[str, str]:
        """The id or path of the run's reference, or else of the last healthy run of its script, and which it is."""
        entries = ReferenceFinder(self._client).entries(run.info.experiment_id, self._config)
        if entry := next((entry for entry in entries if entry != run.info.run_id), None):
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


def _script(run: Any) -> str:
    """Without its folder, which differs between checkouts. A Windows path knows both kinds of slash."""
    return PureWindowsPath(run.data.tags.get(_SCRIPT, "")).name
