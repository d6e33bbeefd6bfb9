"""What a live run needs of the place where its verdict is kept. `tracking/live_store.py` provides it for MLflow."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Protocol

from mlflow_doctor.core.collector import Collector, RunContext
from mlflow_doctor.core.evidence.measurement import Measurement
from mlflow_doctor.core.report import Report
from mlflow_doctor.core.series import Series
from mlflow_doctor.core.summary import Summary
from mlflow_doctor.engine.builder import Saved


@dataclass(frozen=True)
class StoredRun:
    """What the store knows of a run, which includes the work of other processes."""

    name: str
    url: str | None
    params: Mapping[str, str]
    tags: Mapping[str, str]
    series: Sequence[Series]
    summaries: Mapping[str, Summary]
    """Of the metrics whose points no rule asks for."""
    saved: Saved
    evidence: Sequence[Measurement] = ()
    """What the store itself can tell, such as the datasets that were logged."""


class RunStore(Protocol):
    """The place where a run's verdict is kept. Each method may block or raise."""

    is_resumed: bool
    """The run existed before this process wrote to it."""
    allows_threads: bool
    """If not, the store may be used only by a thread that is inside one of the user's own calls to it."""
    show_command: str
    """The command that prints the run's report, or nothing if no other process can reach the store."""

    def collectors(self, context: RunContext) -> list[Collector]: ...

    def prepare(self) -> None:
        """Load what writing needs while the run trains, and not while its end waits."""

    def read(self, wants: Callable[[str], bool], is_behind: Callable[[str, int], bool], files: bool) -> StoredRun:
        """Return the run. `is_behind` says, from a metric's name and latest step, whether to read its points."""

    def claim(self) -> None:
        """Mark the run as one whose own process reports on it."""

    def write(self, report: Report, closing: bool, files: bool = True) -> None: ...

    def restore(self, report: Report) -> Mapping[str, str]:
        """Put back any part of a written verdict that someone else's edit has removed. Return the run's tags."""

    def save_locally(self, report: Report, trouble: str) -> None: ...
