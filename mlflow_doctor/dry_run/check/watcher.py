"""Says what `check` watches in each Python process of the command. It imports torch for nobody."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import TYPE_CHECKING

from mlflow_doctor.dry_run.script import compiling
from mlflow_doctor.dry_run.workspace import Workspace

if TYPE_CHECKING:
    from mlflow_doctor.dry_run.check.steps import FirstSteps


def watch(workspace: Workspace, after_import: Callable[[str, Callable[[], None]], None]) -> None:
    @functools.cache
    def steps() -> FirstSteps:
        from mlflow_doctor.dry_run.check.steps import FirstSteps

        return FirstSteps(workspace)

    after_import("torch", lambda: steps().install())
    after_import("safetensors.torch", lambda: steps().origins.watch_safetensors())
    after_import("transformers.modeling_utils", lambda: steps().origins.watch_transformers())
    compiling.run_eagerly(after_import)
