"""Build a Run and assert on a rule.

from mlflow_doctor.testing import assert_fires, assert_quiet, make_run

assert_fires(RewardStuck(), make_run(reward=[0.5] * 60), severity="warning")
assert_quiet(RewardStuck(), make_run(reward=range(60)))
"""

from __future__ import annotations

from collections.abc import Iterable, Mapping
from typing import Any

import numpy as np

from mlflow_doctor.core.by_training import last_training
from mlflow_doctor.core.config import Config
from mlflow_doctor.core.detector import Detector, unmet_need
from mlflow_doctor.core.diagnosis import Diagnosis, Severity
from mlflow_doctor.core.errors import NotChecked
from mlflow_doctor.core.evidence.loop import LoopCounts
from mlflow_doctor.core.evidence.measurement import Measurement
from mlflow_doctor.core.evidence.store import EvidenceStore, Gathered
from mlflow_doctor.core.run import Run
from mlflow_doctor.core.series import Series
from mlflow_doctor.engine.history import History
from mlflow_doctor.engine.registry import as_detector
from mlflow_doctor.engine.ruleset import RuleSet

__all__ = ["assert_fires", "assert_quiet", "assert_skipped", "diagnose", "loop_evidence", "make_run"]

Points = Iterable[float] | Mapping[int, float] | Series
Rule = type[Detector] | Detector


class _KeepEverything(RuleSet):
    def wants(self, name: str, role: str | None) -> bool:
        return True


def make_run(
    metrics: Mapping[str, Points] | None = None,
    /,
    *,
    params: Mapping[str, Any] | None = None,
    tags: Mapping[str, str] | None = None,
    evidence: Iterable[Gathered] | EvidenceStore = (),
    finished: bool = True,
    observed_at: float | None = None,
    **named: Points,
) -> Run:
    """Return a Run made of plain values.

    A metric is a sequence (at steps 0, 1, 2...), a `{step: value}` mapping or a Series. `evidence` is what collectors
    would return. It is encoded and decoded, as it is on its way to `scan`.
    """
    history = History(_KeepEverything(Config(), []))
    for name, points in {**(metrics or {}), **named}.items():
        history.extend(_series(name, points))
    series, summaries = history.snapshot()
    if not isinstance(evidence, EvidenceStore):
        evidence = EvidenceStore(evidence)
    return Run(
        source="test",
        curves=last_training(series, measured=evidence.series()),
        metrics=summaries,
        params={key: str(value) for key, value in (params or {}).items()},
        tags=dict(tags or {}),
        evidence=evidence,
        finished=finished,
        observed_at=observed_at,
    )


def _series(name: str, points: Points) -> Series:
    if isinstance(points, Series):
        return Series(name, points.steps, points.values, points.times)
    if isinstance(points, Mapping):
        by_step = points
    else:
        by_step = dict(enumerate(points))
    return Series(name, np.array(list(by_step), np.int64), np.array(list(by_step.values()), np.float64))


def loop_evidence(*measurements: Measurement) -> list[Measurement]:
    """Return the evidence of a loop whose observers measured these, for `make_run(evidence=...)`."""
    return [LoopCounts(), *measurements]


def diagnose(rule: Rule, run: Run) -> list[Diagnosis]:
    """Return what the rule finds. Unlike in training, its exceptions get through, and so does `NotChecked`."""
    detector = as_detector(rule)
    reason = unmet_need(detector, run)
    if reason:
        raise NotChecked(reason)
    with np.errstate(all="ignore"):
        return list(detector.detect(run) or ())


def assert_fires(rule: Rule, run: Run, *, severity: str | None = None, step: int | None = None) -> Diagnosis:
    """Assert that the rule finds a warning or worse, or exactly this severity, and return the finding."""
    found = diagnose(rule, run)
    if severity:
        candidates = [each for each in found if each.severity == severity]
    else:
        candidates = [each for each in found if each.severity >= Severity.WARNING]
    wanted = severity or "a warning or worse"
    if step is not None:
        candidates = [each for each in candidates if each.step == step]
        wanted += f" at step {step}"
    if not candidates:
        raise AssertionError(f"expected {wanted} from {rule.rule}, got: {', '.join(map(str, found)) or 'nothing'}")
    return candidates[0]


def assert_quiet(rule: Rule, run: Run) -> None:
    """Assert that the rule looked, and found nothing above info."""
    loud = [each for each in diagnose(rule, run) if each.severity >= Severity.WARNING]
    if loud:
        raise AssertionError(f"expected no warning from {rule.rule}, got: {', '.join(map(str, loud))}")


def assert_skipped(rule: Rule, run: Run) -> str:
    """Assert that the rule lacks the evidence to judge, and return its reason."""
    try:
        found = diagnose(rule, run)
    except NotChecked as reason:
        return str(reason)
    raise AssertionError(f"expected {rule.rule} to be skipped, got: {', '.join(map(str, found)) or 'a pass'}")
