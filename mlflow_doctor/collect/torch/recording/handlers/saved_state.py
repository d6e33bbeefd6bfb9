"""Follows the loading and saving of checkpoints."""

from __future__ import annotations

import time

from torch.optim import Optimizer

from mlflow_doctor.collect.torch import events
from mlflow_doctor.collect.torch.probe import Probe
from mlflow_doctor.collect.torch.recording.loop import RecordedLoop


class SavedStateCalls:
    """Handles `load_state_dict`, an optimizer's `state_dict`, and `torch.save`."""

    def __init__(self, loop: RecordedLoop, probe: Probe) -> None:
        self._loop = loop
        self.loads = probe.loads

    def state_loaded(self) -> None:
        """Tell of each load that no run has been told of."""
        while self.loads:
            load = self.loads.popleft()
            target = load.target()
            if target is not None:
                self._loop.emit(events.StateLoaded(target, load.keys, load.missing, load.unexpected, load.location))

    def state_saved(self, optimizer: Optimizer, /, *args: object, **kwargs: object) -> None:
        self._loop.timer.note_saving()
        self._loop.emit(events.StateSaved(optimizer))

    def after_save(self, /, *args: object, **kwargs: object) -> None:
        self._loop.saved_at.append(time.time())
        timer = self._loop.timer
        timer.note_saving()
        timer.begin(timer.phase)
