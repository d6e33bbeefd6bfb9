"""Wraps the private class through which every MLflow client writes.

A wrapper calls MLflow first, with the user's arguments as they are, and hands back its result or its error
unchanged. The rest of the doctor is imported with the first run, which keeps `import mlflow` quick.
"""

from __future__ import annotations

import atexit
import functools
import inspect
import sys
import threading
from collections.abc import Callable
from importlib import import_module
from typing import TYPE_CHECKING, Any

from mlflow_doctor.collect.torch.waking import when_imported
from mlflow_doctor.core.signals import ignoring, reraise_if_from_signal
from mlflow_doctor.core.switch import is_enabled
from mlflow_doctor.engine.probe import PROBE, install_probe
from mlflow_doctor.tracking.fits import PATCHES

if TYPE_CHECKING:
    from mlflow.tracking._tracking_service.client import TrackingServiceClient

_OBSERVED = ("create_run", "log_metric", "log_batch", "log_param", "set_tag", "set_terminated")
_SINCE_MLFLOW_3 = "finalize_logged_model"
_TIMED = ("log_metric", "log_batch", "log_param", "set_tag")
_REGISTRY = "mlflow.tracking._model_registry.client"
_CALLS = "mlflow_doctor.tracking.calls"

_broken = False
"""Whether the rest of the doctor failed to import. That is said once, and not tried again."""


def attach() -> None:
    """Wrap the methods that we observe, unless they are wrapped already, and install the exit handlers."""
    from mlflow.tracking._tracking_service.client import TrackingServiceClient

    # If one is missing, none is wrapped.
    originals = {name: getattr(TrackingServiceClient, name) for name in _OBSERVED}
    if getattr(originals["create_run"], "_doctor_observes", False):
        return
    if hasattr(TrackingServiceClient, _SINCE_MLFLOW_3):
        originals[_SINCE_MLFLOW_3] = getattr(TrackingServiceClient, _SINCE_MLFLOW_3)
    for name, original in originals.items():
        setattr(TrackingServiceClient, name, _observed(name, original))
    when_imported(_REGISTRY, _watch_registry)
    atexit.register(_on_exit, "at_exit")
    if hasattr(threading, "_register_atexit"):
        import_module("concurrent.futures.thread")  # The last handler to register is the first to run.
        threading._register_atexit(_on_exit, "before_threads_end")
    if is_enabled():
        install_probe(_open_resumed)
        PATCHES.install()


def _observed(name: str, original: Callable[..., Any]) -> Callable[..., Any]:
    """Return a method that calls MLflow's own, and then tells the doctor of the call."""
    is_timed = name in _TIMED

    @functools.wraps(original)
    def wrapper(self: TrackingServiceClient, *args: Any, **kwargs: Any) -> Any:
        timer = PROBE.timer if is_timed else None
        phase = None
        if timer:
            phase = timer.begin_logging()
        result = None
        try:
            result = original(self, *args, **kwargs)
        except Exception:
            if name != "set_terminated":
                raise
            # The store is gone, but the user should still get the report. MLflow's error is not their crash.
            _tell("termination_failed", client=self, result=None, args=args, kwargs=kwargs)
            raise
        finally:
            if timer and phase:
                timer.end_logging(phase, is_synchronous=result is None)  # An asynchronous call returns a handle.
        _tell(name, self, result, args, kwargs)
        return result

    wrapper._doctor_observes = True  # type: ignore[attr-defined]
    return wrapper


def _watch_registry() -> None:
    """Wrap the method through which each way of registering a model passes."""
    with ignoring(AttributeError):  # If it has moved, versions are still tagged as the run ends, and by a scan.
        client_class = sys.modules[_REGISTRY].ModelRegistryClient
        client_class.create_model_version = _registering(client_class.create_model_version)


def _registering(original: Callable[..., Any]) -> Callable[..., Any]:
    @functools.wraps(original)
    def wrapper(self: Any, *args: Any, **kwargs: Any) -> Any:
        judge = None
        if is_enabled():
            with ignoring(Exception):  # Wrong arguments are for MLflow to report.
                given = inspect.signature(original).bind(self, *args, **kwargs).arguments
                judge = functools.partial(
                    import_module("mlflow_doctor.tracking.registering").before_version,
                    tracking_uri=self.tracking_uri,
                    registry_uri=self.registry_uri,
                    source=given["source"],
                    run_id=given.get("run_id"),
                    model_id=given.get("model_id"),
                )
        tag = judge and judge()
        version = original(self, *args, **kwargs)
        if tag:
            tag(version)
        return version

    return wrapper


def _open_resumed() -> None:
    """Take up MLflow's active run as training begins.

    `start_run(run_id)` goes through no method that we wrap, and the first write may come a whole epoch later.
    """
    mlflow = sys.modules["mlflow"]
    run = mlflow.active_run()
    if run is not None:
        address = (mlflow.get_tracking_uri(), run.info.run_id)
        _tell("training_began", client=None, result=None, args=address, kwargs={})


def _tell(
    name: str, client: TrackingServiceClient | None, result: object, args: tuple[Any, ...], kwargs: dict[str, Any]
) -> None:
    """Pass a call on to the rest of the doctor, which is imported the first time."""
    global _broken
    calls = sys.modules.get(_CALLS)
    if calls is None or not hasattr(calls, "observe"):  # Another thread may be halfway through the import.
        if _broken or not is_enabled():
            return
        try:
            calls = import_module(_CALLS)
        except Exception as error:
            reraise_if_from_signal()
            _broken = True
            print(f"mlflow-doctor: failed to load, so runs are not checked: {error!r}", file=sys.stderr)
            return
    calls.observe(name, client, result, args, kwargs)


def _on_exit(moment: str) -> None:
    if _CALLS in sys.modules:
        getattr(sys.modules[_CALLS], moment)()
