import math
from collections.abc import Iterator
from dataclasses import dataclass

from mlflow_doctor.analysis.curves import advice
from mlflow_doctor.analysis.curves.climbs import current_loss_climb, highest_loss_climb, is_setback
from mlflow_doctor.analysis.curves.levels import Levels, loss_levels
from mlflow_doctor.analysis.curves.markers import MARKERS
from mlflow_doctor.analysis.curves.quoting import median_of, peak, point
from mlflow_doctor.analysis.curves.restarts import Restart, restarts
from mlflow_doctor.analysis.curves.setup import setup
from mlflow_doctor.analysis.curves.spikes import (
    BAD_BATCH_POINTS,
    FEWEST_POINTS,
    SIGMAS,
    SMALLEST_RATIO,
    WINDOW,
    Spike,
    find_spikes,
    loss_spikes,
)
from mlflow_doctor.analysis.curves.trainings import in_each_training
from mlflow_doctor.core.detector import Detector
from mlflow_doctor.core.diagnosis import Diagnosis, Evidence, Severity
from mlflow_doctor.core.errors import NotChecked
from mlflow_doctor.core.run import Run
from mlflow_doctor.core.text import counted, listed, number

_MOST_LISTED = 4
"""This many steps are named in a sentence."""
_PARTS = {
    "data": "its dataset",
    "loss": "the terms of its loss",
    "weights": "the weights in its loss",
    "line": "the line that calls backward",
}
_LEAST_PLAIN_RATIO = 1.001
"""A plain limit of 1 or less would make every point a spike."""
_ADVERSARIAL_RATIO = 100
"""An adversarial loss jumps all the time, so its spike must be this large."""
_ADVERSARIAL_HEIGHT = math.log(10)
"""That spike must also reach this far above the start."""
_RESTART_HEIGHT = math.log(2)
"""A bump at a warm restart counts only this far above the first loss."""
_OUTLIER_UNDONE = 5
"""A likelihood that goes below zero has no ceiling, so one outlier must cost this many times all progress."""
_HARD_BATCH_RATIO = 4
"""A short spike under this ratio is a hard batch, unless it scores almost like an untrained model."""
_HARD_BATCH_UNDONE = 2 / 3
"""It scores like one when it undoes this share of the progress."""
_SURE_RATIO = 5
"""A single spike of this size leaves little doubt."""
_CLIMB_RATIO = 2
"""A climb that has come back counts if it multiplied the loss by this much."""
_CLIMB_UNDONE = 0.5
"""It must also have cost this share of the progress."""
_LEAST_PROGRESS = math.log(1.25)
"""Any jump undoes all of a smaller fall than this, so there a spike must be as large as such a climb."""


@dataclass
class LossSpike(Detector):
    """The loss jumped far beyond its noise.

    A spike of one point is most often a bad batch. One that takes many steps to heal has damaged the weights,
    and may be the first sign of instability. A jump counts when it is at least 7 times the curve's own scatter
    and twice any recent jump, so curves that are bursty by habit stay quiet. It is a warning when it undoes a
    real share of the run's progress, and info otherwise. A loss that has hardly fallen must at least double.
    A slower climb to twice the best level counts too, once it has come back. The bump at a warm restart does not,
    nor the first batch of an epoch where the logged loss is the mean of the epoch so far.

    Nor does the start of a new training in the same run, such as a fold: the loss is back at its first value
    in one step, with no burst of the gradient, and falls as it did the first time. That is info, or nothing
    if a metric such as `fold` or `epoch` declares it. A lasting rise is a new stage, and info too, where a watched
    loop takes up another dataset, other terms of the loss or other weights for them, and in any run where validation
    shows that the model is no worse, or the loss steps up and goes on calmly, well below its start, while validation
    suffers far less. New weights excuse no larger a rise than their own.
    The curve rules judge each training by itself.

    Bad:

        loss = F.mse_loss(model(x), y)  # a few targets are -9999, for unknown

    Mended:

        known = y != -9999
        loss = F.mse_loss(model(x)[known], y[known])
    """

    rule = "loss-spike"
    needs = ("loss",)
    uses = ("eval_loss", "eval_score", "grad_norm", "lr", *MARKERS)
    explains = ("gradient-noise",)
    window: int = WINDOW
    """How many earlier points show what is usual."""
    sigmas: float = SIGMAS
    """How many times the curve's scatter a jump must be."""
    ratio: float | None = None
    """A plain limit instead: warn whenever the loss is this many times the median of the window."""

    def detect(self, run: Run) -> Iterator[Diagnosis]:
        if self.ratio is not None:  # A plain limit makes no exceptions.
            yield from self._over_limit(run, self.ratio)
            return
        in_each = in_each_training(LossSpike._in_training)
        found = list(in_each(self, run))
        if found:
            yield from found
        else:
            yield from self._of_restarts(run)

    def _over_limit(self, run: Run, ratio: float) -> Iterator[Diagnosis]:
        levels = _enough_levels(run)
        spikes = find_spikes(levels, ratio=max(ratio, _LEAST_PLAIN_RATIO), window=max(self.window, 2), sigmas=0)
        if spikes:
            yield self._of_spikes(run, levels, spikes, Severity.WARNING)

    def _of_restarts(self, run: Run) -> Iterator[Diagnosis]:
        found = [each for each in run.derive(restarts) if not each.is_declared and not each.is_pending]
        if not found:
            return
        steps = [each.step for each in found]
        where = listed([str(step) for step in steps], _MOST_LISTED)
        yield self.diagnose(
            Severity.INFO,
            f"The loss jumped at step {where}",
            step=steps[0],
            count=len(steps),
            confidence=0.4,
            explanation="A new fold, ensemble member or stage seems to begin there, so each was judged by itself.",
            evidence=_evidence_of_restart(run, found[0]),
            suggestions=[
                "Log a `fold` or `stage` metric, or give each training a nested run.",
                f"If this was meant to be one training, find what changed at step {steps[0]}.",
            ],
        )

    def _in_training(self, run: Run) -> Iterator[Diagnosis]:
        known = run.derive(setup)
        levels = _enough_levels(run)
        if known.is_policy:
            known.require_meaningful_level()
        spikes = self._beyond_noise(run, levels)
        serious = [spike for spike in spikes if self._matters(run, levels, spike)]
        if serious:
            yield self._of_spikes(run, levels, serious, Severity.WARNING)
            return
        if spikes:
            yield self._of_spikes(run, levels, spikes, Severity.INFO)
        if not known.meaningless_level:
            yield from self._of_healed_climb(run, levels)

    def _beyond_noise(self, run: Run, levels: Levels) -> list[Spike]:
        if self.window == WINDOW and self.sigmas == SIGMAS:
            return run.derive(loss_spikes)
        return find_spikes(levels, ratio=SMALLEST_RATIO, window=max(self.window, FEWEST_POINTS), sigmas=self.sigmas)

    def _matters(self, run: Run, levels: Levels, spike: Spike) -> bool:
        known = run.derive(setup)
        if known.meaningless_level:
            return spike.ratio >= _ADVERSARIAL_RATIO and spike.peak > levels.start + _ADVERSARIAL_HEIGHT
        if known.restarted_at(spike.step):
            return spike.peak > levels.start + _RESTART_HEIGHT
        if spike.ratio < _CLIMB_RATIO and levels.start - spike.base < _LEAST_PROGRESS:
            return False
        if spike.length <= BAD_BATCH_POINTS and levels.offset:
            return levels.undone(spike.base, spike.peak) >= _OUTLIER_UNDONE
        if spike.length <= BAD_BATCH_POINTS and spike.ratio < _HARD_BATCH_RATIO:
            return levels.undone(spike.base, spike.peak) >= _HARD_BATCH_UNDONE
        return is_setback(levels, spike.base, spike.peak)

    def _of_spikes(self, run: Run, levels: Levels, spikes: list[Spike], severity: Severity) -> Diagnosis:
        first = spikes[0]
        worst = max(spikes, key=lambda spike: spike.ratio)
        step_before = levels.step(first.position - 1)
        where = listed([str(spike.step) for spike in spikes], _MOST_LISTED)
        rows = advice.rows_of(run, worst.step, levels.value(worst.peak))
        if rows:
            tips = ["Inspect the rows that are listed."]
        else:
            tips = [f"Inspect the batches at step {where}."]
        tips += advice.clip(run, step_before)

        highest = point(levels.points, worst.peak_position)
        problem = f"The loss spiked from {median_of(levels.value(worst.base))} to {highest}"
        has_healed = all(spike.recovered for spike in spikes)
        longest = max(spike.length for spike in spikes)
        if has_healed and longest <= BAD_BATCH_POINTS:
            problem += ", and recovered at once"
            explanation = "The weights were unharmed, which points to a bad batch."
        else:
            if has_healed:
                problem += f", and took {counted(longest, 'point')} to recover"
            explanation = "A bad batch or an unstable step has thrown the weights off."
            tips += [f"If it keeps happening: {tip.lower()}" for tip in advice.lower_lr(run)]
        last_good = None
        if not has_healed:
            last_good = step_before
        is_sure = worst.ratio >= _SURE_RATIO or len(spikes) > 1
        return self.diagnose(
            severity,
            problem,
            step=first.step,
            count=len(spikes),
            last_good_step=last_good,
            confidence=0.9 if is_sure else 0.75,
            explanation=explanation,
            evidence=[Evidence(levels.points.name, f"{counted(len(spikes), 'spike')}, at step {where}"), *rows],
            suggestions=tips,
        )

    def _of_healed_climb(self, run: Run, levels: Levels) -> Iterator[Diagnosis]:
        climb = run.derive(highest_loss_climb)
        if not climb or climb.ratio < _CLIMB_RATIO or levels.undone(climb.floor, climb.top) < _CLIMB_UNDONE:
            return
        current = run.derive(current_loss_climb)
        is_still_up = current and is_setback(levels, current.floor, current.top)
        if is_still_up or run.derive(setup).restarted_at(climb.step):
            return
        floor = number(levels.value(climb.floor))
        top = number(levels.value(climb.top))
        highest = peak(levels.points[climb.position : climb.position + max(1, climb.length)])
        observation = f"rose from step {climb.step} on, to {highest}"
        yield self.diagnose(
            Severity.WARNING,
            f"The smoothed loss climbed from {floor} to {top} before it came back down",
            step=climb.step,
            confidence=0.8,
            explanation="Training was unstable for a while. A model often ends worse after that than without it.",
            evidence=[Evidence(levels.points.name, observation)],
            suggestions=[*advice.lower_lr(run), *advice.clip(run, climb.last_good_step)],
        )


def _evidence_of_restart(run: Run, restart: Restart) -> list[Evidence]:
    levels = run.derive(loss_levels)
    before = point(levels.points, levels.position(restart.ended_at))
    after = point(levels.points, levels.position(restart.step))
    evidence = [Evidence(levels.points.name, f"{before}, then {after}")]
    if restart.change:
        changed = listed([_PARTS.get(part, part) for part in restart.change.parts])
        evidence.append(Evidence(restart.change.location or "the loop", f"the loop changed {changed} there"))
    return evidence


def _enough_levels(run: Run) -> Levels:
    """Return the levels of the loss, or raise `NotChecked` if they are too few to show a spike."""
    levels = run.derive(loss_levels)
    if len(levels) <= FEWEST_POINTS:
        raise NotChecked("too few points")
    return levels
