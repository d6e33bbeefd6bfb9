import os

import pytest

from mlflow_doctor.collect.loop.sampler import Sampler


@pytest.fixture(autouse=True)
def samples_that_do_not_depend_on_the_clock(monkeypatch):
    """`make test-real-budget` leaves the clock to choose them, as it does for a user."""
    if not os.environ.get("REAL_SAMPLING_BUDGET"):
        monkeypatch.setattr(Sampler, "_can_afford", lambda _, step: step == 17 or step % 3 == 0)
