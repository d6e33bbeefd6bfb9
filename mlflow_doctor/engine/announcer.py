"""Remembers which diagnoses of a run have been announced, so that each is announced once."""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import replace

from mlflow_doctor.core.collector import RunContext
from mlflow_doctor.core.diagnosis import Diagnosis, Severity
from mlflow_doctor.core.report import Report
from mlflow_doctor.engine.registry import registry
from mlflow_doctor.engine.ruleset import RuleSet


class Announcer:
    """Tells which diagnoses of one run are news."""

    def __init__(self) -> None:
        self._announced: dict[tuple[str, str], tuple[Diagnosis, int]] = {}
        self._inherited: dict[tuple[str, str, int | None], Severity] = {}

    def inherit(self, earlier: Report | None) -> None:
        """Note what another process has announced. The same finding at another step, as a second crash is, is news."""
        self._inherited = {}
        if earlier:
            told = [found for found in earlier.diagnoses if not found.accepted]
            self._inherited = {(found.rule, found.subject, found.step): found.severity for found in told}

    def news(self, report: Report, rules: RuleSet) -> list[Diagnosis]:
        """Return the diagnoses that are new or have got worse, and that nobody has accepted."""
        step = 0
        if report.run and report.run.series("loss"):
            step = int(report.run.series("loss").steps[-1])
        fresh = []
        for found in report.diagnoses:
            if not found.accepted and self._is_news(found, step, rules):
                self._announced[found.rule, found.subject] = found, step
                fresh.append(found)
        return fresh

    def _is_news(self, found: Diagnosis, step: int, rules: RuleSet) -> bool:
        if (found.rule, found.subject) not in self._announced:
            inherited = self._inherited.get((found.rule, found.subject, found.step))
            return inherited is None or found.severity > inherited
        before, then = self._announced[found.rule, found.subject]
        if found.severity > before.severity:
            return True
        cooldown = next((each.cooldown for each in rules.detectors if each.rule == found.rule), None)
        if cooldown is None or found.count <= before.count:
            return False
        # An event within the cooldown is dropped, and is not announced later.
        self._announced[found.rule, found.subject] = replace(before, count=found.count), then
        return step - then >= cooldown


def tell_plugins(context: RunContext, news: Iterable[Diagnosis]) -> None:
    for found in news:
        registry().call("doctor_diagnosis", context=context, diagnosis=found)
