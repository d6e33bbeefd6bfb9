"""MLflow in the process of a script that a dry run starts. Importing this package does not import MLflow.

Earlier runs and models can be read, and writes go to a store that is thrown away. A real store that is missing, needs a
migration or does not answer soon counts as empty.
"""

from __future__ import annotations

import functools
from collections.abc import Callable
from pathlib import Path
from typing import Any


def hold_back_writes(folder: Path) -> None:
    """Let the script read the stores that it names, and send all that it writes to scratch stores in `folder`.

    Processes that are given the same folder read each other's writes.
    """
    from mlflow_doctor.tracking.scratch import held_back

    held_back.install(folder.absolute())


def write_for_real(real_root: Path) -> None:
    """Make local stores use `real_root/a/b` for the path /a/b, while the locations that they record stay /a/b."""
    from mlflow_doctor.tracking.scratch import for_real

    for_real.install(real_root.absolute())


def watch_metrics(note: Callable[[str, float], None]) -> None:
    """Call `note` with the name and the value of each metric that the script logs."""
    from mlflow.tracking._tracking_service.client import TrackingServiceClient

    log_metric = TrackingServiceClient.log_metric
    log_batch = TrackingServiceClient.log_batch

    @functools.wraps(log_metric)
    def noting_metric(client: Any, run_id: str, key: str, value: Any, *args: Any, **kwargs: Any) -> Any:
        result = log_metric(client, run_id, key, value, *args, **kwargs)
        note(key, float(value))
        return result

    @functools.wraps(log_batch)
    def noting_batch(client: Any, run_id: str, metrics: Any = (), *args: Any, **kwargs: Any) -> Any:
        result = log_batch(client, run_id, metrics, *args, **kwargs)
        for metric in metrics:
            note(metric.key, float(metric.value))
        return result

    TrackingServiceClient.log_metric = noting_metric
    TrackingServiceClient.log_batch = noting_batch


def end_runs() -> dict[str, str]:
    """End the script's open runs, since its own code will not. Returns their params."""
    import mlflow

    params: dict[str, str] = {}
    while run := mlflow.active_run():
        params = {**mlflow.get_run(run.info.run_id).data.params, **params}
        mlflow.end_run("KILLED")
    return params
