"""The command that shows a run, in a form that works in any folder and any shell of this machine."""

from __future__ import annotations

import os
import shlex
from urllib.parse import urlsplit

from mlflow_doctor.core.secrets import without_secrets
from mlflow_doctor.core.signals import ignoring
from mlflow_doctor.tracking import workspaces
from mlflow_doctor.tracking.dialects import is_hosted

_DRY_RUN = "CHECKED_BY_MLFLOW_DOCTOR"
"""This variable is set for a script whose writes are thrown away."""


def show_command(run_id: str, tracking_uri: str) -> str:
    """Return the command for a run of the current workspace, or nothing if its store ends with this process."""
    if _DRY_RUN in os.environ or _is_in_memory(tracking_uri):
        return ""
    command = shlex.join(["mlflow-doctor", "show", run_id])
    workspace = workspaces.current()
    if workspace and workspace != workspaces.DEFAULT:
        command = f"MLFLOW_WORKSPACE={shlex.quote(workspace)} {command}"
    if without_secrets(tracking_uri) != tracking_uri:
        return f"{command}  # with this run's store in MLFLOW_TRACKING_URI"
    with ignoring(OSError):  # The working folder may have been deleted.
        tracking_uri = _absolute(tracking_uri)
    return f"{command} --tracking-uri {shlex.quote(tracking_uri)}"


def _is_in_memory(uri: str) -> bool:
    database = uri.partition(":///")[2]
    return uri.startswith("sqlite") and (not database or ":memory:" in database or "mode=memory" in database)


def _absolute(uri: str) -> str:
    """Return the URI with the path of a local store made absolute."""
    parts = urlsplit(uri)
    if parts.scheme.startswith("sqlite"):
        scheme, slashes, database = uri.partition(":///")
        return scheme + slashes + os.path.join(os.getcwd(), database)
    is_folder = parts.scheme in ("", "file") and not is_hosted(uri)
    if is_folder and not parts.netloc and not os.path.isabs(parts.path):
        return os.path.abspath(parts.path)
    return uri
