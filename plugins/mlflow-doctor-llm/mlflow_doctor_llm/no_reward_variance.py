from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np

from mlflow_doctor import Detector, Diagnosis, Evidence, NotChecked, Run, Severity
from mlflow_doctor_llm.reading import (
    FEWEST_POINTS,
    TIES,
    first_logged,
    last_streak,
    reward_evidence,
    reward_rose,
    steps_covered,
    tied_share,
)


@dataclass
class NoRewardVariance(Detector):
    """Every completion of a prompt gets the same reward.

    GRPO and RLOO learn from the differences within a group. With none, each advantage is zero and the rewards
    teach nothing, while the job looks alive.

    Sparse rewards give many such steps in a good run, so the stretch must also be four times as long as any
    before it. It is info when the reward rose first, because the task is then solved. It is critical when no
    group has differed in four times `patience`.

    Bad:

        def reward(completions, answer, **_):
            return [float(text == right) for text, right in zip(completions, answer)]  # never the whole text

    Mended:

        def reward(completions, answer, **_):
            return [float(final_answer(text) == right) for text, right in zip(completions, answer)]
    """

    rule = "no-reward-variance"
    needs = ("reward",)
    uses = TIES
    explains = ("gradient-vanishing", "loss-collapse")
    patience: int = 50
    """Steps in a row without a difference. A finished run that never had one is judged after a fifth of them."""

    def detect(self, run: Run) -> Iterator[Diagnosis]:
        series = tied_share(run)
        if not series:
            raise NotChecked(f"no metric named {TIES[0]!r} was logged")
        is_tied = series.values >= 1
        streak = last_streak(series, is_tied)
        always = len(streak) == len(series)
        needed = self.patience / 5 if always and run.finished else self.patience
        if len(series) < FEWEST_POINTS or steps_covered(series) < needed:
            raise NotChecked(f"{series.name} covers fewer than {needed:g} steps or {FEWEST_POINTS} points")
        longest_before = int(np.diff(np.flatnonzero(~is_tied), prepend=-1).max(initial=1)) - 1
        if steps_covered(streak) < needed or len(streak) < max(FEWEST_POINTS, 4 * longest_before):
            return
        reward, since = first_logged(run, "reward"), int(streak.steps[0])
        evidence = [
            Evidence(series.name, f"shows no difference at any of {len(streak)} points from step {since}"),
            reward_evidence(reward, since),
        ]
        if not always and reward_rose(reward, since):
            yield self.diagnose(
                Severity.INFO,
                "The reward has risen, and now all completions of a prompt score the same",
                step=since,
                explanation="These prompts have nothing more to teach.",
                evidence=evidence,
                suggestions=["Read some completions. If they are good, stop here or add harder prompts."],
            )
            return
        yield self.diagnose(
            Severity.CRITICAL if always and steps_covered(streak) >= 4 * self.patience else Severity.WARNING,
            "All completions of a prompt get the same reward",
            step=since,
            confidence=0.9,
            explanation="Every advantage is zero, so the rewards give the policy no gradient.",
            evidence=evidence,
            suggestions=[
                "Set log_completions=True, and check that the reward function can parse what the model writes.",
                "If every completion fails, give partial credit, use easier prompts, or fine-tune on examples first.",
                "If the completions are all alike, raise temperature or num_generations.",
            ],
        )
