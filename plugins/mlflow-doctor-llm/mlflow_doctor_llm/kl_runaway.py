from collections.abc import Iterator
from dataclasses import dataclass

from mlflow_doctor import Detector, Diagnosis, Evidence, Run, Severity
from mlflow_doctor_llm.reading import REWARD, first_logged, last_streak, opening, recent, reward_evidence, reward_rose

_PER_TOKEN, _PER_COMPLETION = "kl", "objective/kl"


@dataclass
class KlRunaway(Detector):
    """The policy has moved very far from the reference model, and has stayed there.

    KL starts at 0 and grows in any run, and its estimate has huge one-step spikes, so only a high median counts.
    It is a warning when the reward is no higher than at the start, or when KL is ten times the limit. Otherwise
    it is info: the policy may have learned the task, or a way to cheat the reward.

    GRPO logs no KL when beta is 0. KTO's `kl` is another quantity, and is not judged.

    Bad:

        GRPOConfig(learning_rate=1e-4, beta=0.0001)

    Mended:

        GRPOConfig(learning_rate=1e-6, beta=0.04)
    """

    rule = "kl-runaway"
    uses = (_PER_TOKEN, _PER_COMPLETION, *REWARD)
    explains = (
        "gradient-explosion",
        "loss-spike",
        "entropy-collapse",
        "no-reward-variance",
        "completions-truncated",
        "policy-collapse",
        "reward-collapse",
    )
    window: int = 20
    """The steps over which the present level is taken."""
    per_token: float = 1.0
    """The limit in nats for `kl`, which is a mean over tokens."""
    per_completion: float = 100.0
    """The limit in nats for `objective/kl`, which is a sum over the completion."""

    def detect(self, run: Run) -> Iterator[Diagnosis]:
        reward, kl = first_logged(run, *REWARD), first_logged(run, _PER_TOKEN, _PER_COMPLETION)
        limit = self.per_completion if kl.name.lower().endswith(_PER_COMPLETION) else self.per_token
        window = recent(kl, self.window)
        level = window.median()
        # A policy that began far from its reference, as a resumed one does, has not run away in this run.
        if level < limit or level < 3 * min(opening(kl).median(), kl.values[0]):
            return
        blocks = kl.blocks(50)
        since = int((last_streak(blocks, blocks.values >= limit) or window).steps[0])
        is_harmful = level >= 10 * limit or not reward_rose(reward, int(window.steps[0]))
        beta = run.number("beta", "kl_coef")
        tips = ["Read some recent completions (log_completions=True)."]
        if is_harmful:
            tips.insert(0, f"Resume from before step {since} with a third of the learning rate.")
        yield self.diagnose(
            Severity.WARNING if is_harmful else Severity.INFO,
            f"The KL divergence from the reference model has grown to a median of {level:.3g}",
            step=since,
            confidence=0.8 if is_harmful else 0.4,
            explanation="A policy this far from its reference has often lost its fluency."
            if is_harmful
            else "The reward has risen too, so this may be learning, or the reward being gamed.",
            evidence=[
                Evidence(kl.name, f"its smoothed level is above {limit:g} from step {since}"),
                reward_evidence(reward, int(window.steps[0])),
            ],
            suggestions=[
                *tips,
                f"Raise the KL coefficient from {beta:g} to {beta * 4:g}." if beta else "Raise the KL coefficient.",
            ],
        )
