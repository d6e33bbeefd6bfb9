"""The report and the evidence that we keep with a run, and what to make of a run whose files are gone."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import replace
from typing import Any, TypeVar

from mlflow_doctor.core import storage
from mlflow_doctor.core.diagnosis import Diagnosis, Severity
from mlflow_doctor.core.errors import InputError, NewerFormat, describe
from mlflow_doctor.core.evidence import file as evidence_file
from mlflow_doctor.core.evidence.store import EvidenceStore
from mlflow_doctor.core.report import Report
from mlflow_doctor.core.signals import reraise_if_from_signal
from mlflow_doctor.engine.builder import Saved
from mlflow_doctor.tracking import tags
from mlflow_doctor.tracking.artifacts import FOLDER, DoctorFolder

T = TypeVar("T")

_REPORT, _PAGE, _EVIDENCE = "report.json", "report.html", "evidence.json"


def _folder(client: Any, run: Any) -> DoctorFolder:
    return DoctorFolder(client.tracking_uri, run.info.artifact_uri)


def read_report(client: Any, run: Any) -> Report | None:
    return _read(client, run, _REPORT, lambda text, what: Report.from_dict(storage.loads(text, what), what))


def read_evidence(client: Any, run: Any) -> EvidenceStore:
    return _read(client, run, _EVIDENCE, evidence_file.from_text) or EvidenceStore()


def _read(client: Any, run: Any, name: str, parse: Callable[[bytes, str], T]) -> T | None:
    text = _folder(client, run).read(name) if tags.was_judged(run) else None
    return None if text is None else parse(text, f"{FOLDER}/{name} of run {run.info.run_id}")


def read_saved(client: Any, run: Any, refuse_newer: bool = False) -> Saved:
    """As much as can be read, with the tags standing in for the rest. With `refuse_newer`, raises NewerFormat."""
    troubles: list[Exception] = []

    def attempt(read: Callable[[Any, Any], T]) -> T | None:
        try:
            return read(client, run)
        except Exception as error:
            reraise_if_from_signal()
            if refuse_newer and isinstance(error, NewerFormat):
                raise
            troubles.append(error)
            return None

    report, evidence = attempt(read_report), attempt(read_evidence) or EvidenceStore()
    lost = describe(troubles[0]).removesuffix(".") if troubles else _missing(run, report, evidence)
    if lost is None:
        return Saved(report, evidence)
    # A damaged file holds nothing to lose. One that is out of reach, or is a later release's, may.
    may_replace = all(type(trouble) is InputError for trouble in troubles)
    return Saved(_with_tagged_findings(run, report), evidence, lost, may_replace)


def from_tags(run: Any, why: str) -> Saved:
    return Saved(_with_tagged_findings(run, None), lost=why, may_replace=False)


def _missing(run: Any, report: Report | None, evidence: EvidenceStore) -> str | None:
    if report is None:
        # Without the bookkeeping tag, the tags are those of an interrupted scan, which can simply be done again.
        return f"{FOLDER}/{_REPORT} is missing" if tags.was_judged(run) and tags.CHECKED in run.data.tags else None
    if _only_in_tags(run, report):
        return f"{FOLDER}/{_REPORT} is older than the tags"
    if not evidence and (report.own_settings is not None or "crashed" in report.flagged_rules):
        return report.lost_evidence or f"{FOLDER}/{_EVIDENCE} is missing"
    return report.lost_evidence


def _only_in_tags(run: Any, report: Report) -> list[str]:
    known = {found.rule for found in (*report.diagnoses, *report.set_aside) if found.severity >= Severity.WARNING}
    return [rule for rule in tags.flagged_rules(run) if rule not in known]


def _with_tagged_findings(run: Any, report: Report | None) -> Report:
    """The tags name the flagged rules, worst first, and give the status and the words of the first."""
    report, values = report or Report(judged=tags.was_judged(run)), run.data.tags
    found = [
        Diagnosis(
            rule,
            Severity.WARNING,
            values.get(tags.SUMMARY, rule).partition(" (+")[0] if is_first else f"An earlier check found {rule}",
            "Only the run's tags still record this finding, so its details are not known.",
        )
        for rule in _only_in_tags(run, report)
        for is_first in [rule == tags.flagged_rules(run)[0]]
    ]
    if found and values.get(tags.STATUS) == "critical" and (not report.n_critical or found[0].rule == "crashed"):
        found[0] = replace(found[0], severity=Severity.CRITICAL)
    return replace(report, diagnoses=[*found, *report.diagnoses])


def write(
    client: Any, run: Any, report: Report, checked: str | None = None, with_evidence: bool = False, files: bool = True
) -> None:
    """Write a report back to `run`, which should be freshly read, since its description is edited.

    Tags go first, because an artifact store is more often slow or closed to us. Each half is tried
    whatever happens to the other.
    """
    try:
        tags.write_verdict(client, run, report, {tags.CHECKED: checked} if checked else {})
    finally:
        if files and (report.status != "unknown" or report.judged or report.sweep or tags.was_judged(run)):
            path = _folder(client, run).write(files_of(report, with_evidence))[_REPORT]
            if path != run.data.tags.get(tags.REPORT, f"{FOLDER}/{_REPORT}"):
                tags.write_verdict(client, client.get_run(run.info.run_id), report, {tags.REPORT: path})


def files_of(report: Report, with_evidence: bool) -> dict[str, str]:
    from mlflow_doctor.render.html import page

    files = {}
    if with_evidence and report.run:
        files[_EVIDENCE] = evidence_file.to_text(report.run.evidence)
    return {**files, _REPORT: storage.dumps(report.to_dict()), _PAGE: page(report)}


def clear(client: Any, run: Any) -> list[str]:
    """Remove all that we wrote, and return the paths of the files that the store would not delete."""
    try:
        return _folder(client, run).remove((_REPORT, _PAGE, _EVIDENCE))
    finally:
        tags.clear(client, run)
