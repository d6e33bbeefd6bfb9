"""Says what `check` watches in each Python process of the command. It imports torch for nobody."""

from __future__ import annotations

from collections.abc import Callable

from mlflow_doctor.dry_run.script import compiling
from mlflow_doctor.dry_run.workspace import Workspace


def watch(workspace: Workspace, after_import: Callable[[str, Callable[[], None]], None]) -> None:
    def watch_training() -> None:
        from mlflow_doctor.dry_run.check.steps import FirstSteps

        steps = FirstSteps(workspace)
        steps.install()
        after_import("safetensors.torch", steps.origins.watch_safetensors)
        after_import("transformers.modeling_utils", steps.origins.watch_transformers)

    after_import("torch", watch_training)
    compiling.run_eagerly(after_import)
