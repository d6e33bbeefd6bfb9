"""`mlflow-doctor check` on real scripts, in a folder with things worth keeping."""

import json
import os
import shutil
import sys
import textwrap
from types import SimpleNamespace

import psutil
import pytest
from mlflow.store.tracking.sqlalchemy_store import SqlAlchemyStore

from tests.dry_run.isolation import machines
from tests.plugins import thermometer
from tests.plugins.test_installed import command, register
from tests.support import cli, eventually, flagged

PROJECT = """
    import atexit, os, shutil, signal, subprocess, sys
    from pathlib import Path

    import mlflow, numpy, safetensors.torch, torch

    def mark(name):
        Path("seen", name).write_text("")

    def main():
        atexit.register(mark, "ran-atexit")
        signal.signal(signal.SIGTERM, lambda *_: mark("ran-handler"))
        child = subprocess.Popen(["sleep", "600"], start_new_session=True)
        Path("seen/child").write_text(str(child.pid))
        subprocess.run([sys.executable, "-I", "-c", "open('unwatched', 'w')"], check=True)

        mlflow.set_tracking_uri("sqlite:///own.db")
        mlflow.set_experiment(experiment_id="0")
        mlflow.start_run(run_id=mlflow.search_runs(output_format="list")[0].info.run_id)
        mlflow.log_param("max_steps", 100_000)
        mlflow.log_text("notes", "notes.txt")

        features = numpy.memmap("../volume/features.bin", "float32")
        features[:1024] = numpy.random.default_rng(0).normal(size=1024)
        Path("seen/copied").write_text(str(os.stat("../volume/features.bin").st_blocks))
        x = torch.tensor(features[:1024]).reshape(-1, 8)
        data = torch.utils.data.TensorDataset(x, (x[:, 0] > 0).long())
        loader = torch.utils.data.DataLoader(data, 16, True, num_workers=1, multiprocessing_context="forkserver")

        shutil.rmtree("logs")
        os.makedirs("logs")
        model = torch.nn.Sequential(torch.nn.Linear(8, 32), torch.nn.ReLU(), torch.nn.Linear(32, 2))
        model.empty = torch.nn.Parameter(torch.empty(0))
        torch.save(model.state_dict(), "out/last.pt")
        model.load_state_dict(torch.load("out/last.pt"))
        optimizer = torch.optim.Adam(model.parameters(), 1e-2)
        for step, (x, y) in enumerate(loader):
            loss = torch.nn.functional.cross_entropy(model(x), y)
            optimizer.zero_grad()
            loss.backward()
            optimizer.step()
            mlflow.log_metric("loss", loss.item(), step)
            torch.save(step, "../volume/step.pt")
            assert torch.load("../volume/step.pt") == step
            safetensors.torch.save_file(model.state_dict(), "out/model.safetensors")
            os.unlink("out/best.pt")
            os.link("out/last.pt", "out/best.pt")
            subprocess.run(["cp", "out/last.pt", "out/copied.pt"], check=True)
            Path("seen/steps").write_text(str(step + 1))

    if __name__ == "__main__":
        try:
            main()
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
CLASSIFIER = """
    import torch

    model = torch.nn.Sequential(torch.nn.Linear(8, 16), torch.nn.Tanh(), torch.nn.Linear(16, 2))
    optimizer = torch.optim.Adam(model.parameters(), 1e-2)
    torch.manual_seed(0)
    for step in range(1000):
        x = torch.randn(16, 8)
        optimizer.zero_grad()
        torch.nn.functional.cross_entropy(model(x), (x[:, 0] > 0).long()).backward()
        optimizer.step()  # The update.
"""
TWO_SLOW_MISTAKES = """
    import itertools, time, torch

    x = torch.randn(2048, 8)
    loader = torch.utils.data.DataLoader(torch.utils.data.TensorDataset(x, (x[:, 0] > 0).long()), 16, shuffle=True)
    model = torch.nn.Linear(8, 2)
    optimizer = torch.optim.Adam(model.parameters(), 1e-2)
    schedule = torch.optim.lr_scheduler.StepLR(optimizer, 10)
    model.register_forward_pre_hook(lambda *_: time.sleep(0.025))  # At this pace only the opening steps are sampled.
    total = 0
    for rows, labels in itertools.chain(loader, loader):
        optimizer.zero_grad()
        loss = torch.nn.functional.cross_entropy(model(rows), labels)
        loss.backward()
        optimizer.step()
        schedule.step()
        total += loss
"""
OLD = ["out/last.pt", "out/best.pt", "out/copied.pt", "out/model.safetensors", "logs/events", "../volume/step.pt"]


def script(folder, source):
    (folder / "train.py").write_text(textwrap.dedent(source))
    return [sys.executable, folder / "train.py"]


def files_in(root):
    files = [path for path in root.rglob("*") if "seen" not in path.parts]
    return {path: (path.stat().st_ino, path.stat().st_ctime_ns) for path in files if not path.is_dir()}


@pytest.fixture(scope="module", params=["overlay", "ptrace"])
def project(request, tmp_path_factory, empty_database):
    if request.param == "overlay":
        machines.require(machines.as_it_is, "overlay")
    site = register(tmp_path_factory.mktemp("site"), "thermometer", "thermometer")
    shutil.copy(thermometer.__file__, site)
    own = "import os; os.environ.get('CHECKED_BY_MLFLOW_DOCTOR') and open('seen/sitecustomize', 'w')"
    (site / "sitecustomize.py").write_text(own)

    root = tmp_path_factory.mktemp("machine")
    folder = root / "project"
    for name in OLD:
        (folder / name).resolve().parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_text("a week of training")
    with open(root / "volume/features.bin", "wb") as file:
        file.truncate(1 << 30)
    shutil.copy(empty_database, folder / "own.db")
    SqlAlchemyStore(f"sqlite:///{folder}/own.db", str(folder / "mlruns")).create_run("0", "me", 0, [], "earlier")
    training = script(folder, PROJECT)
    before = files_in(root)

    options = ["--steps", "5", "--json-out", "seen/out.json", "--html", "seen/out.html", "--fail-on", "warning"]
    options.append("--verbose")
    (folder / "seen").mkdir()
    done = command(
        folder, [site], "check", *options, "--isolation", request.param, "--allow-write=seen", "--", *training
    )
    output = json.loads((folder / "seen/out.json").read_text())
    assert output["errors"] == [], done.stderr
    return SimpleNamespace(root=root, seen=folder / "seen", before=before, done=done, report=output["runs"][0])


def test_a_plugins_experiment_is_judged_and_sets_the_exit_status(project):
    assert (flagged(project.report), project.done.returncode) == ({"hot-output"}, 1)
    rows = [line.split()[:3] for line in project.done.stdout.splitlines()]
    assert ["passed", "samples-mixed"] in rows and ["failed", "hot-output", "The"] in rows
    assert ["not", "applicable", "future-leak"] in rows
    assert "Checklist" in (project.seen / "out.html").read_text()


def test_the_cost_of_the_whole_run_is_estimated(project):
    facts = project.report["sections"][1]["facts"]
    assert facts["Steps taken"] == "5" and "for 100,000 steps" in facts["Whole run"] and "CPU" in facts["Peak memory"]


def test_every_file_and_store_is_as_it_was(project):
    assert files_in(project.root) == project.before


def test_a_mapped_dataset_is_not_copied(project):
    assert (project.seen / "copied").read_text() == "0"


def test_no_closing_code_runs_but_the_users_sitecustomize_does(project):
    assert set(os.listdir(project.seen)) == {"child", "copied", "sitecustomize", "steps", "out.json", "out.html"}
    assert (project.seen / "steps").read_text() == "5"


def test_children_are_ended(project):
    pid = int((project.seen / "child").read_text())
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


def test_experiments_that_outlast_the_budget_leave_the_script_unchecked(tmp_path):
    done = cli("check", "--steps", "3", "--budget", "0.1", "--format", "json", "--", *script(tmp_path, SLOW_MODEL))
    (report,) = json.loads(done.stdout)["runs"]
    unfinished = {each["rule"] for each in report["skipped"] if "--budget gives more" in each["reason"]}
    assert {"samples-mixed", "input-ignored", "cannot-fit-one-batch", "checkpoint-incomplete"} <= unfinished
    assert (report["status"], report["health_score"], done.exit_code) == ("unknown", None, 1)


def test_the_first_steps_show_kept_graphs_and_a_schedule_that_is_used_up(tmp_path):
    done = cli("check", "--budget", "0.1", "--format", "json", "--", *script(tmp_path, TWO_SLOW_MISTAKES))
    assert flagged(json.loads(done.stdout)["runs"][0]) == {"graph-retained", "lr-anomaly"}


def test_a_quick_script_is_followed_past_its_first_evaluation(tmp_path):
    source = """
        import torch

        x = torch.randn(1200, 8)
        loader = torch.utils.data.DataLoader(torch.utils.data.TensorDataset(x, (x[:, 0] > 0).long()), 16, shuffle=True)
        model = torch.nn.Sequential(torch.nn.Linear(8, 16), torch.nn.Dropout(0.1), torch.nn.Linear(16, 2))
        optimizer = torch.optim.Adam(model.parameters(), 1e-2)
        while True:
            for rows, labels in loader:
                optimizer.zero_grad()
                torch.nn.functional.cross_entropy(model(rows), labels).backward()
                optimizer.step()
            with torch.no_grad():
                model.eval()(x)
    """
    done = cli("check", "--format", "json", "--", *script(tmp_path, source))
    assert flagged(json.loads(done.stdout)["runs"][0]) == {"training-in-eval-mode"}


def test_a_healthy_script_gets_a_few_lines(tmp_path):
    done = cli("check", "--", *script(tmp_path, CLASSIFIER))
    assert (done.exit_code, done.stdout.split()[0]) == (0, "HEALTHY")
    assert len(done.output.splitlines()) <= 6


def test_a_finding_leads_with_its_line_which_is_shown_and_not_stored(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "train.py").write_text("\n" * 10 + "another_file()")
    (tmp_path / "job").mkdir()
    script(tmp_path / "job", CLASSIFIER.replace("optimizer.zero_grad()", "pass"))
    files = ["out.json", "out.html"]
    in_a_subfolder = ["sh", "-c", f"cd job && {sys.executable} train.py"]

    done = cli("check", "--json-out", files[0], "--html", files[1], "--", *in_a_subfolder)

    lines = done.output.splitlines()
    assert lines[0].startswith("job/train.py:11: CRITICAL missing-zero-grad")
    assert lines[1] == "  11 | optimizer.step()  # The update."
    assert len(lines) <= 18
    assert not any("The update" in (tmp_path / name).read_text() for name in files)


def test_a_command_that_cannot_start():
    done = cli("check", "--", "no-such-python", "train.py")
    assert done.exit_code == 2 and "Cannot start no-such-python" in done.stderr


@pytest.mark.skipif(not psutil.LINUX, reason="only Linux tells which libraries a process has loaded")
def test_a_script_that_cannot_be_watched_is_ended(tmp_path):
    python, path = script(tmp_path, "import time, torch; time.sleep(600)")
    done = cli("check", "--", python, "-I", path)
    assert done.exit_code == 2 and "cannot be watched, so it was ended" in done.stderr


def test_the_output_of_a_crashed_script_goes_to_the_terminal_alone(tmp_path):
    source = "print('Sample 7: Jane Roe, born 1961'); raise KeyError('lr')"
    files = [tmp_path / "out.json", tmp_path / "out.html"]
    done = cli("check", "--json-out", files[0], "--html", files[1], "--", *script(tmp_path, source))
    assert "Jane Roe" in done.stderr
    assert all("KeyError" in path.read_text() and "Jane Roe" not in path.read_text() for path in files)


@pytest.mark.parametrize(("condition", "is_ours"), [("plan['watcher']", True), ("True", False)])
def test_a_crash_that_needs_our_watcher_is_called_our_fault(condition, is_ours, tmp_path):
    source = f"""
        import json, os
        plan = json.load(open(os.environ["CHECKED_BY_MLFLOW_DOCTOR"] + "/plan.json"))
        if {condition}:
            os.abort()
    """
    done = cli("check", "--", *script(tmp_path, source))
    assert "was ended by signal 6" in done.stderr and ("the fault is ours" in done.stderr) == is_ours


def test_a_child_on_an_older_python_runs_unwatched(tmp_path):
    child = "import os, sys; sys.version_info = (3, 9); exec(open(sys.argv[1]).read()); print(dict(os.environ))"
    source = f"""
        import os, subprocess, sys
        ours = os.environ["PYTHONPATH"].split(os.pathsep)[0] + "/sitecustomize.py"
        line = [sys.executable, "-I", "-c", "__file__ = ''; " + {child!r}, ours]
        print(subprocess.run(line, check=True, stdout=subprocess.PIPE, text=True).stdout.count("/unwatched"))
    """
    done = cli("check", "--", *script(tmp_path, source))
    assert "exited with status 0" in done.stderr and done.stderr.endswith("  2\n")
