import pytest

from mlflow_doctor import Doctor
from tests.collect.fits.conftest import verdict  # noqa: F401
from tests.collect.loop.conftest import clock  # noqa: F401
from tests.observers.conftest import samples_that_do_not_depend_on_the_clock  # noqa: F401


@pytest.fixture(autouse=True)
def own_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.fixture(autouse=True)
def no_checks_during_training(monkeypatch):
    """Only the closing report is read, and the checks before it would cost more than the training."""
    monkeypatch.setattr(Doctor, "check", lambda _: [])
