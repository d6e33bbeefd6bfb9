import math
from collections.abc import Iterator
from dataclasses import dataclass

from mlflow_doctor.analysis.curves import advice
from mlflow_doctor.analysis.curves.quoting import median_of
from mlflow_doctor.analysis.curves.rewards import Course, course
from mlflow_doctor.analysis.curves.setup import setup, was_stopped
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
_LUCKY_EPISODES = 5
"""A gain within this many times the scatter of the first episodes may be that of a policy that still explores."""


@dataclass
class RewardCollapse(Detector):
    """The return has fallen, and has stayed down.

    The policy has lost most of what it had gained, or is worse than the one that it began with. The fall must last
    for a third of the run and stand clear of the noise, since returns dip and recover in a good run too.

    Until the run has ended by itself, it is info if the return has only ever fallen, or dips below its start from a
    level that an untrained policy could reach. That of DQN does so when learning starts, and as it explores less.

    Bad:

        loss = (log_probs * advantages).mean()  # makes the better actions less likely

    Mended:

        loss = -(log_probs * advantages).mean()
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

        had_learned = gain > max(fall / 2, _SIGMAS * found.error) and found.best_step > _first_update(run)
        severity = Severity.INFO
        has_had_its_time = run.finished and not was_stopped(run)
        if has_had_its_time or (had_learned and not _may_be_early_dip(found)):
            severity = Severity.WARNING
        if had_learned and severity is Severity.INFO:
            explanation = "This may be the dip that comes when learning starts."
            tips = ["Give it time, and look again if the return stays below its start."]
            last_good = None
        elif had_learned:
            explanation = "The policy has lost what it had learned."
            tips = [*advice.lower_lr(run), f"Resume from a checkpoint near step {found.best_step}."]
            last_good = found.best_step
        else:
            explanation = "The policy is worse than the one that it began with."
            sign = "Check the sign of the reward and of the policy's loss, and that the reward is the one logged."
            tips = [sign, *advice.lower_lr(run)]
            last_good = None
        observation = (
            f"{median_of(found.first)} at first, of {number(found.best)} at its best, and of "
            f"{number(found.now)} over the last third of the run"
        )
        yield self.diagnose(
            severity,
            f"The smoothed return fell from {number(found.best)} to {number(found.now)} and has stayed down",
            step=found.best_step,
            last_good_step=last_good,
            confidence=0.85,
            explanation=explanation,
            evidence=[Evidence(found.blocks.name, observation)],
            suggestions=tips,
        )


def _first_update(run: Run) -> float:
    """Return the step until which the agent only filled its buffer, if the params tell."""
    return run.number("learning_starts", "start_timesteps", "start_steps", "update_after") or -math.inf


def _may_be_early_dip(found: Course) -> bool:
    return found.now < found.first and found.best - found.first < _LUCKY_EPISODES * found.luck
