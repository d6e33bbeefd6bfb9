"""The rule invariant-violated."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from mlflow_doctor.analysis.invariants.check import Violation, check
from mlflow_doctor.analysis.invariants.references import References
from mlflow_doctor.core.detector import Detector
from mlflow_doctor.core.diagnosis import Diagnosis, Evidence, Severity
from mlflow_doctor.core.errors import NotChecked
from mlflow_doctor.core.evidence.facts import Fact
from mlflow_doctor.core.run import Run
from mlflow_doctor.core.text import counted, listed
from mlflow_doctor.rules.loop import reading
from mlflow_doctor.rules.reference.differences import differing_hyperparameters

_MOST_SHOWN = 5
_BROKEN_BY = {
    "missing-zero-grad": ("zeroing", "accumulation"),
    "missing-optimizer-step": ("accumulation", "parameters", "zeroing", "scheduler", "clipping"),
    "parameters-not-updated": ("parameters", "zeroing"),
    "parameters-not-in-optimizer": ("parameters", "zeroing"),
    "scheduler-not-stepped": ("scheduler", "parameters"),
    "training-in-eval-mode": ("mode",),
    "evaluating-in-train-mode": ("evaluation", "mode"),
    "labels-all-ignored": ("loss", "parameters"),
    "unnormalized-inputs": ("data",),
    "replicas-diverged": ("replicas",),
    "ranks-share-data": ("sharding", "workers"),
    "labels-misaligned": ("loss",),
    "padding-in-loss": ("loss", "data"),
    "labels-mostly-ignored": ("loss", "data"),
    "non-finite-input": ("data", "parameters"),
    "softmax-wrong-dimension": ("loss", "parameters"),
    "clipping-misplaced": ("clipping",),
}
"""The subjects of the invariants that each fault can break."""


@dataclass
class InvariantViolated(Detector):
    """Something that always held in the reference runs does not hold here.

    Fixed rules know only the bugs that someone thought of. This one learns the order of calls, the trainable set,
    modes, dtypes and what ranks and workers share from runs tagged `doctor.reference=true`, or from a file.

    Fires when the loop keeps departing from one of them. Another width, depth, seed, batch size, rate or number of
    processes is quiet, and so is anything on which the references disagree.

    If the change is meant, tag this run as a reference too, or name the change in this rule's `accept` setting.
    """

    rule = "invariant-violated"
    needs = ("references", "loop")
    explains = ("worse-than-reference",)

    accept: str | Sequence[str] = ""
    """The changes that are meant, by the names that the diagnoses give, such as "clipping,precision"."""

    def detect(self, run: Run) -> Iterator[Diagnosis]:
        references: References = run.references
        loop = run.require_loop()
        violations, checked = check(references["invariants"], loop.all(Fact), run.finished)
        accepted = {name.strip() for name in (self.accept.split(",") if isinstance(self.accept, str) else self.accept)}
        if self._batch_was_resized(run):
            accepted.add("accumulation")
        causes: dict[str, list[Violation]] = {}
        for violation in violations:
            if violation.cause not in accepted:
                causes.setdefault(violation.cause, []).append(violation)
        gaps = [
            *references["missing"],
            *(f"no PyTorch loop was observed in {name}" for name in references["unobserved"]),
            *(reason for what, reason in loop.unobserved.items() if what.startswith("trace ")),
        ]
        for cause, found in causes.items():
            yield self._report(cause, found, gaps)
        if not causes and (gaps or not checked):
            rest = f"{counted(checked, 'invariant')} held" if checked else "no invariant applies to this run"
            raise NotChecked("; ".join(gaps if gaps and not checked else [*gaps, rest]))

    def may_follow_from(self, found: Diagnosis, cause: Diagnosis) -> bool:
        return cause.rule not in _BROKEN_BY or found.subject in _BROKEN_BY[cause.rule]

    def _batch_was_resized(self, run: Run) -> bool:
        """Accumulation is how a batch size is kept on other hardware, or reached on the same."""
        changed = (name.lower() for good in run.references["runs"] for name in differing_hyperparameters(run, good))
        return any(word in name for name in changed for word in ("accum", "batch", "processes"))

    def _report(self, cause: str, found: list[Violation], gaps: list[str]) -> Diagnosis:
        found = sorted(found, key=lambda each: (each.step, each.invariant["kind"] == "frozen_count"))
        first = found[0]
        evidence = [Evidence(each.invariant["subject"] or cause, each.sentence) for each in found[1:_MOST_SHOWN]]
        if names := first.tally.names:
            evidence.insert(0, Evidence(listed(names, 5), "is where it differs"))
        evidence += reading.located(first.tally.location, "it was observed here")
        return self.diagnose(
            Severity.WARNING,
            _headline(first),
            explanation=f"This run breaks {counted(len(found), 'invariant')} of the references, all about {cause}.",
            confidence=0.75,
            step=first.step,
            count=len(found),
            subject=cause,
            evidence=[*evidence, *(Evidence("not checked", gap) for gap in gaps)],
            suggestions=[
                f"Compare the code and the library versions with those of {listed(first.invariant['references'])}.",
                "If the change is meant, tag this run doctor.reference=true too (or learn the file again), "
                f'or set rules.{self.rule}.accept = "{cause}".',
            ],
        )


def _headline(violation: Violation) -> str:
    sentence, subject = violation.sentence, violation.invariant["subject"]
    return sentence if subject and sentence.startswith(subject) else sentence[:1].upper() + sentence[1:]
