"""The public base of an experiment."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from typing import TYPE_CHECKING, ClassVar, Literal

if TYPE_CHECKING:
    from mlflow_doctor.core.evidence.measurement import Measurement
    from mlflow_doctor.dry_run.experiments.replay import Replay


class Experiment:
    """Runs the script's model on one batch, and measures something. It should leave the weights as they were."""

    measures: ClassVar[Sequence[type[Measurement]]] = ()
    """The classes of its measurements. If it raises, the rules that ask for them are skipped with the reason."""
    for_each: ClassVar[Literal["model", "loss"]] = "model"
    """A GAN, or an actor and a critic, has several of both. The experiment is run once for each."""

    def run(self, replay: Replay) -> Iterable[Measurement]:
        """Raise `NotChecked` with the reason if the experiment does not apply to this model."""
        raise NotImplementedError
