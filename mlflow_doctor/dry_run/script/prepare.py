"""Prepares each Python process that the command starts. It loads nothing heavy until the script does."""

from __future__ import annotations

import contextlib
import os
import sys
import traceback
from collections.abc import Callable, Iterator
from importlib import import_module

from mlflow_doctor.collect.loop.location import show_paths_from
from mlflow_doctor.collect.torch.waking import when_imported
from mlflow_doctor.core.config import DRY_RUN_VARIABLE
from mlflow_doctor.dry_run.script import safeguards
from mlflow_doctor.dry_run.workspace import Workspace


def prepare() -> None:
    if DRY_RUN_VARIABLE not in os.environ:
        return
    workspace = Workspace(os.environ[DRY_RUN_VARIABLE])
    with _ending_on_failure(workspace):
        plan = workspace.read("plan")
        show_paths_from(plan["folder"])
        for module, safeguard in safeguards.by_module(plan).items():
            when_imported(module, _ending_on_failure(workspace)(safeguard))
        _announce_processes(workspace)
        if plan["watcher"]:
            _start_watcher(workspace, plan["watcher"])


def _announce_processes(workspace: Workspace) -> None:
    def announce() -> None:
        with contextlib.suppress(OSError):
            workspace.add("processes", os.getpid())

    announce()
    if hasattr(os, "register_at_fork"):
        os.register_at_fork(after_in_child=announce)


def _start_watcher(workspace: Workspace, module_name: str) -> None:
    """Call the module's `watch(workspace, after_import)`. A process in which that fails runs on, unwatched."""

    def after_import(name: str, action: Callable[[], None]) -> None:
        when_imported(name, _unwatched_on_failure(workspace)(action))

    with _unwatched_on_failure(workspace):
        import_module(module_name).watch(workspace, after_import)


@contextlib.contextmanager
def _ending_on_failure(workspace: Workspace) -> Iterator[None]:
    """End the process if the block fails, as the script must not go on without the safeguards."""
    try:
        yield
    except Exception as error:
        traceback.print_exc()
        with contextlib.suppress(OSError):
            workspace.write("failure", _account_of(error))
        os._exit(2)


@contextlib.contextmanager
def _unwatched_on_failure(workspace: Workspace) -> Iterator[None]:
    """Note a failure and go on, as the process may never train, and run where our dependencies are missing."""
    try:
        yield
    except Exception as error:
        workspace.add("unwatched", {"pid": os.getpid(), **_account_of(error)})


def _account_of(error: Exception) -> dict[str, str]:
    return {"error": f"{type(error).__name__}: {error}", "python": sys.executable}
