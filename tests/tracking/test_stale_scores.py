"""A run that is resumed and then cut short does not keep the score of its first attempt."""

import mlflow
import pytest

from mlflow_doctor.engine import writer
from tests.support import eventually, stored_json
from tests.tracking.helpers import HEALTHY, log_curve, stored_run, tags_of


def test_an_interrupted_evaluation_takes_the_score_away(client):
    run_id = stored_run(client, HEALTHY)
    assert "doctor.score" in tags_of(client, run_id)
    with pytest.raises(KeyboardInterrupt), mlflow.start_run(run_id=run_id):
        mlflow.log_metric("test_accuracy", 0.9)
        raise KeyboardInterrupt
    assert "doctor.score" not in tags_of(client, run_id) and stored_json(client, run_id)["health_score"] is None


def test_a_resumed_run_has_no_score_until_it_ends(client, monkeypatch):
    run_id = stored_run(client, HEALTHY[:30])
    assert "doctor.score" in tags_of(client, run_id)
    monkeypatch.setattr(writer, "CLAIM_SECONDS", 0.02)
    with mlflow.start_run(run_id=run_id):
        log_curve(client, run_id, HEALTHY[30:], first=30)
        eventually(lambda: "doctor.score" not in tags_of(client, run_id))
    assert "doctor.score" in tags_of(client, run_id)
