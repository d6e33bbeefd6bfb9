"""The contract between a live run and whatever gathers evidence about it."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

from mlflow_doctor.core.config import Config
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
    request_look: Callable[[], None] = lambda: None
    """The released name of `request_check`."""
    end_by: float | None = None
    """In `doctor_run_end` of an MLflow run: the `time.monotonic()` after which nobody should keep the user waiting."""

    def __post_init__(self) -> None:
        self.__dict__.update(source=without_secrets(self.source), name=without_secrets(self.name))

    def request_check(self) -> None:
        """Ask for the run to be judged soon, because there is new evidence. It is cheap, and safe in any thread."""
        self.request_look()


class Collector:
    """Gathers evidence about one live run. An exception in any method is reported once and never reaches the user."""

    def start(self) -> None:
        """Called once, in the thread that opens the run. Slow work belongs in a thread of your own."""

    def collect(self, wait: bool) -> Mapping[str, Any]:
        """The evidence so far, as JSON-ready data by kind. Called before each check, from any thread.

        Return at once with what there is, unless `wait` is true: then a verdict depends on the answer,
        and a few seconds may be spent on finishing. It may be called again after `stop`.
        """
        return {}

    def stop(self) -> None:
        """Called once when the run ends, before the closing `collect`. Let go of everything but the evidence."""
