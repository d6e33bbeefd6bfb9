"""What can be told of an estimator without calling on it to compute anything."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any, Literal

import numpy as np

from mlflow_doctor.collect.fits.patches import METHODS, is_of_library
from mlflow_doctor.core.signals import ignoring

_UNSUPERVISED = ("clusterer", "outlier_detector", "density_estimator", "DensityEstimator")
_MOST_NUMBERS = 256
_DEEPEST = 6
_NOT_LEARNED = ("n_samples_seen_", "feature_names_in_")


def is_plain(estimator: object) -> bool:
    """Return whether only the library's code stands between a call and the rows. An override may change them."""
    own_classes = [cls for cls in type(estimator).__mro__ if not is_of_library(cls)]
    return not any(name in vars(cls) for cls in own_classes for name in METHODS)


def is_a(estimator: object, *names: str) -> bool:
    """Return whether it derives from a library's class of one of these names."""
    return any(cls.__name__ in names and is_of_library(cls) for cls in type(estimator).__mro__)


def _tags(estimator: Any) -> Any:
    with ignoring(Exception):  # There are none before scikit-learn 1.6.
        return estimator.__sklearn_tags__()
    return None


def _kind(estimator: object) -> str | None:
    return getattr(_tags(estimator), "estimator_type", None) or getattr(estimator, "_estimator_type", None)


def is_model(estimator: object) -> bool:
    # A search can predict only once it is fitted, and only if it refits.
    can_predict = hasattr(estimator, "predict") or is_a(estimator, "BaseSearchCV")
    return can_predict and _kind(estimator) not in _UNSUPERVISED


def is_classifier(estimator: object) -> bool:
    return _kind(estimator) == "classifier" or is_a(estimator, "CatBoostClassifier")


def innermost(estimator: Any) -> Any:
    """Return the model that a search has chosen, or that ends a pipeline."""
    if is_a(estimator, "BaseSearchCV"):
        return innermost(getattr(estimator, "best_estimator_", estimator.estimator))
    if is_a(estimator, "Pipeline"):
        return innermost(estimator.steps[-1][1])
    return estimator


def may_drop_columns(estimator: Any) -> bool:
    return any(is_a(part, "Pipeline") for part in _parts(estimator))


def goes_by_position(estimator: object) -> bool:
    """Return whether it takes a frame's columns as they come. The other libraries go by name, or refuse."""
    return type(estimator).__module__.startswith("lightgbm")


def loss_of(estimator: object) -> str:
    """Return the name of the loss that scikit-learn or CatBoost was told to use, or an empty string."""
    settings = {**vars(estimator), **vars(estimator).get("_init_params", {})}
    names = (settings.get("loss"), settings.get("loss_function"))
    return next((name for name in names if isinstance(name, str)), "")


def kept_columns(step: Any) -> int | None:
    """Return how many columns a fitted selector keeps, or None if it is no selector or keeps them all."""
    if not is_a(step, "SelectorMixin") or not hasattr(step, "n_features_in_"):
        return None
    if callable(getattr(step, "importance_getter", None)):  # Asking would call the user's function again.
        return None
    support = step.get_support()
    if support.all():
        return None
    return int(support.sum())


def _parts(estimator: object, depth: int = 0) -> Iterator[Any]:
    """Yield an estimator and those that it holds."""
    if depth > _DEEPEST:
        return
    held: list[object] = []
    if isinstance(estimator, list | tuple):
        held = list(estimator[:_MOST_NUMBERS])
    elif is_a(estimator, "BaseEstimator"):
        yield estimator
        held = [value for name, value in vars(estimator).items() if name != "estimators_"]
    for each in held:
        if isinstance(each, list | tuple) or hasattr(type(each), "fit"):
            yield from _parts(each, depth + 1)


def learned_values(step: object) -> tuple[int, ...]:
    """Return a hash of each array and vocabulary that the fit has left. Two fits that agree have the same ones."""
    hashes = []
    for part in _parts(step):
        for name, value in vars(part).items():
            if not name.endswith("_") or name.startswith("_") or name in _NOT_LEARNED:
                continue
            if isinstance(value, dict) and name == "vocabulary_":
                hashes.append(len(value))
            arrays = value[:_MOST_NUMBERS] if isinstance(value, list) else [value]
            hashes += [_hash_of(each) for each in arrays if isinstance(each, np.ndarray)]
    return tuple(hashes)


def _hash_of(array: np.ndarray) -> int:
    first = array.flat[:_MOST_NUMBERS]
    if first.dtype.kind == "O":
        return hash(str(first.tolist()))
    return hash(first.tobytes())


def what_it_learns(step: object, has_labels: bool) -> Literal["labels", "rows", "statistics", "nothing"]:
    parts = list(_parts(step))
    if has_labels and any(map(_reads_labels, parts)):
        return "labels"
    if any(is_a(part, "KNNImputer", "IterativeImputer") for part in parts):
        return "rows"
    if learned_values(step):
        return "statistics"
    return "nothing"


def _reads_labels(step: object) -> bool:
    if is_a(step, "SelectorMixin"):
        return not is_a(step, "VarianceThreshold")
    target = getattr(_tags(step), "target_tags", None)
    return is_a(step, "TargetEncoder") or bool(target and target.required)
