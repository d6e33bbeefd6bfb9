"""The feature importance that autologging stores, read in the run's own process and by a scan."""

import sys
import types
from unittest import mock

import mlflow
import numpy as np
import pytest

from mlflow_doctor.core.evidence.data import IMPORTANCE_FILE
from mlflow_doctor.core.evidence.measurement import Missing
from mlflow_doctor.core.evidence.store import EvidenceStore
from mlflow_doctor.tracking.artifacts import DoctorFolder
from tests.support import cli, stored_json
from tests.tracking.helpers import log_curve


def boosted_run(client, importance):
    with mlflow.start_run() as run:
        mlflow.log_param("num_boost_round", 100)
        log_curve(client, run.info.run_id, (np.geomspace(0.6, 1e-20, 100) + 1e-4).tolist(), "valid_0-binary_logloss")
        mlflow.log_text(importance, "feature_importance_gain.json")
    return run.info.run_id


@pytest.mark.parametrize(
    ("importance", "status"),
    [('{"age": 3, "refund": 997}', "warning"), ('{"age": 500, "refund": 500}', "healthy"), ('["cut', "healthy")],
)
def test_at_the_end_of_a_run(client, monkeypatch, importance, status):
    monkeypatch.setitem(sys.modules, "lightgbm", types.ModuleType("lightgbm"))
    assert stored_json(client, boosted_run(client, importance))["status"] == status


def test_in_a_scan(client, switched_off):
    run_id = boosted_run(client, '{"age": 3, "refund": 997}')
    cli("scan", "--all")
    assert "'refund' alone" in stored_json(client, run_id)["summary"]


def test_a_read_that_failed_is_recorded_until_a_scan_succeeds(client, monkeypatch):
    def unread():
        evidence = EvidenceStore.from_dict(stored_json(client, run_id, "evidence.json")["evidence"])
        return [each.may_hide_fault for each in evidence.all(Missing) if each.what == IMPORTANCE_FILE]

    with monkeypatch.context() as patch:
        patch.setitem(sys.modules, "lightgbm", types.ModuleType("lightgbm"))
        patch.setattr(DoctorFolder, "read_beside", mock.Mock(side_effect=TimeoutError))
        run_id = boosted_run(client, '{"age": 3, "refund": 997}')
    assert unread() == [True]
    assert stored_json(client, run_id)["status"] == "unknown"
    cli("scan", "--all")
    assert "'refund' alone" in stored_json(client, run_id)["summary"]
