"""Judges the trainings that came before a run's last one, so that a healthy one does not hide a broken one."""

from __future__ import annotations

from dataclasses import replace

from mlflow_doctor.core.curves import Curves
from mlflow_doctor.core.detector import Detector, metrics_among
from mlflow_doctor.core.diagnosis import Diagnosis, Severity
from mlflow_doctor.core.run import Run
from mlflow_doctor.engine.findings import Findings, apply_rules
from mlflow_doctor.engine.linking import judges_curves
from mlflow_doctor.engine.ruleset import RuleSet

_SAME_LENGTH = 0.9
"""Folds differ by a few batches, and seeds by an episode."""


def with_earlier_trainings(findings: Findings, run: Run, rules: RuleSet) -> Findings:
    """Return the findings, with the first warning in an earlier training of each rule that has none in the last."""
    warned = {each.rule for each in findings.found if each.severity > Severity.INFO}
    readers = rules.narrowed(lambda detector: _reads_curves(detector) and detector.rule not in warned)
    earlier: dict[str, Diagnosis] = {}
    for number, curves in run.curves.earlier.items():
        training = replace(run, curves=curves, finished=run.finished and _is_as_long(curves, run.curves))
        for found in apply_rules(training, readers).found:
            if found.severity > Severity.INFO:
                earlier.setdefault(found.rule, _in_training(found, number))
    return Findings(
        found=[each for each in findings.found if each.rule not in earlier] + list(earlier.values()),
        passed=[rule for rule in findings.passed if rule not in earlier],
        skipped=[skip for skip in findings.skipped if skip.rule not in earlier],
    )


def _is_as_long(earlier: Curves, last: Curves) -> bool:
    """Return whether a training had as many steps as the last. A shorter one may have been cut short, and requeued."""
    if earlier.raw_lead is None or last.raw_lead is None:
        return False
    return bool(earlier.raw_lead.steps.max() >= _SAME_LENGTH * last.raw_lead.steps.max())


def _reads_curves(detector: Detector) -> bool:
    return judges_curves(detector) and bool(metrics_among([*detector.needs, *detector.uses]))


def _in_training(found: Diagnosis, number: int) -> Diagnosis:
    """Return a finding as one about an earlier training. It is never critical, as the last may be the mended one."""
    return replace(
        found,
        severity=Severity.WARNING,
        problem=f"{found.problem}, in training {number} of this run",
        earlier_training=number,
    )
