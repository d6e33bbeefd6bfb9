"""How long a first pass with no step may be taken for one that measures the model."""

import pytest

from mlflow_doctor.core.evidence.loop import LoopCounts
from mlflow_doctor.core.evidence.updates import OptimizerSteps, PendingGradients
from mlflow_doctor.rules import MissingOptimizerStep
from mlflow_doctor.testing import diagnose, make_run


@pytest.mark.parametrize(
    ("batches", "logged", "epochs", "severity"),
    [(400, 4, 0, "info"), (512, 5, 0, "critical"), (64, 60, 0, "info"), (900, 0, 1, "info")],
    ids=["short", "long", "logged step after step", "long and whole, with no loss logged"],
)
def test_the_first_pass_over_a_loader(batches, logged, epochs, severity):
    optimizer = OptimizerSteps(0, "Adam", True, 0, 0, 0, "", 0.1, 0.1, 0.1, False, False, [])
    waiting = PendingGradients(
        0, batches, batches, epochs, 0.0, False, True, ["weight"], "train.py:9", optimizer_zeroes=True
    )
    evidence = [LoopCounts(steps=0, epochs=epochs), optimizer, waiting]
    run = make_run({"loss": [1.0] * logged} if logged else {}, evidence=evidence, finished=False)
    assert [found.severity for found in diagnose(MissingOptimizerStep, run)] == [severity]
