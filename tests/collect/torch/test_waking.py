"""A script that never names us has its loop checked, whatever it imports first."""

import pytest

from tests.support import WITH_MLFLOW, flagged, run_script, stored_json

NEVER_ZEROES = """
torch.manual_seed(0)
model = torch.nn.Linear(8, 3)
optimizer = torch.optim.SGD(model.parameters(), 0.01)
for step in range(10):
    loss = torch.nn.functional.cross_entropy(model(torch.randn(4, 8)), torch.randint(3, (4,)))
    loss.backward()
    optimizer.step()
    mlflow.log_metric("loss", loss.item(), step=step)
mlflow.end_run()
"""


def report_of(opening, client, folder, warm, **environment):
    run_script(opening + NEVER_ZEROES, folder, warm=warm, **environment)
    (run,) = client.search_runs(["0"])
    return stored_json(client, run.info.run_id)


@pytest.mark.parametrize(
    "opening",
    [
        "import torch, mlflow; mlflow.start_run()",
        "import mlflow, torch; mlflow.start_run()",
        "import mlflow; mlflow.start_run(); import torch",
    ],
)
def test_the_probe_wakes_in_any_order(opening, client, tmp_path):
    warm = WITH_MLFLOW if opening.startswith("import mlflow") else None
    assert "missing-zero-grad" in flagged(report_of(opening, client, tmp_path, warm))


def test_with_the_probe_off_the_run_is_checked_without_its_loop(client, tmp_path):
    report = report_of(
        "import mlflow, torch; mlflow.start_run()", client, tmp_path, WITH_MLFLOW, MLFLOW_DOCTOR_PROBE="off"
    )
    assert "non-finite" in report["passed"]
    assert "missing-zero-grad" not in flagged(report) | set(report["passed"])
