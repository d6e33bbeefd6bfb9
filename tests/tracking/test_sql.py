"""The fast path must give exactly what the public API gives."""

import os
import random
import shutil
import sqlite3
import subprocess
import tempfile
from pathlib import Path

import numpy as np
import pytest
from mlflow import MlflowClient
from mlflow.entities import Metric

from mlflow_doctor.tracking import reading, rest, sql
from tests.support import cli_json, free_port, require_program
from tests.tracking.helpers import BROKEN, stored_run

pytestmark = pytest.mark.usefixtures("switched_off")


@pytest.fixture
def postgres(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    programs = Path(require_program("initdb", *map(str, Path("/usr/lib/postgresql").glob("*/bin/initdb")))).parent
    owner = {"user": "nobody"} if os.geteuid() == 0 else {}  # PostgreSQL refuses to run as root
    with tempfile.TemporaryDirectory() as folder:
        if owner:
            shutil.chown(folder, **owner)
        port = free_port()

        def run(program, *arguments):
            command = [programs / program, "-D", f"{folder}/data", *arguments]
            subprocess.run(command, check=True, cwd=folder, stdout=subprocess.DEVNULL, **owner)

        run("initdb", "--no-sync", "--auth=trust", "--username=doctor", "--encoding=UTF8")
        run("pg_ctl", "-w", "-o", f"-F -h 127.0.0.1 -p {port} -k {folder}", "-l", f"{folder}/log", "start")
        try:
            yield f"postgresql+psycopg2://doctor@127.0.0.1:{port}/postgres"
        finally:
            run("pg_ctl", "-m", "immediate", "stop")


@pytest.mark.parametrize("kind", ["store", "postgres"])
def test_the_fast_path_equals_the_public_api(request, kind, monkeypatch):
    client, chance = MlflowClient(request.getfixturevalue(kind)), random.Random(0)
    run_id, other = stored_run(client, BROKEN), stored_run(client, [1.0, 2.0])
    odd = [np.nan, np.inf, -np.inf, 0.0, 1e-300, -1 / 3, 123456789.123456789]
    points = {(chance.randrange(50), chance.randrange(-3, 2**40), chance.choice(odd)) for _ in range(300)}
    for each in (run_id, other):
        client.log_batch(each, [Metric("a b/c", value, time + 1, step) for time, step, value in points])

    def read():
        found = [reading.read_series(client, run_id, "a b/c", since) for since in (None, 25)]
        return [(series.steps, series.values, series.times) for series in found], cli_json(
            "scan", "--all", "--dry-run", "--tracking-uri", client.tracking_uri
        )

    assert sql.can_read(client)
    fast = read()
    monkeypatch.setattr(sql, "can_read", lambda client: False)
    np.testing.assert_equal(fast, read())
    values = fast[0][0][1]
    assert (len(values), np.isposinf(values).any(), np.isneginf(values).any()) == (len(points), True, True)


def test_sqlite_finds_a_history_by_its_run_and_not_among_all_runs(client):
    engine = client._tracking_client.store.engine
    query = sql._query(engine).compile(engine)
    arguments = ("",) * len(query.positiontup)
    with engine.connect() as connection:
        assert "(run_uuid=?" in str(connection.exec_driver_sql(f"EXPLAIN QUERY PLAN {query}", arguments).fetchall())


def test_a_servers_quick_endpoint_equals_the_public_api_and_is_never_taken_when_cut_off(server, monkeypatch):
    client = MlflowClient(server.url)
    values = [*BROKEN, np.inf, -np.inf, 1 / 3]
    run_id = stored_run(client, values, client.create_experiment("quick"))
    assert len(rest.read_rows(client, run_id, "loss")) == len(values)
    quick = reading.read_series(client, run_id, "loss")
    monkeypatch.setattr(rest, "MOST_POINTS", 10)
    assert rest.read_rows(client, run_id, "loss") is None
    np.testing.assert_equal(vars(quick), vars(reading.read_series(client, run_id, "loss")))
    np.testing.assert_equal(quick.values, values)
    monkeypatch.setattr(rest, "_without_endpoint", set())
    monkeypatch.setattr(rest, "_ENDPOINT", "/no-such-endpoint")
    np.testing.assert_equal(vars(quick), vars(reading.read_series(client, run_id, "loss")))


def test_a_schema_that_we_do_not_know_is_read_through_the_public_api(client, tmp_path):
    run_id = stored_run(client, BROKEN)
    with sqlite3.connect(tmp_path / "mlflow.db") as database:
        database.execute("ALTER TABLE metrics ADD COLUMN withdrawn BOOLEAN")
    assert not sql.can_read(client)
    np.testing.assert_equal(reading.read_series(client, run_id, "loss").values, BROKEN)
