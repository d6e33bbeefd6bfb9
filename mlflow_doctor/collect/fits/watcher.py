"""Turns the calls of estimators and of metrics into records.

Rows are sampled before a call, since it may change them in place, and recorded after it, since it may fail.
"""

from __future__ import annotations

import functools
import sys
from collections import Counter, deque
from typing import Any, NamedTuple, Protocol

import numpy as np

from mlflow_doctor.collect.fits import arguments, estimators
from mlflow_doctor.collect.fits.collector import FitCollector
from mlflow_doctor.collect.fits.memory import Memory
from mlflow_doctor.collect.fits.models import Model
from mlflow_doctor.collect.fits.patches import FOLDS, METRIC, PREDICTIONS, SCORES, TABLE, TRAIN, Call, Finish
from mlflow_doctor.collect.fits.predictions import Prediction
from mlflow_doctor.collect.fits.steps import FittedStep, Steps
from mlflow_doctor.collect.loop.location import calling_modules, user_line
from mlflow_doctor.collect.rows import reading
from mlflow_doctor.collect.rows.copies import count_copies
from mlflow_doctor.collect.rows.sample import Sample
from mlflow_doctor.core.evidence.rows import Evaluation, Source

_FEWEST_ROWS = 10
_CALLS_PER_LINE = 30
_CALLS_PER_LINE_WHEN_FULL = 2
"""The model that is fitted after a long search is still examined."""
_METRICS_PER_LINE = 200
_MOST_WAITING = 6
_MOST_OUTPUT_CELLS = 300_000
_FOLDS = 5
_EVALUATE = "mlflow.models.evaluation.default_evaluator"
_NOT_EVALUATING = (
    "sklearn.inspection",
    "sklearn.model_selection._validation",
    "mlflow.sklearn.utils",
    "mlflow.models.model",
    "mlflow.models.signature",
    "shap.",
    "lime.",
)
"""These modules call a model for their own ends: to explain it, to draw a learning curve, or to log it."""
_THREAD_OF_JOBLIB = {"joblib.parallel", "multiprocessing.pool"}
"""A call with these beneath it is a part of another thread's, such as one tree of a forest."""


class Runs(Protocol):
    """Finds the run that a call belongs to."""

    def active(self) -> FitCollector | None: ...

    def of_evaluated_model(self) -> FitCollector | None:
        """Return the run that logged the model which `mlflow.models.evaluate` has loaded."""


class _Unread(NamedTuple):
    """A fit whose rows could not be read. One that is never scored is a side matter, and limits no verdict."""

    run: FitCollector
    reason: str

    def limit_verdict(self) -> None:
        if self.run.unexamined:
            return
        self.run.unexamined = self.reason
        if self.run.fits:
            self.run.on_change()


class FitWatcher:
    """Remembers the latest fits of the process, and compares with them the rows that come later."""

    def __init__(self, runs: Runs) -> None:
        self._runs = runs
        self._models: Memory[Model] = Memory(lambda model: model.trained.cells.size)
        self._tables: Memory[Sample] = Memory(lambda sample: sample.cells.size)
        self._unread: Memory[_Unread] = Memory(lambda unread: 0)
        self._unread_predictions: deque[tuple[_Unread, int]] = deque(maxlen=_MOST_WAITING)
        """The latest predictions of such fits, each with its number of rows."""
        self._steps = Steps()
        self._waiting: deque[Prediction] = deque(maxlen=_MOST_WAITING)
        self._calls: Counter[tuple[str, str]] = Counter()
        self._counted_for: FitCollector | None = None

    def forget(self, estimator: object) -> None:
        """Take no more calls of this estimator for those of its earlier fit."""
        self._models.forget(estimator)
        self._unread.forget(estimator)
        self._steps.fitted.forget(estimator)

    def begin(self, call: Call) -> Finish | None:
        """Sample what a call is given, and return the function that takes its result. None means no interest."""
        if call.name == METRIC:
            return self._begin_metric(call)
        rows = self._length(arguments.rows(call))
        if call.name in PREDICTIONS and rows != 1:
            unread = self._unread.of(arguments.first(call))
            if unread is not None:
                return functools.partial(self._predicted_unread, call, unread)
            self._count_slice(call)
        # A fit whose rows have no length that we can tell goes on, to be recorded as unexamined.
        if (rows < _FEWEST_ROWS and (rows or call.name != "fit")) or call.name == "partial_fit":
            return None
        if call.name == TABLE:
            return self._begin_table(call)
        if call.name == "transform":
            return self._begin_transform(call)
        if call.name in ("fit", "fit_transform", TRAIN, FOLDS):
            return self._begin_fit(call)
        return self._begin_prediction(call)

    def _count_slice(self, call: Call) -> None:
        model = self._models.of(arguments.first(call))
        if model is None or model.run is None or not model.count_call():
            return
        part = reading.as_slice(arguments.rows(call))
        if part is not None:
            model.count_slice(part)

    def _length(self, data: object) -> int:
        table = self._tables.of(data)
        if table is None:
            return reading.length(data)
        return table.rows

    def _read(self, data: object, labels: object = None, header: tuple[object, ...] = ()) -> Sample | None:
        return self._tables.of(data) or reading.read(data, labels, header)

    def _admit(self, call: Call, model: Model | None = None) -> str | None:
        """Return the user's line, or None if the call is not to be examined. `model` is the one that predicts."""
        modules = calling_modules()
        is_library_at_work = call.name != FOLDS and any(module.startswith(_NOT_EVALUATING) for module in modules)
        if is_library_at_work or modules >= _THREAD_OF_JOBLIB:
            return None
        active = self._runs.active()
        if active is not self._counted_for:
            self._counted_for = active
            self._calls.clear()
        line = user_line()
        self._calls[line, call.name] += 1
        if call.name == METRIC:
            return line if self._calls[line, call.name] <= _METRICS_PER_LINE else None
        owner = (model and model.run) or active
        most_calls = _CALLS_PER_LINE
        if owner is not None and owner.is_full:
            most_calls = _CALLS_PER_LINE_WHEN_FULL
        if self._calls[line, call.name] <= most_calls:
            return line
        hides_a_model = call.name in ("fit", TRAIN) or (model is not None and not model.evaluations)
        if owner is not None and hides_a_model:
            owner.progress.passed_over += 1
        return None

    def _begin_table(self, call: Call) -> Finish | None:
        if self._admit(call) is None:
            return None
        sample = reading.read(arguments.rows(call), arguments.labels(call))
        if sample is None:
            return None
        return lambda _result: self._tables.add(sample, arguments.first(call))

    def _begin_fit(self, call: Call) -> Finish | None:
        estimator = arguments.first(call)
        if not estimators.is_plain(estimator) or estimators.is_a(estimator, "LabelEncoder", "LabelBinarizer"):
            return None
        line = self._admit(call)
        if line is None:
            return None
        sample = self._read(arguments.rows(call), arguments.labels(call))
        if sample is None:
            return functools.partial(self._fitted_unread, call)
        finish = {TRAIN: self._trained, FOLDS: self._cross_validated}.get(call.name, self._fitted)
        return functools.partial(finish, call, line, sample)

    def _fitted_unread(self, call: Call, _result: object) -> None:
        estimator = arguments.first(call)
        run = self._runs.active()
        if run is None or arguments.labels(call) is None or not estimators.is_model(estimator):
            return
        table = type(arguments.rows(call)).__name__
        reason = f"{type(estimator).__name__} was fitted on a table of the class {table}, which was not read"
        unread = _Unread(run, reason)
        self._unread.add(unread, *_owners(estimator))
        if call.name == FOLDS or arguments.validation_sets(call):
            unread.limit_verdict()

    def _predicted_unread(self, call: Call, unread: _Unread, result: object) -> None:
        if call.name != "score":
            self._unread_predictions.append((unread, reading.length(result)))
        elif self._admit(call) is not None:
            unread.limit_verdict()

    def _score_unread(self, call: Call, rows: int) -> None:
        """Take a metric of so many rows for that of an unread fit's prediction, if they are as many."""
        for unread, predicted in self._unread_predictions.copy():
            if predicted == rows and not unread.run.unexamined and self._admit(call) is not None:
                unread.limit_verdict()

    def _fitted(self, call: Call, line: str, sample: Sample, result: object) -> None:
        estimator = arguments.first(call)
        has_labels = arguments.labels(call) is not None or sample.labels is not None
        if has_labels and call.name == "fit" and estimators.is_model(estimator):
            self._add_model(call, estimator, Model.of(estimator, sample, line, list(self._steps.behind(sample))))
        if call.name == "fit" and not hasattr(estimator, "transform"):
            return
        step = FittedStep(
            name=type(estimator).__name__,
            location=line,
            fitted_on=sample,
            learns=estimators.what_it_learns(estimator, has_labels),
            learned=estimators.learned_values(estimator),
            kept_columns=estimators.kept_columns(estimator),
        )
        self._steps.fitted.add(step, estimator)
        if call.name == "fit_transform":
            self._transformed(step, sample, result)

    def _trained(self, call: Call, line: str, sample: Sample, booster: object) -> None:
        if sample.labels is not None:
            objective = str(dict(arguments.first(call)).get("objective", ""))
            self._add_model(call, booster, Model.of(booster, sample, line, list(self._steps.behind(sample)), objective))

    def _add_model(self, call: Call, estimator: Any, model: Model) -> None:
        self._models.add(model, *_owners(estimator))
        run = self._runs.active()
        if run is None:
            return
        model.join(run)
        for rows, labels in arguments.validation_sets(call):
            given = self._read(rows, labels, model.trained.header)
            if given is None or given.width != model.trained.width:
                continue
            found = self._evaluation(model, given, model.location, "eval_set")
            found.has_labels = True
            if given.labels is not None and not model.ranks:
                model.compare_labelled(found, given, given.labels)
        run.on_change()

    def _cross_validated(self, call: Call, line: str, sample: Sample, _result: object) -> None:
        """Record it as one fit, whose rows are all evaluated. Its folds may be fitted in other processes."""
        estimator = arguments.first(call)
        run = self._runs.active()
        if run is None or sample.labels is None or not estimators.is_model(estimator):
            return
        model = Model.of(estimator, sample, line, steps=[])
        model.join(run)
        found = Evaluation(model.number, line, sample.rows, source="folds", has_labels=True)
        found.steps = self._steps.describe(sample, trained=None, of_training=[])
        folds = call.kwargs.get("cv")
        is_blind_to_groups = folds is None or isinstance(folds, int) or estimators.is_a(folds, "_BaseKFold")
        if is_blind_to_groups and call.kwargs.get("groups") is None and not call.kwargs.get("params"):
            # Copies that lie so far apart fall into different folds, whether or not those are shuffled.
            cut = len(sample) - len(sample) // _FOLDS
            found.copies = count_copies(sample.part(slice(cut)), sample.part(slice(cut, None)))
        run.evaluations.append(found)
        run.on_change()

    def _begin_transform(self, call: Call) -> Finish | None:
        step = self._steps.fitted.of(arguments.first(call))
        if step is None or step.learns == "nothing" or self._admit(call) is None:
            return None
        given = reading.read(arguments.rows(call), header=step.fitted_on.header)
        if given is None:
            return None
        return functools.partial(self._transformed, step, given)

    def _transformed(self, step: FittedStep, given: Sample, result: object) -> None:
        made = reading.read(result)
        if made is not None and made.rows == given.rows:
            self._steps.add_output(step, given, made)

    def _begin_prediction(self, call: Call) -> Finish | None:
        estimator = arguments.first(call)
        model = self._models.of(estimator) or self._original_of(estimator)
        if model is None or (model.run or self._runs.active()) is None:
            return None
        line = self._admit(call, model)
        if line is None:
            return None
        given = self._read(arguments.rows(call), header=model.trained.header)
        if given is None or given.width != model.trained.width:
            return None
        return functools.partial(self._predicted, call, line, model, given)

    def _original_of(self, copy: object) -> Model | None:
        """Return the fit that `mlflow.models.evaluate` has loaded a copy of, if only one can be meant."""
        models = [model for model in self._models.newest_first() if model.estimator_class is type(copy)]
        if not models or not _is_in_evaluate():
            return None
        run = self._runs.of_evaluated_model()
        models = [model for model in models if run is not None and model.run is run]
        if len(models) != 1:
            return None
        return models[0]

    def _predicted(self, call: Call, line: str, model: Model, given: Sample, result: Any) -> None:
        run = model.run or self._runs.active()
        if run is None:
            return
        if model.run is None:
            model.join(run)
        found = self._evaluation(model, given, line, "call")
        answers, scores = _outputs(model, given, {**call.inner, call.name: result})
        prediction = Prediction(model, found, given, answers, scores)
        self._waiting.append(prediction)
        if call.name == "score":
            self._scored(prediction, reading.read_column(arguments.labels(call), given), None, result)
        else:
            run.on_change()

    def _evaluation(self, model: Model, given: Sample, line: str, source: Source) -> Evaluation:
        """Return the record of these rows, which is made the first time that the model is given them."""
        key = (given.rows, hash((given.header, given.hashes.tobytes())))
        if key not in model.evaluations and model.run is not None:
            found = Evaluation(model.number, line, given.rows, source)
            model.compare_inputs(found, given)
            found.steps = self._steps.describe(given, model.trained, model.steps)
            model.evaluations[key] = found
            model.run.evaluations.append(found)
        return model.evaluations[key]

    def _begin_metric(self, call: Call) -> Finish | None:
        labels, _ = arguments.of_metric(call)
        rows = reading.length(labels)
        for model in self._models.newest_first():
            model.score_slices(rows)
        self._score_unread(call, rows)
        candidates = [each for each in reversed(self._waiting.copy()) if each.given.rows == rows]
        if not candidates or self._admit(call) is None:
            return None
        return functools.partial(self._measured, call, candidates)

    def _measured(self, call: Call, candidates: list[Prediction], score: object) -> None:
        """Find the prediction that a metric was computed from. Its two arguments are often given in reverse."""
        labels, scored = arguments.of_metric(call)
        for is_source in (Prediction.made, Prediction.led_to):
            for prediction in candidates:
                first = reading.read_values(labels, prediction.given)
                second = reading.read_values(scored, prediction.given)
                if first is None or second is None:
                    return
                if is_source is Prediction.made and prediction.made(first) and not prediction.made(second):
                    first, second = second, first
                if is_source(prediction, second):
                    self._scored(prediction, first[:, 0] if first.shape[1] == 1 else None, second, score)
                    return

    def _scored(
        self, prediction: Prediction, labels: np.ndarray | None, scored: np.ndarray | None, score: object
    ) -> None:
        found = prediction.found
        before = (found.has_labels, found.source, prediction.has_seen_labels)
        if _is_in_evaluate():
            found.source = "evaluate"
        prediction.add_score(score)
        prediction.add_labels(labels, scored)
        run = prediction.model.run
        if run is not None and before != (found.has_labels, found.source, prediction.has_seen_labels):
            run.on_change()


def _owners(estimator: Any) -> list[object]:
    """Return the objects whose predictions are those of this fit."""
    owners = [estimator]
    if estimators.is_a(estimator, "BaseSearchCV") and hasattr(estimator, "best_estimator_"):
        owners.append(estimator.best_estimator_)
    return list(filter(estimators.is_plain, owners))


def _is_in_evaluate() -> bool:
    return _EVALUATE in sys.modules and _EVALUATE in calling_modules()


def _outputs(model: Model, given: Sample, results: dict[str, Any]) -> tuple[np.ndarray | None, np.ndarray | None]:
    """Return the answers and the scores of the sampled rows, from what each method returned."""

    def sampled(*names: str) -> np.ndarray | None:
        result = next((results[name] for name in names if name in results), None)
        if isinstance(result, np.ndarray) and result.size * given.coverage > _MOST_OUTPUT_CELLS:
            return None
        return reading.read_values(result, given)

    if not model.has_classes:
        return sampled("predict", "inplace_predict"), None
    answers = sampled("predict")
    if answers is not None and (answers.shape[1] > 1 or (answers % 1).any()):  # A booster predicts probabilities.
        return None, answers
    return answers, sampled(*SCORES)
