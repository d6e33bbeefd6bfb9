"""What earlier runs of the experiment say about this machine. A sweep must not pay for the same queries on each run."""

from __future__ import annotations

import time
from collections.abc import Iterator

from mlflow_doctor.collect.machine.snapshot import changes_since
from mlflow_doctor.core.config import Config
from mlflow_doctor.core.detector import records_among
from mlflow_doctor.core.diagnosis import Severity
from mlflow_doctor.core.evidence.machine import Baseline, Machine, Raised
from mlflow_doctor.engine.preflight import rules_for_preflight, verdict
from mlflow_doctor.tracking import dialects, stored, tags
from mlflow_doctor.tracking.client import TrackedRun

SWEEP_SECONDS = 24 * 3600
"""A warning is raised again once the run that had it is this old."""
_RUNS_SEARCHED = 50

Experiment = tuple[str, str]
Problem = tuple[str, str]
"""A rule and a subject."""
Sighting = tuple[str, float]
"""The run that had the warning, and when that began."""

_raised: dict[Experiment, dict[Problem, Sighting]] = {}
_unchanged: dict[Experiment, Baseline] = {}


def baseline(tracked: TrackedRun, machine: Machine) -> Baseline | None:
    """How the software differs from that of the last healthy run."""
    experiment = tracked.tracking_uri, tracked.experiment_id
    if experiment in _unchanged:  # Packages do not change within a process.
        return _unchanged[experiment]
    healthy = f"tags.`{tags.STATUS}` = 'healthy' and {dialects.status_filter(tracked.tracking_uri, 'FINISHED')}"
    for run in tracked.client.search_runs([tracked.experiment_id], healthy, max_results=1):
        earlier = stored.read_evidence(tracked.client, run).get(Machine)
        if earlier:
            found = Baseline(run_id=run.info.run_id, changes=changes_since(earlier, machine))
            if not found.changes:
                _unchanged[experiment] = found
            return found
    return None


def already_raised(tracked: TrackedRun, machine: Machine, config: Config) -> list[Raised]:
    """The machine warnings that a recent run had on this host. This run's own are remembered for the next."""
    rules = rules_for_preflight(config, lenient=True)
    found = verdict(machine, None, rules).diagnoses
    warnings = {(each.rule, each.subject) for each in found if each.severity is Severity.WARNING}
    # With a GPU or a rented disk, more warnings may follow from the params or the loop.
    more_may_follow = machine.provider or machine.nvidia.gpus
    if not warnings and not more_may_follow:
        return []
    now, experiment = time.time(), (tracked.tracking_uri, tracked.experiment_id)
    known = {key: then for key, then in _raised.get(experiment, {}).items() if then[1] > now - SWEEP_SECONDS}
    if more_may_follow or warnings - known.keys():
        known |= _in_store(
            tracked, machine, {each.rule for each in rules.detectors if Machine in records_among(each.needs)}
        )
    _raised[experiment] = dict.fromkeys(warnings, (tracked.run_id, now)) | known
    return [
        Raised(rule=rule, subject=subject, run_id=run)
        for (rule, subject), (run, _) in known.items()
        if run != tracked.run_id
    ]


def _in_store(tracked: TrackedRun, machine: Machine, rules: set[str]) -> Iterator[tuple[Problem, Sighting]]:
    since = int(1000 * (time.time() - SWEEP_SECONDS))
    flagged = f"tags.`{tags.STATUS}` != 'healthy' and tags.`{tags.STATUS}` != 'unknown'"
    reads_left = len(rules)
    for run in tracked.client.search_runs([tracked.experiment_id], flagged, max_results=_RUNS_SEARCHED):
        if (
            reads_left
            and run.info.run_id != tracked.run_id
            and run.info.start_time > since
            and rules.intersection(tags.flagged_rules(run))
        ):
            reads_left -= 1
            earlier = stored.read_evidence(tracked.client, run).get(Machine)
            report = stored.read_report(tracked.client, run) if earlier and earlier.host == machine.host else None
            for each in report.diagnoses if report else ():
                if each.rule in rules and each.severity is Severity.WARNING:
                    yield (each.rule, each.subject), (run.info.run_id, run.info.start_time / 1000)
