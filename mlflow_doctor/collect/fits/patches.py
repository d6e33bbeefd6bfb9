"""Wraps the libraries' own classes and functions. `import mlflow` imports this module, so it loads nothing.

No instance and no class of the user's is touched, so nothing of ours gets into a pickled model. The wrappers go on as
each class is made, which puts them beneath those of autologging, and so inside the run that it opens.
"""

from __future__ import annotations

import functools
import sys
import threading
from collections.abc import Callable
from dataclasses import dataclass, field
from types import FunctionType
from typing import Any

from mlflow_doctor.collect.loop.portable import Link, portable
from mlflow_doctor.collect.torch.waking import when_imported

FITS = ("fit", "fit_transform", "partial_fit")
SCORES = ("predict_proba", "decision_function", "inplace_predict")
PREDICTIONS = (*SCORES, "predict", "score")
METHODS = (*FITS, *PREDICTIONS, "transform")
METRIC = "metric"
FOLDS = "folds"
TABLE = "table"
TRAIN = "train"

_BOOSTING = ("xgboost", "lightgbm", "catboost")
LIBRARIES = ("sklearn", *_BOOSTING)
_TABLES = ("DMatrix", "QuantileDMatrix", "Dataset", "Pool")
"""The classes in which the boosting libraries keep their rows, where they can no longer be read."""
_METRIC_MODULES = ("sklearn.metrics._classification", "sklearn.metrics._regression", "sklearn.metrics._ranking")
_FOLDS_MODULE = "sklearn.model_selection._validation"


@dataclass
class Call:
    """A call that is made outside any other that we watch."""

    name: str
    """That of the method, or one of METRIC, FOLDS, TABLE and TRAIN."""
    function: Callable[..., Any]
    args: tuple[Any, ...]
    kwargs: dict[str, Any]
    inner: dict[str, Any] = field(default_factory=dict)
    """What the predictions inside it returned last, by the name of their method."""


Finish = Callable[[Any], None]
"""Takes the result of a call."""


class Patches:
    """Puts the wrappers in place.

    `begin` hears of each outermost call, and `refitted` of each estimator that is fitted. Neither may raise.
    """

    def __init__(
        self, begin: Callable[[Call], Finish | None], refitted: Callable[[object], None], guard: Callable[..., None]
    ) -> None:
        self._begin = begin
        self._refitted = refitted
        self._guard = guard
        self._thread = threading.local()
        self._link: Link | None = Link("fits", call=self._call)
        self._patched: set[type] = set()

    def install(self) -> None:
        """Patch each library now if it is imported, and otherwise when it is."""
        when_imported("sklearn.base", self._guard, self._patch_estimators)
        for module in (*_METRIC_MODULES, _FOLDS_MODULE):
            when_imported(module, self._guard, self._patch_functions, module)
        for module in _BOOSTING:
            when_imported(module, self._guard, self._patch_boosting, module)

    def _wrapped(self, name: str, function: Callable[..., Any]) -> Callable[..., Any]:
        """Return a wrapper that also loads where we are not installed. cloudpickle copies some bound methods whole."""
        link = self._link

        def watched(*args: Any, **kwargs: Any) -> Any:
            if link is None:
                return function(*args, **kwargs)
            return link.call(name, function, args, kwargs)

        return functools.wraps(function)(portable(watched))

    def _call(self, name: str, function: Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        if name in FITS and args:
            self._refitted(args[0])
        outer = getattr(self._thread, "call", None)
        if outer is not None:
            result = function(*args, **kwargs)
            if name in ("predict", *SCORES) and outer.name in ("predict", "score"):
                outer.inner[name] = result
            return result
        try:
            self._thread.call = Call(name, function, args, kwargs)
            finish = self._begin(self._thread.call)
            result = function(*args, **kwargs)
            if finish is not None:
                finish(result)
        finally:
            self._thread.call = None
        return result

    def _patch_estimators(self) -> None:
        base = sys.modules["sklearn.base"].BaseEstimator
        if base in self._patched:
            return
        self._patch_with_subclasses(base)
        earlier = vars(base).get("__init_subclass__")

        def patch_subclass(cls: Any, /, **options: object) -> None:
            if earlier is None:
                super(base, cls).__init_subclass__(**options)
            else:
                earlier.__get__(None, cls)(**options)
            self._guard(self._patch_class, cls)

        base.__init_subclass__ = classmethod(patch_subclass)

    def _patch_with_subclasses(self, cls: Any) -> None:
        self._patch_class(cls)
        for subclass in cls.__subclasses__():
            self._patch_with_subclasses(subclass)

    def _patch_class(self, cls: type) -> None:
        for owner in cls.__mro__:
            if owner in self._patched or not is_of_library(owner):
                continue
            self._patched.add(owner)
            for name in METHODS:
                method: Any = vars(owner).get(name)
                if isinstance(method, FunctionType):
                    setattr(owner, name, self._wrapped(name, method))
                elif hasattr(method, "fn") and hasattr(method, "check"):  # It is scikit-learn's `available_if`.
                    method.fn = self._wrapped(name, method.fn)

    def _patch_functions(self, module: str) -> None:
        """Wrap the function inside scikit-learn's checker of parameters, since the user may hold the outer one."""
        for name, outer in list(vars(sys.modules[module]).items()):
            is_public = isinstance(outer, FunctionType) and outer.__module__ == module and not name.startswith("_")
            if not is_public or "func" not in outer.__code__.co_freevars:
                continue
            cell = outer.__closure__[outer.__code__.co_freevars.index("func")]
            if module != _FOLDS_MODULE:
                cell.cell_contents = self._wrapped(METRIC, cell.cell_contents)
            elif name in ("cross_validate", "cross_val_predict"):
                cell.cell_contents = self._wrapped(FOLDS, cell.cell_contents)

    def _patch_boosting(self, module: str) -> None:
        library: Any = sys.modules[module]
        for name, member in list(vars(library).items()):
            if not isinstance(member, type) or member in self._patched:
                continue
            self._patch_class(member)
            if name in _TABLES:
                member.__init__ = self._wrapped(TABLE, member.__init__)  # type: ignore[misc]
        if module != "catboost":  # Its `train` calls `fit`.
            # The original keeps its own place, so that it still pickles if it was imported before MLflow.
            library.train = self._wrapped(TRAIN, library.train)
            library.train.__module__ = module


def is_of_library(cls: type) -> bool:
    return str(cls.__module__).partition(".")[0] in LIBRARIES
