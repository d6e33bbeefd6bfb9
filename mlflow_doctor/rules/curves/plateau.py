from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np

from mlflow_doctor.analysis.curves import advice
from mlflow_doctor.analysis.curves.climbs import current_loss_climb
from mlflow_doctor.analysis.curves.guessing import no_better_than_guess
from mlflow_doctor.analysis.curves.levels import Levels, loss_levels
from mlflow_doctor.analysis.curves.markers import MARKERS, is_on_steps_of
from mlflow_doctor.analysis.curves.progress import fall_of, improved_since, usual_flatness
from mlflow_doctor.analysis.curves.quoting import median_of
from mlflow_doctor.analysis.curves.setup import setup
from mlflow_doctor.analysis.curves.splits import validation
from mlflow_doctor.analysis.curves.trainings import in_each_training
from mlflow_doctor.core.detector import Detector
from mlflow_doctor.core.diagnosis import Diagnosis, Evidence, Severity
from mlflow_doctor.core.errors import NotChecked
from mlflow_doctor.core.run import Run
from mlflow_doctor.core.series import Floats
from mlflow_doctor.core.text import counted

_FEWEST_POINTS = 20
"""A shorter flat stretch may be noise."""
_SETTLED_SHARE = 3 / 4
"""The final level is taken from here on. Convergence is worth a remark when it lasted this share of the run."""
_SETTLING_SHARE = 1 / 10
"""In this first share of its flat stretch, a loss is still settling."""
_STILL_FALLING = 0.02
"""A loss that falls by this share after that has not stopped."""
_EVALUATIONS = 3
"""This many evaluations in a row, each better than the last, show that a flat training loss hides progress."""


@dataclass
class Plateau(Detector):
    """The loss fell at first, and then stopped.

    Most flat tails are convergence, so this is info: it tells when the run could have stopped. It is left out while
    validation still improves, and a level that is no better than a guess is `not-learning`. Set `patience` to be
    warned of every plateau, as early stopping would see it.

    Bad:

        for epoch in range(500):  # at one rate, long after the loss has stopped falling
            train(model, optimizer)

    Mended:

        scheduler = torch.optim.lr_scheduler.ReduceLROnPlateau(optimizer)
        for epoch in range(100):
            scheduler.step(train(model, optimizer))
    """

    rule = "plateau"
    needs = ("loss",)
    uses = ("eval_loss", "lr", *MARKERS)
    patience: int | None = None
    """A plain limit instead: warn when the loss has not improved for this many steps."""
    min_change: float = 0.01
    """The share of the loss that counts as an improvement."""

    @in_each_training
    def detect(self, run: Run) -> Iterator[Diagnosis]:
        levels = run.derive(loss_levels)
        if self.patience is None:
            yield from self._of_convergence(run, levels)
        else:
            yield from self._past_patience(run, levels, self.patience)

    def _past_patience(self, run: Run, levels: Levels, patience: int) -> Iterator[Diagnosis]:
        if len(levels) < 2:
            raise NotChecked("too few points")
        position = _reached_at(levels, levels.stretches.min() + self.min_change)
        if levels.step(-1) - levels.step(position) >= patience:
            yield self._found(run, Severity.WARNING, position, how=f"no improvement of {self.min_change:.1%}")

    def _of_convergence(self, run: Run, levels: Levels) -> Iterator[Diagnosis]:
        run.derive(setup).require_meaningful_level()
        if len(levels) < _FEWEST_POINTS:
            raise NotChecked("too few points")
        final_level = levels.level(int(len(levels) * _SETTLED_SHARE), len(levels))
        noise_allowed = levels.scatter_around(len(levels)) / np.sqrt(np.diff(levels.edges))
        position = _reached_at(levels, final_level + self.min_change + noise_allowed)
        step = levels.step(position)
        flat_steps = levels.step(-1) - step
        all_steps = levels.step(-1) - levels.step(0)
        is_long = flat_steps >= all_steps / 2 and len(levels) - position >= _FEWEST_POINTS
        if not is_long or not position or run.derive(usual_flatness) is not None:
            return
        settled_at = step + flat_steps * _SETTLING_SHARE
        if improved_since(run, settled_at, _STILL_FALLING):
            return
        ends_in_bad_points = levels.step(-1) < run.series("loss").steps[-1]
        if run.derive(current_loss_climb) or ends_in_bad_points:  # Another rule tells of that.
            return
        if run.derive(no_better_than_guess) or _validation_improves(run, settled_at):
            return
        if run.finished and flat_steps >= all_steps * _SETTLED_SHARE:
            yield self._found(run, Severity.INFO, position, how="flat")

    def _found(self, run: Run, severity: Severity, position: int, how: str) -> Diagnosis:
        loss = run.series("loss")
        levels = run.derive(loss_levels)
        step = levels.step(position)
        level = median_of(levels.value(levels.level(position, len(levels))))
        if severity > Severity.INFO:
            problem = f"The loss has been stuck at {level} since step {step}"
            explanation = "Further steps at these settings gain nothing."
        else:
            problem = f"The loss has stayed at {level} since step {step}"
            explanation = "This looks like convergence."
        return self.diagnose(
            severity,
            problem,
            step=step,
            confidence=0.8,
            explanation=explanation,
            evidence=[Evidence(loss.name, f"{how} for {counted(int(loss.steps[-1]) - step, 'step')}")],
            suggestions=[f"{tip} If that gains nothing, stop near step {step}." for tip in advice.lower_lr(run)],
        )


def _reached_at(levels: Levels, line: float | Floats) -> int:
    """Return the position at which the loss first came down to a line, which may differ from stretch to stretch."""
    return int(levels.edges[(levels.stretches <= line).argmax()])


def _validation_improves(run: Run, since: float) -> bool:
    held_out = run.derive(validation)
    if not held_out:
        return False
    evaluations = held_out.levels.points
    loss = run.series("loss")
    if not is_on_steps_of(evaluations, loss):  # They count epochs, so the same share of the run is read.
        since = np.interp(since, loss.steps[[0, -1]], evaluations.steps[[0, -1]])
    later = Levels(evaluations.between(since), held_out.levels.offset)
    if len(later) < _EVALUATIONS:
        return False
    fall = fall_of(later)
    improves_each_time = bool((np.diff(later.logs()) < 0).all())
    return improves_each_time or (fall.is_real and fall.gain >= _STILL_FALLING)
