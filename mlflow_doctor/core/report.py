"""The verdict on one run."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from dataclasses import asdict, dataclass, field
from typing import Any

from mlflow_doctor.core import storage
from mlflow_doctor.core.comparison import Comparison
from mlflow_doctor.core.diagnosis import Diagnosis, Severity
from mlflow_doctor.core.errors import InputError
from mlflow_doctor.core.run import Run
from mlflow_doctor.core.secrets import without_secrets
from mlflow_doctor.core.section import Section
from mlflow_doctor.core.summary import Summary
from mlflow_doctor.core.text import counted, listed

SCHEMA_VERSION = 1
STATUSES = ("critical", "warning", "healthy", "unknown")
"""Worst first."""
LABELS = ("critical", "warning", "failed", "killed", "healthy", "pruned", "sweep", "unknown")
"""What a display calls a run, worst first."""
WENT_WRONG = LABELS[:4]
_NO_TRAINING = "No training to judge"

CHECKED_KINDS = {"loop": "the loop", "machine": "the machine", "data": "the data", "references": "the reference"}
"""The kinds of evidence whose failure the summary mentions."""

_PENALTY = {Severity.CRITICAL: 0.15, Severity.WARNING: 0.05, Severity.INFO: 0.01}
_CEILING = {Severity.CRITICAL: 0.5, Severity.WARNING: 0.8, Severity.INFO: 1.0}


@dataclass(frozen=True)
class Skip:
    rule: str
    reason: str


@dataclass(frozen=True)
class Report:
    source: str = ""
    name: str = ""
    diagnoses: Sequence[Diagnosis] = ()
    """Causes before symptoms, then worst first."""
    skipped: Sequence[Skip] = ()
    passed: Sequence[str] = ()
    """The rules that had their evidence and found nothing."""
    metrics: Mapping[str, Summary] = field(default_factory=dict)
    settings: Mapping[str, Any] = field(default_factory=dict)
    """Those that it was judged with."""
    own_settings: Mapping[str, Any] | None = None
    """Those of the run's own process. A scan goes back to them, whatever an earlier scan was told."""
    set_aside: Sequence[Diagnosis] = ()
    """Findings that the settings exclude and that could not be made again here, kept for a later scan."""
    notes: Sequence[str] = ()
    judged: bool = True
    """Whether there was anything to judge."""
    finished: bool = True
    """False if the run was still going."""
    stopped: Mapping[str, Any] | None = None
    """If `stop_on` ended the run: its `rule`, `reason`, `step` and `last_good_step`."""
    doomed_seconds: float | None = None
    """How long the run went on after the step of its first critical diagnosis, where timestamps tell."""
    run: Run | None = field(default=None, compare=False, repr=False)
    """The evidence, for plots. It is not stored with the report."""
    last_step: int | None = None
    """The newest step of the loss that was judged."""
    unchecked: Sequence[str] = ()
    """The kinds of evidence that should have been gathered and could not be."""
    lost_evidence: str | None = None
    """Why evidence that was once stored could not be read. The warnings that were found with it have been kept."""
    sections: Sequence[Section] = field(default=(), repr=False)
    unseen: Sequence[str] = ()
    """What the run gave no sight of, as in "no validation was logged"."""
    run_status: str | None = None
    """MLflow's own, such as FAILED."""
    ending: str | None = None
    """How the process ended, if that is known: `crash`, `pruned`, `interrupted`, `stopped`, `exited` or `ended`."""
    why_unjudged: str = _NO_TRAINING
    comparison: Comparison | None = None
    """With the reference, if the run is worse than that."""
    sweep: Mapping[str, Any] | None = None
    """What the runs that are nested under this one say together."""
    display: Callable[[Report], str] | None = field(default=None, compare=False, repr=False)
    """Gives the HTML that a notebook shows. The engine sets it."""

    def __post_init__(self) -> None:
        self.__dict__.update(
            source=without_secrets(self.source),
            name=without_secrets(self.name),
            notes=[without_secrets(note) for note in self.notes],
            skipped=[Skip(skip.rule, without_secrets(skip.reason)) for skip in self.skipped],
        )

    @property
    def n_warnings(self) -> int:
        return sum(found.severity is Severity.WARNING for found in self.diagnoses)

    @property
    def n_critical(self) -> int:
        return sum(found.severity is Severity.CRITICAL for found in self.diagnoses)

    @property
    def status(self) -> str:
        if self.n_critical:
            return "critical"
        if self.n_warnings:
            return "warning"
        return "healthy" if self.judged else "unknown"

    @property
    def label(self) -> str:
        """The status, unless that is no warning and would hide how the run ended."""
        if self.status in ("critical", "warning"):
            return self.status
        if self.ending == "pruned":
            return "pruned"
        if self.run_status in ("FAILED", "KILLED") and self.ending != "exited":  # MLflow fails `sys.exit(0)` too.
            return self.run_status.lower()
        return "sweep" if self.sweep and not self.judged else self.status

    @property
    def is_healthy(self) -> bool:
        """Unchecked is not healthy, so this is false for an `unknown` run."""
        return self.status == "healthy"

    @property
    def health_score(self) -> float:
        score = 1 - sum(_PENALTY[found.severity] for found in self.causes)
        return round(max(0.0, min([score, *(_CEILING[found.severity] for found in self.diagnoses)])), 2)

    @property
    def causes(self) -> list[Diagnosis]:
        """The diagnoses that no other explains."""
        return [found for found in self.diagnoses if found.explained_by is None]

    def symptoms_of(self, cause: Diagnosis) -> list[Diagnosis]:
        """What is folded under `cause`, directly or through another symptom."""
        if cause is not next((found for found in self.diagnoses if found.rule == cause.rule), None):
            return []
        direct = [found for found in self.diagnoses if found.explained_by == cause.rule]
        return [each for found in direct for each in (found, *self.symptoms_of(found))]

    @property
    def flagged_rules(self) -> list[str]:
        """The rules that found a warning or worse."""
        return list(dict.fromkeys(found.rule for found in self.diagnoses if found.severity >= Severity.WARNING))

    @property
    def verdict(self) -> list[tuple[str, str, Severity]]:
        """What is wrong, without the numbers that change as a run goes on."""
        return [(each.rule, each.subject, each.severity) for each in self.diagnoses if each.severity > Severity.INFO]

    @property
    def summary(self) -> str:
        """The verdict in one line."""
        if self.label in ("failed", "killed"):
            how = (
                "The run was interrupted, and MLflow lists it"
                if self.ending == "interrupted"
                else "MLflow lists the run"
            )
            checks = f"{counted(len(self.passed), 'check')} found nothing wrong before that"
            found = self.sweep["summary"] if self.sweep else checks if self.judged else "it logged no training"
            return f"{how} as {self.run_status}; {found}"
        if self.status == "unknown":
            return self.sweep["summary"] if self.sweep else self.why_unjudged
        if self.is_healthy:
            found = f"No problem found {'' if self.finished else 'so far '}by {counted(len(self.passed), 'check')}"
            gaps = [CHECKED_KINDS.get(kind, kind) for kind in self.unchecked]
            gaps += ["the stored evidence"] * bool(self.lost_evidence)
            limits = [f"{listed(gaps, 5)} could not be checked"] * bool(gaps) + list(self.unseen)
            return "Pruned. " * (self.label == "pruned") + found + f", but {listed(limits)}" * bool(limits)
        others = len(self.flagged_rules) - 1
        return " ".join(self.diagnoses[0].problem.split()) + (f" (+{others} more)" if others else "")

    def to_dict(self) -> dict[str, Any]:
        return storage.for_output(
            {
                "schema_version": SCHEMA_VERSION,
                "source": self.source,
                "name": self.name,
                "status": self.status,
                "health_score": self.health_score,
                "summary": self.summary,
                "diagnoses": [found.to_dict() for found in self.diagnoses],
                "skipped": [asdict(skip) for skip in self.skipped],
                "passed": self.passed,
                "metrics": {name: summary.to_dict() for name, summary in self.metrics.items()},
                "settings": self.settings,
                "own_settings": self.own_settings,
                "set_aside": [found.to_dict() for found in self.set_aside],
                "notes": self.notes,
                "finished": self.finished,
                "stopped": self.stopped,
                "doomed_seconds": self.doomed_seconds,
                "last_step": self.last_step,
                "unchecked": self.unchecked,
                "unseen": self.unseen,
                "lost_evidence": self.lost_evidence,
                "sections": [section.to_dict() for section in self.sections],
                "run_status": self.run_status,
                "ending": self.ending,
                "why_unjudged": None if self.judged else self.why_unjudged,
                "comparison": self.comparison and self.comparison.to_dict(),
                "sweep": self.sweep,
            }
        )

    @classmethod
    def from_dict(cls, data: Any, what: str = "The report") -> Report:
        data = storage.check_version(data, SCHEMA_VERSION, what)
        try:
            return cls(
                source=data["source"],
                name=data.get("name", ""),
                diagnoses=[Diagnosis.from_dict(found) for found in data["diagnoses"]],
                skipped=[Skip(skip["rule"], skip["reason"]) for skip in data.get("skipped", ())],
                passed=list(data.get("passed", ())),
                metrics={name: Summary.from_dict(summary) for name, summary in data.get("metrics", {}).items()},
                settings=data.get("settings", {}),
                own_settings=data.get("own_settings"),
                set_aside=[Diagnosis.from_dict(found) for found in data.get("set_aside", ())],
                notes=list(data.get("notes", ())),
                judged=data["status"] != "unknown",
                finished=data.get("finished", True),
                stopped=data.get("stopped"),
                doomed_seconds=data.get("doomed_seconds"),
                last_step=data.get("last_step"),
                unchecked=list(data.get("unchecked", ())),
                unseen=list(data.get("unseen", ())),
                lost_evidence=data.get("lost_evidence"),
                sections=[Section.from_dict(section) for section in data.get("sections", ())],
                run_status=data.get("run_status"),
                ending=data.get("ending"),
                why_unjudged=data.get("why_unjudged") or _NO_TRAINING,
                comparison=Comparison.from_dict(data["comparison"]) if data.get("comparison") else None,
                sweep=data.get("sweep"),
            )
        except (KeyError, TypeError, ValueError, AttributeError) as error:
            raise InputError(f"{what} is not a whole report ({type(error).__name__}: {error}).") from error

    def _repr_html_(self) -> str | None:
        if self.display is None:
            return None
        return self.display(self)
