from collections.abc import Iterator
from dataclasses import dataclass, replace

import numpy as np

from mlflow_doctor.analysis.curves import advice
from mlflow_doctor.analysis.curves.quoting import median_of, peak
from mlflow_doctor.analysis.curves.rewards import course
from mlflow_doctor.analysis.curves.setup import setup
from mlflow_doctor.analysis.curves.splits import SCORES
from mlflow_doctor.core.detector import Detector
from mlflow_doctor.core.diagnosis import Diagnosis, Evidence, Severity
from mlflow_doctor.core.errors import NotChecked
from mlflow_doctor.core.run import Run
from mlflow_doctor.core.series import Series, trailing

# stable-baselines3, CleanRL, and TRL's GRPO and PPO.
_ENTROPY = ("entropy_loss", "losses/entropy", "entropy", "policy/entropy_avg")
_KL = ("approx_kl", "losses/approx_kl", "policy/approxkl_avg", "kl")
_BLOCKS = 100
"""A long curve is read as the medians of about this many blocks."""
_FEWEST_BLOCKS = 5
"""The entropy must have been down for this many."""
_GAIN_SIGMAS = 3
"""The return has risen if it gained this many standard errors."""
_GAIN_SHARE = 0.5
"""It must also have gained this share of its first size."""


@dataclass
class PolicyCollapse(Detector):
    """An oversized update left the policy almost deterministic.

    Its entropy is near zero, so it no longer explores and cannot recover. Entropy also falls as a task is solved, so
    a second sign is needed: a KL divergence far above the 0.01 to 0.05 that is usual for an update. It is info if the
    return has risen all the same. The entropy of continuous actions can be negative, and is not judged.

    Bad:

        PPO("MlpPolicy", env, learning_rate=0.1)

    Mended:

        PPO("MlpPolicy", env, learning_rate=3e-4, target_kl=0.03)
    """

    rule = "policy-collapse"
    uses = (*_ENTROPY, *_KL, *SCORES)
    explains = ("reward-collapse", "gradient-vanishing", "worse-than-reference")
    entropy: float = 0.05
    """The entropy, in nats, below which a policy has stopped exploring."""
    kl: float = 0.5
    """The KL divergence from which an update is oversized."""

    def detect(self, run: Run) -> Iterator[Diagnosis]:
        entropy = _first_logged(run, _ENTROPY)
        kl = _first_logged(run, _KL)
        if not run.derive(setup).is_policy or not entropy or not kl:
            raise NotChecked("no entropy and KL divergence of a policy were logged")
        if entropy.name.endswith("entropy_loss"):
            entropy = replace(entropy, values=-entropy.values)
        blocks = entropy.blocks(_BLOCKS)
        down = trailing(blocks.values < self.entropy)
        goes_negative = blocks.values.min() < -np.finfo(np.float32).eps
        if down < _FEWEST_BLOCKS or goes_negative:
            return
        divergences = kl.blocks(_BLOCKS)
        if divergences.values.max() < self.kl:
            return

        if _return_has_risen(run):
            severity = Severity.INFO
            confidence = 0.5
        else:
            severity = Severity.WARNING
            confidence = 0.9
        since = int(blocks.steps[-down])
        worst = int(divergences.values.argmax())
        level = median_of(abs(blocks.tail(down).median()))
        yield self.diagnose(
            severity,
            f"The policy's entropy has collapsed to {level}, after an oversized update",
            step=min(since, int(divergences.steps[worst])),
            confidence=confidence,
            explanation="The policy always takes the same action, so it cannot find a better one.",
            evidence=[
                Evidence(entropy.name, f"the entropy has had {level} since step {since}"),
                Evidence(kl.name, f"reached {peak(kl)}"),
            ],
            suggestions=[*advice.lower_lr(run), "Limit each update with target_kl, and add an entropy bonus."],
        )


def _first_logged(run: Run, names: tuple[str, ...]) -> Series | None:
    for name in names:
        series = run.series(name).finite()
        if series:
            return series
    return None


def _return_has_risen(run: Run) -> bool:
    went = run.derive(course)
    if not went:
        return False
    return went.now - went.first > max(_GAIN_SIGMAS * went.error, _GAIN_SHARE * abs(went.first))
