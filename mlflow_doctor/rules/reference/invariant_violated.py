"""The rule invariant-violated."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from mlflow_doctor.analysis.compare.differences import changed_hyperparameters
from mlflow_doctor.analysis.compare.profile import profile_of
from mlflow_doctor.analysis.invariants.check import Violation, check
from mlflow_doctor.core.detector import Detector
from mlflow_doctor.core.diagnosis import Diagnosis, Evidence, Severity
from mlflow_doctor.core.errors import NotChecked
from mlflow_doctor.core.evidence.facts import Fact
from mlflow_doctor.core.evidence.loop import LoopCounts
from mlflow_doctor.core.evidence.measurement import Missing
from mlflow_doctor.core.evidence.references import References
from mlflow_doctor.core.run import Run
from mlflow_doctor.core.text import counted, listed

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

    The ten newest tagged runs are used. Violations with one cause are one finding, and the causes are these:

    - `accumulation`, `clipping`, `zeroing`, `scheduler`: the order and count of calls in a step.
    - `parameters`: which are trainable, tied and updated, by patterns such as `layers.*.fc1.weight`.
    - `mode`, `evaluation`: the modes of dropout and BatchNorm, and which passes draw random numbers.
    - `precision`, `device`: the dtypes. Moving to a GPU or to mixed precision is allowed.
    - `loss`, `data`: logits, shapes and labels, and the inputs' size within a factor of 8.
    - `workers`, `sharding`, `replicas`: what must differ between workers and ranks, and what must be equal.

    The `trace` setting adds functions and methods by their import path, such as `torch.distributed.all_reduce`. Set it
    for the reference and for later runs. The types and sizes of their arguments and results are then held too, and how
    often they are called. Calls are not seen before a run opens, through a name that was imported before then, or in
    DataLoader workers.
    """

    rule = "invariant-violated"
    needs = (References, LoopCounts)
    explains = ("worse-than-reference",)

    accept: str | Sequence[str] = ""
    """The changes that are meant, by the names that the diagnoses give, such as "clipping,precision"."""

    def detect(self, run: Run) -> Iterator[Diagnosis]:
        references = run.evidence[References]
        violations, checked = check(references.invariants, run.evidence.all(Fact), run.finished)
        accepted = self._accepted()
        if self._batch_was_resized(run):
            accepted.add("accumulation")
        causes: dict[str, list[Violation]] = {}
        for violation in violations:
            if violation.cause not in accepted:
                causes.setdefault(violation.cause, []).append(violation)
        gaps = [
            *references.unread,
            *(f"no PyTorch loop was observed in {name}" for name in references.unobserved),
            *(each.reason for each in run.evidence.all(Missing) if each.what.startswith("trace ")),
        ]
        for cause, found in causes.items():
            yield self._report(cause, found, gaps)
        if causes:
            return
        if gaps and checked:
            raise NotChecked("; ".join([*gaps, f"{counted(checked, 'invariant')} held"]))
        if not checked:
            raise NotChecked("; ".join(gaps) or "no invariant applies to this run")

    def _accepted(self) -> set[str]:
        names = self.accept
        if isinstance(names, str):
            names = names.split(",")
        return {name.strip() for name in names}

    def may_follow_from(self, found: Diagnosis, cause: Diagnosis) -> bool:
        return cause.rule not in _BROKEN_BY or found.subject in _BROKEN_BY[cause.rule]

    def _batch_was_resized(self, run: Run) -> bool:
        """Return whether the batch was set up otherwise. Accumulation is then a way to keep its size, and no fault."""
        profile = profile_of(run, "This run")
        references = run.evidence[References].runs
        changed = (each.name.lower() for good in references for each in changed_hyperparameters(profile, good))
        return any(word in name for name in changed for word in ("accum", "batch", "processes"))

    def _report(self, cause: str, found: list[Violation], gaps: list[str]) -> Diagnosis:
        found = sorted(found, key=lambda each: (each.step, each.invariant.kind == "frozen_count"))
        first = found[0]
        evidence = [Evidence(each.invariant.subject or cause, each.sentence) for each in found[1:_MOST_SHOWN]]
        if first.tally.names:
            evidence.insert(0, Evidence(listed(first.tally.names, 5), "is where it differs"))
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
                f"Compare the code and the library versions with those of {listed(first.invariant.references)}.",
                "If the change is meant, tag this run doctor.reference=true too (or learn the file again), "
                f'or set rules.{self.rule}.accept = "{cause}".',
            ],
            location=first.tally.location,
        )


def _headline(violation: Violation) -> str:
    """Return the violation's sentence with a capital, unless it begins with a name of the user's."""
    sentence = violation.sentence
    subject = violation.invariant.subject
    if subject and sentence.startswith(subject):
        return sentence
    return sentence[:1].upper() + sentence[1:]
