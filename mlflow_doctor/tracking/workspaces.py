"""MLflow's workspaces, which older releases do not have. A script may switch between them while a run is open."""

from __future__ import annotations

import contextlib
import sys
from typing import Any

DEFAULT = "default"
_MODULE = "mlflow.utils.workspace_context"


def current() -> str | None:
    module = sys.modules.get(_MODULE)
    return module.get_request_workspace() if module else None


def using(workspace: str | None) -> contextlib.AbstractContextManager[Any]:
    """For this thread only. MLflow's `set_workspace` would change the environment, and so the user's workspace."""
    variable = getattr(sys.modules.get(_MODULE), "_WORKSPACE", None)
    stack = contextlib.ExitStack()
    # A server without workspaces refuses even the default one, so that is named only to override another.
    if variable is not None and (workspace or current()):
        stack.callback(variable.reset, variable.set(workspace or DEFAULT))
    return stack
