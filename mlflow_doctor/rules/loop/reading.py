"""How the loop rules read the loop's record, and the wording that they share."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from typing import Any, NoReturn

from mlflow_doctor.core.diagnosis import Evidence
from mlflow_doctor.core.errors import NotChecked
from mlflow_doctor.core.evidence.facts import A, Fact, Question, Tally
from mlflow_doctor.core.evidence.loop import LoopRecord
from mlflow_doctor.core.evidence.updates import ParameterGroup, Update
from mlflow_doctor.core.run import Run
from mlflow_doctor.core.text import counted, listed

POOR_LEARNING = ("not-learning", "plateau", "lr-too-low", "worse-than-reference")
INSTABILITY = ("divergence", "loss-spike", "gradient-explosion", "gradient-noise", "non-finite", "lr-too-high")
HIDDEN_LOSS = "the loss is computed inside a compiled region, or backward was not observed"
_ABOUT_HALF = 0.45
"""A mistake in one of two optimizers, or in every other batch, is seen about this often."""


def skip(loop: LoopRecord, otherwise: str, *kinds: str) -> NoReturn:
    """Say why there is nothing to judge: what the probe could not see, if that is the reason."""
    raise NotChecked(loop.why_unobserved(*kinds) or otherwise)


def facts(loop: LoopRecord, question: Question[Any], otherwise: str, *kinds: str) -> list[Fact]:
    return loop.facts(question) or skip(loop, otherwise, question.kind, *kinds)


def answered(loop: LoopRecord, question: Question[A], answer: A) -> list[Tally]:
    return [fact.answers[answer] for fact in loop.facts(question) if answer in fact.answers]


def persistent(found: Sequence[Fact], answer: str, times: int) -> Iterator[tuple[Fact, Tally]]:
    """The facts that had this answer that many times in a row, or as often and about half the time."""
    for fact in found:
        tally = fact.answers.get(answer)
        if tally and (tally.streak >= times or tally.count >= max(times, _ABOUT_HALF * fact.total)):
            yield fact, tally


def onset(tally: Tally) -> int:
    return tally.since if 2 * tally.streak > tally.count else tally.first


def names(tally: Tally, otherwise: str = "the model") -> str:
    return listed([*tally.names, *([f"{tally.more_names:,} more"] if tally.more_names else [])], 5) or otherwise


def located(location: str | None, what: str) -> list[Evidence]:
    return [Evidence(location, what)] if location else []


def in_its_words(loop: LoopRecord, plain: str, **by_framework: str) -> str:
    """The advice for the loop's framework. TRL's trainers are Trainers, so they fall back on that one's."""
    fallback = by_framework.get("trainer", plain) if loop.framework == "trl" else plain
    return by_framework.get(loop.framework, fallback)


def trained_groups(loop: LoopRecord, samples: int) -> list[ParameterGroup]:
    """The groups that are not frozen, once enough steps have been sampled to judge them."""
    groups = [group for group in loop.all(ParameterGroup) if group.state not in (Update.FROZEN, Update.UNUSED)]
    if not groups:
        skip(loop, "no step of a torch optimizer was observed", ParameterGroup.kind, "steps", "graph")
    if loop.sampled_steps < samples:
        raise NotChecked(f"only {counted(loop.sampled_steps, 'optimizer step')} could be observed")
    return groups


def size(groups: Sequence[ParameterGroup]) -> int:
    return sum(group.size for group in groups)


def group_names(groups: Sequence[ParameterGroup]) -> str:
    shown = [name for group in groups for name in group.names][:3]
    more = sum(group.tensors for group in groups) - len(shown)
    return listed([*shown, f"{more:,} more"] if more else shown, 4)


def share(groups: Sequence[ParameterGroup], everything: Sequence[ParameterGroup]) -> str:
    return f"{size(groups):,} of {size(everything):,} trainable values"


def ended_normally(run: Run) -> bool:
    """Whatever comes at the end of an epoch or of the script has had its chance."""
    return run.finished and (run.observed("ending") or {}).get("kind", "ended") == "ended"
