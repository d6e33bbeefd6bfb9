"""Whether a run's process still lives, and how it ended."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Literal

from mlflow_doctor.core.evidence.measurement import Measurement

How = Literal["running", "unobserved", "ended", "crash", "caught", "pruned", "interrupted", "stopped", "exited"]
"""An ending is "caught" if the script printed an exception and then other text, so that it may have finished."""


@dataclass
class Ending(Measurement):
    """How the process ended, as far as it or its console output tells."""

    kind = "ending"
    when_missing = "the end of the process was not observed"

    how: How
    status: str | None = None
    """The one that MLflow was given, such as FAILED."""
    exception: str = ""
    """For a crash, the exception's class, or the kind of kill."""
    message: str = ""
    where: str | None = None
    """The file, line and function that raised it."""
    ended_process: bool = False
    """Whether nothing caught it."""


@dataclass
class Activity(Measurement):
    """The signs of life that a run shows from outside, at the moment of a scan. Times are seconds since the epoch."""

    kind = "activity"
    when_missing = "the run was not observed from outside while running"
    is_stored = False

    status: str
    """MLflow's, or LEFT_OPEN for a run that its process has closed but left RUNNING."""
    last_logged_at: float
    last_system_metric_at: float | None = None
