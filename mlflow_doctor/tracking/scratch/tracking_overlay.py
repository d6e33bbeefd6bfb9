"""The overlay of a tracking store: experiments, runs, logged models and traces."""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterator
from concurrent.futures import Future
from typing import Any, ClassVar

from mlflow.entities import Experiment, Metric, Param, RunTag
from mlflow.store.entities.paged_list import PagedList
from mlflow.utils import search_utils
from mlflow.utils.async_logging.run_operations import RunOperations

from mlflow_doctor.tracking.scratch.ledger import Subject
from mlflow_doctor.tracking.scratch.overlay import Arguments, Overlay, Search, page_of
from mlflow_doctor.tracking.scratch.paging import Results
from mlflow_doctor.tracking.scratch.real_store import Store

_KIND_OF_ARGUMENT = {
    "run_id": "run",
    "experiment_id": "experiment",
    "model_id": "model",
    "trace_id": "trace",
    "request_id": "trace",
}
_HISTORY_PAGE_SIZE = 25_000


def _run(run: Any) -> Subject:
    return Subject("run", run.info.run_id)


def _experiment(experiment: Experiment) -> Subject:
    return Subject("experiment", experiment.experiment_id)


def _model(model: Any) -> Subject:
    return Subject("model", model.model_id)


def _trace(info: Any) -> Subject:
    return Subject("trace", info.request_id)


def _sort_experiments(experiments: list[Experiment], order_by: list[str] | None) -> list[Experiment]:
    return search_utils.SearchExperimentsUtils.sort(experiments, order_by or ["creation_time DESC"])


def _sort_models(models: list[Any], order_by: list[dict[str, Any]] | None) -> list[Any]:
    return search_utils.SearchLoggedModelsUtils.sort(models, order_by)  # MLflow 2 does not have this class.


class TrackingOverlay(Overlay):
    """Reads from a real tracking store, and writes to a scratch one."""

    READS = frozenset(
        {
            "get_experiment",
            "get_run",
            "get_logged_model",
            "get_trace_info",
            "get_assessment",
            "batch_get_trace_infos",
            "get_dataset",
            "get_dataset_experiment_ids",
            "search_datasets",
            "_load_dataset_records",
            "get_scorer",
            "list_scorers",
            "list_scorer_versions",
        }
    )
    SEARCHES: ClassVar = {
        "search_experiments": Search(_experiment, _sort_experiments),
        "search_runs": Search(_run, search_utils.SearchUtils.sort),
        "search_logged_models": Search(_model, _sort_models),
        "search_traces": Search(_trace, search_utils.SearchTraceUtils.sort),
    }
    CREATIONS: ClassVar = {
        "create_experiment": functools.partial(Subject, "experiment"),
        "create_run": _run,
        "create_logged_model": _model,
        "start_trace": _trace,
    }

    def get_experiment_by_name(self, experiment_name: str) -> Experiment | None:
        with self._ledger.locked():
            own = self._scratch.get_experiment_by_name(experiment_name)
        if own is not None and self._ledger.holds(_experiment(own)):
            return own
        real = self._real()
        if real is None:
            return own
        found = real.get_experiment_by_name(experiment_name)
        if found is not None and self._ledger.holds(_experiment(found)):  # The script has renamed it.
            return None
        return found

    def get_metric_history(
        self, run_id: str, metric_key: str, max_results: int | None = None, page_token: str | None = None
    ) -> PagedList:
        """Return the real points and then the script's. The copy of a run holds only its latest real points."""
        run = Subject("run", run_id)
        arguments = {"run_id": run_id, "metric_key": metric_key, "max_results": _HISTORY_PAGE_SIZE}
        points: list[Metric] = []
        if not self._ledger.is_new(run) and self._real() is not None:
            points += Results(functools.partial(page_of, self._real(), "get_metric_history", arguments))
        if self._ledger.holds(run) or self._real() is None:
            known = {_identity(point) for point in points}
            with self._ledger.locked():
                own = self._scratch.get_metric_history(run_id, metric_key)
            points += [point for point in own if _identity(point) not in known]
        return PagedList(points, None)

    def search_traces(self, **arguments: Any) -> tuple[list[Any], str | None]:
        """Return a page and the next token as a pair, as this one search of MLflow's does."""
        page = self._search("search_traces", arguments)
        return list(page), page.token

    def get_trace(self, trace_id: str, **options: Any) -> Any:
        """Return a trace whose spans are in the real store. Those of a new trace are read as an artifact."""
        real = self._real() or self._scratch
        return self._with_current_info(real.get_trace(trace_id, **options))

    def batch_get_traces(self, *args: Any, **kwargs: Any) -> list[Any]:
        real = self._real() or self._scratch
        return [self._with_current_info(trace) for trace in real.batch_get_traces(*args, **kwargs)]

    def _with_current_info(self, trace: Any) -> Any:
        if self._ledger.holds(_trace(trace.info)):
            trace.info = self.get_trace_info(trace.info.request_id)
        return trace

    def log_batch_async(
        self, run_id: str, metrics: list[Metric], params: list[Param], tags: list[RunTag]
    ) -> RunOperations:
        """Log at once, since MLflow's own threads would write without the lock. An error is kept for `wait`."""
        outcome: Future[None] = Future()
        try:
            outcome.set_result(self.log_batch(run_id, metrics, params, tags))
        except Exception as error:
            outcome.set_exception(error)
        return RunOperations([outcome])

    def log_metric_async(self, run_id: str, metric: Metric) -> RunOperations:
        return self.log_batch_async(run_id, metrics=[metric], params=[], tags=[])

    def log_param_async(self, run_id: str, param: Param) -> RunOperations:
        return self.log_batch_async(run_id, metrics=[], params=[param], tags=[])

    def set_tag_async(self, run_id: str, tag: RunTag) -> RunOperations:
        return self.log_batch_async(run_id, metrics=[], params=[], tags=[tag])

    def _subjects(self, arguments: Arguments) -> Iterator[Subject]:
        for name, kind in _KIND_OF_ARGUMENT.items():
            if arguments.get(name) is not None:
                yield Subject(kind, str(arguments[name]))
        if "assessment" in arguments:
            yield Subject("trace", arguments["assessment"].trace_id)
        for metric in [arguments.get("metric"), *(arguments.get("metrics") or [])]:
            if getattr(metric, "model_id", None):
                yield _model(metric)

    def _prepare(self, name: str, arguments: Arguments) -> None:
        if name == "create_experiment":
            namesake = self.get_experiment_by_name(arguments["name"])
            if namesake is not None:  # The scratch store then refuses the name, as the real one would.
                self._take_over(_experiment(namesake))
        elif "trace_info" in arguments:
            self._make_room_in(arguments["trace_info"].experiment_id)
        elif name in self.CREATIONS:
            self._make_room_in(arguments.get("experiment_id"))
        else:
            super()._prepare(name, arguments)

    def _make_room_in(self, experiment_id: str | None) -> None:
        """Give the scratch store an experiment to put things in. The real store still answers for it."""
        if experiment_id is None or self._scratch.has_experiment(str(experiment_id)):
            return
        real = self._real()
        if real is not None:
            experiment = real.get_experiment(experiment_id)
            with self._ledger.locked():
                self._scratch.copy_experiment(experiment)

    def _fetch(self, real: Store, subject: Subject) -> Callable[[], None]:
        if subject.kind == "experiment":
            return functools.partial(self._scratch.copy_experiment, real.get_experiment(subject.key))
        if subject.kind == "run":
            run = real.get_run(subject.key)
            self._make_room_in(run.info.experiment_id)
            return functools.partial(self._scratch.copy_run, run)
        if subject.kind == "model":
            model = real.get_logged_model(subject.key)
            self._make_room_in(model.experiment_id)
            return functools.partial(self._scratch.copy_logged_model, model)
        trace_info = real.get_trace_info(subject.key)
        self._make_room_in(trace_info.experiment_id)
        return functools.partial(self._scratch.copy_trace_info, trace_info)

    def _for_real_search(self, arguments: Arguments) -> Arguments | None:
        """Leave out the experiments that the script created, since a server may refuse an id that it does not know."""
        for name in ("experiment_ids", "locations"):
            if arguments.get(name):
                known = [each for each in arguments[name] if not self._ledger.is_new(Subject("experiment", str(each)))]
                if not known:
                    return None
                return {**arguments, name: known}
        return arguments


def _identity(point: Metric) -> tuple[int, int, str]:
    return point.step, point.timestamp, str(float(point.value))  # As text, NaN equals itself.
