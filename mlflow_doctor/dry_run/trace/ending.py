"""Decides when a trace is long enough, and stops the script there."""

from __future__ import annotations

import os
import sys
import threading
import time
import traceback
from typing import NoReturn

import torch

from mlflow_doctor.dry_run.script.backward import local_rank
from mlflow_doctor.dry_run.script.epochs import Epochs
from mlflow_doctor.dry_run.trace.plan import TracePlan
from mlflow_doctor.dry_run.trace.records import Closing, Stop
from mlflow_doctor.dry_run.trace.stream import TraceWriter
from mlflow_doctor.dry_run.workspace import Workspace

_LIMITS = ((12, 10.0), (50, 2.0), (2000, 0.0))
"""A trace is long enough once it has both the steps and the seconds of one of these pairs."""
_CLOSING_SECONDS = 1.0
"""How long to go on through epochs that are cut short, for a script that evaluates only after many."""
_CLOSING_SECONDS_OF_A_LISTING = 3.0
_BATCHES_OF_A_LISTED_EVALUATION = 3
_LONGEST_EVALUATION = 10.0
_SECONDS_FOR_OTHER_RANKS = 0.5
_SECONDS_BETWEEN_UPDATES = 0.2


class Ending:
    """Decides when to stop the script. Only the first rank does, and the others are killed with it."""

    def __init__(self, workspace: Workspace, writer: TraceWriter, plan: TracePlan, epochs: Epochs) -> None:
        self.has_checkpoint = False
        self._workspace = workspace
        self._writer = writer
        self._plan = plan
        self._epochs = epochs
        self._decides: bool | None = None
        self._began = 0.0
        self._updated_at = 0.0
        self._closing_since: float | None = None

    def before_backward(self, step: int) -> None:
        if self._decides is None:
            self._decides = local_rank() <= 0 and self._workspace.claim()
            self._began = time.monotonic()
        if not self._decides:
            return
        if self._has_closed(step):
            self._stop()
        if time.monotonic() - self._updated_at > _SECONDS_BETWEEN_UPDATES:
            self._updated_at = time.monotonic()
            self._workspace.write("progress", {"activity": f"step {step + 1}", "may_end": True})

    def after_step(self, steps: int) -> None:
        if self._closing_since is not None or not self._is_long_enough(steps):
            return
        if self._decides and (self._plan.stops_at_checkpoint or self._plan.last_step == steps - 1):
            self._stop()

        self._closing_since = time.monotonic()
        # Ranks that each went by their own clock would be cut at different batches, and wait for each other.
        is_cut_alike = self._plan.steps is not None or not torch.distributed.is_initialized()
        self._epochs.is_cutting = is_cut_alike and self._plan.may_cut_epochs
        if self._plan.is_for_listing:
            self._epochs.most_other_batches = _BATCHES_OF_A_LISTED_EVALUATION
        if self._decides:
            self._begin_closing(steps)

    def _begin_closing(self, steps: int) -> None:
        self._writer.write(Closing(steps, self._epochs.is_cutting))
        self._workspace.write("enough", {"steps": steps})
        # A run that follows another's plan may be slower, and must get as far.
        patience = _LONGEST_EVALUATION
        if self._plan.last_step is not None:
            patience *= 3
        timer = threading.Timer(patience, self._stop)
        timer.daemon = True
        timer.start()

    def _is_long_enough(self, steps: int) -> bool:
        if self._plan.stops_at_checkpoint:
            return self.has_checkpoint
        if self._plan.steps is not None:
            return steps >= self._plan.steps
        seconds = time.monotonic() - self._began
        return any(steps >= least_steps and seconds >= least_seconds for least_steps, least_seconds in _LIMITS)

    def _has_closed(self, step: int) -> bool:
        if self._plan.last_step is not None:
            return step > self._plan.last_step
        if self._closing_since is None:
            return False
        seconds = time.monotonic() - self._closing_since
        if self._plan.is_for_listing:
            return seconds > _CLOSING_SECONDS_OF_A_LISTING
        return seconds > _CLOSING_SECONDS

    def _stop(self) -> NoReturn:
        frames = traceback.walk_stack(sys._current_frames().get(threading.main_thread().ident or 0))
        self._writer.write(Stop([(os.path.abspath(frame.f_code.co_filename), line) for frame, line in frames]))
        if torch.distributed.is_available() and torch.distributed.is_initialized():
            time.sleep(_SECONDS_FOR_OTHER_RANKS)
        self._workspace.write("progress", {"activity": "done"})
        time.sleep(10)  # If this process left first, a launcher or a shell script would carry on.
        os._exit(0)
