"""`mlflow-doctor check` on real scripts, in a folder with things worth keeping."""

import json
import os
import shutil
import sys
import textwrap
from types import SimpleNamespace

import psutil
import pytest

from tests.plugins import thermometer
from tests.plugins.test_installed import command, register
from tests.support import cli, eventually, flagged

PROJECT = """
    import atexit, os, shutil, signal, subprocess, sys
    from pathlib import Path

    import mlflow, safetensors.torch, torch

    def mark(name):
        Path(name).write_text("")

    atexit.register(mark, "ran-atexit")
    signal.signal(signal.SIGTERM, lambda *_: mark("ran-handler"))
    child = subprocess.Popen(["sleep", "600"], start_new_session=True)
    Path("child").write_text(str(child.pid))
    mlflow.set_tracking_uri("sqlite:///own.db")
    mlflow.set_experiment(experiment_id=mlflow.create_experiment("mine", Path("artifacts").absolute().as_uri()))
    mlflow.start_run()
    mlflow.log_param("max_steps", 100_000)
    mlflow.log_text("notes", "notes.txt")
    client = mlflow.MlflowClient("sqlite:///other.db", "sqlite:///registry.db")
    client.create_run("0")
    client.create_registered_model("model")

    model = torch.nn.Sequential(torch.nn.Linear(8, 32), torch.nn.ReLU(), torch.nn.Linear(32, 2))
    optimizer = torch.optim.Adam(model.parameters(), 1e-2)
    try:
        for step in range(100_000):
            x = torch.randn(16, 8)
            loss = torch.nn.functional.cross_entropy(model(x), (x[:, 0] > 0).long())
            optimizer.zero_grad()
            loss.backward()
            optimizer.step()
            mlflow.log_metric("loss", loss.item(), step)
            state = model.state_dict()
            torch.save(state, "out/latest")
            assert torch.load("out/latest").keys() == state.keys()
            safetensors.torch.save_file(state, "out/model.safetensors")
            with open("out/opened.pt", "wb") as file:
                torch.save(state, file)
            torch.save(state, "out/partial")
            os.replace("out/partial", "out/replaced.ckpt")
            Path("out/config.json").write_text("{}")
            Path("out/removed.pth").unlink()
            shutil.rmtree("out/checkpoint-1")
            torch.save(state, "out/new.pt")
            Path("steps.txt").write_text(str(step + 1))
    finally:
        mark("ran-finally")
"""
SLOW_MODEL = """
    import time, torch

    model = torch.nn.Linear(8, 2)
    model.register_forward_pre_hook(lambda *_: time.sleep(0.2))
    optimizer = torch.optim.Adam(model.parameters(), 1e-2)
    while True:
        x = torch.randn(16, 8)
        optimizer.zero_grad()
        torch.nn.functional.cross_entropy(model(x), (x[:, 0] > 0).long()).backward()
        optimizer.step()
"""
KEPT = ["latest", "model.safetensors", "opened.pt", "replaced.ckpt", "config.json", "removed.pth", "checkpoint-1/a.bin"]


def script(folder, source):
    (folder / "train.py").write_text(textwrap.dedent(source))
    return [sys.executable, folder / "train.py"]


@pytest.fixture(scope="module")
def project(tmp_path_factory):
    folder, site = tmp_path_factory.mktemp("project"), register(tmp_path_factory.mktemp("site"), *["thermometer"] * 2)
    shutil.copy(thermometer.__file__, site)
    (site / "sitecustomize.py").write_text("import os; os.environ.get('CHECKED_BY_MLFLOW_DOCTOR') and open('own', 'w')")
    (folder / "out" / "checkpoint-1").mkdir(parents=True)
    for name in KEPT:
        (folder / "out" / name).write_text("a week of training")
    (folder / "steps.txt").write_text("0")
    options = ["--steps", "5", "--json-out", "out.json", "--html", "out.html", "--fail-on", "warning"]
    done = command(folder, [site], "check", *options, "--", *script(folder, PROJECT))
    output = json.loads((folder / "out.json").read_text())
    assert output["errors"] == []
    return SimpleNamespace(folder=folder, done=done, report=output["runs"][0])


def test_a_plugins_experiment_is_judged_and_sets_the_exit_status(project):
    assert (flagged(project.report), project.done.returncode) == ({"hot-output"}, 1)
    rows = [line.split()[:3] for line in project.done.stdout.splitlines()]
    assert ["passed", "samples-mixed"] in rows and ["failed", "hot-output", "The"] in rows
    assert ["not", "applicable", "future-leak"] in rows
    assert "<h2>Checklist</h2>" in (project.folder / "out.html").read_text()


def test_the_cost_of_the_whole_run_is_estimated(project):
    facts = project.report["sections"][1]["facts"]
    assert facts["Steps taken"] == "5" and "for 100,000 steps" in facts["Whole run"] and "CPU" in facts["Peak memory"]


def test_existing_checkpoints_are_kept(project):
    assert {(project.folder / "out" / name).read_bytes() for name in KEPT} == {b"a week of training"}
    assert project.report["sections"][1]["facts"]["Left as they were"].endswith("and 4 more")


def test_no_store_is_written_and_no_closing_code_runs_but_all_else_is_real(project):
    assert set(os.listdir(project.folder)) == {"train.py", "child", "own", "out", "steps.txt", "out.json", "out.html"}
    assert (project.folder / "steps.txt").read_text() == "5" and (project.folder / "out" / "new.pt").exists()


def test_children_are_ended(project):
    pid = int((project.folder / "child").read_text())
    eventually(lambda: not psutil.pid_exists(pid) or psutil.Process(pid).status() == psutil.STATUS_ZOMBIE)


@pytest.mark.parametrize(
    ("source", "says"),
    [
        ("print('loading'); raise KeyError('lr')", ["exited with status 1 before any training", "KeyError: 'lr'"]),
        ("print('\\x1b[2Jdone')", ["No backward pass of torch was seen", "\\x1b[2Jdone"]),
        ("import time; print('downloading'); time.sleep(600)", ["The time ran out before any training", "downloading"]),
    ],
)
def test_a_check_that_saw_no_training_says_why(source, says, tmp_path):
    done = cli("check", "--timeout", "2", "--fail-on", "never", "--format", "json", "--", *script(tmp_path, source))
    assert done.exit_code == 2 and json.loads(done.stdout)["runs"] == []
    assert all(words in done.stderr for words in says)


def test_experiments_that_outlast_the_budget_are_not_applicable(tmp_path):
    done = cli("check", "--steps", "3", "--budget", "0.1", "--format", "json", "--", *script(tmp_path, SLOW_MODEL))
    (report,) = json.loads(done.stdout)["runs"]
    unfinished = {each["rule"] for each in report["skipped"] if "--budget gives more" in each["reason"]}
    assert {"samples-mixed", "input-ignored", "cannot-fit-one-batch", "checkpoint-incomplete"} <= unfinished
    assert (flagged(report), done.exit_code) == (set(), 0)


def test_a_command_that_cannot_start():
    done = cli("check", "--", "no-such-python", "train.py")
    assert done.exit_code == 2 and "Cannot start no-such-python" in done.stderr


@pytest.mark.skipif(not psutil.LINUX, reason="only Linux tells which libraries a process has loaded")
def test_a_script_that_escapes_the_safeguards_is_ended(tmp_path):
    python, path = script(tmp_path, "import time, torch; time.sleep(600)")
    done = cli("check", "--", python, "-I", path)
    assert done.exit_code == 2 and "without this check's PYTHONPATH" in done.stderr
