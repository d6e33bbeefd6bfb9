"""How the loop rules read the loop's evidence, and the wording that they share."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import NoReturn, TypeVar

from mlflow_doctor.core.diagnosis import Diagnosis
from mlflow_doctor.core.errors import NotChecked
from mlflow_doctor.core.evidence.facts import A, Fact, Question, Tally
from mlflow_doctor.core.evidence.loop import LoopCounts
from mlflow_doctor.core.evidence.process import Ending
from mlflow_doctor.core.evidence.updates import ParameterGroup, Update
from mlflow_doctor.core.run import Run
from mlflow_doctor.core.series import Series, empty
from mlflow_doctor.core.text import counted, listed

T = TypeVar("T")

POOR_LEARNING = ("not-learning", "plateau", "lr-too-low", "worse-than-reference")
INSTABILITY = ("divergence", "loss-spike", "gradient-explosion", "gradient-noise", "non-finite", "lr-too-high")
HIDDEN_LOSS = "the loss is computed inside a compiled region, or backward was not observed"
_ABOUT_HALF = 0.45
"""A mistake in one of two optimizers, or in every other batch, is seen about this often."""
_MOST_NAMES = 5
"""A sentence names this many things of a tally."""
_MOST_TENSORS = 3
"""A sentence names this many tensors of some groups, and counts the rest."""


def why_unobserved(run: Run, *kinds: str) -> str | None:
    """Return the recorded reason why one of these is missing, or why the probe missed something."""
    return run.evidence.why_missing(*kinds, LoopCounts.kind)


def skip(run: Run, otherwise: str, *kinds: str) -> NoReturn:
    """Raise `NotChecked`, with what the probe could not see if that is why there is nothing to judge."""
    raise NotChecked(why_unobserved(run, *kinds) or otherwise)


def judge_each(
    items: Iterable[T], judge: Callable[[int, T], Diagnosis | None], beside: Iterable[Diagnosis] = ()
) -> list[Diagnosis]:
    """Return `beside`, and what `judge` finds in each item, which it is given with its position.

    An item that cannot be judged skips the rule only if nothing was found, since a skip discards the findings.
    """
    found = list(beside)
    doubts: list[NotChecked] = []
    for position, item in enumerate(items):
        try:
            found += filter(None, [judge(position, item)])
        except NotChecked as doubt:
            doubts.append(doubt)
    if doubts and not found:
        raise doubts[0]
    return found


def asked(run: Run, question: Question[A]) -> list[Fact]:
    """Return the facts of one question, of which there may be none."""
    return [fact for fact in run.evidence.all(Fact) if fact.question == question.kind]


def facts(run: Run, question: Question[A], otherwise: str, *kinds: str) -> list[Fact]:
    """Return the facts of one question, and skip the rule if it was never asked."""
    found = asked(run, question)
    if not found:
        skip(run, otherwise, question.kind, *kinds)
    return found


def answered(run: Run, question: Question[A], answer: A) -> list[Tally]:
    """Return the tally of one answer, from each fact of the question that ever had it."""
    return [fact.answers[answer] for fact in asked(run, question) if answer in fact.answers]


def sampled_rate(run: Run) -> Series:
    """Return the learning rate on the steps that the probe sampled, in the loop's own count of steps."""
    return next((series for series in run.evidence.series() if series.name == "measured/lr"), empty("lr"))


def persistent(found: Sequence[Fact], answer: str, times: int) -> Iterator[tuple[Fact, Tally]]:
    """Yield the facts that had this answer that many times in a row, or as often and about half the time."""
    for fact in found:
        tally = fact.answers.get(answer)
        if tally and (tally.streak >= times or tally.count >= max(times, _ABOUT_HALF * fact.total)):
            yield fact, tally


def onset(tally: Tally) -> int:
    """Return the step at which an answer began: that of its streak if most of its count lies there, or its first."""
    if 2 * tally.streak > tally.count:
        return tally.since
    return tally.first


def names(tally: Tally, otherwise: str = "the model") -> str:
    """Return the names in a tally as they are listed in a sentence."""
    shown = list(tally.names)
    if tally.more_names:
        shown.append(f"{tally.more_names:,} more")
    return listed(shown, _MOST_NAMES) or otherwise


def in_its_words(run: Run, plain: str, **by_framework: str) -> str:
    """Return the advice for the loop's framework. TRL's trainers are Trainers, so they fall back on that one's."""
    framework = run.evidence[LoopCounts].framework
    if framework == "trl" and framework not in by_framework:
        framework = "trainer"
    return by_framework.get(framework, plain)


def trained_groups(run: Run, samples: int) -> list[ParameterGroup]:
    """Return the groups that are not frozen, and skip the rule until enough steps have been sampled to judge them."""
    groups = [group for group in run.evidence.all(ParameterGroup) if group.state not in (Update.FROZEN, Update.UNUSED)]
    if not groups:
        skip(run, "no step of a torch optimizer was observed", ParameterGroup.kind, "steps", "graph")
    loop = run.evidence[LoopCounts]
    if loop.sampled_steps < samples:
        raise NotChecked(f"only {counted(loop.sampled_steps, 'optimizer step')} could be observed")
    return groups


def size(groups: Sequence[ParameterGroup]) -> int:
    """Return the number of values in these groups."""
    return sum(group.size for group in groups)


def group_names(groups: Sequence[ParameterGroup]) -> str:
    """Return the names of the first tensors in these groups, and the number of the others."""
    shown = [name for group in groups for name in group.names][:_MOST_TENSORS]
    more = sum(group.tensors for group in groups) - len(shown)
    if more:
        shown.append(f"{more:,} more")
    return listed(shown, _MOST_TENSORS + 1)


def share(groups: Sequence[ParameterGroup], everything: Sequence[ParameterGroup]) -> str:
    """Return the size of some groups in words, as in "10 of 1,000 trainable values"."""
    return f"{size(groups):,} of {size(everything):,} trainable values"


def ended_normally(run: Run) -> bool:
    """Return whether the run is over, and whatever comes at the end of an epoch or of the script had its chance."""
    ending = run.evidence.get(Ending)
    return run.finished and (ending is None or ending.how == "ended")
