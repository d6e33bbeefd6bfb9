"""A file of the user's that has one of our names is neither read, replaced nor removed."""

from pathlib import Path

import mlflow
import pytest

from tests.support import cli, stored_json
from tests.tracking.helpers import BROKEN, stored_run, tags_of

THEIRS = {
    "report.json": '{"schema_version": 3, "patient": 7}',
    "evidence.json": "[1, 2]",
    "report.html": "<h1>Second opinion</h1>",
}


def check_that_they_survive(client, names, folder):
    run_id = stored_run(client, BROKEN, client.create_experiment(folder.name))
    for name in names:
        client.log_text(run_id, THEIRS[name], f"doctor/{name}")
    scan = ["scan", "--run", run_id, "--tracking-uri", client.tracking_uri]
    assert [cli(*scan, "--force").exit_code for _ in range(2)] == [1, 1]
    assert stored_json(client, run_id)["lost_evidence"] is None
    assert tags_of(client, run_id)["doctor.report"] == "doctor/report-2.json"
    cli(*scan, "--clear")
    left = Path(client.download_artifacts(run_id, "doctor", str(folder)))
    assert {path.name: path.read_text() for path in left.iterdir()} == {name: THEIRS[name] for name in names}


@pytest.mark.parametrize("names", [["report.html"], list(THEIRS)])
def test_in_a_folder(client, switched_off, tmp_path, names):
    check_that_they_survive(client, names, tmp_path)


def test_behind_a_server(server, switched_off, tmp_path):
    check_that_they_survive(mlflow.MlflowClient(server.url), list(THEIRS), tmp_path)
