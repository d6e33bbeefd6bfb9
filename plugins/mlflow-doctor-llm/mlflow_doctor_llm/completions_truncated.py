from collections.abc import Iterator
from dataclasses import dataclass, replace

import numpy as np

from mlflow_doctor import Detector, Diagnosis, Evidence, NotChecked, Run, Series, Severity
from mlflow_doctor_llm.reading import REWARD, TIES, is_above, last_streak, recent, reward_rose, tied_share

_CLIPPED, _ENDED, _LENGTH = "completions/clipped_ratio", "val/contain_eos_token", "completion_length"


@dataclass
class CompletionsTruncated(Detector):
    """Most completions are cut off at the length limit.

    A reward can often score an unfinished answer, and some tasks use a fixed length on purpose, so this alone is
    info. It is a warning when a second sign agrees: the reward has fallen, most groups get equal rewards, or
    `mask_truncated_completions` leaves the completions out of the loss. If that leaves none, it is critical.

    A share that is falling passes, because a base model has to learn to stop.

    Bad:

        GRPOConfig(max_completion_length=64, mask_truncated_completions=True)

    Mended:

        GRPOConfig(max_completion_length=1024, mask_truncated_completions=True)
    """

    rule = "completions-truncated"
    uses = (_CLIPPED, _ENDED, _LENGTH, *REWARD, *TIES)
    explains = ("no-reward-variance", "gradient-vanishing", "loss-collapse")
    window: int = 50
    """The steps over which the share is taken."""
    share: float = 0.8
    """The share of completions that must be cut off."""

    def detect(self, run: Run) -> Iterator[Diagnosis]:
        cut = _share_cut_off(run)
        window = recent(cut, self.window)
        share, half = float(window.values.mean()), len(window) // 2
        if share < self.share or is_above(window[:half], window[half:]):
            return
        blocks = cut.blocks(50)
        high = last_streak(blocks, blocks.values >= self.share) or window
        since = int(cut.steps[0] if len(high) == len(blocks) else high.steps[0])
        severity, explanation = _harm(run, window)
        limit = run.number("max_completion_length")
        yield self.diagnose(
            severity,
            f"{share:.0%} of completions are cut off at the length limit",
            step=since,
            confidence=0.85,
            explanation=explanation,
            evidence=[Evidence(cut.name, f"shows a mean of {share:.0%} cut off since step {window.steps[0]}")],
            suggestions=[
                f"Raise max_completion_length from {limit:g} to {2 * limit:g}." if limit else "Raise the length limit.",
                "Check that the tokenizer's eos_token is the one that the chat template ends a turn with.",
            ],
        )


def _harm(run: Run, window: Series) -> tuple[Severity, str]:
    if run.flag("mask_truncated_completions"):
        severity = Severity.CRITICAL if window.values.min() == 1 else Severity.WARNING
        return severity, "mask_truncated_completions leaves each of them out of the loss, so they teach nothing."
    since = int(window.steps[0])
    if reward := next(filter(None, (run.series(name).finite() for name in REWARD)), None):
        before, now = reward.between(0, since - 1), reward.between(since)
        # Four standard errors, because a live run is asked again and again.
        if len(before) >= len(now) > 0 and is_above(before, now, errors=4):
            return Severity.WARNING, "The reward has fallen too. An answer that comes last is never seen."
        if tied_share(run).between(since).median() > 0.5 and not reward_rose(reward, since):
            return Severity.WARNING, "Most groups get equal rewards too. An answer that comes last is never seen."
    return Severity.INFO, "This is fine if the reward can score unfinished text, but it spends time on every sample."


def _share_cut_off(run: Run) -> Series:
    if clipped := run.series(_CLIPPED).finite():
        return clipped
    if ended := run.series(_ENDED).finite():  # online DPO
        return replace(ended, values=1 - ended.values)
    length, limit = run.series(_LENGTH).finite(), run.number("max_completion_length")
    if length and limit:  # early GRPO logged only the mean length, which is at the limit when all are cut off
        return replace(length, values=(length.values >= 0.99 * limit).astype(np.float64))
    raise NotChecked(f"no metric named {_CLIPPED!r} was logged")
