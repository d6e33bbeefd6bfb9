"""What earlier runs of the experiment say about this machine. A sweep must not pay for the same queries on each run.

A warning about the machine is only info if a recent run of the experiment had it on the same host. A critical finding
is never lowered.
"""

from __future__ import annotations

import time
from collections.abc import Iterator
from typing import NamedTuple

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
"""A tracking URI and the id of an experiment."""
Problem = tuple[str, str]
"""A rule and a subject."""


class Sighting(NamedTuple):
    """The run that had a warning, and when that run began."""

    run_id: str
    began_at: float


_raised: dict[Experiment, dict[Problem, Sighting]] = {}
_unchanged: dict[Experiment, Baseline] = {}


def baseline(tracked: TrackedRun, machine: Machine) -> Baseline | None:
    """Return how the software differs from that of the last healthy run, or None if there is none to compare with."""
    experiment = (tracked.tracking_uri, tracked.experiment_id)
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
    """Return the machine warnings that a recent run had on this host. This run's own are remembered for the next."""
    rules = rules_for_preflight(config, lenient=True)
    diagnoses = verdict(machine, None, rules).diagnoses
    warnings = {(found.rule, found.subject) for found in diagnoses if found.severity is Severity.WARNING}
    # With a GPU or a rented disk, more warnings may follow from the params or the loop.
    more_may_follow = machine.provider or machine.nvidia.gpus
    if not warnings and not more_may_follow:
        return []

    now = time.time()
    experiment = (tracked.tracking_uri, tracked.experiment_id)
    remembered = _raised.get(experiment, {})
    known = {problem: seen for problem, seen in remembered.items() if seen.began_at > now - SWEEP_SECONDS}
    if more_may_follow or warnings - known.keys():
        machine_rules = {detector.rule for detector in rules.detectors if Machine in records_among(detector.needs)}
        known.update(_in_store(tracked, machine, machine_rules))
    _raised[experiment] = dict.fromkeys(warnings, Sighting(tracked.run_id, now)) | known
    return [
        Raised(rule=rule, subject=subject, run_id=seen.run_id)
        for (rule, subject), seen in known.items()
        if seen.run_id != tracked.run_id
    ]


def _in_store(tracked: TrackedRun, machine: Machine, rules: set[str]) -> Iterator[tuple[Problem, Sighting]]:
    """Yield the warnings of these rules that recent runs had on this host. It reads at most one run for each rule."""
    since = int(1000 * (time.time() - SWEEP_SECONDS))
    flagged = f"tags.`{tags.STATUS}` != 'healthy' and tags.`{tags.STATUS}` != 'unknown'"
    reads_left = len(rules)
    for run in tracked.client.search_runs([tracked.experiment_id], flagged, max_results=_RUNS_SEARCHED):
        if not reads_left:
            return
        is_another_recent_run = run.info.run_id != tracked.run_id and run.info.start_time > since
        if not is_another_recent_run or rules.isdisjoint(tags.flagged_rules(run)):
            continue
        reads_left -= 1
        earlier = stored.read_evidence(tracked.client, run).get(Machine)
        if not earlier or earlier.host != machine.host:
            continue
        report = stored.read_report(tracked.client, run)
        if not report:
            continue
        for found in report.diagnoses:
            if found.rule in rules and found.severity is Severity.WARNING:
                yield (found.rule, found.subject), Sighting(run.info.run_id, run.info.start_time / 1000)
