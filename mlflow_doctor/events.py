"""The events that a `LoopObserver` can listen to."""

from mlflow_doctor.collect.torch.events import *  # noqa: F403
