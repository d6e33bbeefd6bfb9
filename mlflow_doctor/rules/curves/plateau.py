from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np

from mlflow_doctor.analysis.curves import advice
from mlflow_doctor.analysis.curves.climbs import current_loss_climb
from mlflow_doctor.analysis.curves.guessing import no_better_than_guess
from mlflow_doctor.analysis.curves.levels import Levels, loss_levels
from mlflow_doctor.analysis.curves.markers import MARKERS
from mlflow_doctor.analysis.curves.progress import fall_of, improved_since, usual_flatness
from mlflow_doctor.analysis.curves.setup import setup
from mlflow_doctor.analysis.curves.splits import validation
from mlflow_doctor.analysis.curves.trainings import in_each_training
from mlflow_doctor.core.detector import Detector
from mlflow_doctor.core.diagnosis import Diagnosis, Evidence, Severity
from mlflow_doctor.core.errors import NotChecked
from mlflow_doctor.core.run import Run
from mlflow_doctor.core.text import counted, number

_FEWEST_POINTS = 20
"""A shorter flat stretch may be noise."""
_SETTLED_SHARE = 3 / 4
"""The final level is taken from here on. Convergence is worth a remark when it lasted this share of the run."""
_SETTLING_SHARE, _STILL_FALLING = 1 / 10, 0.02
"""A loss that falls by 2% after the first tenth of its flat stretch has not stopped."""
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
        known, levels = run.derive(setup), run.derive(loss_levels)
        if self.patience is None:
            known.require_meaningful_level()
        if len(levels) < (_FEWEST_POINTS if self.patience is None else 2):
            raise NotChecked("too few points")
        position = self._reached_at(levels)
        step, flat_steps = levels.step(position), levels.step(-1) - levels.step(position)
        level = levels.value(levels.level(position, len(levels)))
        if self.patience is not None:
            if flat_steps >= self.patience:
                yield self._found(run, Severity.WARNING, step, level, f"no improvement of {self.min_change:.1%}")
            return
        is_long = flat_steps >= (levels.step(-1) - levels.step(0)) / 2 and len(levels) - position >= _FEWEST_POINTS
        if not is_long or run.derive(usual_flatness) is not None:
            return
        if improved_since(run, step + flat_steps * _SETTLING_SHARE, _STILL_FALLING):
            return
        if (
            run.derive(current_loss_climb) or levels.step(-1) < run.series("loss").steps[-1]
        ):  # another rule tells of that
            return
        if run.derive(no_better_than_guess) or _validation_improves(run, step + flat_steps * _SETTLING_SHARE):
            return
        if run.finished and flat_steps >= (levels.step(-1) - levels.step(0)) * _SETTLED_SHARE:
            yield self._found(run, Severity.INFO, step, level, "flat")

    def _reached_at(self, levels: Levels) -> int:
        """Where the loss first came within `min_change`, or within the noise, of the best it ever did."""
        heights, sizes = levels.stretches, np.diff(levels.edges)
        settled = (
            levels.level(int(len(levels) * _SETTLED_SHARE), len(levels)) if self.patience is None else heights.min()
        )
        noise_allowed = levels.scatter_around(len(levels)) / np.sqrt(sizes) if self.patience is None else 0
        return int(levels.edges[(heights <= settled + self.min_change + noise_allowed).argmax()])

    def _found(self, run: Run, severity: Severity, step: int, level: float, how: str) -> Diagnosis:
        loss = run.series("loss")
        stuck = severity > Severity.INFO
        return self.diagnose(
            severity,
            f"The loss {'has been stuck' if stuck else 'levelled off'} at about {number(level)} since step {step}",
            step=step,
            confidence=0.8,
            explanation="Further steps at these settings gain nothing." if stuck else "This looks like convergence.",
            evidence=[Evidence(loss.name, f"{how} for {counted(int(loss.steps[-1]) - step, 'step')}")],
            suggestions=[f"{tip} If that gains nothing, stop near step {step}." for tip in advice.lower_lr(run)],
        )


def _validation_improves(run: Run, since: float) -> bool:
    held_out = run.derive(validation)
    if not held_out:
        return False
    later = Levels(held_out.levels.points.between(since), held_out.levels.offset)
    if len(later) < _EVALUATIONS:
        return False
    fall = fall_of(later)
    return bool((np.diff(later.logs()) < 0).all()) or (fall.is_real and fall.gain >= _STILL_FALLING)
