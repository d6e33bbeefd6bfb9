"""Lets a stop through MLflow's autologging, which catches every exception in its callbacks and logs a warning."""

from __future__ import annotations

import sys
from typing import Any

from mlflow_doctor.core.errors import TrainingStopped


class _ReraisingLogger:
    """Stands in for the logger that those exception handlers call."""

    def __init__(self, logger: Any) -> None:
        self._logger = logger

    def __getattr__(self, name: str) -> Any:
        return getattr(self._logger, name)

    def warning(self, message: str, *args: Any, **kwargs: Any) -> None:
        if args and isinstance(args[-1], TrainingStopped):
            raise args[-1]
        self._logger.warning(message, *args, **kwargs)


def let_stops_through() -> None:
    """Called only when a stop is about to be raised, so autologging is untouched for everyone else."""
    safety: Any = sys.modules.get("mlflow.utils.autologging_utils.safety")
    if hasattr(safety, "_logger") and not isinstance(safety._logger, _ReraisingLogger):
        safety._logger = _ReraisingLogger(safety._logger)
