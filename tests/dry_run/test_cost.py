"""How many steps a script means to take."""

from types import SimpleNamespace

import pytest
import torch

from mlflow_doctor.dry_run.check.cost import planned_steps


@pytest.mark.parametrize(("length", "planned"), [(6000, 6000), (100, None), (10, None)])
def test_a_schedule_that_is_shorter_than_an_epoch_is_not_the_length_of_the_run(length, planned):
    optimizer = torch.optim.SGD(torch.nn.Linear(1, 1).parameters(), 0.1)
    scheduler = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, length)
    for _ in range(30):
        optimizer.step()
        scheduler.step()
    assert planned_steps(SimpleNamespace(schedulers={scheduler}, steps=30, steps_an_epoch=200)) == planned
