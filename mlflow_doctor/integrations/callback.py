"""The base of every trainer's callback. It hands metrics to the open MLflow run, or else to a Doctor of its own."""

from __future__ import annotations

import contextlib
import math
import sys
import time
from collections.abc import Iterable, Iterator, Mapping
from typing import Any

import numpy as np

from mlflow_doctor.core.collector import Collector
from mlflow_doctor.core.diagnosis import Diagnosis
from mlflow_doctor.core.report import Report
from mlflow_doctor.core.roles import recognise
from mlflow_doctor.core.series import Series
from mlflow_doctor.core.switch import is_enabled
from mlflow_doctor.core.values import as_number
from mlflow_doctor.doctor import Doctor
from mlflow_doctor.engine.live_run import LiveRun
from mlflow_doctor.engine.notices import harmless, say
from mlflow_doctor.engine.probe import install_probe

_MOST_POINTS = 2000
_CHECK_SPACING = 10
"""The wait for the next check grows by one row for each this many rows so far."""
_LONGEST_CHECK_SPACING = 50


class DoctorCallback:
    """The base of a framework's callback, which inherits from this and calls its methods on every rank.

    It takes a Doctor, or the arguments of one: `config`, `detectors` and `on_diagnosis`. None of its methods raises.
    """

    def __init__(self, doctor: Doctor | None = None, **arguments: Any) -> None:
        if doctor is not None and arguments:
            raise TypeError("Give either a Doctor or its arguments, not both.")
        self._arguments = arguments
        self._is_configured = doctor is not None or bool(arguments.keys() - {"on_diagnosis"})
        self.doctor = doctor or Doctor(**arguments)
        self._reset()

    def _reset(self) -> None:
        self._live: LiveRun | None = None
        self._series: _CallbackSeries | None = None
        """Set beside an MLflow run, whose own metrics come from the trainer's logger."""
        self.is_main = False
        self.is_training = False
        self._step_times: list[float] = []
        self._step_ended: float | None = None

    def __getstate__(self) -> dict[str, Any]:
        """Return only the arguments. Lightning pickles callbacks for its processes, and a Doctor holds a lock."""
        return {"config": self.doctor.config, **self._arguments}

    def __setstate__(self, arguments: dict[str, Any]) -> None:
        DoctorCallback.__init__(self, **arguments)

    def report(self) -> Report:
        return self.doctor.report()

    @property
    def diagnoses(self) -> list[Diagnosis]:
        return self.doctor.diagnoses

    def catching_errors(self, what: str) -> contextlib.AbstractContextManager[None]:
        """Return a context for a callback's own measuring. An exception in it is told once, and training goes on."""
        return harmless(what)

    def begin_run(
        self, params: Mapping[str, Any] | None = None, is_main: bool = True, mlflow_run: tuple[str, str] | None = None
    ) -> None:
        """Note that training begins.

        `mlflow_run` is the tracking URI and the id of the trainer's run, if that is not the newest open one.
        """
        self._reset()
        self.is_main = is_main
        self.is_training = True
        with harmless("starting the callback"):
            if not is_main:
                if self.doctor.config.probe:
                    install_probe()  # This rank must answer the first one's checksums.
                return
            live = _open_mlflow_run(mlflow_run)
            if live:
                self._series = _CallbackSeries(live)
                live.start()
                live.add_collectors([self._series])
                self.doctor.follow(live, use_own_rules=self._is_configured)
            else:
                live = self.doctor.live_run()
            self._live = live
            live.leave_stopping_to_caller(True)
            live.record_params({name: str(value) for name, value in (params or {}).items()}, overwrite=False)

    def record_step_end(self) -> None:
        """Note that an optimizer step has ended. The time between two calls is the step time."""
        now = time.perf_counter()
        if self._step_ended is not None and len(self._step_times) < _MOST_POINTS:
            self._step_times.append(now - self._step_ended)
        self._step_ended = now

    def pause_step_timer(self) -> None:
        """Note that something other than a step, such as an evaluation, has taken time since the last step."""
        self._step_ended = None

    def record_metrics(self, step: int, metrics: Mapping[str, Any], extras: Mapping[str, Any] | None = None) -> None:
        """Record the metrics of a step. Values that are not numbers are passed over.

        `extras` are named by role, and fill the roles that the metrics leave empty.
        """
        step_time = self._take_step_time()
        if self._live is None:
            return
        with harmless("the callback's logging"):
            numbers = dict(_numbers(metrics))
            logged_roles = {recognise(name, self.doctor.config.roles).role for name in numbers}
            offered = {**(extras or {}), "step_time": step_time}
            numbers |= {role: value for role, value in _numbers(offered) if role not in logged_roles}
            if self._series is None:
                self.doctor.log(step, numbers)
            else:
                self._series.add(step, numbers)
                self._live.check_if_due()

    def _take_step_time(self) -> float | None:
        """Return the median time of the steps since the last call, or None if none was timed."""
        times = sorted(self._step_times)
        self._step_times = []
        if not times:
            return None
        return times[len(times) // 2]

    @property
    def may_stop(self) -> bool:
        """Whether `stop_on` is set. It is the same on every rank, so that all or none of them agree on a stop."""
        return self.is_training and bool(self.doctor.config.stop_on)

    def wants_to_stop(self) -> bool:
        """Return whether a diagnosis matches `stop_on`. Only the main rank knows, and must tell the others."""
        if self._live is None:
            return False
        with harmless("the callback's check"):
            self._live.check_if_due(urgent=True)
        return self._live.stop_reason is not None

    def record_stop(self, outcome: str = "") -> None:
        """Note that the trainer has been told to stop.

        `outcome` is a sentence for the user, such as where the checkpoint is.
        """
        self.is_training = False
        if not self._live:
            return
        reason = self._live.stop_reason
        if reason:
            with harmless("recording the stop"):
                self._live.record_stop()
            say(f"stopping training because of {reason.rule}, as stop_on asks. {outcome}".strip())

    def end_run(self) -> None:
        """Note that training has ended, for whatever reason."""
        self.is_training = False
        with harmless("ending the callback"):
            if self._live and self._series:  # The MLflow run goes on until its owner ends it.
                self._live.leave_stopping_to_caller(self._live.stop_reason is not None)
                self.doctor.report()
            elif self._live:
                self.doctor.close()


def _open_mlflow_run(wanted: tuple[str, str] | None) -> LiveRun | None:
    """Return the MLflow run with this tracking URI and id, or else the newest one that is open."""
    has_seen_mlflow = "mlflow_doctor.tracking.calls" in sys.modules
    if not is_enabled() or (wanted is None and not has_seen_mlflow):
        return None
    from mlflow_doctor.tracking import open_runs

    if wanted:
        found = open_runs.find_or_adopt(*wanted)
    else:
        found = open_runs.newest()
    if not found:
        return None
    return found.live


def _numbers(metrics: Mapping[str, Any]) -> Iterable[tuple[str, float]]:
    for name, value in metrics.items():
        with contextlib.suppress(TypeError):  # Trainers log text and tables too.
            yield str(name), as_number(name, value)


class _CallbackSeries(Collector):
    """Curves for the roles that an MLflow run's metrics leave empty. They are evidence: we never log a metric."""

    name = "callback"

    def __init__(self, live: LiveRun) -> None:
        self._live = live
        self._points: dict[str, list[tuple[int, float]]] = {}
        self._roles: dict[str, str] = {}
        self._rows = 0
        self._check_at = 1
        self._was_finite = True

    def add(self, step: int, numbers: Mapping[str, float]) -> None:
        """Keep the numbers that have a role. Ask for a check if one is due, or a value has stopped being finite."""
        for name, value in numbers.items():
            role = recognise(name, self._live.config.roles).role
            if role:
                self._roles[name] = role
                self._append(name, step, value)
        self._rows += 1
        is_finite = all(math.isfinite(value) for name, value in numbers.items() if name in self._roles)
        has_just_broken = self._was_finite and not is_finite
        if self._rows >= self._check_at or has_just_broken:
            self._check_at = self._rows + 1 + min(self._rows // _CHECK_SPACING, _LONGEST_CHECK_SPACING)
            self._live.context.request_check()
        self._was_finite = is_finite

    def _append(self, name: str, step: int, value: float) -> None:
        points = self._points.setdefault(name, [])
        points.append((step, value))
        if len(points) > _MOST_POINTS:
            older = points[: _MOST_POINTS // 2]
            newer = points[_MOST_POINTS // 2 :]
            self._points[name] = older[::2] + newer

    def collect(self, wait: bool) -> Iterator[Series]:
        for name, points in list(self._points.items()):
            if points:
                steps, values = zip(*list(points), strict=True)
                yield Series(name, np.array(steps), np.array(values), role=self._roles[name])
