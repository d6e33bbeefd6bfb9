"""The command that shows a run, in a form that works in any folder and any shell of this machine."""

from __future__ import annotations

import os
import shlex
from urllib.parse import unquote, urlsplit

from mlflow_doctor.core.config import DRY_RUN_VARIABLE
from mlflow_doctor.core.secrets import without_secrets
from mlflow_doctor.core.signals import ignoring
from mlflow_doctor.tracking import workspaces
from mlflow_doctor.tracking.dialects import is_hosted


def show_command(run_id: str, tracking_uri: str) -> str:
    """Return the command for a run of the current workspace, or nothing if its store ends with this process."""
    if DRY_RUN_VARIABLE in os.environ or _is_in_memory(tracking_uri):
        return ""
    command = shlex.join(["mlflow-doctor", "show", run_id])
    workspace = workspaces.current()
    if workspace and workspace != workspaces.DEFAULT:
        command = f"MLFLOW_WORKSPACE={shlex.quote(workspace)} {command}"
    store = ""
    with ignoring(OSError):  # The working folder may have been deleted.
        store = _for_any_folder(tracking_uri)
    # Credentials take many forms in a URI, but each has one of these signs.
    if not store or "@" in store or "?" in store or without_secrets(store) != store:
        return f"{command}  # with this run's store in MLFLOW_TRACKING_URI"
    return f"{command} --tracking-uri {shlex.quote(store)}"


def _is_in_memory(uri: str) -> bool:
    database = uri.partition(":///")[2]
    return uri.startswith("sqlite") and (not database or ":memory:" in database or "mode=memory" in database)


def _for_any_folder(uri: str) -> str:
    """Return the URI with the path of a local store made absolute, or nothing if that cannot be done."""
    parts = urlsplit(uri)
    if parts.scheme.startswith("sqlite"):
        scheme, slashes, path = uri.partition(":///")
        prefix = scheme + slashes
    elif parts.scheme in ("", "file") and not is_hosted(uri) and not parts.netloc:
        prefix = ""
        path = unquote(parts.path)
    else:
        return uri
    if os.path.isabs(path):
        return uri
    if not os.path.exists(path):  # The script has changed its folder since the store was opened.
        return ""
    return prefix + os.path.abspath(path)
