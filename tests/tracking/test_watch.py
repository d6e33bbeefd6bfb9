import json
import shutil
import signal
import subprocess
import sys
import time

import pytest
from mlflow import MlflowClient

from mlflow_doctor import Config
from mlflow_doctor.tracking import sql
from mlflow_doctor.tracking.scan import Scanner
from mlflow_doctor.tracking.watch import StoreWatcher
from tests.support import Server, cli, eventually
from tests.tracking.helpers import BROKEN, HEALTHY, log_curve, stored_run, tags_of

pytestmark = pytest.mark.usefixtures("switched_off")
NAN = [float("nan")] * 3


def running(client, values, **options):
    """A run whose last point is fresh, and the timestamp of its first."""
    run_id, start_ms = client.create_run("0", **options).info.run_id, int(time.time() * 1000) - 1000 * len(values)
    log_curve(client, run_id, values, start_ms=start_ms)
    return run_id, start_ms


def test_only_new_points_are_read_and_each_finding_is_announced_once(client, monkeypatch):
    run_id, start_ms = running(client, HEALTHY + [0.5] * 960)
    watcher = StoreWatcher(lambda: Scanner(client, Config()), lambda: client.search_runs(["0"], "status = 'RUNNING'"))
    rows, original = [], sql.read_rows
    monkeypatch.setattr(sql, "read_rows", lambda *args: rows.append(original(*args)) or rows[-1])

    def news():
        return [found.rule for update in watcher.poll() for found in update.news if found.severity != "info"]

    assert (news(), tags_of(client, run_id)["doctor.status"]) == ([], "healthy")
    log_curve(client, run_id, NAN, first=1000, start_ms=start_ms)
    assert (news(), news()) == (["non-finite"], [])
    assert [len(read) for read in rows] == [1000, 63, 60]
    assert (tags_of(client, run_id)["doctor.rules"], client.get_run(run_id).info.status) == ("non-finite", "RUNNING")
    client.set_terminated(run_id)
    (closing,) = watcher.poll()
    assert (closing.report.metrics["loss"].count, list(watcher.poll())) == (1003, [])


def test_a_run_that_was_deleted_for_good_is_told_once(client):
    run_id, _ = running(client, HEALTHY)
    watcher = StoreWatcher(lambda: Scanner(client, Config()), lambda: client.search_runs(["0"], "status = 'RUNNING'"))
    list(watcher.poll())
    client._tracking_client.store._hard_delete_run(run_id)
    assert [len(list(watcher.poll())) for _ in range(2)] == [1, 0]


def test_a_run_that_reports_for_itself_is_left_alone_until_it_falls_silent(client):
    own, _ = running(client, BROKEN, tags={"doctor.checked": "live"})
    dead = stored_run(client, HEALTHY, status="RUNNING", start_time=1, tags={"doctor.checked": "live"})
    printed = cli("watch", "--once").stdout
    assert ("stalled" in printed, "non-finite" in printed) == (True, False)
    assert ("doctor.status" in tags_of(client, own), tags_of(client, dead)["doctor.rules"]) == (False, "stalled")
    assert cli("watch", "--once").stdout == ""


@pytest.mark.trial
def test_a_server_restart_and_a_growing_file(empty_database, tmp_path):
    shutil.copy(empty_database, tmp_path / "mlflow.db")
    log, said = tmp_path / "log.csv", tmp_path / "said.txt"
    with Server(tmp_path) as server, said.open("w") as stderr:
        remote = MlflowClient(server.url)
        run_id, start_ms = running(remote, HEALTHY)
        command = ["watch", str(log), "--all", "--tracking-uri", server.url, "--interval", "0.2", "--format", "json"]
        watch = subprocess.Popen(
            [sys.executable, "-m", "mlflow_doctor", *command],
            stdout=subprocess.PIPE,
            stderr=stderr,
            preexec_fn=lambda: signal.signal(signal.SIGINT, signal.default_int_handler),
        )
        try:
            eventually(lambda: "Watching 1 run" in said.read_text())
            server.kill()
            log.write_text("step,loss\n1,2.0\n2,1.5\n")
            eventually(lambda: "Trying again" in said.read_text())
            with log.open("a") as file:
                file.write("3,nan\n")
            eventually(lambda: "non-finite at step 3" in said.read_text())
            server.start()
            log_curve(remote, run_id, NAN, first=40, start_ms=start_ms)
            eventually(lambda: tags_of(remote, run_id)["doctor.rules"] == "non-finite")
            watch.send_signal(signal.SIGINT)
            output = json.loads(watch.communicate(timeout=60)[0])
        finally:
            watch.kill()
    assert (watch.returncode, [report["status"] for report in output["runs"]]) == (1, ["critical"] * 2)
    assert (said.read_text().count("Trying again"), said.read_text().count("CRITICAL")) == (1, 2)
