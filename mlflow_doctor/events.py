"""The events that a `LoopObserver` can listen to."""

from mlflow_doctor.collect.loop.events import *  # noqa: F403
