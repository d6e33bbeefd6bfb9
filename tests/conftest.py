import contextlib
import functools
import gc
import os
import runpy
import shutil
import signal
import sqlite3
from pathlib import Path

import pytest
from hypothesis import settings

STARTUP = Path(__file__).with_name("startup")
runpy.run_path(str(STARTUP / "sitecustomize.py"))
os.environ["PYTHONPATH"] = str(STARTUP)
os.environ["OMP_NUM_THREADS"] = "1"  # The workers have a core each, and more threads would only wait for each other.
os.environ["MLFLOW_DISABLE_TELEMETRY"] = "true"
for variable in [name for name in os.environ if name.startswith(("MLFLOW_DOCTOR", "MLFLOW_TRACKING", "GITHUB_"))]:
    del os.environ[variable]

settings.register_profile("seeded", derandomize=True, deadline=None, max_examples=50, database=None)
settings.load_profile("seeded")

SLOW_FILES = (
    "test_browser.py",
    "test_differential.py",
    "test_docs.py",
    "test_examples.py",
    "test_experiments.py",
    "test_installed.py",
    "test_look_alikes.py",
    "test_pairs.py",
    "test_ranks.py",
)
"""These go first, so that neither worker is left alone with one at the end."""


def pytest_collection_modifyitems(items):
    items.sort(key=lambda item: item.path.name not in SLOW_FILES)


@pytest.fixture(scope="module", autouse=True)
def imports_hidden_from_the_collector():
    """Each watched run searches all objects for its model, and the libraries that the tests import make millions."""
    gc.collect()
    gc.freeze()


@pytest.fixture(scope="session")
def empty_database(tmp_path_factory):
    """A migrated MLflow database to copy, because creating one takes seconds."""
    from mlflow.store.db.utils import _initialize_tables, create_sqlalchemy_engine

    path = tmp_path_factory.mktemp("template") / "mlflow.db"
    engine = create_sqlalchemy_engine(f"sqlite:///{path}")
    _initialize_tables(engine)
    engine.dispose()
    return path


@pytest.fixture(scope="session")
def quick_stores():
    """Spares each store of this process the reading of all migrations, and each commit the wait for the disk."""
    import sqlalchemy
    from mlflow.store.db import utils

    @sqlalchemy.event.listens_for(sqlalchemy.engine.Engine, "connect")
    def never_wait_for_the_disk(connection, record):
        if isinstance(connection, sqlite3.Connection):
            with contextlib.suppress(sqlite3.DatabaseError):  # Some tests give a file that is no database.
                connection.execute("PRAGMA synchronous = OFF")

    utils._get_latest_schema_revision = functools.cache(utils._get_latest_schema_revision)


@pytest.fixture
def store(empty_database, quick_stores, tmp_path, monkeypatch):
    """The URI of a fresh SQLite store. It is the tracking URI, and its folder the working directory."""
    import mlflow

    shutil.copy(empty_database, tmp_path / "mlflow.db")
    uri = f"sqlite:///{tmp_path / 'mlflow.db'}"
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("MLFLOW_TRACKING_URI", uri)
    monkeypatch.setattr(mlflow.tracking._tracking_service.utils, "_tracking_uri", None)
    monkeypatch.setattr(mlflow.tracking.fluent, "_active_experiment_id", None)
    for variable in ("MLFLOW_EXPERIMENT_ID", "MLFLOW_EXPERIMENT_NAME"):
        monkeypatch.setenv(variable, "")  # so that what `set_experiment` leaves behind is undone
        monkeypatch.delenv(variable)
    yield uri
    while mlflow.active_run():
        mlflow.end_run()


@pytest.fixture
def switched_off(monkeypatch):
    """Runs are logged as if we were not installed."""
    monkeypatch.setenv("MLFLOW_DOCTOR", "off")


@pytest.fixture
def on_signal():
    """Installs a handler of SIGUSR1 until the test ends."""
    before = signal.getsignal(signal.SIGUSR1)
    yield lambda handler: signal.signal(signal.SIGUSR1, handler)
    signal.signal(signal.SIGUSR1, before)


@pytest.fixture
def client(store):
    import mlflow

    return mlflow.MlflowClient(store)


@pytest.fixture(scope="session")
def server(empty_database, tmp_path_factory):
    """A real `mlflow server` on loopback. Give each test an experiment of its own."""
    from tests.support import Server

    folder = tmp_path_factory.mktemp("server")
    shutil.copy(empty_database, folder / "mlflow.db")
    with Server(folder) as running:
        yield running
