"""Sweeps, and runs that did not finish, in `scan` and on the parent."""

import math
import random
from pathlib import Path

import mlflow
import optuna
import pytest

from mlflow_doctor.analysis.sweep import Trial, summarise
from mlflow_doctor.core.diagnosis import Diagnosis
from mlflow_doctor.core.report import Report
from mlflow_doctor.engine.registry import registry
from mlflow_doctor.tracking import sweeps
from tests.curves import changed, falling
from tests.support import cli, cli_json
from tests.tracking.helpers import BROKEN, HEALTHY, log_curve, stored_run, tags_of


def trials(results, metric="val_loss"):
    return [Trial(str(n), f"t{n}", "finished", params, {metric: value}) for n, (params, value) in enumerate(results)]


def test_an_optuna_study(client):
    def objective(trial):
        lr, dropout = trial.suggest_float("lr", 1e-5, 1, log=True), trial.suggest_float("dropout", 0, 0.5)
        with mlflow.start_run(run_name=f"trial-{trial.number}", nested=True) as run:
            mlflow.log_params({"lr": lr, "dropout": dropout})
            floor = 0.3 + dropout / 20 if 1e-3 < lr < 0.1 else 1.5
            log_curve(client, run.info.run_id, falling(30, floor=floor, noise=0).tolist())
            if trial.number == 4:
                raise optuna.TrialPruned
            mlflow.log_metric("val_loss", floor)
        return floor

    study = optuna.create_study(sampler=optuna.samplers.RandomSampler(0))
    with mlflow.start_run(run_name="study") as parent:
        study.optimize(objective, n_trials=24)
    best, tags = f"trial-{study.best_trial.number}", tags_of(client, parent.info.run_id)
    assert tags["doctor.summary"].startswith(f"24 runs (1 pruned): {best} has the lowest final val_loss")
    assert client.get_run(tags["doctor.best"]).info.run_name == best
    working = [each.params["lr"] for each in study.trials if (each.value or 9) < 1]
    assert f"lr works from {min(working)} to {max(working)}" in tags["mlflow.note.content"]

    for _ in range(2):  # The second scan finds the trials unchanged.
        lines = cli("scan", "-e", "0").stdout.splitlines()
        assert lines[0].startswith(f"Under study, {best} has the lowest final val_loss")
        assert "25 runs: 23 healthy, 1 pruned, 1 sweep" in lines and len(lines) == 3
    overview = cli_json("scan", "-e", "0", "--objective", "val_loss:max", "--dry-run")["overview"]
    assert (overview["went_wrong"], overview["sweeps"][0]["best"]["value"]) == (0, 1.5)
    assert cli("scan", "-e", "0", "--objective", "nope", "--dry-run").exit_code == 2
    cli("scan", "-e", "0", "--clear")
    assert not [tag for tag in tags_of(client, parent.info.run_id) if "doctor" in tag or "note" in tag]


def test_a_trial_that_went_nan_is_not_the_best_even_before_it_is_tagged(client, switched_off):
    parent = stored_run(client, [], run_name="study", start_time=1)
    recovered = changed(HEALTHY, slice(20, 30), math.nan).tolist()
    made = {}
    for name, loss, accuracy in (("sound", HEALTHY, 0.8), ("recovered", recovered, 0.9), ("nan", BROKEN, 0.95)):
        made[name] = stored_run(client, loss, run_name=name, tags={"mlflow.parentRunId": parent})
        client.log_metric(made[name], "val_acc", accuracy)
    output = cli_json("scan", "-e", "0")
    said = "3 runs: sound has the highest final val_acc, 0.8; not counting nan (non-finite) and recovered (non-finite)"
    assert (output["overview"]["sweeps"][0]["summary"], tags_of(client, parent)["doctor.summary"]) == (said, said)
    assert tags_of(client, parent)["doctor.best"] == made["sound"]

    client.delete_run(made["sound"])
    assert cli("scan", "-e", "0", "--objective", "val_acc", "--fail-on", "never").exit_code == 0
    assert "doctor.best" not in tags_of(client, parent)


@pytest.mark.parametrize(
    ("rule", "severity", "is_doubted"),
    [
        ("target-leak", "warning", True),
        ("a-plugins-rule", "critical", True),
        ("overfitting", "warning", False),
        ("low-disk", "critical", False),
    ],
)
def test_which_findings_put_a_result_in_doubt(client, switched_off, rule, severity, is_doubted):
    tagged = client.create_run("0", tags={"doctor.rules": rule, "doctor.status": severity})
    report = Report(diagnoses=[Diagnosis(rule, severity, "Seen")])
    doubts = [sweeps.trial_of(tagged).doubt, sweeps.trial_of(client.create_run("0"), report).doubt]
    assert doubts == [rule * is_doubted] * 2


def test_the_rules_that_falsify_a_result_exist():
    assert sweeps._FALSIFYING - set(registry().rules) == set()


def test_chance_rarely_makes_a_range():
    chance = random.Random(0)

    def sweep():
        return [({f"p{i}": str(chance.random()) for i in range(5)}, chance.lognormvariate(0, 1)) for _ in range(30)]

    assert sum(bool(summarise(trials(sweep())).ranges) for _ in range(60)) <= 5


def test_a_choice_that_works_and_trials_that_are_alike():
    results = [({"optimizer": name}, 0.9 if name == "adam" else math.nan) for name in ["adam", "sgd"] * 6]
    assert summarise(trials(results, "val_acc")).ranges == [
        "optimizer works as adam (6 of 6 runs reached val_acc of 0.9 or better), and fails as sgd (0 of 6)"
    ]
    assert summarise(trials(({"lr": str(n)}, 0.5 + n / 1000) for n in range(30))).ranges == []


@pytest.mark.parametrize(
    ("metrics", "hints", "tagged", "expected"),
    [
        (["loss", "val_loss", "val_acc", "lr"], [], 0, ("val_acc", 1)),
        (["loss", "val_loss", "val_acc"], ["best_val_loss"], 0, ("val_loss", -1)),
        (["value", "loss"], [], 1, ("value", 1)),
        (["mean_test_score", "std_test_score", "mean_fit_time"], [], 0, ("mean_test_score", 1)),
        (["rmse"], [], 0, ("rmse", -1)),
    ],
)
def test_the_objective_is_guessed(metrics, hints, tagged, expected):
    found = summarise([Trial("1", "", "finished", {}, dict.fromkeys(metrics, 1.0), tagged)], None, hints).objective
    assert (found.metric, found.direction) == expected


def test_runs_that_are_their_own_ancestors_are_still_listed(client, switched_off):
    first, second, third = (stored_run(client, HEALTHY) for _ in range(3))
    for run, parent in ((first, second), (second, first), (third, third)):
        client.set_tag(run, "mlflow.parentRunId", parent)
    printed = cli("scan", "-e", "0").stdout
    assert [printed.count(run) for run in (first, second, third)] == [1, 1, 1]


def test_failed_and_killed_runs_are_counted_and_pruned_ones_are_not(client, switched_off):
    for status in ("FAILED", "KILLED", "FINISHED"):
        stored_run(client, HEALTHY, status=status)
    stored_run(client, [], status="FAILED")
    stored_run(client, HEALTHY, status="FAILED", tags={"state": "PRUNED"})
    for _ in range(2):
        printed = cli("scan", "-e", "0", "--html", "runs.html").stdout
        assert "5 runs: 2 failed, 1 killed, 1 healthy, 1 pruned" in printed and "lists the run as KILLED" in printed
        page = Path("runs.html").read_text()
        assert "3 of 5 runs went wrong" in page and "<title>Default" in page


def test_the_best_run_is_not_explained_by_its_paths_and_times(client, switched_off):
    for n in range(1, 6):
        params = {"lr": f"0.0{n}", "output_dir": f"/scratch/{n}", "stamp": f"2025-03-0{n} 10:00"}
        stored_run(client, [n * value for value in HEALTHY], params=params)
    assert "with lr=0.01\n" in cli("scan", "-e", "0").stdout


def test_a_runs_own_page_follows_its_name_and_errors_reach_the_pages(client, switched_off):
    run = stored_run(client, HEALTHY, run_name="before")
    cli("scan", "--run", run)
    client.update_run(run, name="after")
    cli("scan", "-e", "0", "--run", "f" * 32, "--html", "runs.html")
    assert "There is no run with the id" in Path("runs.html").read_text()
    assert "<title>after" in Path(client.download_artifacts(run, "doctor/report.html")).read_text()
    cli("scan", "--run", run, "--html", "run.html")
    assert all(part in Path("run.html").read_text() for part in ("<title>after", "<figure"))
