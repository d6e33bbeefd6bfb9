"""What each observed MLflow call means for the open runs.

A handler gets the client and what MLflow returned, and then the user's arguments under MLflow's own names.
"""

from __future__ import annotations

import sys
import threading
import time
import traceback
from collections.abc import Callable, Sequence
from itertools import islice
from typing import TYPE_CHECKING, Any

from mlflow_doctor.core.errors import PreflightFailed, TrainingStopped
from mlflow_doctor.core.evidence.process import Ending
from mlflow_doctor.core.signals import reraise_if_from_signal
from mlflow_doctor.core.switch import is_enabled
from mlflow_doctor.engine import live_run
from mlflow_doctor.engine.notices import FAILURES, harmless, say_failed
from mlflow_doctor.engine.stopping import stop_reason
from mlflow_doctor.tracking import autolog, endings, open_runs

if TYPE_CHECKING:
    from mlflow.entities import LoggedModel, Metric, Param, RunTag
    from mlflow.entities import Run as MlflowRun
    from mlflow.tracking._tracking_service.client import TrackingServiceClient

_CALLERS_SEARCHED = 12

_LoggedPoint = tuple[str, Any, int | None, int | None, str | None, str | None]
"""The key, value, timestamp and step that the user gave, and the name and digest of the dataset, if any.

The value may be a tensor, or no number at all.
"""


def observe(
    name: str, client: TrackingServiceClient | None, result: object, args: tuple[Any, ...], kwargs: dict[str, Any]
) -> None:
    """Handle one call. Only the stops that the user asked for, and what their signal handlers raise, get out."""
    asked_for = None
    try:
        if is_enabled():
            _HANDLERS[name](client, result, *args, **kwargs)
        else:
            open_runs.abandon_all()
    except (TrainingStopped, PreflightFailed) as stop:
        asked_for = stop
        autolog.let_stops_through()
    except FAILURES as error:  # `harmless` would cost each `log_metric` a generator.
        reraise_if_from_signal()
        say_failed(f"following MLflow's {name}", error)
    if asked_for is not None:
        raise asked_for.with_traceback(None)


def _create_run(client: TrackingServiceClient, run: MlflowRun, *_args: object, **_kwargs: object) -> None:
    """Open the run. In strict mode, a critical finding fails it before training begins."""
    opened = open_runs.create(client.tracking_uri, run)
    if not opened.live.config.strict:
        return
    report = opened.live.report(finished=False, wait=True)
    finding = stop_reason(report.diagnoses, ["critical"])
    if finding is None:
        return
    open_runs.forget(opened)
    opened.live.close(Ending("stopped"))
    client.set_terminated(run.info.run_id, "FAILED")
    message = f"mlflow-doctor (strict): {finding.rule}: {finding.problem}."
    if finding.suggestions:
        message += f" {finding.suggestions[0]}"
    raise PreflightFailed(message, finding)


def _log_metric(
    client: TrackingServiceClient,
    _result: object,
    run_id: str,
    key: str,
    value: object,
    timestamp: int | None = None,
    step: int | None = None,
    synchronous: object = None,
    dataset_name: str | None = None,
    dataset_digest: str | None = None,
    *_args: object,
    **_kwargs: object,
) -> None:
    _record(client, run_id, [(key, value, timestamp, step, dataset_name, dataset_digest)])


def _log_batch(
    client: TrackingServiceClient,
    _result: object,
    run_id: str,
    metrics: Sequence[Metric] = (),
    params: Sequence[Param] = (),
    tags: Sequence[RunTag] = (),
    *_args: object,
    **_kwargs: object,
) -> None:
    if params:
        opened = open_runs.find_or_adopt(client.tracking_uri, run_id)
        if opened:
            opened.live.record_params({param.key: str(param.value) for param in params})
    if tags:
        opened = open_runs.find(run_id)
        if opened:
            opened.live.record_tags({tag.key: str(tag.value) for tag in tags})
    # `log_model` logs the points of one step again, to link them to the model. Without steps, that is all of them.
    if metrics and not _is_called_by("log_model_metrics_for_step"):
        _record(client, run_id, [_as_point(metric) for metric in metrics])


def _as_point(metric: Metric) -> _LoggedPoint:
    dataset = getattr(metric, "dataset_name", None)  # MLflow 2 has neither.
    digest = getattr(metric, "dataset_digest", None)
    return metric.key, metric.value, metric.timestamp, metric.step, dataset, digest


def _is_called_by(function: str) -> bool:
    frames = islice(traceback.walk_stack(sys._getframe()), _CALLERS_SEARCHED)
    return any(frame.f_code.co_name == function for frame, _ in frames)


def _record(client: TrackingServiceClient, run_id: str, points: list[_LoggedPoint]) -> None:
    """Give the points to their run as plain numbers, and then check the run if that is due."""
    plain = []
    of_datasets = []
    is_from_monitor = True
    now = time.time()
    for key, value, timestamp, step, dataset, digest in points:
        is_from_monitor = is_from_monitor and key.startswith("system/")
        try:
            if hasattr(value, "item"):
                value = value.item()
            seconds = now
            if timestamp is not None:
                seconds = int(timestamp) / 1000
            plain.append((key, int(step or 0), float(value), seconds))
            if dataset and digest:
                of_datasets.append((key, dataset, digest, int(step or 0), float(value)))
        except (TypeError, ValueError, RuntimeError):
            reraise_if_from_signal()
            continue  # An asynchronous call accepts anything, and MLflow reports the bad value later.

    # MLflow's system monitor logs from its own thread, and once more after the run has ended.
    if is_from_monitor:
        opened = open_runs.find(run_id)
    else:
        opened = open_runs.find_or_adopt(client.tracking_uri, run_id)
    if opened is None:
        return
    for point in of_datasets:
        opened.store.dataset_points.add(*point)
    opened.live.record_points(plain)
    if not is_from_monitor:
        _check_after_points(opened)


def _check_after_points(opened: open_runs.OpenRun) -> None:
    """Start the run once it has a loss curve, check it if that is due, and raise a stop that the user asked for."""
    live = opened.live
    if not live.is_started and live.has_loss_curve:
        live.start()
    if live.config.stop_on:
        with harmless("preparing autologging for a stop"):
            autolog.send_nan_at_once()
    live.check_if_due(urgent=bool(live.config.stop_on))
    if live.stop_reason and _is_training_thread(opened):
        live.raise_if_stop_is_due()


def _is_training_thread(opened: open_runs.OpenRun) -> bool:
    thread = threading.current_thread()
    return thread.ident == opened.opened_by or not _is_helper(thread)


def _is_helper(thread: threading.Thread) -> bool:
    return thread.daemon or thread.name.lower().startswith("mlflow")


def _training_began(client: None, _result: None, tracking_uri: str, run_id: str) -> None:
    open_runs.find_or_adopt(tracking_uri, run_id)


def _log_param(
    client: TrackingServiceClient,
    _result: object,
    run_id: str,
    key: str,
    value: object,
    *_args: object,
    **_kwargs: object,
) -> None:
    opened = open_runs.find_or_adopt(client.tracking_uri, run_id)
    if opened:
        opened.live.record_params({key: str(value)})


def _set_tag(
    client: TrackingServiceClient,
    _result: object,
    run_id: str,
    key: str,
    value: object,
    *_args: object,
    **_kwargs: object,
) -> None:
    opened = open_runs.find(run_id)
    if opened:
        opened.live.record_tags({key: str(value)})


def _set_terminated(
    client: TrackingServiceClient,
    _result: object,
    run_id: str,
    status: str | None = None,
    *_args: object,
    **_kwargs: object,
) -> None:
    _end(client.tracking_uri, run_id, status, in_flight=sys.exc_info()[1])


def _termination_failed(
    client: TrackingServiceClient,
    _result: object,
    run_id: str,
    status: str | None = None,
    *_args: object,
    **_kwargs: object,
) -> None:
    if open_runs.find(run_id):
        _end(client.tracking_uri, run_id, status, in_flight=endings.raised_before(sys.exc_info()[1]))


def _end(tracking_uri: str, run_id: str, status: str | None, in_flight: BaseException | None) -> None:
    """Close a run that MLflow has ended. `in_flight` is the exception that was being handled at that moment."""
    opened = open_runs.find(run_id)
    if opened and endings.identity(in_flight) == opened.handling_at_start:
        in_flight = None  # The whole run took place inside an `except` block.
    has_failed = status not in (None, "FINISHED")
    if in_flight is not None and not has_failed:
        # This is a `finally` block or a handler. Only if the exception goes on to end the process was it a crash.
        open_runs.note_ended_during(tracking_uri, run_id, in_flight)
    error = in_flight
    if error is None or not has_failed:
        error = endings.uncaught()
    ending = endings.describe(error, status or "FINISHED")
    if opened is None and ending.how == "crash" and run_id not in _closed_at_exit:
        opened = open_runs.find_or_adopt(tracking_uri, run_id)
    if opened:
        open_runs.forget(opened)
        opened.live.close(ending)


def _finalize_logged_model(
    client: TrackingServiceClient, model: LoggedModel, *_args: object, **_kwargs: object
) -> None:
    from mlflow_doctor.tracking.registering import after_logging

    after_logging(client.tracking_uri, model)


_HANDLERS: dict[str, Callable[..., None]] = {
    "create_run": _create_run,
    "log_metric": _log_metric,
    "log_batch": _log_batch,
    "log_param": _log_param,
    "set_tag": _set_tag,
    "set_terminated": _set_terminated,
    "finalize_logged_model": _finalize_logged_model,
    "training_began": _training_began,
    "termination_failed": _termination_failed,
}
_closed_at_exit: set[str] = set()


def before_threads_end() -> None:
    """Close now if training is over: by the time of `atexit`, thread pools refuse work, and S3 uploads need one."""
    others = [thread for thread in threading.enumerate() if thread is not threading.main_thread()]
    if endings.uncaught() or all(map(_is_helper, others)):
        at_exit()


def at_exit() -> None:
    """Close the runs that were left open. All of them share one deadline."""
    with harmless("closing runs at exit"):
        if not is_enabled():
            return
        error = endings.uncaught()
        closing = open_runs.to_close_at_exit(error)
        ending = endings.describe(error, None)
        deadline = time.monotonic() + live_run.CLOSING_SECONDS
        for opened in closing:
            _closed_at_exit.add(opened.run_id)
            opened.live.begin_closing(ending)
        for opened in closing:
            opened.live.finish_closing(deadline)
