"""The on/off switch of the automatic attachment."""

import os

_OFF = frozenset({"off", "0", "false", "no", "disabled"})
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
    if os.environ.get("MLFLOW_IN_CAPTURE_MODULE_PROCESS") == "true":
        return False  # `log_model` makes a requirement of whatever is imported in this process
    return os.environ.get("MLFLOW_DOCTOR", "on").strip().lower() not in _OFF
