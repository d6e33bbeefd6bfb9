"""MLflow's workspaces, which older releases do not have. A script may switch between them while a run is open."""

from __future__ import annotations

import contextlib
import sys
from typing import Any

DEFAULT = "default"
_MODULE = "mlflow.utils.workspace_context"


def current() -> str | None:
    """Return the workspace that the calls of this thread go to, or None."""
    module = sys.modules.get(_MODULE)
    if not module:
        return None
    return module.get_request_workspace()


def using(workspace: str | None) -> contextlib.AbstractContextManager[Any]:
    """Switch this thread alone to a workspace, until the returned context ends.

    MLflow's `set_workspace` would change the environment, and so the user's workspace.
    """
    variable = getattr(sys.modules.get(_MODULE), "_WORKSPACE", None)
    stack = contextlib.ExitStack()
    # A server without workspaces refuses even the default one, so that is named only to override another.
    if variable is not None and (workspace or current()):
        token = variable.set(workspace or DEFAULT)
        stack.callback(variable.reset, token)
    return stack
