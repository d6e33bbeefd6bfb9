"""Fits inside real MLflow runs, and their models in a real registry."""

import json

import mlflow
import pytest
from sklearn.linear_model import LogisticRegression
from sklearn.metrics import accuracy_score
from sklearn.model_selection import GridSearchCV
from sklearn.naive_bayes import GaussianNB

from mlflow_doctor import TrainingStopped, preflight
from tests.collect.fits.tables import churn, log_model, random, split, train
from tests.support import cli, flagged, stored_json
from tests.tracking.helpers import BROKEN, log_curve, tags_of


@pytest.fixture
def autolog(store):
    mlflow.sklearn.autolog(log_models=False, log_datasets=False, silent=True, max_tuning_runs=1)
    yield
    mlflow.sklearn.autolog(disable=True)


def verdict_of(model):
    return model.tags["doctor.status"], model.tags["doctor.rules"]


def test_an_evaluation_after_autologging_has_ended_the_run_amends_its_verdict(client, autolog, capsys):
    X, y = churn()
    X_train, X_test, y_train, y_test = split(X, y[::-1])
    search = GridSearchCV(GaussianNB(), {"var_smoothing": [1e-9]}, cv=2).fit(X_train, y_train)
    (run,) = client.search_runs(["0"], "tags.estimator_name = 'GridSearchCV'")
    assert run.data.tags["doctor.summary"].endswith("no scoring of held-out rows was seen")

    accuracy_score(y_test, search.best_estimator_.predict(X_test))
    statuses = {each.info.run_id: each.data.tags.get("doctor.status") for each in client.search_runs(["0"])}
    assert statuses.pop(run.info.run_id) == "warning"
    assert set(statuses.values()) <= {None, "unknown"}
    assert capsys.readouterr().err.count("WARNING not-learning") == 1
    assert flagged(json.loads(cli("scan", "--run", run.info.run_id, "--format", "json").stdout)["runs"][0]) == {
        "not-learning"
    }


def test_evaluate_scores_a_loaded_copy_for_the_run_that_fitted_it(client, monkeypatch):
    monkeypatch.setattr(
        "mlflow.models.evaluation.default_evaluator.BuiltInEvaluator._log_image_artifact", lambda *_: None
    )
    X, y = churn()
    with mlflow.start_run() as run:
        logged = log_model(GaussianNB().fit(X, y))
    assert verdict_of(client.get_logged_model(logged.model_id)) == ("healthy", "none")
    with mlflow.start_run() as later:
        mlflow.models.evaluate(
            logged.model_uri, X.assign(y=y)[:300], targets="y", model_type="classifier", evaluators="classifier"
        )
    assert verdict_of(client.get_logged_model(logged.model_id)) == ("warning", "split-leakage")
    assert stored_json(client, run.info.run_id)["diagnoses"][0]["problem"].startswith("300 of the 300")
    scanned = json.loads(cli("scan", "--run", later.info.run_id, "--format", "json").stdout)["runs"][0]
    assert scanned["metrics"]["accuracy_score"]["role"] == "eval_score"


def test_no_cell_is_stored(client):
    X, y = churn()
    with mlflow.start_run() as run:
        train(X.assign(a=123456.0 + X.a.round(), b=77_777.0), y)
        GaussianNB().fit(X, y).score(X.assign(b=77_777.0), y)
    stored = json.dumps(stored_json(client, run.info.run_id, "evidence.json")["evidence"]["fits"])
    assert '"is_blank": true' in stored
    assert not any(cell in stored for cell in ("1234", "7777", "7778"))


def test_versions_carry_the_verdict_however_they_are_made_and_the_gate_reads_it(client):
    with mlflow.start_run() as run:
        logged = log_model(train(*churn()), registered_model_name="churn")
        assert verdict_of(client.get_model_version("churn", "1")) == ("healthy", "none")
    run_id = run.info.run_id
    mlflow.register_model(logged.model_uri, "churn")
    client.create_model_version("churn", f"runs:/{run_id}/model")
    client.set_registered_model_alias("churn", "candidate", "2")
    for version in "123":
        assert client.get_model_version("churn", version).tags["doctor.report"] == f"runs:/{run_id}/doctor/report.html"
    uris = ["models:/churn/3", "models:/churn@candidate", "models:/churn/latest", logged.model_uri, f"runs:/{run_id}/m"]
    assert [cli("gate", uri).exit_code for uri in uris] == [0] * 5

    log_curve(client, run_id, BROKEN)
    assert cli("gate", "models:/churn@candidate").exit_code == 1
    models = [client.get_logged_model(logged.model_id), *(client.get_model_version("churn", each) for each in "123")]
    assert {verdict_of(model) for model in models} == {("critical", "non-finite")}

    cli("scan", "--run", run_id, "--clear")
    assert "doctor.status" not in client.get_model_version("churn", "1").tags
    assert "doctor.status" not in client.get_logged_model(logged.model_id).tags


def test_the_gate_fails_what_is_unchecked_and_reports_what_does_not_exist(client, switched_off):
    client.create_registered_model("churn")
    run_id = client.create_run("0").info.run_id
    client.set_terminated(run_id)
    for source in (None, "0" * 32, run_id):
        client.create_model_version("churn", "s3://models/churn", run_id=source)
    assert [cli("gate", f"models:/churn/{version}").exit_code for version in "123"] == [1, 1, 1]
    assert client.get_model_version("churn", "3").tags["doctor.status"] == "unknown"
    for uri in ("models:/churn/9", "models:/churn@none", "models:/churn", "models:/m-1", "runs:/1/model", "churn"):
        done = cli("gate", uri)
        assert (done.exit_code, done.stderr.count("\n")) == (2, 1), uri
    assert cli("gate", "models:/churn/1", "--tracking-uri", "sqlite:///missing.db").exit_code == 2


def test_stop_on_lets_no_version_be_made_in_the_run_or_after_it(client, monkeypatch):
    monkeypatch.setenv("MLFLOW_DOCTOR_STOP_ON", "warning")
    X, y = churn()
    with pytest.raises(TrainingStopped, match="not-learning"), mlflow.start_run() as run:
        log_model(train(X, y[::-1]), registered_model_name="churn")
    with pytest.raises(TrainingStopped, match="not-learning"):
        client.create_model_version("churn", f"runs:/{run.info.run_id}/model")
    assert not client.search_model_versions()


def test_a_registry_that_refuses_tags_costs_one_line(client, monkeypatch, capsys):
    def refuse(*_arguments):
        raise mlflow.MlflowException("Tag keys may not contain a period")

    monkeypatch.setattr("mlflow.store.model_registry.sqlalchemy_store.SqlAlchemyStore.set_model_version_tag", refuse)
    monkeypatch.setattr("mlflow_doctor.engine.notices._said", set())
    with mlflow.start_run() as run:
        log_model(train(*churn(), LogisticRegression(max_iter=999)), registered_model_name="churn")
    assert client.get_model_version("churn", "1").tags == {}
    assert tags_of(client, run.info.run_id)["doctor.status"] == "healthy"
    assert capsys.readouterr().err.count("mlflow-doctor") == 1


@pytest.mark.parametrize("is_constant_in_group", [True, False])
def test_a_preflight_finds_one_customer_on_both_sides(is_constant_in_group):
    X, y = churn(1500)
    table = X[["a"]].assign(customer=random().integers(300, size=1500))
    table["label"] = y[table.customer].values if is_constant_in_group else y
    report = preflight(table[:1100], eval_dataset=table[1100:], label_column="label")
    found = [each.problem for each in report.diagnoses if each.rule == "split-leakage"]
    assert ["'customer'" in problem for problem in found] == [True] * is_constant_in_group
