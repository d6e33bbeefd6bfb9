"""What a log reader returns."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field

from mlflow_doctor.core.errors import InputError
from mlflow_doctor.core.evidence.measurement import Measurement
from mlflow_doctor.core.series import Series
from mlflow_doctor.core.text import listed


@dataclass(frozen=True)
class Log:
    """The contents of a log file or folder."""

    series: Sequence[Series]
    """Each metric, under the user's name, in the order of the file. The engine deals with restarts and repeats."""
    params: Mapping[str, str] = field(default_factory=dict)
    notes: Sequence[str] = ()
    """What the user should know about the reading, such as a last line that was cut off."""
    name: str = ""
    """The run's name, if the file gives one."""
    evidence: Sequence[Measurement] = ()
    """Whatever else the file tells, such as how the run ended."""
    runs: Sequence[Log] = ()
    """If the file holds several runs, each of them. The other fields are then not used."""

    def each_run(self) -> Sequence[Log]:
        return self.runs or [self]


def only_run(log: Log, source: object) -> Log:
    """Return the log, or raise InputError if it holds several runs."""
    if log.runs:
        raise InputError(f"{source} holds {len(log.runs):,} runs: {listed([run.name for run in log.runs])}. Split it.")
    return log
