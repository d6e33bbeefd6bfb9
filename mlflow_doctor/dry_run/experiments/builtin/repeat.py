"""Runs the same batch twice in eval mode."""

from __future__ import annotations

import linecache
import sys
import traceback
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from mlflow_doctor.core.evidence.experiments import Place, RepeatedEvaluation
from mlflow_doctor.dry_run.experiments.experiment import Experiment
from mlflow_doctor.dry_run.experiments.passes import NOTICEABLE, difference
from mlflow_doctor.dry_run.experiments.replay import Replay
from mlflow_doctor.dry_run.trace.operations import name_of
from mlflow_doctor.dry_run.trace.places import Places

_ALWAYS_ON = "training=True"


class RepeatEvaluation(Experiment):
    """Measures how far two passes differ, and finds what draws random numbers."""

    measures = (RepeatedEvaluation,)

    def run(self, replay: Replay) -> Iterator[RepeatedEvaluation]:
        first = replay.baseline.output
        replay.run(with_loss=False)  # This leaves whatever state one pass leaves.
        second = replay.run(with_loss=False, seed=1, keep_state=True).output
        found = RepeatedEvaluation(difference(first, second), replay.precision)
        if found.difference > NOTICEABLE:
            found.keeps_state = difference(first, replay.run(with_loss=False, seed=1).output) <= NOTICEABLE
            draws = _Draws(replay.steps.places, first.device)
            replay.run(with_loss=False, mode=draws)
            found.draws = draws.places
        yield found


class _Draws(TorchFunctionMode):
    """Notes where each function first moves a random generator."""

    def __init__(self, places: Places, device: torch.device) -> None:
        super().__init__()
        self.places: dict[str, Place] = {}
        self._here = places.here
        self._device = device

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        before = self._generators()
        result = func(*args, **(kwargs or {}))
        if not all(map(torch.equal, before, self._generators())):
            name = _ALWAYS_ON if _is_asked_for() else name_of(func)
            self.places.setdefault(name, self._here())
        return result

    def _generators(self) -> list[Tensor]:
        states = [torch.get_rng_state()]
        if self._device.type != "cpu":
            states.append(getattr(torch, self._device.type).get_rng_state(self._device))
        return states


def _is_asked_for() -> bool:
    """Return whether the call spells out that dropout stays on. That is also the default, so only the text can tell."""
    for frame, number in traceback.walk_stack(sys._getframe()):
        if not frame.f_globals.get("__name__", "").startswith(("torch.", "mlflow_doctor.")):
            return _ALWAYS_ON in linecache.getline(frame.f_code.co_filename, number)
    return False
