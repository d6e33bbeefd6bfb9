"""Prepares each Python process that the checked command starts. It loads nothing heavy until the script does."""

from __future__ import annotations

import contextlib
import functools
import os
import sys
import traceback
from collections.abc import Callable, Iterator
from typing import Any

from mlflow_doctor.check.checkpoints import CheckpointGuard
from mlflow_doctor.check.workspace import VARIABLE, Workspace
from mlflow_doctor.collect.torch.waking import when_imported


def prepare() -> None:
    if VARIABLE not in os.environ:
        return
    workspace = Workspace(os.environ[VARIABLE])

    def after_import(name: str, action: Callable[[], None]) -> None:
        when_imported(name, _ending_on_failure(workspace)(action))

    with _ending_on_failure(workspace):
        plan = workspace.read("plan")
        workspace.add("processes", os.getpid())
        guard = CheckpointGuard(workspace, plan["began"])
        guard.install()
        for name, action in guard.after_imports().items():
            after_import(name, action)
        if not plan["log"]:
            after_import("mlflow", lambda: _redirect_mlflow(workspace))
            after_import("wandb", _disable_wandb)
        after_import("torch", lambda: _watch_training(workspace))
        after_import("safetensors.torch", lambda: _origins().watch_safetensors())
        after_import("transformers.modeling_utils", lambda: _origins().watch_transformers())
        after_import("torch._dynamo", _run_eagerly)


@contextlib.contextmanager
def _ending_on_failure(workspace: Workspace) -> Iterator[None]:
    """The script must not go on without the safeguards."""
    try:
        yield
    except Exception as error:
        traceback.print_exc()
        with contextlib.suppress(OSError):
            workspace.write("failure", {"error": f"{type(error).__name__}: {error}", "python": sys.executable})
        os._exit(2)


def _redirect_mlflow(workspace: Workspace) -> None:
    from mlflow_doctor.tracking.scratch import use_only

    use_only((workspace.folder / "mlruns").as_uri())


def _disable_wandb() -> None:
    """An argument of `init` would overrule WANDB_MODE."""
    wandb: Any = sys.modules["wandb"]
    if not hasattr(wandb, "init"):  # This is the folder that W&B leaves in a project.
        return
    init = wandb.init

    @functools.wraps(init)
    def disabled(*args: Any, **kwargs: Any) -> Any:
        return init(*args, **{**kwargs, "mode": "disabled"})

    wandb.init, wandb.login = disabled, lambda *args, **kwargs: True


def _watch_training(workspace: Workspace) -> None:
    from mlflow_doctor.check.steps import FirstSteps

    FirstSteps(workspace).install()


def _origins() -> Any:
    from mlflow_doctor.collect.experiments import origins

    return origins


def _run_eagerly() -> None:
    torch = sys.modules["torch"]
    if hasattr(torch.compiler, "set_stance"):
        torch.compiler.set_stance("force_eager")
    else:
        sys.modules["torch._dynamo"].config.disable = True
