"""What times one run's loop and watches it for stalls. The recorder calls it directly, which costs less than events."""

from __future__ import annotations

import time
from threading import get_ident
from typing import TYPE_CHECKING, Any

import torch

from mlflow_doctor.collect.loop.statuses import RankStatuses
from mlflow_doctor.collect.loop.watchdog import Watchdog
from mlflow_doctor.collect.torch import compat
from mlflow_doctor.collect.torch.compilations import Compilations
from mlflow_doctor.collect.torch.cuda_clock import CudaClock
from mlflow_doctor.collect.torch.router import ROUTER
from mlflow_doctor.core.evidence.time import DATA, EVALUATION, OTHER

if TYPE_CHECKING:
    from mlflow_doctor.collect.torch.loop import TorchLoop


class Timing:
    def __init__(self, loop: TorchLoop) -> None:
        self.watchdog: Watchdog | None = None
        self.cuda: CudaClock | None = None
        self.compilations = Compilations(time.time())
        self.passes, self.starting_seconds = 0, 0.0
        """Of the training loader."""
        self._loop, self._timer = loop, loop.timer
        self._starting = 0.0

    def begin_pass(self) -> None:
        self._starting = self._timer.mark(self._timer.phase, OTHER)

    def end_fetch(self, for_training: bool, is_first: bool) -> None:
        waited = self._timer.mark(DATA, OTHER) if for_training else self._timer.mark(EVALUATION, EVALUATION)
        if is_first and for_training and self._timer.steps >= 0:
            self.passes, self.starting_seconds = self.passes + 1, self.starting_seconds + self._starting + waited

    def end_step(self, optimizer: Any) -> None:
        timer, watchdog = self._timer, self.watchdog
        if timer.steps < 0 and (device := _cuda_device(optimizer)) is not None:
            timer.device = self.cuda = CudaClock(device)
        timer.end_step()
        ROUTER.timer, timer.thread = timer, get_ident()
        if watchdog is None or (watchdog.stopped.is_set() and watchdog.failure is None):
            self._watch()

    def _watch(self) -> None:
        loop = self._loop
        if (group := loop.ranks.group()) is None:
            watchdog = Watchdog(loop, RankStatuses(0, 1, lambda: None), None, lambda: True)
        else:
            statuses = RankStatuses(loop.rank, loop.world_size, group.connect)
            watchdog = Watchdog(loop, statuses, compat.collective_timeout(), group.exists)
        self.watchdog = watchdog
        watchdog.start(self.compilations.update)

    def stop(self) -> None:
        """Until the next step. Another run may be watching the loop by now."""
        if self.watchdog is not None:
            self.watchdog.stopped.set()
        if ROUTER.timer is self._timer:
            ROUTER.timer = None


def _cuda_device(optimizer: Any) -> Any:
    first = next((each for group in vars(optimizer).get("param_groups", ()) for each in group["params"]), None)
    return first.device if first is not None and first.is_cuda and torch.cuda.is_initialized() else None
