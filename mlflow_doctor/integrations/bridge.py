"""What both callbacks do: hand a trainer's metrics to the open MLflow run's doctor, or else to one of their own."""

from __future__ import annotations

import math
import sys
import time
from collections.abc import Iterable, Mapping
from typing import TYPE_CHECKING, Any

from mlflow_doctor.collect.probe import wake_with_torch
from mlflow_doctor.core.collector import Collector
from mlflow_doctor.core.diagnosis import Diagnosis
from mlflow_doctor.core.report import Report
from mlflow_doctor.core.roles import recognise
from mlflow_doctor.core.values import as_number
from mlflow_doctor.doctor import Doctor
from mlflow_doctor.engine.notices import harmless, say

if TYPE_CHECKING:
    from mlflow_doctor.tracking.session import Session

_MOST_POINTS = 2000


class DoctorCallback:
    """Takes a Doctor, or the arguments of one: `config`, `detectors` and `on_diagnosis`."""

    def __init__(self, doctor: Doctor | None = None, **arguments: Any) -> None:
        if doctor is not None and arguments:
            raise TypeError("Give either a Doctor or its arguments, not both.")
        self._arguments = arguments
        self._is_configured = doctor is not None or bool(arguments.keys() - {"on_diagnosis"})
        self.doctor = doctor or Doctor(**arguments)
        self._reset()

    def _reset(self) -> None:
        self._session: Session | None = None
        self._spare: _SpareSeries | None = None
        self._is_main = self._is_training = False
        self._step_times: list[float] = []
        self._step_ended: float | None = None

    def __getstate__(self) -> dict[str, Any]:
        """Lightning pickles callbacks for the processes that it spawns, and a Doctor holds a lock."""
        return {"config": self.doctor._rules.config, **self._arguments}

    def __setstate__(self, arguments: dict[str, Any]) -> None:
        DoctorCallback.__init__(self, **arguments)

    def report(self) -> Report:
        return self.doctor.report()

    @property
    def diagnoses(self) -> list[Diagnosis]:
        return self.doctor.diagnoses

    @property
    def _may_stop(self) -> bool:
        """The same on every rank, so that all or none of them take part in agreeing."""
        return self._is_training and bool(self.doctor._rules.config.stop_on)

    def _begin(self, is_main: bool, params: Mapping[str, Any], run: tuple[str, str] | None = None) -> None:
        """`run` is the tracking URI and id of the run that the trainer logs to, if it says."""
        joined_before = self._session is not None
        self._reset()
        self._is_main, self._is_training = is_main, True
        with harmless("starting the callback"):
            if not is_main:
                if self.doctor._rules.config.probe:
                    wake_with_torch()  # so that this rank answers the first one's checksums
                return
            self._session = _open_session(run)
            if self._session is None:
                self.doctor._serve_callback(afresh=joined_before)
            else:
                self._spare = _SpareSeries(self._session)
                self._session.join(self._spare, self.doctor._rules if self._is_configured else None)
                self._session.listeners = self.doctor._listeners
                self.doctor._share(self._session.monitor)
            monitor = self.doctor._monitor
            known = {name: str(value) for name, value in params.items()}
            with monitor.lock:
                monitor.params = {**known, **monitor.params}

    def _step_ends(self) -> None:
        now = time.perf_counter()
        if self._step_ended is not None and len(self._step_times) < _MOST_POINTS:
            self._step_times.append(now - self._step_ended)
        self._step_ended = now

    def _log(self, step: int, metrics: Mapping[str, Any], extras: Mapping[str, Any] | None = None) -> None:
        """`extras` are named by role, and added where no metric has that role. The step time is one of them."""
        times, self._step_times = sorted(self._step_times), []
        if not self._is_main:
            return
        with harmless("the callback's logging"):
            numbers = dict(_numbers(metrics))
            roles = self.doctor._rules.config.roles
            logged = {recognise(name, roles).role for name in numbers}
            offered = {**(extras or {}), "step_time": times[len(times) // 2] if times else None}
            numbers |= {role: value for role, value in _numbers(offered) if role not in logged}
            if self._spare is not None:
                self._spare.add(step, numbers)
            else:
                self.doctor.log(step, numbers)

    def _wants_to_stop(self) -> bool:
        if not self._is_main:
            return False
        with harmless("the callback's check"):
            if self._session is not None:
                self._session.look_if_due()
            elif self.doctor._monitor.history.due:
                self.doctor.check()
        return self.doctor._monitor.stop_reason is not None

    def _stopping(self, outcome: str) -> None:
        monitor = self.doctor._monitor
        self._is_training = False
        if self._is_main and monitor.stop_reason:
            monitor.stopped = True
            say(f"stopping training because of {monitor.stop_reason.rule}, as stop_on asks. {outcome}")

    def _end(self) -> None:
        self._is_training = False
        with harmless("ending the callback"):
            if self._session is not None:
                self._session.raises_on_stop = not self.doctor._monitor.stop_reason
                self.doctor.report()
            elif self._is_main:
                self.doctor.close()


NOT_SAVED = "The weights are no longer finite, so no checkpoint is saved."


def weights_are_finite(model: Any) -> bool:
    """Of this rank's shards."""
    shards = (weight.to_local() if hasattr(weight, "to_local") else weight for weight in model.parameters())
    return all(bool(shard.isfinite().all()) for shard in shards if shard.is_floating_point() and not shard.is_meta)


def _open_session(run: tuple[str, str] | None) -> Session | None:
    if "mlflow_doctor.tracking.calls" not in sys.modules and run is None:
        return None
    from mlflow_doctor.core.switch import is_enabled
    from mlflow_doctor.tracking import sessions

    if not is_enabled():
        return None
    return sessions.find_or_adopt(*run) if run else sessions.newest()


def _numbers(metrics: Mapping[str, Any]) -> Iterable[tuple[str, float]]:
    for name, value in metrics.items():
        try:
            yield str(name), as_number(name, value)
        except TypeError:
            continue  # trainers log text and tables too


class _SpareSeries(Collector):
    """Curves for the roles that the run's own metrics leave empty. They are evidence: we never log a metric."""

    def __init__(self, session: Session) -> None:
        self._session = session
        self._points: dict[str, list[tuple[int, float]]] = {}
        self._roles: dict[str, str] = {}
        self._rows, self._look_at, self._was_odd = 0, 1, False

    def add(self, step: int, numbers: Mapping[str, float]) -> None:
        for name, value in numbers.items():
            if role := recognise(name, self._session.config.roles).role:
                self._roles[name] = role
                points = self._points.setdefault(name, [])
                points.append((step, value))
                if len(points) > _MOST_POINTS:  # thin the older half
                    self._points[name] = points[: _MOST_POINTS // 2 : 2] + points[_MOST_POINTS // 2 :]
        self._rows += 1
        is_odd = not all(math.isfinite(value) for name, value in numbers.items() if name in self._roles)
        if self._rows >= self._look_at or (is_odd and not self._was_odd):
            self._look_at = self._rows + 1 + min(self._rows // 10, 50)
            self._session.monitor.context.request_look()
        self._was_odd = is_odd

    def collect(self, wait: bool) -> Mapping[str, Any]:
        series = {}
        for name, points in list(self._points.items()):
            steps, values = zip(*list(points), strict=True) if points else ((), ())
            series[name] = {"role": self._roles[name], "steps": list(steps), "values": list(values)}
        return {"callback": {"series": series}}
