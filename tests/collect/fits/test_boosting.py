"""Each boosting library through its estimator and its own `train`. `make test-boosting` installs them."""

import pickle

import pytest
from sklearn.metrics import roc_auc_score

from mlflow_doctor.core.evidence.rows import Evaluation, Fit
from tests.collect.fits.tables import churn, split


def lightgbm_estimator(X, y, X_val, y_val):
    model = pytest.importorskip("lightgbm").LGBMClassifier(n_estimators=8, verbose=-1)
    return model.fit(X, y, eval_set=[(X, y), (X_val, y_val)]), lambda rows: model.predict_proba(rows)[:, 1]


def lightgbm_train(X, y, X_val, y_val):
    library = pytest.importorskip("lightgbm")
    params = {"objective": "binary", "verbose": -1}
    model = library.train(params, library.Dataset(X, label=y), 8, [library.Dataset(X_val, y_val)])
    return model, model.predict


def xgboost_estimator(X, y, X_val, y_val):
    model = pytest.importorskip("xgboost").XGBClassifier(n_estimators=8, n_jobs=2)
    return model.fit(X, y, eval_set=[(X_val, y_val)], verbose=False), lambda rows: model.predict_proba(rows)[:, 1]


def xgboost_train(X, y, X_val, y_val):
    library = pytest.importorskip("xgboost")
    watched = [(library.DMatrix(X_val, y_val), "val")]
    params = {"objective": "binary:logistic"}
    model = library.train(params, library.QuantileDMatrix(X, label=y), 8, evals=watched, verbose_eval=False)
    return model, lambda rows: model.predict(library.DMatrix(rows))


def catboost_estimator(X, y, X_val, y_val):
    model = pytest.importorskip("catboost").CatBoostClassifier(8, verbose=0, allow_writing_files=False)
    return model.fit(X, y, eval_set=(X_val, y_val)), lambda rows: model.predict_proba(rows)[:, 1]


def catboost_train(X, y, X_val, y_val):
    library = pytest.importorskip("catboost")
    params = {"loss_function": "Logloss", "iterations": 8, "verbose": 0, "allow_writing_files": False}
    model = library.train(library.Pool(X, y), params, eval_set=library.Pool(X_val, y_val))
    return model, lambda rows: model.predict(library.Pool(rows))


WAYS = [lightgbm_estimator, lightgbm_train, xgboost_estimator, xgboost_train, catboost_estimator, catboost_train]


def scored(way, X, y, columns="abcdef"):
    X_rest, X_test, y_rest, y_test = split(X, y)
    X_train, X_val, y_train, y_val = split(X_rest, y_rest)
    _, predict = way(X_train, y_train, X_val, y_val)
    return {"test_auc": roc_auc_score(y_test, predict(X_test[[*columns, *X.columns[6:]]]))}


@pytest.mark.parametrize("way", WAYS)
def test_a_sound_fit_is_one_fit_and_healthy(verdict, way):
    report = verdict(scored, way, *churn())
    assert report.is_healthy
    assert {"not-learning", "split-leakage", "target-leak", "preprocessing-mismatch"} <= set(report.passed)
    assert len(report.run.evidence.all(Fit)) == 1
    assert {each.source for each in report.run.evidence.all(Evaluation)} == {"eval_set", "call"}


@pytest.mark.parametrize("way", WAYS)
def test_mistakes_are_named(verdict, way):
    X, y = churn()
    assert verdict(scored, way, X.assign(refund=y * 25.0), y).flagged_rules == ["target-leak"]
    assert verdict(scored, way, X, y[::-1]).flagged_rules == ["not-learning"]
    twice = [*range(1000), *range(500)]
    assert verdict(scored, way, X.iloc[twice], y.iloc[twice]).flagged_rules == ["split-leakage"]


@pytest.mark.parametrize(
    ("way", "rules"),
    [(lightgbm_estimator, ["preprocessing-mismatch"]), (catboost_estimator, [])],
    ids=["place", "name"],
)
def test_another_order_matters_only_to_a_library_that_goes_by_position(verdict, way, rules):
    assert verdict(scored, way, *churn(), "abcdfe").flagged_rules == rules


@pytest.mark.parametrize("way", WAYS)
def test_predictions_are_the_same_and_no_pickle_names_us(verdict, way, monkeypatch):
    X_train, X_val, y_train, y_val = split(*churn())
    outputs = []

    def script():
        model, predict = way(X_train, y_train, X_val, y_val)
        assert b"mlflow" not in pickle.dumps(model)
        outputs.append(predict(X_val).tobytes())

    assert verdict(script).judged
    monkeypatch.setenv("MLFLOW_DOCTOR", "off")
    assert not verdict(script).judged
    assert outputs[0] == outputs[1]


@pytest.mark.parametrize(("name", "home"), [("lightgbm", "lightgbm.engine"), ("xgboost", "xgboost.training")])
def test_train_pickles_whether_it_was_imported_before_us_or_after(verdict, name, home):
    library = pytest.importorskip(name)
    verdict(lambda: None)
    original = pytest.importorskip(home).train
    assert original is not library.train
    assert [pickle.loads(pickle.dumps(each)) for each in (original, library.train)] == [original, library.train]
