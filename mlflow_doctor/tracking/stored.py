"""The report and the evidence that we keep with a run, and what to make of a run whose files are gone."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import replace
from typing import TYPE_CHECKING, TypeVar

from mlflow_doctor.core import storage
from mlflow_doctor.core.diagnosis import Diagnosis, Severity
from mlflow_doctor.core.errors import InputError, NewerFormat, describe
from mlflow_doctor.core.evidence import file as evidence_file
from mlflow_doctor.core.evidence.store import EvidenceStore
from mlflow_doctor.core.report import Report, without_time
from mlflow_doctor.core.signals import reraise_if_from_signal
from mlflow_doctor.engine.builder import Saved
from mlflow_doctor.tracking import model_tags, tags
from mlflow_doctor.tracking.artifacts import FOLDER, DoctorFolder

if TYPE_CHECKING:
    from mlflow import MlflowClient
    from mlflow.entities import Run as MlflowRun

T = TypeVar("T")

_REPORT = "report.json"
_PAGE = "report.html"
_EVIDENCE = "evidence.json"


def _folder(client: MlflowClient, run: MlflowRun) -> DoctorFolder:
    return DoctorFolder(client.tracking_uri, run.info.artifact_uri)


def read_report(client: MlflowClient, run: MlflowRun) -> Report | None:
    """Return the report that is stored with a run, or None if it has none."""
    return _read(client, run, _REPORT, _parse_report)


def _parse_report(text: bytes, what: str) -> Report:
    return Report.from_dict(storage.loads(text, what), what)


def read_evidence(client: MlflowClient, run: MlflowRun) -> EvidenceStore:
    """Return the evidence that is stored with a run, which may be none at all."""
    return _read(client, run, _EVIDENCE, evidence_file.from_text) or EvidenceStore()


def _read(client: MlflowClient, run: MlflowRun, name: str, parse: Callable[[bytes, str], T]) -> T | None:
    if not tags.was_judged(run):
        return None
    text = _folder(client, run).read(name)
    if text is None:
        return None
    return parse(text, f"{FOLDER}/{name} of run {run.info.run_id}")


def read_saved(client: MlflowClient, run: MlflowRun, refuse_newer: bool = False) -> Saved:
    """Return as much of the report and the evidence as can be read, with the tags standing in for the rest.

    With `refuse_newer`, a file that a later release wrote raises NewerFormat.
    """
    troubles: list[Exception] = []

    def attempt(read: Callable[[MlflowClient, MlflowRun], T]) -> T | None:
        try:
            return read(client, run)
        except Exception as error:
            reraise_if_from_signal()
            if refuse_newer and isinstance(error, NewerFormat):
                raise
            troubles.append(error)
            return None

    report = attempt(read_report)
    evidence = attempt(read_evidence) or EvidenceStore()
    lost: str | None
    if troubles:
        lost = describe(troubles[0]).removesuffix(".")
    else:
        lost = _missing(run, report, evidence)
    if lost is None:
        return Saved(report, evidence)
    # A damaged file holds nothing to lose. One that is out of reach, or is a later release's, may.
    may_replace = all(type(trouble) is InputError for trouble in troubles)
    return Saved(_with_tagged_findings(run, report), evidence, lost=lost, may_replace=may_replace)


def from_tags(run: MlflowRun, why: str) -> Saved:
    """Return what the tags alone say of a run. `why` is the reason that its files were not read."""
    return Saved(_with_tagged_findings(run, None), lost=why, may_replace=False)


def _missing(run: MlflowRun, report: Report | None, evidence: EvidenceStore) -> str | None:
    """Return what is gone of the files that the run should have, or None if nothing is."""
    if report is None:
        # Without the bookkeeping tag, the tags are those of an interrupted scan, which can simply be done again.
        if tags.was_judged(run) and tags.CHECKED in run.data.tags:
            return f"{FOLDER}/{_REPORT} is missing"
        return None
    if _only_in_tags(run, report):
        return f"{FOLDER}/{_REPORT} is older than the tags"
    had_evidence = report.own_settings is not None or "crashed" in (*report.flagged_rules, *report.accepted_rules)
    if had_evidence and not evidence:
        return report.lost_evidence or f"{FOLDER}/{_EVIDENCE} is missing"
    return report.lost_evidence


def _only_in_tags(run: MlflowRun, report: Report) -> list[str]:
    known = {found.rule for found in (*report.diagnoses, *report.set_aside) if found.severity >= Severity.WARNING}
    return [rule for rule in tags.flagged_rules(run) if rule not in known]


def _with_tagged_findings(run: MlflowRun, report: Report | None) -> Report:
    """Return the report with a finding for each flagged rule that only the tags record.

    The tags name the flagged rules, worst first, and give the status and the words of the first.
    """
    report = report or Report(judged=tags.was_judged(run))
    found = [_tagged_finding(run, rule) for rule in _only_in_tags(run, report)]
    if found and run.data.tags.get(tags.STATUS) == "critical":
        first_is_critical = not report.n_critical or found[0].rule == "crashed"
        if first_is_critical:
            found[0] = replace(found[0], severity=Severity.CRITICAL)
    return replace(report, diagnoses=[*found, *report.diagnoses])


def _tagged_finding(run: MlflowRun, rule: str) -> Diagnosis:
    if rule == tags.flagged_rules(run)[0]:
        problem = without_time(run.data.tags.get(tags.SUMMARY, rule)).partition(" (+")[0]
    else:
        problem = f"An earlier check found {rule}"
    return Diagnosis(
        rule=rule,
        severity=Severity.WARNING,
        problem=problem,
        explanation="Only the run's tags still record this finding, so its details are not known.",
    )


def write(
    client: MlflowClient,
    run: MlflowRun,
    report: Report,
    checked: str | None = None,
    with_evidence: bool = False,
    files: bool = True,
) -> None:
    """Write a report back to `run`, which should be freshly read, since its description is edited.

    Tags go first, because an artifact store is more often slow or closed to us. Each half is tried
    whatever happens to the other.
    """
    bookkeeping = {}
    if checked:
        bookkeeping[tags.CHECKED] = checked
    verdict = {**run.data.tags, **tags.verdict_of(report)}
    try:
        tags.write_verdict(client, run, report, bookkeeping)
        model_tags.mark_all(client, run, verdict)
    finally:
        if files and _deserves_files(run, report):
            _write_files(client, run, report, with_evidence)


def _deserves_files(run: MlflowRun, report: Report) -> bool:
    """Return whether the report has anything to say, or an earlier one to replace."""
    return bool(report.status != "unknown" or report.judged or report.sweep or tags.was_judged(run))


def _write_files(client: MlflowClient, run: MlflowRun, report: Report, with_evidence: bool) -> None:
    """Write the files, and point the run at the report if that had to take a new name."""
    paths = _folder(client, run).write(files_of(report, with_evidence))
    if paths[_REPORT] != run.data.tags.get(tags.REPORT, f"{FOLDER}/{_REPORT}"):
        fresh = client.get_run(run.info.run_id)
        tags.write_verdict(client, fresh, report, {tags.REPORT: paths[_REPORT]})
        model_tags.mark_all(client, fresh, {**fresh.data.tags, tags.REPORT: paths[_REPORT]})


def files_of(report: Report, with_evidence: bool) -> dict[str, str]:
    """Return the text of each file that is stored for a report, by its name."""
    from mlflow_doctor.render.html import page

    files = {}
    if with_evidence and report.run:
        files[_EVIDENCE] = evidence_file.to_text(report.run.evidence)
    files[_REPORT] = storage.dumps(report.to_dict())
    files[_PAGE] = page(report)
    return files


def clear(client: MlflowClient, run: MlflowRun) -> list[str]:
    """Remove all that we wrote, and return the paths of the files that the store would not delete."""
    try:
        return _folder(client, run).remove((_REPORT, _PAGE, _EVIDENCE))
    finally:
        model_tags.clear(client, run)
        tags.clear(client, run)
