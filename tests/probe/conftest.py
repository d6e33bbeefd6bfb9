import pytest

from mlflow_doctor.collect.loop.sampler import Sampler


@pytest.fixture(autouse=True)
def samples_that_do_not_depend_on_the_clock(monkeypatch):
    monkeypatch.setattr(Sampler, "_can_afford", lambda _, step: step == 17 or step % 3 == 0)
