"""Small real trainings for `mlflow-doctor demo`. They know nothing of the doctor, or of MLflow: they only `log`."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass

Log = Callable[[Mapping[str, float], int], None]


@dataclass(frozen=True)
class DemoRun:
    """One training of the demo. `story` tells the user what is wrong with it, and `run` trains it."""

    name: str
    story: str
    params: Mapping[str, object]
    run: Callable[[Log], None]
