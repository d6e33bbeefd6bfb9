"""What a log reader returns."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field

from mlflow_doctor.core.series import Series


@dataclass(frozen=True)
class Log:
    series: Sequence[Series]
    """Each metric, under the user's name, in the order of the file. The engine deals with restarts and repeats."""
    params: Mapping[str, str] = field(default_factory=dict)
    notes: Sequence[str] = ()
    """What the user should know about the reading, such as a last line that was cut off."""
