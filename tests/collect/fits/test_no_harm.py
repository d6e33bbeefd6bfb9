"""Watching changes no model, prediction, pickle or random state, and keeps nothing of the user's."""

import gc
import json
import weakref

import numpy as np
import pandas as pd
import pytest
from scipy import sparse
from sklearn.base import BaseEstimator
from sklearn.exceptions import NotFittedError
from sklearn.feature_selection import SelectFromModel
from sklearn.naive_bayes import GaussianNB, MultinomialNB
from sklearn.preprocessing import StandardScaler

from mlflow_doctor.collect.rows.reading import read
from mlflow_doctor.core.evidence.rows import Evaluation, Fit
from mlflow_doctor.tracking.fits import FITS
from tests.collect.fits.tables import churn, random, train
from tests.support import run_script

BOTH_WAYS = """
import hashlib, json, pickle, random, sys, warnings
import cloudpickle, joblib, numpy as np
from sklearn.base import BaseEstimator, TransformerMixin
from sklearn.datasets import make_classification
from sklearn.ensemble import RandomForestClassifier
from sklearn.linear_model import SGDClassifier
from sklearn.metrics import accuracy_score, make_scorer
from sklearn.model_selection import GridSearchCV, cross_val_score
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler

def work():
    class Halve(TransformerMixin, BaseEstimator):
        def fit(self, X, y=None):
            return self
        def transform(self, X):
            return X / 2
    np.random.seed(0)
    random.seed(0)
    X, y = make_classification(500)
    made = [StandardScaler(copy=False).fit_transform(X), cross_val_score(SGDClassifier(), X, y, cv=2)]
    search = GridSearchCV(SGDClassifier(random_state=0), {"alpha": [0.1, 1]}, cv=2, n_jobs=2)
    models = [RandomForestClassifier(4, n_jobs=2), make_pipeline(StandardScaler(), SGDClassifier()), search]
    for model in models:
        with joblib.parallel_config(backend="threading"):
            model.fit(X[:400], y[:400])
        made += [model.predict(X[400:]), accuracy_score(y[400:], model.predict(X[400:]))]
        made.append(getattr(model, "best_estimator_", model))
    made += [make_scorer(accuracy_score), SGDClassifier.fit, np.random.get_state(), random.getstate()]
    assert b"mlflow" not in cloudpickle.dumps([made, make_pipeline(Halve(), SGDClassifier()).fit(X, y)])
    method[:] = [cloudpickle.dumps(models[1].predict), X, models[1].predict(X)]
    return [hashlib.sha256(pickle.dumps(each)).hexdigest() for each in made]

method = []
without = work()
assert not any(name.startswith("mlflow_doctor") for name in sys.modules)
import mlflow
from mlflow_doctor.collect.fits.collector import FitCollector
from mlflow_doctor.tracking.fits import FITS
fits = FitCollector()
FITS.active = lambda: fits
with_us = work()

# This is all of us that a copied wrapper looks for.
delattr(sys, next(name for name in dir(sys) if name.startswith("_mlflow_doctor") and name.endswith("fits")))
sys.modules.update(dict.fromkeys(name for name in sys.modules if name.startswith("mlflow_doctor")))
assert (pickle.loads(method[0])(method[1]) == method[2]).all()
sys.modules.pop("mlflow_doctor.tracking.calls", None)
others = [name for name in ("xgboost", "lightgbm", "catboost", "torch") if name in sys.modules]
print(json.dumps([without, with_us, len(fits.fits), sum(each.has_labels for each in fits.evaluations), others]))
"""


def test_results_pickles_and_random_states_are_those_of_a_process_without_us(tmp_path):
    """scikit-learn is imported before MLflow here, and after it in the other tests."""
    done = run_script(BOTH_WAYS, tmp_path)
    without, with_us, fits, evaluations, other_libraries = json.loads(done.stdout)
    assert with_us == without
    assert (fits, evaluations, other_libraries) == (5, 4, [])
    assert "mlflow-doctor" not in done.stderr


def test_nothing_of_the_users_is_kept_alive(verdict):
    def script():
        X, y = churn()
        X = X.to_numpy(copy=True)
        references = [weakref.ref(train(X, y)), weakref.ref(X)]
        del X
        gc.collect()
        assert [reference() for reference in references] == [None, None]

    assert verdict(script).is_healthy


def test_the_users_error_gets_through_and_watching_goes_on(verdict):
    def script():
        with pytest.raises(NotFittedError):
            GaussianNB().predict(churn()[0])
        with np.errstate(all="raise"):
            X, y = churn()
            MultinomialNB().fit(X.abs().assign(zero=0), y)

    assert len(verdict(script).run.evidence.all(Fit)) == 1


def test_a_failure_of_ours_costs_one_line(monkeypatch, capsys):
    monkeypatch.setattr("mlflow_doctor.collect.rows.reading.read", lambda *_: 1 / 0)
    monkeypatch.setattr("mlflow_doctor.engine.notices._said", set())
    FITS.reset()
    for _ in range(2):
        assert train(*churn()).classes_.tolist() == [0, 1]
    assert capsys.readouterr().err.count("watching a fit failed") == 1


def test_a_class_of_the_users_is_neither_patched_nor_judged(verdict):
    class Scaled(GaussianNB):
        def fit(self, X, y):
            return super().fit(X / 100, y)

        def predict(self, X):
            return super().predict(X / 100)

    class Own(BaseEstimator):
        def fit(self, X, y):
            return self

    assert not hasattr(Own.fit, "__wrapped__")
    assert not verdict(lambda: train(*churn(), Scaled()) and None).judged


def test_rows_are_read_before_a_step_changes_them_in_place(verdict):
    X, y = churn()
    report = verdict(lambda: train(StandardScaler(copy=False).fit_transform(X.to_numpy(copy=True)), y) and None)
    assert [step.saw_evaluated for step in report.run.evidence[Evaluation].steps] == [True]


def test_a_line_that_fits_again_and_again_is_examined_only_at_first(verdict):
    X, y = churn(80)
    report = verdict(lambda: [GaussianNB().fit(X, y) for _ in range(40)] and None)
    assert len(report.run.evidence.all(Fit)) == 30


def test_a_sample_does_not_grow_with_the_table():
    for shape in ((10_000_000, 20), (5000, 100_000)):
        assert 0 < read(np.broadcast_to(np.float32(1), shape)).cells.size <= 300_000


def test_each_container_gives_the_same_rows():
    cells = random().integers(1, 9, size=(30, 3))
    hashes = read(cells).hashes.tolist()
    frame = pd.DataFrame(cells)
    for data in (cells.tolist(), cells.astype("float32"), frame, frame.astype("Int64"), frame.astype("category")):
        assert read(data).hashes.tolist() == hashes
    assert read(sparse.csr_matrix(cells)).has_same_rows(read(sparse.coo_array(cells)))


def test_what_cannot_be_read_is_left_untouched():
    texts = iter(["a", "b"])
    assert [read(each) for each in (texts, [{"a": 1}], [[1], [1, 2]], np.zeros((5, 0)), None)] == [None] * 5
    assert next(texts) == "a"


def test_the_users_own_function_is_called_no_more_often(verdict):
    calls = []

    def importances(model):
        calls.append(model)
        return np.arange(model.n_features_in_)

    verdict(lambda: SelectFromModel(GaussianNB(), importance_getter=importances).fit(*churn()) and None)
    assert not calls
