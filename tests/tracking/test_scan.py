import json
import sqlite3
import threading
import time
from dataclasses import dataclass

import mlflow
import pytest
from mlflow import MlflowClient

from mlflow_doctor import Detector, hookimpl
from mlflow_doctor.engine.registry import Registry, registry
from mlflow_doctor.tracking import connect, reading, stored, tags
from tests.support import cli, cli_json, flagged, free_port, stored_json
from tests.tracking.helpers import BROKEN, HEALTHY, log_curve, stored_run, tags_of


@pytest.fixture
def runs(client, switched_off):
    experiment = client.create_experiment("sweep")
    return {
        "healthy": stored_run(client, HEALTHY, experiment, run_name="good [/one]", params={"lr": 0.001}),
        "critical": stored_run(client, BROKEN, experiment, run_name="bad", tags={"mlflow.note.content": "mine"}),
        "unknown": stored_run(client, [], experiment, run_name="empty"),
    }


@pytest.fixture
def reads(monkeypatch):
    """The names of the histories that are read."""
    names, original = [], reading.read_series
    monkeypatch.setattr(reading, "read_series", lambda *args: names.append(args[2]) or original(*args))
    return names


def test_scan_writes_back_and_lists_the_worst_first(client, runs):
    result = cli("scan", "--experiment", "sweep")
    assert result.exit_code == 1
    titles = [line for line in result.stdout.splitlines() if line.endswith(", 1 run")]
    assert titles == ["CRITICAL non-finite, 1 run", "HEALTHY, 1 run", "UNKNOWN, 1 run"]
    assert "good [/one]" in result.stdout
    assert "9 s spent on 1 run already doomed" in result.stdout
    assert {status: tags_of(client, run_id)["doctor.status"] for status, run_id in runs.items()} == {s: s for s in runs}
    assert flagged(stored_json(client, runs["critical"])) == {"non-finite"}
    assert client.list_artifacts(runs["unknown"]) == []


def test_choosing_runs(client, runs):
    def chosen(*options):
        return sorted(report["status"] for report in cli_json("scan", "--dry-run", *options)["runs"])

    experiment_id = client.get_experiment_by_name("sweep").experiment_id
    assert chosen("--all") == chosen("-e", experiment_id, "-e", "sweep", "-e", "0") == sorted(runs)
    assert chosen("--run", runs["critical"]) == ["critical"]
    assert chosen("--filter", "params.lr = '0.001'") == ["healthy"]
    assert not any(tags.was_written(client.get_run(run_id)) for run_id in runs.values())
    assert cli("scan", "--all", "--dry-run", "--fail-on", "never").exit_code == 0


def test_clear_removes_all_that_we_wrote_and_nothing_else(client, runs):
    client.set_tag(runs["healthy"], "doctor.reference", "true")
    client.log_text(runs["healthy"], "theirs", "doctor/notes.txt")
    before = [tags_of(client, run_id) for run_id in runs.values()]
    cli("scan", "--all")
    assert "Cleared 3 runs" in cli("scan", "--all", "--clear").stderr
    assert [tags_of(client, run_id) for run_id in runs.values()] == before
    assert client.list_artifacts(runs["critical"]) == []
    assert [file.path for file in client.list_artifacts(runs["healthy"], "doctor")] == ["doctor/notes.txt"]


def test_only_wanted_series_are_read_and_a_rescan_reads_none(client, runs, reads):
    log_curve(client, runs["healthy"], HEALTHY, "throughput")
    log_curve(client, runs["healthy"], BROKEN, "gap")
    first = cli_json("scan", "--all")
    assert sorted(reads) == ["gap", "loss", "loss"]
    reads.clear()
    again = cli("scan", "--all", "--format", "json")
    verdicts = [
        [(r["source"], r["status"], r["diagnoses"]) for r in out["runs"]] for out in (first, json.loads(again.stdout))
    ]
    assert (reads, again.exit_code, verdicts[0]) == ([], 1, verdicts[1])
    for change in (["--force"], ["--set", "loss-spike.window=9"], []):
        reads.clear()
        cli("scan", "--all", *change)
        assert len(reads) == 3
    log_curve(client, runs["healthy"], [float("nan")] * 3, first=40)
    cli("scan", "--all")
    assert tags_of(client, runs["healthy"])["doctor.status"] == "critical"


def test_scan_keeps_what_only_the_live_process_saw_and_its_settings(client, monkeypatch):
    @dataclass
    class OnlyThere(Detector):
        rule = "only-there"

        def detect(self, run):
            yield self.diagnose("warning", "Seen by a plugin")

    class Plugin:
        @hookimpl
        def doctor_detectors(self):
            return [OnlyThere]

    with monkeypatch.context() as there:
        with_plugin = Registry()
        with_plugin.add(Plugin(), "a plugin")
        there.setattr(registry(), "rules", with_plugin.rules)
        there.setenv("MLFLOW_DOCTOR_IGNORE", "non-finite")
        with pytest.raises(MemoryError), mlflow.start_run() as run:
            log_curve(client, run.info.run_id, BROKEN)
            raise MemoryError

    def scanned(*options):
        cli("scan", "--run", run.info.run_id, *options)
        return stored_json(client, run.info.run_id)

    assert flagged(scanned()) == {"crashed", "only-there"}
    assert "low-disk" in scanned()["passed"]
    assert flagged(scanned("--ignore", "crashed")) == {"non-finite", "only-there"}
    assert flagged(scanned("--select", "plateau")) == set()
    assert flagged(scanned()) == {"crashed", "only-there"}


def test_one_bad_run_does_not_stop_the_rest_and_is_not_overwritten(client, runs):
    cli("scan", "--all")
    client.log_text(runs["critical"], '{"schema_version": 99}', "doctor/report.json")
    result = cli("scan", "--all", "--force", "--run", "f" * 32, "--format", "json")
    output = json.loads(result.stdout)
    assert (result.exit_code, len(output["runs"])) == (2, 2)
    assert [error["source"] for error in output["errors"]] == ["f" * 32, runs["critical"]]
    assert stored_json(client, runs["critical"]) == {"schema_version": 99}


def test_an_interrupted_scan_is_finished_by_the_next(client, runs, monkeypatch):
    with monkeypatch.context() as interrupted:
        interrupted.setattr(stored, "files_of", lambda *_: (_ for _ in ()).throw(KeyboardInterrupt))
        assert cli("scan", "--all").exit_code == 130
    cli("scan", "--all")
    assert stored_json(client, runs["healthy"])["status"] == "healthy"


def test_two_scans_at_once(client, runs):
    from mlflow_doctor import Config
    from mlflow_doctor.tracking.scan import Scanner

    results = []

    def scan():
        scanner = Scanner(client, Config(), force=True)
        results.extend(scanner.scan(client.get_run(run_id)) for _ in range(3) for run_id in runs.values())

    threads = [threading.Thread(target=scan) for _ in range(2)]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join()
    assert [result.error for result in results] == [None] * 18
    assert tags_of(client, runs["critical"])["mlflow.note.content"].count("mlflow-doctor:begin") == 1


def test_paging_misses_no_run_while_our_tags_change_what_the_filter_finds(client, switched_off, monkeypatch):
    monkeypatch.setattr(connect, "_PAGE", 3)
    for number in range(11):
        stored_run(client, BROKEN, start_time=1000 + number // 5, tags={"doctor.status": "unknown"})
    output = cli_json("scan", "--filter", "tags.doctor.status = 'unknown'", "--jobs", 2)
    assert len({report["source"] for report in output["runs"]}) == len(output["runs"]) == 11


def test_a_stalled_run_is_flagged_and_stays_running(client, switched_off):
    silent = stored_run(client, HEALTHY, status="RUNNING", start_time=1, tags={"doctor.checked": "live"})
    alive = client.create_run("0", tags={"doctor.checked": "live"}).info.run_id
    log_curve(client, alive, BROKEN, start_ms=int(time.time() * 1000) - 40_000)
    cli("scan", "--all")
    assert (tags_of(client, silent)["doctor.rules"], client.get_run(silent).info.status) == ("stalled", "RUNNING")
    assert "doctor.status" not in tags_of(client, alive)  # its own process speaks for it


def test_a_silent_run_is_not_healthy_and_fails_nothing(client, switched_off):
    run_id = client.create_run("0", start_time=1).info.run_id
    start_ms = int(time.time() * 1000) - 340_000
    log_curve(client, run_id, HEALTHY, start_ms=start_ms)
    for result in (cli("scan", "--all"), cli("scan", "--run", run_id), cli("watch", "--once")):
        assert "has logged nothing for 5" in result.stdout + result.stderr
        assert result.exit_code == 0
    assert (tags_of(client, run_id)["doctor.status"], tags_of(client, run_id)["doctor.rules"]) == ("unknown", "")
    for name, value in {"doctor.checked": "live", "doctor.status": "healthy"}.items():  # It was resumed, and killed.
        client.set_tag(run_id, name, value)
    cli("scan", "--all")
    assert tags_of(client, run_id)["doctor.status"] == "unknown"
    log_curve(client, run_id, HEALTHY[-1:], first=340, start_ms=start_ms)
    assert (cli("watch", "--once").stderr, tags_of(client, run_id)["doctor.status"]) == ("", "healthy")


def test_a_rescan_notices_a_tag_that_accepts(client, runs, reads):
    cli("scan", "--all")
    for reason in ("a bad row", "two bad rows"):
        reads.clear()
        client.set_tag(runs["critical"], "doctor.accept.non-finite", reason)
        cli("scan", "--all")
        assert reads == ["loss"]


def test_what_is_accepted_after_a_scan_is_listed_and_fails_nothing(client, runs, tmp_path):
    assert cli("scan", "--all").exit_code == 1
    (tmp_path / "pyproject.toml").write_text('[tool.mlflow-doctor.accept]\nnon-finite = "critical: a bad row"')
    result = cli("scan", "--experiment", client.get_run(runs["critical"]).info.experiment_id)
    assert result.exit_code == 0
    assert "ACCEPTED non-finite, 1 run" in result.stdout and "non-finite: a bad row" in result.stdout
    assert tags_of(client, runs["critical"])["mlflow.note.content"] == "mine"
    (tmp_path / "pyproject.toml").unlink()
    assert cli("scan", "--all").exit_code == 1
    assert (
        cli("scan", "--run", "bad", "--run", runs["critical"][:8], "--format", "markdown").stdout.count("**bad**") == 1
    )


def test_since_finds_what_began_ended_or_still_ran_in_any_experiment(client, switched_off):
    def hours_ago(hours):
        return int((time.time() - 3600 * hours) * 1000)

    experiment = client.create_experiment("vision")

    def make(name, began, ended=None, where="0"):
        run = client.create_run(where, hours_ago(began), {"mlflow.user": "team-vision"}, name).info.run_id
        if ended is not None:
            client.set_terminated(run, "FAILED", hours_ago(ended))
        return run

    make("old", 50, 49)
    make("forgotten", 500)
    make("new", 2, 1, experiment)
    make("long", 70, 3)
    log_curve(client, make("going", 90), [2.0], start_ms=hours_ago(1))
    output = cli_json("scan", "--since", "1d", "--dry-run")
    assert sorted(report["name"] for report in output["runs"]) == ["going", "long", "new"]
    (failed,) = output["overview"]["concerns"]
    whose = [(run["name"], run["owner"], run["experiment"]) for run in failed["runs"]]
    assert whose == [("new", "team-vision", "vision"), ("long", "team-vision", "Default")]
    assert [report["name"] for report in cli_json("scan", "--since", "1d", "-e", "vision")["runs"]] == ["new"]
    assert cli("scan", "--since", "10m", "-e", "vision").stdout.startswith("No runs match since ")


def test_a_run_that_is_still_going_says_so(client, switched_off):
    log_curve(client, client.create_run("0").info.run_id, HEALTHY, start_ms=int(time.time() * 1000) - 40_000)
    assert "No problem found so far" in cli("scan", "--all").stdout


def test_over_rest(server, switched_off):
    remote = MlflowClient(server.url)
    run_id = stored_run(remote, [*HEALTHY, *[float("inf")] * 3], remote.create_experiment("scan"))
    assert cli("scan", "-e", "scan", "--tracking-uri", server.url).exit_code == 1
    assert stored_json(remote, run_id)["metrics"]["loss"]["last"] == "inf"
    cli("scan", "-e", "scan", "--tracking-uri", server.url, "--clear")
    assert (stored_json(remote, run_id), tags.was_written(remote.get_run(run_id))) == (None, False)


@pytest.mark.trial
def test_on_a_dask_cluster(client, runs):
    distributed = pytest.importorskip("distributed")
    with distributed.LocalCluster(
        n_workers=1, threads_per_worker=2, host="127.0.0.1", dashboard_address=None
    ) as cluster:
        output = cli_json("scan", "--all", "--dask", cluster.scheduler_address)
    assert (output["errors"], tags_of(client, runs["critical"])["doctor.rules"]) == ([], "non-finite")
    assert output["runs"] == cli_json("scan", "--all", "--dry-run", "--force")["runs"]


@pytest.mark.parametrize(
    ("options", "message"),
    [
        (["-e", "swep"], "There is no experiment 'swep'. Did you mean 'sweep'?"),
        (["--all", "--filter", "lr is high"], "The filter is not valid"),
        (["--since", "1"], "--since takes a duration such as"),
        (["--all", "--ignore", "platau"], "Did you mean 'plateau'?"),
        (["--all", "--tracking-uri", f"http://me:hunter2@127.0.0.1:{free_port()}"], "Connection refused"),
        (["--all", "--tracking-uri", f"postgresql+psycopg2://me:hunter2@127.0.0.1:{free_port()}/x"], "Cannot open"),
        (["--all", "--tracking-uri", "mlflow.db"], "use --tracking-uri sqlite:///mlflow.db"),
        (["--all", "--json-out", "no/such/folder.json"], "Cannot write"),
    ],
)
def test_a_mistake_gets_one_line_and_exit_2(client, options, message):
    client.create_experiment("sweep")
    result = cli("scan", *options)
    (line,) = result.stderr.splitlines()
    assert (result.exit_code, result.stdout, message in line, "hunter2" in line) == (2, "", True, False), line


def test_no_store_is_created(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(mlflow.tracking._tracking_service.utils, "_tracking_uri", None)
    result = cli("scan", "--all")
    assert (result.exit_code, list(tmp_path.iterdir())) == (2, [])
    assert "There is no tracking store" in result.stderr


def test_someone_elses_database_is_left_alone(tmp_path):
    with sqlite3.connect(tmp_path / "shop.db") as database:
        database.execute("CREATE TABLE orders (id)")
    before = (tmp_path / "shop.db").read_bytes()
    result = cli("scan", "--all", "--tracking-uri", f"sqlite:///{tmp_path / 'shop.db'}")
    assert (result.exit_code, (tmp_path / "shop.db").read_bytes()) == (2, before)
    assert "holds no MLflow" in result.stderr
