"""What we keep with a run: tags, a section of its description, the report and the evidence."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

from mlflow.entities import RunTag
from mlflow.utils.validation import MAX_TAG_VAL_LENGTH

from mlflow_doctor.core import storage
from mlflow_doctor.core.errors import InputError
from mlflow_doctor.core.report import Report
from mlflow_doctor.core.secrets import data_without_secrets
from mlflow_doctor.core.text import printable
from mlflow_doctor.render import markdown
from mlflow_doctor.tracking.artifacts import FOLDER, DoctorFolder
from mlflow_doctor.tracking.background import guarded
from mlflow_doctor.tracking.tracked import run_page

EVIDENCE_VERSION = 1
STATUS_TAG = "doctor.status"
CHECKED_TAG = "doctor.checked"
"""`live` while the run's own process reports, `closed` after that, or the fingerprint that a scan judged."""
LIVE, CLOSED = "live", "closed"
NOTE_TAG = "mlflow.note.content"

_OUR_TAGS = (CHECKED_TAG, "doctor.score", "doctor.rules", "doctor.summary", STATUS_TAG)
_REPORT, _PAGE, _EVIDENCE = "report.json", "report.html", "evidence.json"
# These describe other runs or the moment of looking, and are gathered afresh each time.
_NOT_STORED = ("references", "activity")


def _folder(client: Any, run: Any) -> DoctorFolder:
    return DoctorFolder(client.tracking_uri, run.info.artifact_uri)


def _has_files(run: Any) -> bool:
    return run.data.tags.get(STATUS_TAG, "unknown") != "unknown"


def read_report(client: Any, run: Any) -> Report | None:
    text = _folder(client, run).read(_REPORT) if _has_files(run) else None
    what = f"{FOLDER}/{_REPORT} of run {run.info.run_id}"
    return None if text is None else Report.from_dict(storage.loads(text, what), what)


def read_evidence(client: Any, run: Any) -> dict[str, Any]:
    text = _folder(client, run).read(_EVIDENCE) if _has_files(run) else None
    return {} if text is None else parse_evidence(text, f"{FOLDER}/{_EVIDENCE} of run {run.info.run_id}")


def parse_evidence(text: bytes, what: str) -> dict[str, Any]:
    evidence = storage.check_version(storage.loads(text, what), EVIDENCE_VERSION, what).get("evidence")
    if not isinstance(evidence, dict):
        raise InputError(f"{what} holds no evidence.")
    return evidence


def write(client: Any, run: Any, report: Report, checked: str | None = None, with_evidence: bool = False) -> None:
    """Write a report back to `run`, which should be freshly read, since its description is edited.

    Tags go first, because an artifact store is more often slow or closed to us. Each half is tried
    whatever happens to the other.
    """
    try:
        _write_tags(client, run, report, checked)
    finally:
        if report.status != "unknown" or _has_files(run):
            _folder(client, run).write(files_of(report, with_evidence))


def files_of(report: Report, with_evidence: bool) -> dict[str, str]:
    from mlflow_doctor.render.html import page

    files = {}
    if with_evidence and report.run:
        evidence = {kind: found for kind, found in report.run.evidence.items() if kind not in _NOT_STORED}
        evidence = data_without_secrets(storage.strict(evidence))
        files[_EVIDENCE] = storage.dumps({"schema_version": EVIDENCE_VERSION, "evidence": evidence}, indent=None)
    return {**files, _REPORT: storage.dumps(report.to_dict()), _PAGE: page(report)}


def _write_tags(client: Any, run: Any, report: Report, checked: str | None) -> None:
    tags = {
        STATUS_TAG: report.status,
        "doctor.score": f"{report.health_score:.2f}",
        "doctor.rules": ",".join(report.flagged_rules),
        "doctor.summary": printable(report.summary)[:250],
    }
    link = f"{run_page(run.info.experiment_id, run.info.run_id)}/artifacts/{FOLDER}/{_PAGE}"
    tags |= _edit_description(client, run, markdown.section(report, link))
    set_tags(client, run.info.run_id, {**tags, CHECKED_TAG: checked} if checked else tags)


def _edit_description(client: Any, run: Any, section: str) -> dict[str, str]:
    """The tag to set, if any. A description that held nothing but our section is deleted here."""
    old = run.data.tags.get(NOTE_TAG, "")
    new = markdown.with_section(old, section, MAX_TAG_VAL_LENGTH)
    if old and not new:
        _delete_tag(client, run.info.run_id, NOTE_TAG)
    return {NOTE_TAG: new} if new and new != old else {}


def set_tags(client: Any, run_id: str, tags: Mapping[str, str]) -> None:
    # Straight to the store: the client's `log_batch` is observed by us, and counted by MLflow's telemetry.
    with guarded(client.tracking_uri):
        run_tags = [RunTag(key, value) for key, value in tags.items()]
        client._tracking_client.store.log_batch(run_id=run_id, metrics=[], params=[], tags=run_tags)


def _delete_tag(client: Any, run_id: str, key: str) -> None:
    try:
        client.delete_tag(run_id, key)
    except Exception:
        if key in client.get_run(run_id).data.tags:  # else another scan got there first
            raise


def was_written(run: Any) -> bool:
    return any(tag in run.data.tags for tag in _OUR_TAGS)


def clear(client: Any, run: Any) -> None:
    """Remove all that we wrote. The status tag goes last, so that an interrupted call can be repeated."""
    _folder(client, run).remove((_REPORT, _PAGE, _EVIDENCE))
    if description := _edit_description(client, run, ""):
        set_tags(client, run.info.run_id, description)
    for tag in _OUR_TAGS:
        if tag in run.data.tags:
            _delete_tag(client, run.info.run_id, tag)
