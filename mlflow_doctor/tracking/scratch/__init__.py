"""MLflow in the process of a script that a dry run starts. Importing this package does not import MLflow."""

from __future__ import annotations

from pathlib import Path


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


def end_runs() -> dict[str, str]:
    """End the script's open runs, since its own code will not. Returns their params."""
    import mlflow

    params: dict[str, str] = {}
    while run := mlflow.active_run():
        params = {**mlflow.get_run(run.info.run_id).data.params, **params}
        mlflow.end_run("KILLED")
    return params
