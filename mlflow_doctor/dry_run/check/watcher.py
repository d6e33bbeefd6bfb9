"""Says what `check` watches in each Python process of the command. It imports torch for nobody."""

from __future__ import annotations

from collections.abc import Callable
from importlib import import_module

from mlflow_doctor.dry_run.workspace import Workspace


def watch(workspace: Workspace, after_import: Callable[[str, Callable[[], None]], None]) -> None:
    def watch_training() -> None:
        from mlflow_doctor.dry_run.check.steps import FirstSteps

        FirstSteps(workspace).install()

    after_import("torch", watch_training)
    after_import("safetensors.torch", _later("experiments.origins", "watch_safetensors"))
    after_import("transformers.modeling_utils", _later("experiments.origins", "watch_transformers"))
    after_import("torch._dynamo", _later("script.eager", "stop_compiling"))
    after_import("torch.nn.attention.flex_attention", _later("script.eager", "keep_compiling_flex_attention"))


def _later(module: str, function: str) -> Callable[[], None]:
    """Return a function of ours without importing its module yet, which would import torch."""
    return lambda: getattr(import_module(f"mlflow_doctor.dry_run.{module}"), function)()
