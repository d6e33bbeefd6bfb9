from collections.abc import Iterator
from dataclasses import dataclass

from mlflow_doctor import Detector, Diagnosis, Evidence, Run, Severity
from mlflow_doctor_llm.reading import REWARD, first_logged, last_streak, opening, recent, reward_evidence, reward_rose

# Each is a mean over tokens. `objective/entropy` is a sum over the completion, and shrinks with its length.
_ENTROPY = ("entropy", "policy/entropy_avg", "ppo/policy/entropy")


@dataclass
class EntropyCollapse(Detector):
    """The policy has become almost deterministic.

    It then samples the same completion every time, and cannot find a better one. Entropy also falls as a task
    is solved, so this is a warning only when the reward is no higher than at the start, and info otherwise.

    Supervised fine-tuning and DPO log an entropy too. They sample nothing, and are not judged.

    Bad:

        GRPOConfig(learning_rate=1e-4)

    Mended:

        GRPOConfig(learning_rate=1e-6, epsilon_high=0.28)
    """

    rule = "entropy-collapse"
    uses = (*_ENTROPY, *REWARD)
    explains = ("no-reward-variance", "gradient-vanishing", "policy-collapse", "reward-collapse")
    window: int = 20
    """The steps over which the present level is taken."""
    floor: float = 0.05
    """The entropy, in nats a token, below which a policy has stopped exploring."""
    share: float = 0.1
    """The share of its first level that the entropy must also have fallen below."""

    def detect(self, run: Run) -> Iterator[Diagnosis]:
        reward, entropy = first_logged(run, *REWARD), first_logged(run, *_ENTROPY)
        window, start = recent(entropy, self.window), opening(entropy).median()
        limit = min(self.floor, self.share * start)
        if not 0 <= window.median() < limit:
            return
        blocks = entropy.blocks(50)
        collapsed = last_streak(blocks, blocks.values < limit) or window
        has_gained = reward_rose(reward, int(window.steps[0]))
        yield self.diagnose(
            Severity.INFO if has_gained else Severity.WARNING,
            f"The policy's median entropy has fallen from {start:.2g} to {window.median():.2g}",
            step=int(collapsed.steps[0]),
            confidence=0.5 if has_gained else 0.8,
            explanation="The reward has risen, but with so little exploration it is unlikely to rise much more."
            if has_gained
            else "The policy has stopped exploring, and its reward is no better than at the start.",
            evidence=[
                Evidence(entropy.name, f"its smoothed level is below {limit:.2g} from step {collapsed.steps[0]}"),
                reward_evidence(reward, int(window.steps[0])),
            ],
            suggestions=[
                f"Resume from before step {collapsed.steps[0]} with a third of the learning rate.",
                "Raise beta to stay near the reference model, or epsilon_high (such as 0.28) to let rare tokens grow.",
            ],
        )
