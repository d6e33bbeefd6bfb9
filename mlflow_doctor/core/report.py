"""The verdict on one run."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from dataclasses import asdict, dataclass, field, replace
from typing import Any

from mlflow_doctor.core import storage
from mlflow_doctor.core.comparison import Comparison
from mlflow_doctor.core.diagnosis import Diagnosis, Severity
from mlflow_doctor.core.errors import InputError
from mlflow_doctor.core.evidence.measurement import class_of
from mlflow_doctor.core.run import Run
from mlflow_doctor.core.secrets import without_secrets
from mlflow_doctor.core.section import Section
from mlflow_doctor.core.summary import Summary
from mlflow_doctor.core.text import counted, listed, moment

SCHEMA_VERSION = 1
STATUSES = ("critical", "warning", "healthy", "unknown")
"""Worst first."""
LABELS = ("critical", "warning", "failed", "killed", "healthy", "pruned", "sweep", "unknown")
"""What a display calls a run, worst first."""
WENT_WRONG = LABELS[:4]
_SCORED = ("critical", "warning", "healthy")
_NO_TRAINING = "No training to judge"
_CUT_SHORT = {"pruned": "Pruned", "interrupted": "Interrupted", "crash": "Crashed"}
"""The endings that leave a run without a finding unproven, each with the word that its summary begins with."""
_SHORT_LINE = 80
_AS_OF = " (as of "

_PENALTY = {Severity.CRITICAL: 0.15, Severity.WARNING: 0.05, Severity.INFO: 0.01}
_CEILING = {Severity.CRITICAL: 0.5, Severity.WARNING: 0.8, Severity.INFO: 1.0}


@dataclass(frozen=True)
class Skip:
    """A rule that could not judge, and why."""

    rule: str
    reason: str
    limits_verdict: bool = False
    """Whether a fault may be hiding there, as when the time ran out. A rule that does not apply limits nothing."""
    is_momentary: bool = False
    """Whether the doubt holds only for the moment of the check, as when a run has gone quiet and may just be slow."""


@dataclass(frozen=True)
class Report:
    """What the rules found in one run, which of them passed, and which could not judge."""

    source: str = ""
    name: str = ""
    diagnoses: Sequence[Diagnosis] = ()
    """Causes before symptoms, then worst first. Those that the user has accepted come last."""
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
    judged_at: float | None = field(default=None, compare=False)
    """When a run that was still going was judged, in seconds since the epoch."""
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
    conclusion: str = ""
    """What a command found if nothing is wrong, as in "Equal for 50 steps". It stands in for the count of checks."""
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
            skipped=[replace(skip, reason=without_secrets(skip.reason)) for skip in self.skipped],
        )

    @property
    def _standing(self) -> list[Diagnosis]:
        """The diagnoses that count, which are those that nobody has accepted."""
        return [found for found in self.diagnoses if not found.accepted]

    @property
    def flagged(self) -> list[Diagnosis]:
        """The diagnoses that are alarms, causes and symptoms alike."""
        return [found for found in self.diagnoses if found.is_alarm]

    @property
    def n_warnings(self) -> int:
        return sum(found.severity is Severity.WARNING for found in self._standing)

    @property
    def n_critical(self) -> int:
        return sum(found.severity is Severity.CRITICAL for found in self._standing)

    @property
    def gaps(self) -> dict[str, list[str]]:
        """The reasons why a fault may have gone unseen, each with the rules that it kept from judging."""
        gaps: dict[str, list[str]] = {}
        for skip in self.skipped:
            if skip.limits_verdict:
                gaps.setdefault(skip.reason, []).append(skip.rule)
        return gaps

    @property
    def lasting_gaps(self) -> list[str]:
        """The reasons among the gaps that waiting will not mend. Anything may be hiding there."""
        return list(
            dict.fromkeys(skip.reason for skip in self.skipped if skip.limits_verdict and not skip.is_momentary)
        )

    @property
    def silence(self) -> str:
        """A sentence if the run has gone quiet for too long to be called healthy, though it is not stalled yet."""
        reason = next((skip.reason for skip in self.skipped if skip.is_momentary), "")
        return reason[:1].upper() + reason[1:]

    @property
    def status(self) -> str:
        if self.n_critical:
            return "critical"
        if self.n_warnings:
            return "warning"
        if self.judged and not self.gaps:
            return "healthy"
        return "unknown"

    @property
    def label(self) -> str:
        """The status, unless that is no warning and would hide how the run ended."""
        if self.status in ("critical", "warning"):
            return self.status
        if self.ending == "pruned":
            return "pruned"
        if self.run_status in ("FAILED", "KILLED") and self.ending != "exited":  # MLflow fails `sys.exit(0)` too.
            return self.run_status.lower()
        if self.sweep and not self.judged:
            return "sweep"
        if self.ending == "interrupted":  # Without a `with` block, MLflow lists it as FINISHED.
            return "unknown"
        return self.status

    @property
    def is_healthy(self) -> bool:
        """Whether the status is `healthy`. Unchecked is not healthy, so this is false for an `unknown` run."""
        return self.status == "healthy"

    @property
    def health_score(self) -> float | None:
        """A score from 0 to 1. Each cause lowers it, and the worst finding puts a ceiling on it.

        A run without a warning earns one only if it was fully checked and came to its end. One that is still going may
        yet be killed, and nobody would be left to take its score away.
        """
        if self.label not in _SCORED:
            return None
        if self.is_healthy and (not self.finished or self.ending in _CUT_SHORT):
            return None
        score = 1 - sum(_PENALTY[found.severity] for found in self.causes if not found.accepted)
        ceiling = min((_CEILING[found.severity] for found in self._standing), default=score)
        return round(max(0.0, min(score, ceiling)), 2)

    @property
    def causes(self) -> list[Diagnosis]:
        """The diagnoses that no other explains."""
        return [found for found in self.diagnoses if found.explained_by is None]

    def symptoms_of(self, cause: Diagnosis) -> list[Diagnosis]:
        """Return what is folded under `cause`, directly or through another symptom."""
        first_of_its_rule = next((found for found in self.diagnoses if found.rule == cause.rule), None)
        if cause is not first_of_its_rule:
            return []
        direct = [found for found in self.diagnoses if found.explained_by == cause.rule]
        return [each for found in direct for each in (found, *self.symptoms_of(found))]

    @property
    def flagged_rules(self) -> list[str]:
        """The rules that found a warning or worse which nobody has accepted."""
        return list(dict.fromkeys(found.rule for found in self.flagged))

    @property
    def accepted(self) -> list[Diagnosis]:
        """The accepted findings, but for the symptoms that were accepted only with their cause."""
        reasons = {found.rule: found.accepted for found in self.diagnoses}

        def follows_its_cause(found: Diagnosis) -> bool:
            return found.severity < Severity.CRITICAL and reasons.get(found.explained_by or "") == found.accepted

        return [found for found in self.diagnoses if found.accepted and not follows_its_cause(found)]

    @property
    def accepted_rules(self) -> list[str]:
        """The rules that found a warning or worse which the user has accepted."""
        accepted = [found for found in self.diagnoses if found.accepted and found.severity >= Severity.WARNING]
        return list(dict.fromkeys(found.rule for found in accepted))

    @property
    def verdict(self) -> list[tuple[str, str, Severity]]:
        """What is wrong, without the numbers that change as a run goes on."""
        return [(found.rule, found.subject, found.severity) for found in self.flagged]

    @property
    def as_of(self) -> str:
        """The step and the time at which a run that was still going was judged, or nothing for one that had ended."""
        if self.finished or self.judged_at is None:
            return ""
        if self.last_step is None:
            return moment(self.judged_at)
        return f"step {self.last_step}, {moment(self.judged_at)}"

    @property
    def summary(self) -> str:
        """The verdict in one line."""
        summary = self._headline()
        besides = []
        if len(self.flagged_rules) > 1:
            besides.append(f"+{len(self.flagged_rules) - 1} more")
        if self.accepted_rules:
            besides.append(f"+{len(self.accepted_rules)} accepted")
        if besides:
            summary += f" ({', '.join(besides)})"
        if self.as_of and (self.judged or self.flagged):
            summary += f"{_AS_OF}{self.as_of})"
        return summary

    def _headline(self) -> str:
        if self.flagged:
            return " ".join(self.flagged[0].problem.split())
        if self.label in ("failed", "killed"):
            return self._summary_of_failure()
        if self.is_healthy:
            return self.conclusion or self._summary_of_health()
        if self.judged:
            return self._summary_of_gaps()
        if self.sweep:
            return self.sweep["summary"]
        return self.why_unjudged

    def _summary_of_failure(self) -> str:
        """Return the summary of a run that MLflow lists as failed or killed, though no rule warned."""
        if self.sweep:
            found = self.sweep["summary"]
        elif self.judged:
            found = f"{counted(len(self.passed), 'check')} found nothing wrong before that"
        else:
            found = "it logged no training"
        if self.ending == "interrupted":
            return f"The run was interrupted, and MLflow lists it as {self.run_status}; {found}"
        return f"MLflow lists the run as {self.run_status}; {found}"

    def _summary_of_gaps(self) -> str:
        reason, rules = next(iter(self.gaps.items()))
        return f"Not fully checked: {listed(rules)} could not judge, because {reason}"

    def _summary_of_health(self) -> str:
        """Return the summary of a healthy run, with all that its verdict does not cover."""
        found = "No problem found"
        if not self.finished:
            found += " so far"
        if self.ending in _CUT_SHORT:
            found = f"{_CUT_SHORT[self.ending]}. {found}"

        limits = list(self.unseen)
        if self.unchecked:
            limits.insert(0, f"{listed([_name_in_summary(kind) for kind in self.unchecked])} could not be checked")
        but = ""
        if limits:
            but = f", but {listed(limits)}"
        in_full = f"{found} by {counted(len(self.passed), 'check')}{but}"
        if len(in_full) > _SHORT_LINE:  # What was not seen matters more than the count.
            return found + but
        return in_full

    def to_dict(self) -> dict[str, Any]:
        why_unjudged = None
        if not self.judged:
            why_unjudged = self.why_unjudged
        return storage.for_output(
            {
                "schema_version": SCHEMA_VERSION,
                "source": self.source,
                "name": self.name,
                "status": self.status,
                "label": self.label,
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
                "judged_at": self.judged_at,
                "unchecked": self.unchecked,
                "unseen": self.unseen,
                "lost_evidence": self.lost_evidence,
                "sections": [section.to_dict() for section in self.sections],
                "run_status": self.run_status,
                "ending": self.ending,
                "why_unjudged": why_unjudged,
                "conclusion": self.conclusion,
                "comparison": self.comparison and self.comparison.to_dict(),
                "sweep": self.sweep,
            }
        )

    @classmethod
    def from_dict(cls, data: Any, what: str = "The report") -> Report:
        data = storage.check_version(data, SCHEMA_VERSION, what)
        try:
            comparison = None
            if data.get("comparison"):
                comparison = Comparison.from_dict(data["comparison"])
            skipped = [_skip_from_dict(each) for each in data.get("skipped", ())]
            is_partly_judged = any(each.limits_verdict for each in skipped) and not data.get("why_unjudged")
            return cls(
                source=data["source"],
                name=data.get("name", ""),
                diagnoses=[Diagnosis.from_dict(found) for found in data["diagnoses"]],
                skipped=skipped,
                passed=list(data.get("passed", ())),
                metrics={name: Summary.from_dict(summary) for name, summary in data.get("metrics", {}).items()},
                settings=data.get("settings", {}),
                own_settings=data.get("own_settings"),
                set_aside=[Diagnosis.from_dict(found) for found in data.get("set_aside", ())],
                notes=list(data.get("notes", ())),
                judged=data["status"] != "unknown" or is_partly_judged,
                finished=data.get("finished", True),
                stopped=data.get("stopped"),
                doomed_seconds=data.get("doomed_seconds"),
                last_step=data.get("last_step"),
                judged_at=data.get("judged_at"),
                unchecked=list(data.get("unchecked", ())),
                unseen=list(data.get("unseen", ())),
                lost_evidence=data.get("lost_evidence"),
                sections=[Section.from_dict(section) for section in data.get("sections", ())],
                run_status=data.get("run_status"),
                ending=data.get("ending"),
                why_unjudged=data.get("why_unjudged") or _NO_TRAINING,
                conclusion=data.get("conclusion", ""),
                comparison=comparison,
                sweep=data.get("sweep"),
            )
        except (KeyError, TypeError, ValueError, AttributeError) as error:
            raise InputError(f"{what} is not a whole report ({type(error).__name__}: {error}).") from error

    def _repr_html_(self) -> str | None:
        if self.display is None:
            return None
        return self.display(self)


def without_time(summary: str) -> str:
    """Return the summary of a run that is still going without its step and time, which change at every check."""
    return summary.partition(_AS_OF)[0]


def _skip_from_dict(data: Mapping[str, Any]) -> Skip:
    return Skip(data["rule"], data["reason"], data.get("limits_verdict", False), data.get("is_momentary", False))


def _name_in_summary(kind: str) -> str:
    record_class = class_of(kind)
    if record_class is None:
        return kind
    return record_class.name_in_summary or kind
