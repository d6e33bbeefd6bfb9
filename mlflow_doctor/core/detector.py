"""The one kind of rule, whether it judges a GPU, a curve or a training loop."""

from __future__ import annotations

from collections.abc import Collection, Iterable, Sequence
from dataclasses import dataclass, field
from typing import Any, ClassVar

from mlflow_doctor.core.diagnosis import Diagnosis, Severity
from mlflow_doctor.core.evidence.measurement import Measurement, class_of
from mlflow_doctor.core.run import Input, Run


@dataclass
class Detector:
    """A pure function of a Run. Dataclass fields are its settings, and its docstring is its manual."""

    rule: ClassVar[str]
    """The problem's name, in kebab case."""
    needs: ClassVar[Sequence[Input]] = ()
    """Roles, metric names or classes of records. Without any one of them the rule is listed as skipped."""
    or_needs: ClassVar[Sequence[type[Measurement]]] = ()
    """Classes of records, any of which will do in the place of `needs`. One problem may show in several kinds."""
    uses: ClassVar[Sequence[Input]] = ()
    """Inputs that are welcome but not required. A metric that no rule names keeps only a summary."""
    explains: ClassVar[Sequence[str]] = ()
    """The rules whose findings are symptoms of this one's."""

    cooldown: int | None = field(default=None, kw_only=True)
    """Announce a recurring event again after this many steps. By default it repeats only if it gets worse."""

    def detect(self, run: Run) -> Iterable[Diagnosis]:
        """Yield what is wrong. Raise `NotChecked` when the evidence is too thin to tell."""
        raise NotImplementedError

    def may_follow_from(self, found: Diagnosis, cause: Diagnosis) -> bool:
        """Return whether this finding of ours can be a symptom of `cause`, whose rule lists ours in `explains`."""
        return True

    def diagnose(self, severity: Severity, problem: str, **details: Any) -> Diagnosis:
        """Return a Diagnosis under this rule's name."""
        return Diagnosis(self.rule, severity, problem, **details)


def resolved(inputs: Iterable[Input]) -> list[Input]:
    """Return a rule's `needs` or `uses`, with each kind of evidence that is given by name, as "loop" is, as its class.

    Only a class with `when_missing` can be named so. Any other name is a metric's.
    """
    return [_resolve(each) for each in inputs]


def _resolve(named: Input) -> Input:
    if isinstance(named, str):
        record_class = class_of(named)
        if record_class and record_class.when_missing:
            return record_class
    return named


def records_among(inputs: Iterable[Input]) -> list[type[Measurement]]:
    """Return the classes of records among a rule's `needs` or `uses`."""
    return [each for each in resolved(inputs) if not isinstance(each, str)]


def metrics_among(inputs: Iterable[Input]) -> list[str]:
    """Return the roles and the names of metrics among a rule's `needs` or `uses`."""
    return [each for each in resolved(inputs) if isinstance(each, str)]


def needs_only(detector: Detector, record_classes: Collection[type[Measurement]]) -> bool:
    """Return whether a rule needs one of these classes of records, and nothing besides them."""
    return bool(detector.needs) and all(need in record_classes for need in resolved(detector.needs))


def unmet_need(detector: Detector, run: Run) -> str | None:
    """Return why the run lacks the first of a rule's `needs` that it lacks, or None if it has them all."""
    if any(each in run.evidence for each in detector.or_needs):
        return None
    return next(filter(None, map(run.lacks, resolved(detector.needs))), None)
