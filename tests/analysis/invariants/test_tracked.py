"""References in a real MLflow store: live, with `learn`, and in `scan`."""

import json
import threading
from pathlib import Path

import mlflow
import pytest
import torch
import torch.nn.functional as F

from mlflow_doctor import Config
from mlflow_doctor.tracking.references import ReferenceFinder
from tests.observers.loops import mlp
from tests.support import cli, cli_json, eventually, flagged, stored_json


def train(clips=True, width=16, tags=None, meanwhile=lambda run_id: None):
    with mlflow.start_run(tags=tags) as run:
        model = mlp(width=width)
        optimizer = torch.optim.Adam(model.parameters())
        for _ in range(11):
            optimizer.zero_grad()
            F.cross_entropy(model(torch.randn(8, 8)), torch.randint(3, (8,))).backward()
            if clips:
                torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
            optimizer.step()
        meanwhile(run.info.run_id)
    return run.info.run_id


def skip_reason(report):
    return next(skip["reason"] for skip in report["skipped"] if skip["rule"] == "invariant-violated")


def test_a_tag_is_all_it_takes_and_a_second_one_accepts_a_change(client):
    def is_told(run_id):
        return eventually(lambda: client.get_run(run_id).data.tags.get("doctor.rules") == "invariant-violated")

    good = train()
    assert skip_reason(stored_json(client, good)) == "no reference run was named"
    client.set_tag(good, "doctor.reference", True)
    assert "invariant-violated" in stored_json(client, train(width=40))["passed"]

    changed = train(clips=False, meanwhile=is_told)  # while it is still open
    (found,) = stored_json(client, changed)["diagnoses"]
    assert good[:8] in found["problem"] and "not clipped" in found["problem"]
    assert 'accept = "clipping"' in found["suggestions"][-1]
    assert "references" not in stored_json(client, changed, "evidence.json")["evidence"]

    client.set_tag(changed, "doctor.reference", "true")
    assert not flagged(stored_json(client, train(clips=False)))


def test_learn_writes_a_file_that_gates_live_runs_and_scans(client, monkeypatch):
    good, bad = train(), train(clips=False)
    assert cli("learn", good, "-o", "invariants.json").exit_code == 0
    text = Path("invariants.json").read_text()
    assert text == cli("learn", good).stdout
    assert json.loads(text)["learned_from"] == [good]

    for reference in ("invariants.json", good):
        scanned = cli_json("scan", "--experiment", "Default", "--reference", reference, "--dry-run")["runs"]
        assert {each["source"]: flagged(each) for each in scanned} == {good: set(), bad: {"invariant-violated"}}

    monkeypatch.setenv("MLFLOW_DOCTOR_REFERENCE", "invariants.json")
    assert flagged(stored_json(client, train(clips=False))) == {"invariant-violated"}
    monkeypatch.setenv("MLFLOW_DOCTOR_RULES", "invariant-violated.accept=clipping")
    assert not flagged(stored_json(client, train(clips=False)))


def test_a_missing_deleted_or_unobserved_reference_is_a_listed_skip(client, monkeypatch):
    good, deleted, unobserved = train(), client.create_run("0").info.run_id, client.create_run("0").info.run_id
    client.set_terminated(deleted), client.set_terminated(unobserved)
    client.delete_run(deleted)
    cases = {"f" * 32: "does not exist", deleted: "has been deleted", unobserved: "PyTorch loop", "no.json": "neither"}
    for entry, words in cases.items():
        result = cli("learn", entry)
        assert result.exit_code == 2 and words in result.stderr
    monkeypatch.setenv("MLFLOW_DOCTOR_REFERENCE", ",".join([good, *cases]))
    reason = skip_reason(stored_json(client, train()))
    assert all(words in reason for words in (*cases.values(), "invariants held"))
    assert "Cannot write" in cli("learn", good, "-o", "no/such/folder.json").stderr


def test_start_run_does_not_wait_for_references_but_the_closing_report_does(client, monkeypatch):
    def slow(*arguments):
        assert trained.wait(60)
        return evidence_for(*arguments)

    train(tags={"doctor.reference": "true"})
    trained, evidence_for = threading.Event(), ReferenceFinder.evidence_for
    monkeypatch.setattr(ReferenceFinder, "evidence_for", slow)
    run_id = train(clips=False, meanwhile=lambda _: threading.Timer(0.5, trained.set).start())
    assert flagged(stored_json(client, run_id)) == {"invariant-violated"}


def test_a_run_is_not_its_own_reference_and_the_fingerprint_follows_the_set(client):
    before = ReferenceFinder(client).fingerprint("0", Config())
    good = client.create_run("0", tags={"doctor.reference": "true"}).info.run_id
    client.set_terminated(good)
    finder = ReferenceFinder(client)
    assert finder.fingerprint("0", Config()) not in (before, "")
    assert finder.evidence_for(good, "0", Config()) == []
    assert finder.evidence_for("other", "0", Config())[0].unobserved


@pytest.mark.parametrize(("rate", "advice"), [("0.1", "Compare a few"), ("0.5", "Go back to the reference's lr")])
def test_curves_and_params_are_read_from_the_reference(client, rate, advice):
    def log(floor, rate, tags=None):
        with mlflow.start_run(tags=tags) as run:
            points = [mlflow.entities.Metric("loss", floor + 0.8**at, at, at) for at in range(60)]
            client.log_batch(run.info.run_id, points, [mlflow.entities.Param("lr", rate)])
        return stored_json(client, run.info.run_id)

    log(0.2, "0.1", {"doctor.reference": "true"})
    found = {each["rule"]: each["suggestions"][0] for each in log(1.0, rate)["diagnoses"]}
    assert found["worse-than-reference"].startswith(advice)
