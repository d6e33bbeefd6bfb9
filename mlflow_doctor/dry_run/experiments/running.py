"""Runs each experiment on each replay that it is for."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass, field

from mlflow_doctor.core.errors import NotChecked, describe
from mlflow_doctor.core.evidence.measurement import Measurement
from mlflow_doctor.dry_run.experiments.experiment import Experiment
from mlflow_doctor.dry_run.experiments.replay import OutOfTime, Replay


@dataclass
class Outcome:
    """What one experiment gave."""

    measurements: list[Measurement] = field(default_factory=list)
    not_applicable: str | None = None
    """Why it does not apply to the first of the models, if it does not."""
    unfinished: str | None = None
    """Why it could not be done for a model to which it may apply."""


def run_experiment(experiment: Experiment, replays: list[list[Replay]]) -> Outcome:
    outcome = Outcome()
    for replay in _replays_for(experiment, replays):
        try:
            outcome.measurements += experiment.run(replay)
        except OutOfTime as error:
            outcome.unfinished = describe(error)
        except NotChecked as error:
            outcome.not_applicable = outcome.not_applicable or describe(error)
        except Exception as error:
            outcome.unfinished = f"mlflow-doctor could not replay the step: {describe(error)}"
    return outcome


def _replays_for(experiment: Experiment, replays: list[list[Replay]]) -> Iterator[Replay]:
    if experiment.for_each == "loss":
        yield from (of_one_loss[0] for of_one_loss in replays)
        return
    seen = set()
    for replay in (each for of_one_loss in replays for each in of_one_loss):
        if frozenset(replay.models) not in seen:
            seen.add(frozenset(replay.models))
            yield replay
