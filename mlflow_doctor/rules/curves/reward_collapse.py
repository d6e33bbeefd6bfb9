from collections.abc import Iterator
from dataclasses import dataclass

from mlflow_doctor.analysis.curves import advice
from mlflow_doctor.analysis.curves.rewards import course
from mlflow_doctor.analysis.curves.setup import setup
from mlflow_doctor.analysis.curves.splits import SCORES
from mlflow_doctor.core.detector import Detector
from mlflow_doctor.core.diagnosis import Diagnosis, Evidence, Severity
from mlflow_doctor.core.errors import NotChecked
from mlflow_doctor.core.run import Run
from mlflow_doctor.core.text import number

_SIGMAS = 5
"""The fall must be this many standard errors, because the best level is picked from many."""
_LEAST_FALL = 0.3
"""A smaller share of the return's size is within what seeds and exploration account for."""


@dataclass
class RewardCollapse(Detector):
    """The return has fallen, and has stayed down.

    The policy has lost most of what it had gained, or is worse than the one that it began with. The fall must last
    for a third of the run and stand clear of the noise, since returns dip and recover in a good run too.

    A return that has only ever fallen is info while the run lasts, because that of DQN does so at first, as it
    explores less.

    Bad:

        return observation, distance_to_goal, terminated, truncated, info  # a cost, given as the reward

    Mended:

        return observation, -distance_to_goal, terminated, truncated, info
    """

    rule = "reward-collapse"
    uses = SCORES
    explains = ("worse-than-reference",)
    lost: float = 0.75
    """The share of its gain that the return must have lost."""

    def detect(self, run: Run) -> Iterator[Diagnosis]:
        found = run.derive(course)
        if not found or not run.derive(setup).is_policy:
            raise NotChecked("no return of reinforcement learning was logged, or too little of one")
        gain = found.best - found.first
        fall = found.best - found.now
        size = min(abs(found.best), abs(found.now))
        least_fall = max(_SIGMAS * found.error, self.lost * gain, _LEAST_FALL * size)
        is_recovering = found.latest > found.now + fall / 2
        if fall <= least_fall or is_recovering:
            return

        had_learned = gain > max(fall / 2, _SIGMAS * found.error)
        severity = Severity.INFO
        if had_learned or run.finished:
            severity = Severity.WARNING
        if had_learned:
            explanation = "The policy has lost what it had learned."
            tip = f"Resume from a checkpoint near step {found.best_step}."
            last_good = found.best_step
        else:
            explanation = "The policy is worse than the one that it began with."
            tip = "Check the sign of the reward and of the policy's loss, and that the reward is the one logged."
            last_good = None
        observation = (
            f"about {number(found.first)} at first, {number(found.best)} at its best, and "
            f"{number(found.now)} over the last third of the run"
        )
        yield self.diagnose(
            severity,
            f"The return fell from {number(found.best)} to {number(found.now)} and has stayed down",
            step=found.best_step,
            last_good_step=last_good,
            confidence=0.85,
            explanation=explanation,
            evidence=[Evidence(found.blocks.name, observation)],
            suggestions=[tip, *advice.lower_lr(run)],
        )
