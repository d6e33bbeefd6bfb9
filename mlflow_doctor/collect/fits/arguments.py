"""Finds the rows and the labels among the arguments of a call."""

from __future__ import annotations

import inspect
from typing import Any

from mlflow_doctor.collect.fits.patches import Call

_ROWS = ("X", "data", "raw_documents")
_LABELS = ("y", "Y", "label")
_VALIDATION = ("eval_set", "evals", "valid_sets")


def _argument(call: Call, position: int, names: tuple[str, ...]) -> Any:
    if len(call.args) > position:
        return call.args[position]
    return next((call.kwargs[name] for name in names if name in call.kwargs), None)


def first(call: Call) -> Any:
    """Return the estimator of a method or of a cross-validation, or the params of a boosting library's `train`."""
    return _argument(call, 0, ("estimator", "params"))


def rows(call: Call) -> Any:
    return _argument(call, 1, (*_ROWS, "dtrain", "train_set"))


def labels(call: Call) -> Any:
    return _argument(call, 2, _LABELS)


def of_metric(call: Call) -> tuple[Any, Any]:
    """Return the labels and the predictions that a metric function is given."""
    return _argument(call, 0, ("y_true",)), _argument(call, 1, ("y_pred", "y_score", "y_proba", "y_prob"))


def validation_sets(call: Call) -> list[tuple[Any, Any]]:
    """Return the rows and the labels of each set that a boosted fit reports on. A library's own table has both."""
    named = call.kwargs
    if len(call.args) > 3:
        named = inspect.signature(call.function).bind_partial(*call.args, **call.kwargs).arguments
    if named.get("eval_X") is not None:
        if isinstance(named["eval_X"], tuple):
            return list(zip(named["eval_X"], named["eval_y"], strict=False))
        return [(named["eval_X"], named.get("eval_y"))]
    sets: Any = next((named[name] for name in _VALIDATION if named.get(name) is not None), [])
    if not isinstance(sets, list):
        sets = [sets]
    return [(each[0], each[1]) if isinstance(each, tuple | list) and len(each) > 1 else (each, None) for each in sets]
