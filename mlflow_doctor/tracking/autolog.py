"""Lets a stop through MLflow's autologging, which catches every exception in its callbacks and logs a warning."""

from __future__ import annotations

import functools
import math
import sys
from typing import TYPE_CHECKING, Any

from mlflow_doctor.core.errors import TrainingStopped

if TYPE_CHECKING:
    from logging import Logger

_NEWEST_METRICS = 100
"""Only this many buffered metrics are searched, which covers the step that was just recorded."""


class _ReraisingLogger:
    """Stands in for the logger that those exception handlers call."""

    def __init__(self, logger: Logger) -> None:
        self._logger = logger

    def __getattr__(self, name: str) -> Any:
        return getattr(self._logger, name)

    def warning(self, message: str, *args: Any, **kwargs: Any) -> None:
        if args and isinstance(args[-1], TrainingStopped):
            raise args[-1]
        self._logger.warning(message, *args, **kwargs)


@functools.cache
def send_nan_at_once() -> None:
    """Make autologging send a value that is not finite at once. This is called only if `stop_on` is set.

    Autologging holds metrics back to save time, which would delay a stop.
    """
    from mlflow.utils.autologging_utils import BatchMetricsLogger

    is_due = BatchMetricsLogger._should_flush

    @functools.wraps(is_due)
    def should_flush(logger: BatchMetricsLogger) -> bool:
        values = (metric.value for metric in logger.data[-_NEWEST_METRICS:])
        return is_due(logger) or any(isinstance(value, float) and not math.isfinite(value) for value in values)

    BatchMetricsLogger._should_flush = should_flush


def let_stops_through() -> None:
    """Make the exception handlers of autologging raise a stop again.

    This is called only when a stop is about to be raised, so autologging is untouched for everyone else.
    """
    safety: Any = sys.modules.get("mlflow.utils.autologging_utils.safety")
    if hasattr(safety, "_logger") and not isinstance(safety._logger, _ReraisingLogger):
        safety._logger = _ReraisingLogger(safety._logger)
