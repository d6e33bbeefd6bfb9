"""The contract between a live run and whatever gathers evidence about it."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass

from mlflow_doctor.core.config import Config
from mlflow_doctor.core.evidence.store import Gathered
from mlflow_doctor.core.secrets import without_secrets


@dataclass(frozen=True)
class RunContext:
    """The live run that a hook or collector is called for."""

    source: str
    """The MLflow run id; empty outside MLflow."""
    config: Config
    name: str = ""
    url: str | None = None
    """The run's page in the MLflow UI, if it is logged to a server."""
    request_check: Callable[[], None] = lambda: None
    """Asks for the run to be judged soon, because there is new evidence. It is cheap, and safe in any thread."""
    end_by: float | None = None
    """In `doctor_run_end` of an MLflow run: the `time.monotonic()` after which nobody should keep the user waiting."""

    def __post_init__(self) -> None:
        self.__dict__.update(source=without_secrets(self.source), name=without_secrets(self.name))


class Collector:
    """Gathers evidence about one live run. An exception in any method is reported once and never reaches the user."""

    name: str = ""
    """The name under which its evidence is stored, if not that of its class.

    When a run is resumed, what a collector gathers replaces all that was stored under this name.
    """

    def start(self) -> None:
        """Begin to gather. Called once, in the thread that opens the run, so slow work belongs in a thread."""

    def collect(self, wait: bool) -> Iterable[Gathered]:
        """Return all that has been found so far, as `Measurement` and `Series` objects.

        It is called before each check, from any thread, and may be called again after `stop`. Return at once with what
        there is, unless `wait` is true: then a verdict depends on the answer, and a few seconds may be spent on it.
        """
        return ()

    def stop(self) -> None:
        """Let go of everything but the evidence. Called once when the run ends, before the closing `collect`."""
