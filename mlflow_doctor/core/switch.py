"""The on/off switch of the automatic attachment."""

import os

_OFF = frozenset({"off", "0", "false", "no", "disabled"})
# `log_model` starts a process with this set, and makes a requirement of whatever is imported in it.
_LISTS_REQUIREMENTS = os.environ.get("MLFLOW_IN_CAPTURE_MODULE_PROCESS") == "true"
_override: bool | None = None


def enable() -> None:
    """Check the MLflow runs that begin from now on, whatever `MLFLOW_DOCTOR` says."""
    global _override
    _override = True


def disable() -> None:
    """Stop checking MLflow runs. Runs that are open get no further diagnoses."""
    global _override
    _override = False


def is_enabled() -> bool:
    if _override is not None:
        return _override
    return not _LISTS_REQUIREMENTS and os.environ.get("MLFLOW_DOCTOR", "on").strip().lower() not in _OFF
