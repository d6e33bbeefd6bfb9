"""Plugins as a user has them: installed by pip, and found through their entry points by another process."""

import json
import re
import shutil
import subprocess
import sys
from http.server import BaseHTTPRequestHandler, HTTPServer
from pathlib import Path
from threading import Thread
from types import SimpleNamespace

import mlflow
import pytest

from mlflow_doctor import hookspecs
from tests.plugins import thermometer
from tests.support import ROOT, WITH_MLFLOW, cli, eventually, flagged, python_path, run_python, run_script, stored_json

HERE = Path(__file__).parent
TRAINING = """
    import mlflow

    mlflow.set_experiment("plugins")
    print(mlflow.start_run(run_name="bold-owl").info.run_id)
    for step in range(12):
        mlflow.log_metrics({"loss": 0.0, "reward": 0.0, "frac_reward_zero_std": 1.0}, step)
    raise MemoryError("the script's own")
"""


def register(site, name, module):
    """What an installer leaves for a package with one entry point. Each run of pip takes seconds."""
    info = site / f"{name}-1.0.dist-info"
    info.mkdir(parents=True)
    (info / "METADATA").write_text(f"Metadata-Version: 2.1\nName: {name}\nVersion: 1.0\n")
    (info / "entry_points.txt").write_text(f"[mlflow_doctor]\n{name} = {module}\n")
    return site


@pytest.fixture(scope="module")
def site(tmp_path_factory):
    """A folder with both of our plugins, built from copies so that nothing is left in the tree, and two toys."""
    folder = tmp_path_factory.mktemp("plugins")
    sources = sorted(shutil.copytree(ROOT / "plugins", folder / "sources").glob("mlflow-doctor-*"))
    pip = [sys.executable, "-m", "pip", "install", "--quiet", "--no-index", "--no-deps", "--no-build-isolation"]
    subprocess.run([*pip, "--target", folder / "site", *sources], check=True)
    for toy in ("thermometer", "saboteur"):
        shutil.copy(HERE / f"{toy}.py", register(folder / "site", toy, toy))
    return folder / "site"


def command(folder, sites, *arguments, warm=None):
    return run_python(["-m", "mlflow_doctor", *arguments], folder, warm=warm, PYTHONPATH=python_path(*sites))


def scanned_runs(folder, site, *options):
    done = command(folder, [site], "scan", *options, "--format", "json", warm=WITH_MLFLOW)
    return json.loads(done.stdout)["runs"]


@pytest.fixture(scope="module")
def live(site, server, tmp_path_factory):
    """A GRPO-like run that never has a reward, and then crashes without ending its run."""
    folder, posts = tmp_path_factory.mktemp("live"), []

    class Webhook(BaseHTTPRequestHandler):
        def do_POST(self):
            posts.append(json.loads(self.rfile.read(int(self.headers["Content-Length"])))["message"])
            self.send_response(200)
            self.end_headers()

    (folder / "pyproject.toml").write_text('[tool.mlflow-doctor.plugins.thermometer]\nunit = "celsius"\n')
    with HTTPServer(("127.0.0.1", 0), Webhook) as webhook:
        Thread(target=webhook.serve_forever, daemon=True).start()
        settings = {"MLFLOW_DOCTOR_NOTIFY_URLS": f"json://127.0.0.1:{webhook.server_port}/hunter2"}
        done = run_script(
            TRAINING, folder, False, PYTHONPATH=python_path(site), MLFLOW_TRACKING_URI=server.url, **settings
        )
        run_id = done.stdout.split()[0]
        report = stored_json(mlflow.MlflowClient(server.url), run_id)
        yield SimpleNamespace(folder=folder, done=done, run_id=run_id, report=report, posts=posts)
        webhook.shutdown()


def test_a_live_run_gets_the_plugins_diagnoses(live):
    assert flagged(live.report) >= {"no-reward-variance", "too-hot", "crashed"}
    assert "All completions of a prompt get the same reward" in live.done.stderr


def test_the_crash_is_sent_with_a_link(live, server):
    eventually(lambda: any("CRITICAL crashed in bold-owl" in post for post in live.posts))
    assert all(f"{server.url}/#/experiments/" in post and live.run_id in post for post in live.posts)
    assert "hunter2" not in live.done.stderr + json.dumps(live.report)


def test_each_hook_of_a_run_is_called_in_order(live):
    calls = (live.folder / "hooks.txt").read_text().splitlines()
    assert [call for call in calls if not call.startswith("diagnosis")] == [
        "collector start",
        "start bold-owl celsius",
        "collector stop",
        "end critical",
    ]
    assert calls.count("diagnosis too-hot") == 1


def test_a_plugins_section_and_its_series_with_an_unknown_role_are_drawn(live, server):
    page = Path(mlflow.MlflowClient(server.url).download_artifacts(live.run_id, "doctor/report.html", live.folder))
    assert page.read_text().count("<figcaption>heat") == 1 and "<h2>The &lt;room&gt;</h2>" in page.read_text()
    assert live.report["sections"][-1]["facts"] == {"Degrees": "50"}


def test_a_plugin_adds_a_command(site, tmp_path):
    assert command(tmp_path, [site], "degrees").stdout == "50 degrees\n"


def test_a_plugins_format_is_found_in_a_folder(site, tmp_path):
    for name, text in {"a/deep/a.losses": "2 1 nan", "a/b.csv": "step,loss\n0,2\n1,1\n", "c/c.losses": "2 1"}.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text)
    output = json.loads(command(tmp_path, [site], "analyze", "a", "c", "--format", "json").stdout)
    assert ([run["source"] for run in output["runs"]], output["errors"]) == (["a/b.csv", "a/deep/a.losses", "c"], [])


def test_the_toy_plugin_covers_every_hook():
    hooks = {name for name in vars(hookspecs) if name.startswith("doctor_")}
    assert hooks == {name for name in vars(thermometer) if name.startswith("doctor_")}


def test_a_raising_plugin_costs_one_message_for_each_failure(live):
    assert live.done.returncode == 1 and "MemoryError: the script's own" in live.done.stderr
    assert live.done.stderr.count("Traceback") == 1
    for failure in (
        "the rule",
        "stop",
        "doctor_collectors",
        "doctor_diagnosis",
        "doctor_run_end",
        "doctor_report_sections",
    ):
        assert live.done.stderr.count(f"in {failure}") == 1
    reason = "the rule failed: ZeroDivisionError: in the rule"
    assert {"rule": "broken", "reason": reason, "limits_verdict": True, "is_momentary": False} in live.report["skipped"]


def test_scan_judges_old_runs_and_stored_evidence(live, site, server, tmp_path, switched_off, monkeypatch):
    client = mlflow.MlflowClient(server.url)
    old = client.create_run(client.get_run(live.run_id).info.experiment_id).info.run_id
    metrics = [mlflow.entities.Metric(name, 0, 1, step) for name in ("reward", "reward_std") for step in range(60)]
    client.log_batch(old, metrics)
    client.set_terminated(old)
    monkeypatch.delenv("MLFLOW_DOCTOR")
    monkeypatch.setenv("MLFLOW_DOCTOR_RULES", "too-hot.limit=60")
    options = ["--experiment", "plugins", "--tracking-uri", server.url, "--force", "--dry-run"]
    reports = {each["source"]: each for each in scanned_runs(tmp_path, site, *options)}
    assert flagged(reports[old]) == {"no-reward-variance"}
    assert "too-hot" in reports[live.run_id]["passed"]  # judged again, by the new limit, from what was stored
    assert not (tmp_path / "hooks.txt").exists()


def test_rules_shows_where_each_came_from(site, tmp_path):
    listing = json.loads(command(tmp_path, [site], "rules", "--format", "json").stdout)["rules"]
    origins = {row["rule"]: row["origin"] for row in listing}
    assert (origins["dpo-stuck"], origins["too-hot"]) == ("mlflow-doctor-llm 0.1.0", "thermometer 1.0")
    assert origins["non-finite"] == "built-in"


def test_two_rules_with_one_name_are_a_clear_error(site, tmp_path):
    other = register(tmp_path / "other", "twin", "twin")
    shutil.copy(HERE / "thermometer.py", other / "twin.py")
    done = command(tmp_path, [site, other], "rules")
    assert done.returncode == 2
    assert re.search(
        "Two rules are named '(too-hot|hot-output)': one from thermometer 1.0 and one from twin", done.stderr
    )


def test_a_plugin_reads_its_own_format_and_leaves_the_others(site, tmp_path):
    (tmp_path / "a.losses").write_text("2 1 0.5 nan nan nan nan nan")
    (tmp_path / "b.csv").write_text("step,loss\n0,2\n1,1\n2,0.5\n")
    (tmp_path / "c.losses").write_text("")
    missing = register(tmp_path / "other", "ghost", "no_such_module")
    done = command(tmp_path, [site, missing], "analyze", "a.losses", "b.csv", "c.losses", "--format", "json")
    output = json.loads(done.stdout)
    ours, built_in = output["runs"]
    assert (flagged(ours), ours["notes"]) == ({"non-finite"}, ["Read by thermometer."])
    assert built_in["metrics"]["loss"]["count"] == 3
    assert "c.losses holds no losses." in str(output["errors"])
    assert "the plugin ghost failed to load" in done.stderr


GROWING = """
    import mlflow, torch

    model = torch.nn.Linear(4, 1)
    optimizer = torch.optim.Adam(model.parameters(), 0.5)
    with mlflow.start_run() as run:
        for step in range(101):
            optimizer.zero_grad()
            (-model(torch.rand(8, 4)).mean()).backward()
            optimizer.step()
    print(run.info.run_id)
"""


def from_the_manual(folder, name, hook):
    """Install the manual's whole plugin that implements this hook, as one file."""
    blocks = (ROOT / "docs" / "plugins.md").read_text().split("```")
    site = register(folder / "site", name, name)
    (site / f"{name}.py").write_text(next(block for block in blocks if f"{hook}():" in block).removeprefix("python"))
    return site


@pytest.mark.trial
def test_the_manuals_loop_plugin_measures_stores_warns_and_draws(client, tmp_path):
    site = from_the_manual(tmp_path, "weight_growth", "doctor_loop_observers")
    done = run_script(GROWING, tmp_path, warm=WITH_MLFLOW, PYTHONPATH=python_path(site))
    run_id = done.stdout.split()[-1]
    assert "The weights keep growing" in done.stderr and "weights-grow" in flagged(stored_json(client, run_id))
    assert "Weight size" in Path(client.download_artifacts(run_id, "doctor/report.html", tmp_path)).read_text()
    (scanned,) = scanned_runs(tmp_path, site, "--run", run_id)
    assert "weights-grow" in flagged(scanned) and "weights-grow" not in scanned["passed"]


LEAKING = """
    import sys, mlflow

    with mlflow.start_run() as run:
        files = [open(__file__) for _ in range(200)]
        for step in range(3):
            mlflow.log_metric("loss", 2 / (1 + step), step)
    print(run.info.run_id, "torch" in sys.modules)
"""


def test_the_manuals_new_kind_of_evidence_is_stored_scanned_and_shown_with_no_torch(client, tmp_path, monkeypatch):
    site = from_the_manual(tmp_path, "open_files", "doctor_collectors")
    run_id, has_torch = run_script(LEAKING, tmp_path, warm=WITH_MLFLOW, PYTHONPATH=python_path(site)).stdout.split()
    stored = stored_json(client, run_id, "evidence.json")["evidence"]["OpenFileCounter"]
    assert has_torch == "False" and stored["open-files"][0]["count"] >= 200
    assert "many-open-files" in stored_json(client, run_id)["passed"]

    # The plugin is not installed in this process, which scans the run and then writes to it again.
    cli("scan", "--run", run_id, "--force")
    with mlflow.start_run(run_id):
        mlflow.log_metrics({"loss": 0.4}, step=3)
    assert stored_json(client, run_id, "evidence.json")["evidence"]["OpenFileCounter"] == stored

    monkeypatch.setenv("MLFLOW_DOCTOR_RULES", "many-open-files.limit=100")
    (scanned,) = scanned_runs(tmp_path, site, "--run", run_id)
    assert "many-open-files" in flagged(scanned)
    page = Path(client.download_artifacts(run_id, "doctor/report.html", tmp_path)).read_text()
    assert "<h2>Open files</h2>" in page and f"{stored['open-files'][0]['count']} files are open" in page
