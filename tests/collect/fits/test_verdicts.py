"""Common mistakes in real fits, each beside its mended twin, and sound scripts that look like them."""

from decimal import Decimal
from unittest import mock

import numpy as np
import pandas as pd
import pytest
from sklearn.compose import make_column_transformer
from sklearn.datasets import load_breast_cancer, load_diabetes, load_digits, load_iris, load_wine
from sklearn.dummy import DummyClassifier
from sklearn.ensemble import BaggingClassifier, GradientBoostingRegressor, RandomForestClassifier, StackingClassifier
from sklearn.feature_extraction import DictVectorizer
from sklearn.feature_extraction.text import TfidfVectorizer
from sklearn.feature_selection import SelectKBest
from sklearn.impute import KNNImputer
from sklearn.inspection import permutation_importance
from sklearn.linear_model import Lasso, LogisticRegression, Ridge
from sklearn.metrics import accuracy_score, mean_squared_error, r2_score, roc_auc_score
from sklearn.model_selection import GridSearchCV, KFold, cross_val_score
from sklearn.naive_bayes import GaussianNB, MultinomialNB
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import MinMaxScaler, Normalizer, PolynomialFeatures, StandardScaler, TargetEncoder
from sklearn.tree import DecisionTreeClassifier

from mlflow_doctor.collect.fits import collector, models
from mlflow_doctor.collect.rows import reading
from tests.collect.fits.tables import churn, prices, random, split, train, walk

MISTAKES = []
SOUND = []


def mistake(rule, says):
    return lambda script: MISTAKES.append(pytest.param(script, rule, says, id=script.__name__))


def sound(script):
    SOUND.append(script)


def fit_and_score(X_train, X_test, y_train, y_test, model=None):
    if model is None:
        model = GaussianNB()
    return {"accuracy": model.fit(X_train, y_train).score(X_test, y_test)}


def oversampled(X, y):
    rows = np.concatenate([np.arange(len(y)), random().choice(np.flatnonzero(y), len(y) // 2)])
    return X.iloc[rows], y.iloc[rows]


@mistake("split-leakage", "were trained on")
def oversampling_before_the_split(bad):
    X, y = churn(positives=0.1)
    if bad:
        return fit_and_score(*split(*oversampled(X, y)))
    X_train, X_test, y_train, y_test = split(X, y)
    X_train, y_train = oversampled(X_train, y_train)
    return fit_and_score(X_train, X_test, y_train, y_test)


@mistake("split-leakage", "other folds")
def oversampling_before_cross_validation(bad):
    X, y = churn(positives=0.1)
    cross_val_score(GaussianNB(), *(oversampled(X, y) if bad else (X, y)), cv=3)


@mistake("split-leakage", "were trained on")
def copies_scored_by_hand(bad):
    X, y = churn(positives=0.1)
    X_train, X_test, y_train, y_test = split(*(oversampled(X, y) if bad else (X, y)))
    return {"test_accuracy": (GaussianNB().fit(X_train, y_train).predict(X_test) == y_test).mean()}


@mistake("split-leakage", "250 of the 250")
def fitted_on_all_rows(bad):
    X, y = churn()
    X_train, X_test, y_train, y_test = split(X, y)
    return fit_and_score(X if bad else X_train, X_test, y if bad else y_train, y_test)


@mistake("split-leakage", "test_accuracy")
def training_score_under_another_name(bad):
    X, y = churn()
    return {"test_accuracy" if bad else "train_accuracy": accuracy_score(y, GaussianNB().fit(X, y).predict(X))}


@mistake("split-leakage", "going by a sample")
def copies_in_a_long_table(bad):
    X, y = churn(100_000, positives=0.1)
    return fit_and_score(*split(*(oversampled(X, y) if bad else (X, y))))


@mistake("split-leakage", "were trained on")
def repeated_texts(bad):
    words = random().integers(300, size=(400, 8))
    labels = (words[:, 0] < 150).astype(int)
    texts = [" ".join([*(f"w{word}" for word in row), f"mood{row[0] // 150}"]) for row in words]
    copies = 2 if bad else 1
    known, new, y_train, y_test = split(texts * copies, np.tile(labels, copies))
    vectorizer = TfidfVectorizer()
    return fit_and_score(vectorizer.fit_transform(known), vectorizer.transform(new), y_train, y_test, MultinomialNB())


@mistake("split-leakage", "windows")
def shuffled_windows(bad):
    windows = np.lib.stride_tricks.sliding_window_view(walk(), 13)
    return fit_and_score(*split(windows[:, :-1], windows[:, -1], shuffle=bad), Ridge())


@sound
def many_series_split_by_time():
    windows = np.lib.stride_tricks.sliding_window_view(random().normal(size=(60, 100)).cumsum(1), 15, axis=1)
    early, late = windows[:, :-7].reshape(-1, 15), windows[:, -7:].reshape(-1, 15)
    return fit_and_score(early[:, :-1], late[:, :-1], early[:, -1], late[:, -1], Ridge())


@sound
def an_unsorted_table_split_by_its_day():
    X = pd.DataFrame(random().normal(size=(3000, 2)), columns=["a", "b"]).assign(day=random(1).integers(0, 365, 3000))
    y, is_old = X.a + X.b + random(2).normal(size=3000), X.day < 330
    return fit_and_score(X[is_old], X[~is_old], y[is_old], y[~is_old], Ridge())


@sound
def a_high_quantile():
    X = random().normal(size=(800, 3))
    model = GradientBoostingRegressor(loss="quantile", alpha=0.95, n_estimators=20)
    fit_and_score(*split(X, X[:, 0] + random(1).normal(size=800)), model)


@sound
def amounts_of_money_as_labels():
    X = random().normal(size=(500, 3))
    amounts = pd.Series([Decimal(f"{each:.2f}") for each in X.sum(1) + random(1).normal(size=500)])
    Ridge().fit(X, amounts)


@mistake("split-leakage", "the index")
def shuffled_series(bad):
    level = walk()
    table = pd.DataFrame(random(1).normal(size=(800, 2)), pd.date_range("2020", periods=800, tz="UTC"), ["a", "b"])
    return fit_and_score(*split(table.assign(a=table.a + level), level, shuffle=bad), Ridge())


@mistake("split-leakage", "'customer'")
def one_customer_on_both_sides(bad):
    X, y = churn(300)
    visits = pd.DataFrame({"customer": np.repeat(np.arange(300), 5), "a": np.repeat(X.a.values, 5)})
    visits["a"] += random().normal(size=1500) * 5
    return fit_and_score(*split(visits, np.repeat(y.values, 5), shuffle=bad))


@mistake("split-leakage", "near copy")
def several_scans_of_one_patient(bad):
    X, y = churn(300)
    scans = np.repeat(X.values, 5, axis=0) + random(1).normal(size=(1500, 6)) * X.values.std(axis=0) / 10
    return fit_and_score(*split(scans, np.repeat(y.values, 5), shuffle=bad))


def genes():
    X = random().normal(size=(200, 500))
    return X, (X[:, :3].sum(axis=1) > 0).astype(int)


@mistake("preprocessing-leak", "SelectKBest")
def selection_before_cross_validation(bad):
    X, y = genes()
    if bad:
        cross_val_score(GaussianNB(), SelectKBest(k=10).fit_transform(X, y), y, cv=3)
    else:
        cross_val_score(make_pipeline(SelectKBest(k=10), GaussianNB()), X, y, cv=3)


@mistake("preprocessing-leak", "SelectKBest")
def selection_by_hand_before_the_split(bad):
    X, y = genes()
    X_train, X_test, y_train, y_test = split(X, y)
    kept = SelectKBest(k=10).fit(*((X, y) if bad else (X_train, y_train))).get_support()
    scaler = StandardScaler().fit(X_train[:, kept])
    return fit_and_score(scaler.transform(X_train[:, kept]), scaler.transform(X_test[:, kept]), y_train, y_test)


def with_towns():
    X, y = churn()
    return X.assign(town=[f"town {each}" for each in random().integers(150, size=1000)]), y


@mistake("preprocessing-leak", "TargetEncoder")
def target_encoder_on_all_rows(bad):
    X, y = with_towns()
    X_train, X_test, y_train, y_test = split(X, y)
    encoder = TargetEncoder().fit(*((X[["town"]], y) if bad else (X_train[["town"]], y_train)))
    X_train, X_test = (each.assign(town=encoder.transform(each[["town"]])) for each in (X_train, X_test))
    return fit_and_score(X_train, X_test, y_train, y_test)


@mistake("preprocessing-leak", "'town' holds a mean")
def target_means_by_hand(bad):
    X, y = with_towns()
    X_train, X_test, y_train, y_test = split(X, y)
    means = (y if bad else y_train).groupby(X.town).mean()
    X_train, X_test = (each.assign(town=each.town.map(means).fillna(0.4)) for each in (X_train, X_test))
    return fit_and_score(X_train, X_test, y_train, y_test)


@mistake("preprocessing-leak", "KNNImputer")
def imputer_on_all_rows(bad):
    X, y = churn(400)
    X = X.mask(random(1).random(X.shape) < 0.1)
    if bad:
        return fit_and_score(*split(KNNImputer().fit_transform(X), y))
    X_train, X_test, y_train, y_test = split(X, y)
    imputer = KNNImputer()
    return fit_and_score(imputer.fit_transform(X_train), imputer.transform(X_test), y_train, y_test)


@mistake("preprocessing-mismatch", "StandardScaler was fitted again")
def scaler_fitted_again(bad):
    X_train, X_test, y_train, y_test = split(*churn())
    scaler = StandardScaler()
    X_train = scaler.fit_transform(X_train)
    return fit_and_score(X_train, scaler.fit_transform(X_test) if bad else scaler.transform(X_test), y_train, y_test)


@mistake("preprocessing-mismatch", "6 of 6 columns")
def raw_rows_for_a_scaled_model(bad):
    X_train, X_test, y_train, _ = split(*churn())
    scaler = MinMaxScaler()
    GaussianNB().fit(scaler.fit_transform(X_train), y_train).predict(X_test.values if bad else scaler.transform(X_test))


@mistake("preprocessing-mismatch", "another order")
def columns_in_another_order(bad):
    X_train, X_test, y_train, y_test = split(*churn())
    return fit_and_score(X_train.values, X_test[list("bacdef" if bad else "abcdef")].values, y_train, y_test)


@mistake("data-shifted", "'d'")
def a_column_in_cents(bad):
    X_train, X_test, y_train, y_test = split(*churn())
    return fit_and_score(X_train, X_test.assign(d=X_test.d * (100 if bad else 1)), y_train, y_test)


@mistake("target-leak", "'refund'")
def a_column_that_holds_the_label(bad):
    X, y = churn()
    return fit_and_score(*split(X.assign(refund=y * 25.0) if bad else X, y))


@mistake("target-leak", "'refund'")
def a_pipeline_that_keeps_the_label(bad):
    X, y = churn()
    columns = make_column_transformer(("passthrough", ["a", "b", "refund" if bad else "c"]))
    return fit_and_score(*split(X.assign(refund=y * 25.0), y), make_pipeline(columns, GaussianNB()))


@mistake("not-learning", "a guess")
def labels_out_of_step(bad):
    X, y = churn()
    return fit_and_score(*split(X, y[::-1] if bad else y))


@mistake("not-learning", "one answer")
def regularised_to_a_constant(bad):
    X_train, X_test, y_train, y_test = split(*prices())
    r2_score(Lasso(alpha=1e12 if bad else 1).fit(X_train, y_train).predict(X_test), y_test)


@mistake("target-mismatch", "times the spread")
def logarithm_not_undone(bad):
    X_train, X_test, y_train, y_test = split(*prices())
    guesses = Ridge().fit(X_train, np.log(y_train)).predict(X_test)
    mean_squared_error(y_test, guesses if bad else np.exp(guesses))


@mistake("target-mismatch", "same label")
def labels_that_never_change(bad):
    X, y = churn()
    return fit_and_score(*split(X, y > (1 if bad else 0)), DecisionTreeClassifier(max_depth=3))


@mistake("target-mismatch", "training lacked")
def sorted_by_class_and_not_shuffled(bad):
    return fit_and_score(*split(*load_iris(return_X_y=True), shuffle=not bad, test_size=50))


def in_batches(X_train, X_test, y_train, y_test, starts):
    model = GaussianNB().fit(X_train, y_train)
    guesses = np.concatenate([model.predict(X_test[start : start + 60]) for start in starts])
    return {"accuracy": accuracy_score(y_test[: len(guesses)], guesses)}


@mistake("evaluation-drops-rows", "5 of its 245 rows")
def only_the_full_batches_of_a_frame(bad):
    return in_batches(*split(*churn(), test_size=245), range(0, 240 if bad else 245, 60))


@mistake("evaluation-drops-rows", "20 of its 260 rows")
def only_the_full_batches_of_an_array(bad):
    X, y = (np.ascontiguousarray(each) for each in churn())
    return in_batches(X[:740], X[740:], y[:740], y[740:], range(0, 240 if bad else 260, 60))


@sound
def a_quick_score_on_a_few_batches():
    return in_batches(*split(*churn(2000)), range(0, 240, 60))


@sound
def the_bundled_datasets():
    for load in (load_iris, load_wine, load_digits, load_breast_cancer):
        fit_and_score(*split(*load(return_X_y=True)))
    fit_and_score(*split(*load_diabetes(return_X_y=True)), Ridge(alpha=0.1))


@sound
def rows_that_are_equal_by_chance():
    X = random().integers(3, size=(2000, 5))
    return fit_and_score(*split(X, X[:, 0] + X[:, 1] > 2))


@sound
def new_measurements_at_the_same_points():
    X, y = prices()
    first, second = y.values + random(2).normal(size=(2, 1000)) * y.std()
    model = Ridge().fit(X, first)
    return {"train_r2": model.score(X, first), "test_r2": model.score(X, second)}


@sound
def folds_by_hand_and_a_last_refit():
    X, y = churn()
    for fitted, test in KFold(3).split(X):
        scaler = StandardScaler()
        fit_and_score(scaler.fit_transform(X.iloc[fitted]), scaler.transform(X.iloc[test]), y[fitted], y[test])
    return fit_and_score(X, X, y, y)


@sound
def a_search_and_ensembles():
    X_train, X_test, y_train, y_test = split(*churn(400))
    search = GridSearchCV(make_pipeline(StandardScaler(), LogisticRegression()), {"logisticregression__C": [1e-9, 1]})
    forest = RandomForestClassifier(5, n_jobs=2, random_state=0)
    for model in (search, forest, BaggingClassifier(GaussianNB(), 3), StackingClassifier([("a", GaussianNB())], cv=2)):
        fit_and_score(X_train, X_test, y_train, y_test, model)


@sound
def a_store_that_recurs_by_design():
    X, y = prices(2000)
    store = random().integers(60, size=2000)
    return fit_and_score(*split(X.assign(store=store), np.log(y) + random(1).normal(size=60)[store]), Ridge())


@sound
def rare_positives_with_a_good_auc():
    X_train, X_test, y_train, y_test = split(*churn(4000, positives=0.02))
    model = make_pipeline(StandardScaler(), LogisticRegression(C=1e-3)).fit(X_train, y_train)
    assert not model.predict(X_test).any()
    return {"accuracy": model.score(X_test, y_test)}


@sound
def a_dummy_baseline():
    return fit_and_score(*split(*churn()), DummyClassifier())


@sound
def one_bad_setting_among_several():
    for alpha in (1, 1e12):
        fit_and_score(*split(*prices()), Lasso(alpha))


@sound
def steps_that_learn_nothing():
    X_train, X_test, y_train, y_test = split(*churn())
    for step in (Normalizer(), PolynomialFeatures()):
        fit_and_score(step.fit_transform(X_train), step.fit_transform(X_test), y_train, y_test)


@sound
def a_validation_split_off_after_the_selector():
    X_rest, X_test, y_rest, y_test = split(*genes(), test_size=40)
    selector = SelectKBest(k=10)
    X_train, X_val, y_train, y_val = split(selector.fit_transform(X_rest, y_rest), y_rest, test_size=40)
    model = GaussianNB().fit(X_train, y_train)
    return {"val": model.score(X_val, y_val), "test": model.score(selector.transform(X_test), y_test)}


@sound
def a_trend_under_a_split_by_time():
    X, _ = churn()
    X = X.assign(day=np.arange(1000), sales=np.exp(np.arange(1000) / 100))
    return fit_and_score(*split(X, X.a + X.day / 10, shuffle=False), Ridge())


@sound
def a_test_on_another_domain():
    X_train, X_test, y_train, y_test = split(*churn())
    model = GaussianNB().fit(X_train, y_train)
    return {"auc": roc_auc_score(y_test, model.predict_proba(X_test)[:, 1]), "far": model.score(X_test * 9, y_test)}


@sound
def explaining_and_plotting():
    X, y = churn()
    X_train, X_test, y_train, y_test = split(X.values[:, :2], y)
    model = GaussianNB().fit(X_train, y_train)
    model.predict(np.stack(np.meshgrid(np.arange(-900, 900, 90), np.arange(0, 90_000, 900)), -1).reshape(-1, 2))
    model.predict(X.values[:, :2])
    permutation_importance(model, X_train, y_train, n_repeats=2)
    return {"accuracy": model.score(X_test, y_test)}


def warnings(report):
    return [found for found in report.causes if found.severity != "info"]


@pytest.mark.parametrize(("script", "rule", "says"), MISTAKES)
def test_a_mistake_is_named_at_its_line(verdict, script, rule, says):
    found = warnings(verdict(script, True))
    assert [each.rule for each in found] == [rule]
    assert says in f"{found[0].problem} {found[0].evidence}"
    assert "test_verdicts.py:" in found[0].location


@pytest.mark.parametrize(("script", "rule", "says"), MISTAKES)
def test_its_mended_twin_is_healthy(verdict, script, rule, says):
    report = verdict(script, False)
    assert (warnings(report), report.status) == ([], "healthy")


@pytest.mark.parametrize("script", SOUND)
def test_a_look_alike_is_healthy(verdict, script):
    report = verdict(script)
    assert (warnings(report), report.status) == ([], "healthy")


def test_a_scaler_fitted_on_all_rows_is_info(verdict):
    X, y = churn()
    report = verdict(lambda: fit_and_score(*split(StandardScaler().fit_transform(X), y)))
    assert [(each.rule, each.severity) for each in report.diagnoses] == [("preprocessing-leak", "info")]


def test_many_later_predictions_do_not_soften_a_finding(verdict):
    def script():
        X, y = churn()
        model = train(X, y[::-1])
        for start in range(40):
            model.predict(X[start : start + 15])

    assert verdict(script).flagged_rules == ["not-learning"]


def test_a_fit_that_nobody_scored_says_so(verdict):
    report = verdict(lambda: GaussianNB().fit(*churn()) and None)
    assert report.summary.endswith("but no scoring of held-out rows was seen")
    assert "not-learning" not in report.passed


class Unreadable:
    def __init__(self, table):
        self.table = table

    def __array__(self, dtype=None, copy=None):
        return self.table.to_numpy()


@pytest.mark.parametrize("score", [GaussianNB.score, lambda model, X, y: accuracy_score(y, model.predict(X))])
def test_a_scored_fit_that_could_not_be_read_keeps_another_from_passing_for_the_run(verdict, score):
    def script():
        X, y = churn()
        train(X, y)
        table = Unreadable(X.assign(refund=y))
        score(GaussianNB().fit(table, y), table, y)

    report = verdict(script)
    assert report.status == "unknown" and "fitted on a table of the class Unreadable" in report.summary


def test_a_side_fit_that_could_not_be_read_and_is_never_scored_limits_nothing(verdict):
    def script():
        X, y = churn()
        records = X.to_dict("records")
        make_pipeline(DictVectorizer(sparse=False), GaussianNB()).fit(records, y).predict(records)
        train(X, y)

    assert verdict(script).status == "healthy"


@pytest.mark.parametrize(("leaks", "status"), [(False, "healthy"), (True, "warning")])
def test_a_fit_on_tensors_is_read(verdict, leaks, status):
    torch = pytest.importorskip("torch")

    def script():
        X, y = (torch.tensor(np.array(each)) for each in churn())
        held_out = slice(500 if leaks else 700, None)
        fit_and_score(X[:700], X[held_out], y[:700], y[held_out])

    report = verdict(script)
    assert (report.status, report.flagged_rules) == (status, ["split-leakage"] * leaks)


def test_single_rows_and_late_calls_are_not_looked_at_for_slices(verdict, monkeypatch):
    monkeypatch.setattr(models, "_MOST_CALLS", 4)
    monkeypatch.setattr(reading, "as_slice", mock.Mock(wraps=reading.as_slice))

    def script():
        X_train, X_test, y_train, _ = split(*churn(), test_size=245)
        model = GaussianNB().fit(X_train, y_train)
        model.predict(X_test[:1])
        assert reading.as_slice.call_count == 0
        for start in range(0, 245, 60):
            model.predict(X_test[start : start + 60])

    assert not verdict(script).diagnoses  # The last slice, which went unseen, is not taken to be left out.
    assert reading.as_slice.call_count == 4


def test_the_model_after_a_long_search_is_examined(verdict, monkeypatch):
    monkeypatch.setattr(collector, "_MOST_RECORDS", 6)

    def script():
        X, y = churn()
        for _ in range(5):
            train(X, y)
        fit_and_score(*split(X.assign(refund=y * 25.0), y))

    assert verdict(script).flagged_rules == ["target-leak"]
