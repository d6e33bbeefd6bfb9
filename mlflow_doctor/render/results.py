"""What a command found about each of its inputs, for the formats that are written at its end."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

from mlflow_doctor.core.diagnosis import Diagnosis
from mlflow_doctor.core.report import LABELS, Report
from mlflow_doctor.render.wording import alarms_of, remarks_on

ERROR = "error"
"""The label of an input that could not be judged."""


@dataclass(frozen=True)
class Result:
    """The gist of a report or of an error. It is small, since a scan keeps one for every run."""

    title: str
    label: str
    summary: str
    has_failed: bool
    """Whether it keeps the exit status from being 0."""
    alarms: Sequence[Diagnosis] = ()
    symptoms: Sequence[Diagnosis] = ()
    remarks: Sequence[str] = ()

    @classmethod
    def of(cls, report: Report, has_failed: bool) -> Result:
        alarms = alarms_of(report)
        return cls(
            title=title_of(report),
            label=report.label,
            summary=report.summary,
            has_failed=has_failed,
            alarms=alarms,
            symptoms=[symptom for cause in alarms for symptom in report.symptoms_of(cause)],
            remarks=remarks_on(report),
        )


def title_of(report: Report) -> str:
    names = dict.fromkeys(filter(None, (report.name, report.source)))
    return " ".join(names)


def worst_first(results: Sequence[Result]) -> list[Result]:
    def rank(result: Result) -> tuple[bool, int]:
        if result.label not in LABELS:
            return not result.has_failed, -1
        return not result.has_failed, LABELS.index(result.label)

    return sorted(results, key=rank)
