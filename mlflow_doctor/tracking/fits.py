"""Connects the watcher of fits to MLflow's runs. `import mlflow` imports this module, so it loads little until then."""

from __future__ import annotations

import functools
import os
import sys
import weakref
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

from mlflow_doctor.collect.fits.patches import Call, Finish, Patches
from mlflow_doctor.core.signals import ignoring, reraise_if_from_signal
from mlflow_doctor.core.switch import is_enabled

if TYPE_CHECKING:
    from mlflow_doctor.collect.fits.collector import FitCollector
    from mlflow_doctor.collect.fits.watcher import FitWatcher
    from mlflow_doctor.tracking.open_runs import OpenRun


class FitsOfRuns:
    """Gives each fit to the run that is active in its thread, and has that run judged when there is news."""

    def __init__(self) -> None:
        self.reset()

    def reset(self) -> None:
        self._watcher: FitWatcher | None = None
        self._by_run: weakref.WeakValueDictionary[str, FitCollector] = weakref.WeakValueDictionary()
        """An ended run stays here for as long as the watcher remembers one of its models."""

    def begin(self, call: Call) -> Finish | None:
        if not is_enabled():
            return None
        finish = _guarded(self._begin, call)
        if finish is None:
            return None
        return functools.partial(_guarded, _without_numpy_errors, finish)

    def _begin(self, call: Call) -> Finish | None:
        if self._watcher is None:
            from mlflow_doctor.collect.fits.watcher import FitWatcher

            self._watcher = FitWatcher(self)
        return _without_numpy_errors(self._watcher.begin, call)

    def refitted(self, estimator: object) -> None:
        if self._watcher is not None:
            self._watcher.forget(estimator)

    def note_failure(self, error: Exception) -> None:
        """Keep the fits that were examined from making the run look healthy."""
        fits = self.active()
        if fits is not None:
            fits.unexamined = f"the watching of a fit failed with {type(error).__name__}"

    def active(self) -> FitCollector | None:
        mlflow = sys.modules["mlflow"]
        run = mlflow.active_run()
        if run is None:
            return None
        from mlflow_doctor.tracking import open_runs

        opened = open_runs.find_or_adopt(mlflow.get_tracking_uri(), run.info.run_id)
        if opened is None or not opened.live.config.probe:
            return None
        fits = opened.store.fits
        if self._by_run.get(opened.run_id) is not fits:
            self._by_run[opened.run_id] = fits
            fits.on_change = functools.partial(_judge_again, opened)
        return fits

    def of_evaluated_model(self) -> FitCollector | None:
        mlflow = sys.modules["mlflow"]
        if not hasattr(mlflow, "get_active_model_id"):  # MLflow 2 does not say which model it is.
            return self.active()
        model_id = mlflow.get_active_model_id()
        if model_id is None:
            return self.active()
        return self._by_run.get(mlflow.get_logged_model(model_id).source_run_id)


def _judge_again(opened: OpenRun) -> None:
    if opened.live.has_ended:  # Autologging ends its own run right after `fit`, and the evaluation comes later.
        opened.live.amend()
    else:
        opened.live.start()
        opened.live.context.request_check()


def _without_numpy_errors(function: Callable[[Any], Any], argument: object) -> Any:
    import numpy as np

    with np.errstate(all="ignore"):  # The user may have asked NumPy to raise.
        return function(argument)


def _guarded(function: Callable[..., Any], *arguments: object) -> Any:
    try:
        return function(*arguments)
    except Exception as error:
        reraise_if_from_signal()
        from mlflow_doctor.engine.notices import say_failed

        say_failed("watching a fit", error)
        with ignoring(Exception):
            FITS.note_failure(error)
        return None


FITS = FitsOfRuns()
PATCHES = Patches(FITS.begin, FITS.refitted, _guarded)

if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=FITS.reset)
