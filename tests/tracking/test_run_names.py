"""A run is given by its id, the start of that, its name or a link, to every command and to Python."""

import os

import mlflow
import pytest

import mlflow_doctor
from mlflow_doctor import Config, DoctorError
from mlflow_doctor.engine.run_ids import is_link, run_id_in
from mlflow_doctor.tracking.references import ReferenceFinder
from tests.support import cli, cli_json, free_port
from tests.tracking.helpers import BROKEN, HEALTHY, log_curve, stored_run, tags_of

ID = "0123456789abcdef" * 2


@pytest.mark.parametrize(
    "link",
    [
        f"http://localhost:5000/#/experiments/1/runs/{ID}",
        f"localhost:5000/#/experiments/1/runs/{ID}/model-metrics?workspace=team",
        f"https://example.org/runs/mlflow/#/experiments/1/runs/{ID}/artifacts/runs/other",
        f"https://example.org/#/runs/{ID}",
        f"https://example.org/#/metric?runs=%5B%22{ID}%22%5D&metric=%22loss%22",
        f"https://example.org/ml/experiments/12/runs/{ID}?o=34",
        f"https://example.org?o=34#mlflow/experiments/12/runs/{ID}/artifactPath/model",
        f"runs:/{ID}/model",
    ],
)
def test_the_id_in_a_link(link):
    assert is_link(link) and run_id_in(link) == ID


@pytest.mark.parametrize("route", ["experiments/1/runs?searchFilter=/runs/x", 'compare-runs?runs=["a","b"]', ""])
def test_a_link_to_something_else(route):
    with pytest.raises(DoctorError, match="not that of one run"):
        run_id_in(f"http://localhost:5000/#/{route}")


@pytest.fixture
def link():
    """Makes links to a port where nothing listens, so that following one would fail."""
    port = free_port()
    return lambda run_id: f"http://127.0.0.1:{port}/#/experiments/0/runs/{run_id}?search={'x' * 300}"


def test_show_gate_compare_and_references_take_every_form(client, switched_off, link):
    run_id = stored_run(client, BROKEN, run_name="it's bad")
    good = stored_run(client, HEALTHY, run_name="good")
    os.mkdir("good")
    assert cli_json("show", "good")["runs"][0]["source"] == good
    assert "doctor.status" not in tags_of(client, good)
    forms = [run_id, run_id[:8], "it's bad", link(run_id)]
    for typed in forms:
        for command in (["show", typed], ["gate", typed], ["compare", typed, good]):
            assert cli_json(*command)["runs"][0]["source"] == run_id
    finder = ReferenceFinder(client)
    assert finder.entries("0", Config(reference=forms)) == [run_id]
    assert finder.evidence_for(run_id, "0", Config(reference=forms)) == []
    assert f"No PyTorch loop was observed in {run_id}" in cli("learn", "it's bad").stderr


def test_a_references_name_is_looked_up_in_the_runs_own_experiment_first(client, switched_off, capsys):
    other, third = client.create_experiment("other"), client.create_experiment("third")
    ours = stored_run(client, HEALTHY, run_name="good")
    theirs = stored_run(client, HEALTHY, other, run_name="good")
    lone = stored_run(client, HEALTHY, other, run_name="lone")
    finder = ReferenceFinder(client)
    config = Config(reference=["good", "lone"])
    assert (finder.entries("0", config), finder.entries(other, config)) == ([ours, lone], [theirs, lone])
    assert not capsys.readouterr().err

    [missing] = finder.evidence_for(ID, third, Config(reference="good"))
    assert missing.reason.startswith("The reference good is ambiguous, since 2 runs are named good: ")
    assert f"{ours} (Default, " in missing.reason and f"{theirs} (other, " in missing.reason
    assert missing.reason in capsys.readouterr().err


def test_scan_takes_every_form(client, switched_off, link):
    run_id = stored_run(client, HEALTHY, run_name="good")
    scanned = cli_json("scan", "--run", "good", "--run", run_id[:8], "--run", link(run_id), "--all")
    assert ([each["source"] for each in scanned["runs"]], scanned["errors"]) == ([run_id], [])


def test_what_names_no_run_or_several_is_explained(client, switched_off, link):
    first = stored_run(client, HEALTHY, run_name="twin")
    second = stored_run(client, HEALTHY, client.create_experiment("other"), run_name="twin")
    said = cli("show", "twin").stderr
    assert "2 runs are named twin" in said and f"{first} (Default, " in said and f"{second} (other, " in said
    assert cli_json("show", "twin", "-e", "other")["runs"][0]["source"] == second
    client.delete_run(first)
    cases = {
        "report.json": "There is no file report.json. There is no run",
        first: "is deleted",
        link(ID): "name its server with --tracking-uri",
        f"{link(ID)}&workspace=team": "MLFLOW_WORKSPACE=team",
        "": "is empty",
    }
    for typed, words in cases.items():
        done = cli("show", typed)
        assert done.exit_code == 2 and words in done.stderr


def test_one_call_gives_the_report_of_an_open_an_ended_or_a_named_run(client):
    with mlflow.start_run(run_name="mine") as run:
        log_curve(client, run.info.run_id, BROKEN)
        live = mlflow_doctor.report()
    assert (live.flagged_rules, live.finished) == (["non-finite"], False)
    environment = dict(os.environ)
    for report in (mlflow_doctor.report(), mlflow_doctor.report(run), mlflow_doctor.report("mine")):
        assert (report.source, report.flagged_rules, report.finished) == (run.info.run_id, ["non-finite"], True)
    assert "&lt;svg" in report._repr_html_() and dict(os.environ) == environment
    with pytest.raises(DoctorError, match="no tracking store"):
        mlflow_doctor.report("mine", tracking_uri="sqlite:///missing.db")
