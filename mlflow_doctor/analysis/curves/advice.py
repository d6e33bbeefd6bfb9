"""Advice and evidence that several rules give, with numbers from the run."""

from __future__ import annotations

import math

import numpy as np

from mlflow_doctor.analysis.curves import rate
from mlflow_doctor.analysis.curves.climbs import CLEAR_RATIO, current_loss_climb
from mlflow_doctor.analysis.curves.levels import loss_levels
from mlflow_doctor.analysis.curves.setup import Framework, setup
from mlflow_doctor.core.diagnosis import Evidence
from mlflow_doctor.core.evidence.batches import LossJump
from mlflow_doctor.core.evidence.updates import GradientChange, NonFiniteOrigin
from mlflow_doctor.core.run import Run
from mlflow_doctor.core.series import trailing
from mlflow_doctor.core.text import number

_RECENT_NORMS = 200
"""The usual gradient norm is taken from this many points before the trouble."""
_USUAL_QUANTILE = 0.9
"""Nine in ten norms are below the one that is called usual."""
_CLIP_HEADROOM = 1.5
"""A limit this far above the usual norm leaves ordinary steps alone."""
_LOOSE_CLIP = 3
"""A limit of more than this many times the usual norm protects little."""
_WORTH_KEEPING = 0.03
"""A checkpoint is worth resuming from if the last few losses before it were this share below the first."""
_LEVEL_POINTS = 3
"""The number of those last few losses."""
_STORED_PRECISION = 1e-3
"""The probe keeps four digits of a loss."""
_EXPLODED = 20.0
"""A layer is named if the gradient rose to this many times its usual norm."""
_VANISHED = 1e-8
"""Or if it fell to this share of that."""


def round_number(value: float) -> str:
    """Return the value with one significant digit, as people write a setting."""
    return number(float(f"{value:.0e}"))


def lower_lr(run: Run) -> list[str]:
    """Return the advice to lower the rate. It is the same for every rule, and empty where it would not help."""
    if run.derive(rate.climbs_steadily):
        return []
    peak = run.derive(setup).peak_lr
    advised = rate.lower_rate(run)
    if not peak or not advised:
        return [f"Divide the learning rate by {rate.cut(run)}."]
    return [f"Lower the learning rate from {number(peak)} to {round_number(advised)}."]


def clip(run: Run, last_good_step: float) -> list[str]:
    """Return the advice to clip gradients, at a limit from the norms before the trouble, unless they are clipped."""
    norms = run.series("grad_norm").between(-np.inf, last_good_step).tail(_RECENT_NORMS).finite().values
    usual = 0.0
    if len(norms):
        usual = float(np.sort(norms)[int(len(norms) * _USUAL_QUANTILE)])
    limit = run.derive(setup).clips_at
    if limit and (not usual or limit <= _LOOSE_CLIP * usual):
        return []
    if not usual:
        return ["Clip the gradient norm, at 1.0 to begin with."]
    advised = round_number(usual * _CLIP_HEADROOM)
    return [f"Clip the gradient norm at {advised}: 9 in 10 norms just before were at most {number(usual)}."]


def last_sound_step(run: Run, last_good_step: int) -> int | None:
    """Return the last step whose weights can be trusted, or None if there is none.

    A loss that is the mean of an epoch may be finite although the weights at its end are not.
    """
    evals = run.series("eval_loss")
    broken = trailing(~np.isfinite(evals.values))
    if not broken or evals.steps[-broken] != last_good_step:
        return last_good_step
    earlier = run.series("loss").between(-np.inf, last_good_step - 1)
    if not earlier:
        return None
    return int(earlier.steps[-1])


def step_after(run: Run, last_good_step: int) -> int | None:
    """Return the first step of the loss that may be affected, which is where its symptoms are marked too."""
    later = run.series("loss").between(last_good_step + 1)
    if not later:
        return None
    return int(later.steps[0])


def roll_back(run: Run, last_good_step: int | None) -> list[str]:
    """Return the advice to resume from a checkpoint, or to start again.

    Every rule of a run names the same step, and never one at which the model was no better than new.
    """
    if last_good_step is None:
        return []
    step = last_good_step
    climb = run.derive(current_loss_climb)
    if climb and climb.ratio >= CLEAR_RATIO:
        step = min(last_good_step, climb.last_good_step)
    if _is_worth_resuming_from(run, step):
        return [f"Resume from a checkpoint at or before step {step}."]
    return ["Start again once it is mended, since the model had learned nothing before."]


def _is_worth_resuming_from(run: Run, step: int) -> bool:
    """Return whether the model had learned something by this step, or the loss cannot tell."""
    levels = run.derive(loss_levels)
    if not len(levels) or run.derive(setup).meaningless_level or run.derive(setup).starts_trained:
        return True
    end = levels.position(step + 1)
    if not end:
        return False
    untrained = min(levels.start, levels.logs(0, 1)[0])
    return bool(levels.level(end - _LEVEL_POINTS, end) < untrained - _WORTH_KEEPING)


def has_own_loop(run: Run) -> bool:
    """Return whether the user may have written the calls of `backward` and `step`."""
    return run.derive(setup).framework is Framework.OTHER


def first_layer(run: Run, rule: str) -> list[Evidence]:
    """Return the first layer that the probe saw affected by a rule's problem, if the loop was watched."""
    if rule == "non-finite":
        return [each for origin in run.evidence.all(NonFiniteOrigin) for each in _origin_in_words(origin)]
    return [
        Evidence(change.name, f"the first layer affected, at optimizer step {change.step}")
        for change in run.evidence.all(GradientChange)
        if _rule_shown_by(change) == rule
    ]


def _origin_in_words(origin: NonFiniteOrigin) -> list[Evidence]:
    names = {
        "input": f"the input of {origin.name.removesuffix('.weight')}",
        "target": "the targets",
        "loss": "the loss itself",
    }
    name = names.get(origin.place, origin.name)
    if not name:
        return []
    where = ""
    if origin.place in ("activation", "gradient"):
        where = ", in its " + f"{origin.dtype} {origin.place}".strip()
    return [Evidence(name, f"the first layer affected{where}, at optimizer step {origin.step}")]


def _rule_shown_by(change: GradientChange) -> str | None:
    if change.direction == "rise" and change.ratio >= _EXPLODED:
        return "gradient-explosion"
    if change.direction == "fall" and change.ratio <= _VANISHED:
        return "gradient-vanishing"
    return None


def rows_of(run: Run, step: int, loss: float) -> list[Evidence]:
    """Return the dataset's rows behind a jump in the logged loss.

    The jump is looked for by its value first, since logs count steps freely.
    """
    jumps = run.measurements(LossJump, required=False)
    same_loss = [each for each in jumps if _is_same_loss(each.loss, loss)]
    matches = sorted(same_loss, key=lambda each: each.step)
    if not matches:
        matches = [each for each in jumps if 0 <= step - each.step <= 1]
    if not matches:
        return []
    jump = matches[0]
    rows = ", ".join(map(str, jump.rows))
    if jump.more_rows:
        rows += f" and {jump.more_rows:,} more"
    return [Evidence(f"optimizer step {jump.step}", f"trained on the dataset's rows {rows}")]


def _is_same_loss(stored: float, logged: float) -> bool:
    if not math.isfinite(stored) and not math.isfinite(logged):
        return True
    return math.isclose(stored, logged, rel_tol=_STORED_PRECISION)
