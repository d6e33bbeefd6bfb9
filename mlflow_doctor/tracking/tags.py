"""The tags that we write to a run, and our section of its description."""

from __future__ import annotations

from collections.abc import Mapping
from typing import TYPE_CHECKING

from mlflow.entities import RunTag
from mlflow.utils.validation import MAX_TAG_VAL_LENGTH

from mlflow_doctor.analysis.sweep import PRUNED_TAG
from mlflow_doctor.core.report import Report
from mlflow_doctor.core.signals import reraise_if_from_signal
from mlflow_doctor.core.text import printable
from mlflow_doctor.render import description
from mlflow_doctor.tracking import dialects
from mlflow_doctor.tracking.artifacts import FOLDER
from mlflow_doctor.tracking.client import direct_access

if TYPE_CHECKING:
    from mlflow import MlflowClient
    from mlflow.entities import Run as MlflowRun

STATUS = "doctor.status"
SCORE = "doctor.score"
RULES = "doctor.rules"
SUMMARY = "doctor.summary"
REPORT = "doctor.report"
"""The path of the newest report, on a store where it could not replace the first."""
BEST = "doctor.best"
"""On the parent of a sweep, the id of its best run."""
JUDGED = "doctor.judged"
"""On a run that has a report, though its status is `unknown`."""
REGISTERED = "doctor.registered"
"""On a run of which a version was made, so that its later verdicts look for that version."""
CHECKED = "doctor.checked"
"""`live` while the run's own process reports, `closed` after that, or the fingerprint that a scan judged."""
LIVE = "live"
CLOSED = "closed"
DESCRIPTION = "mlflow.note.content"

_OURS = (CHECKED, SCORE, RULES, SUMMARY, REPORT, BEST, PRUNED_TAG, JUDGED, REGISTERED, STATUS)
_LONGEST_SUMMARY = 250


def flagged_rules(run: MlflowRun) -> list[str]:
    return [rule for rule in run.data.tags.get(RULES, "").split(",") if rule]


def was_judged(run: MlflowRun) -> bool:
    return run.data.tags.get(STATUS, "unknown") != "unknown" or JUDGED in run.data.tags


def write_verdict(client: MlflowClient, run: MlflowRun, report: Report, more: Mapping[str, str]) -> None:
    """Write the verdict as tags, with `more` of them. `run` should be freshly read, since its description is edited."""
    verdict = verdict_of(report)
    if SCORE in run.data.tags and SCORE not in verdict:
        _delete_tag(client, run.info.run_id, SCORE)
    if BEST in run.data.tags and report.sweep and BEST not in verdict:
        _delete_tag(client, run.info.run_id, BEST)
    set_tags(client, run.info.run_id, {**verdict, **more})
    write_description(client, run, report, more.get(REPORT))


def verdict_of(report: Report) -> dict[str, str]:
    """Return the tags that say what a report says."""
    rules = ",".join(report.flagged_rules)
    if len(rules) > dialects.LONGEST_TAG:
        rules = rules[: dialects.LONGEST_TAG].rpartition(",")[0]
    verdict = {
        STATUS: report.status,
        RULES: rules,
        SUMMARY: printable(report.summary)[:_LONGEST_SUMMARY],
    }
    if report.health_score is not None:
        verdict[SCORE] = f"{report.health_score:.2f}"
    if report.judged and report.status == "unknown":
        verdict[JUDGED] = "true"
    # A search for healthy runs must not find one that failed, or was killed or interrupted.
    if report.is_healthy and report.label not in ("healthy", "pruned"):
        verdict |= {STATUS: "unknown", JUDGED: "true"}
    if report.ending == "pruned":
        verdict[PRUNED_TAG] = "true"
    if report.sweep and report.sweep["best"]:
        verdict[BEST] = report.sweep["best"]["run_id"]
    return verdict


def lacks_section(run: MlflowRun, report: Report) -> bool:
    """Return whether the report has a verdict that the description of the run does not show."""
    return bool(report.verdict) and not description.has_section(run.data.tags.get(DESCRIPTION, ""))


def write_description(client: MlflowClient, run: MlflowRun, report: Report, report_path: str | None = None) -> None:
    """Put our section into the description of the run, or take it out if the report calls for none."""
    report_file = report_path or run.data.tags.get(REPORT, f"{FOLDER}/report.json")
    page = report_file.removesuffix(".json") + ".html"
    section = description.section(report, dialects.run_link(client.tracking_uri, run, page), page)
    limit = MAX_TAG_VAL_LENGTH
    if dialects.is_hosted(client.tracking_uri):
        limit = dialects.LONGEST_HOSTED_DESCRIPTION
    old = run.data.tags.get(DESCRIPTION, "")
    new = description.with_section(old, section, limit)
    if old and not new:
        _delete_tag(client, run.info.run_id, DESCRIPTION)
    elif new != old:
        set_tags(client, run.info.run_id, {DESCRIPTION: new})


def set_tags(client: MlflowClient, run_id: str, tags: Mapping[str, str]) -> None:
    # This goes straight to the store, because the client's `log_batch` is observed by us and by MLflow's telemetry.
    with direct_access(client):
        run_tags = [RunTag(key, value) for key, value in tags.items()]
        client._tracking_client.store.log_batch(run_id=run_id, metrics=[], params=[], tags=run_tags)


def _delete_tag(client: MlflowClient, run_id: str, key: str) -> None:
    try:
        client.delete_tag(run_id, key)
    except Exception:
        reraise_if_from_signal()
        if key in client.get_run(run_id).data.tags:  # Otherwise another scan got there first.
            raise


def was_written(run: MlflowRun) -> bool:
    return any(tag in run.data.tags for tag in _OURS)


def clear(client: MlflowClient, run: MlflowRun) -> None:
    """Remove our section and our tags. The status tag goes last, so that an interrupted call can be repeated."""
    write_description(client, run, Report())
    for tag in _OURS:
        if tag in run.data.tags:
            _delete_tag(client, run.info.run_id, tag)
