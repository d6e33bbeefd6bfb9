"""Runs the same batch twice in eval mode."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any

import torch

from mlflow_doctor.core.evidence.experiments import RepeatedEvaluation
from mlflow_doctor.dry_run.experiments.experiment import Experiment
from mlflow_doctor.dry_run.experiments.leaks import NOTICEABLE
from mlflow_doctor.dry_run.experiments.replay import Replay, difference


class RepeatEvaluation(Experiment):
    measures = (RepeatedEvaluation,)

    def run(self, replay: Replay) -> Iterator[RepeatedEvaluation]:
        first = replay.baseline.output
        replay.run(with_loss=False)  # This leaves whatever state one pass leaves.
        second = replay.run(with_loss=False, seed=1, keep_state=True).output
        found = RepeatedEvaluation(difference(first, second), replay.precision)
        if found.difference > NOTICEABLE:
            found.keeps_state = difference(first, replay.run(with_loss=False, seed=1).output) <= NOTICEABLE
            found.draws = _draws(replay, first.device)
        yield found


def _draws(replay: Replay, device: Any) -> dict[str, str]:
    def generators() -> list[Any]:
        on_device = [] if device.type == "cpu" else [getattr(torch, device.type).get_rng_state(device)]
        return [torch.get_rng_state(), *on_device]

    draws: dict[str, str] = {}
    torch.manual_seed(0)
    states = generators()

    def note(function: Any) -> None:
        before, states[:] = list(states), generators()
        if not all(map(torch.equal, before, states)):
            draws.setdefault(function.__name__, replay.name_of(running[-1]) if running else "")

    with replay.tracing_modules(lambda tensor, module: None) as running:
        replay.run(with_loss=False, after_function=note)
    return draws
