"""The one kind of rule, whether it judges a GPU, a curve or a training loop."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from typing import Any, ClassVar

from mlflow_doctor.core.diagnosis import Diagnosis, Severity
from mlflow_doctor.core.run import Run


@dataclass
class Detector:
    """A pure function of a Run. Dataclass fields are its settings, and its docstring is its manual."""

    rule: ClassVar[str]
    """The problem's name, in kebab case."""
    needs: ClassVar[Sequence[str]] = ()
    """Roles, metric names or kinds of evidence. Without any one of them the rule is listed as skipped."""
    uses: ClassVar[Sequence[str]] = ()
    """Inputs that are welcome but not required. A metric that no rule names keeps only a summary."""
    explains: ClassVar[Sequence[str]] = ()
    """The rules whose findings are symptoms of this one's."""

    cooldown: int | None = field(default=None, kw_only=True)
    """Announce a recurring event again after this many steps. By default it repeats only if it gets worse."""

    def detect(self, run: Run) -> Iterable[Diagnosis]:
        """Yield what is wrong. Raise `NotChecked` when the evidence is too thin to tell."""
        raise NotImplementedError

    def may_follow_from(self, found: Diagnosis, cause: Diagnosis) -> bool:
        """Whether this finding of ours can be a symptom of `cause`, whose rule lists ours in `explains`."""
        return True

    def diagnose(self, severity: Severity, problem: str, **details: Any) -> Diagnosis:
        """A Diagnosis under this rule's name."""
        return Diagnosis(self.rule, severity, problem, **details)
