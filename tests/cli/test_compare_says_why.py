"""What a run records of its code, and how `compare` leads from that to a `diff` command."""

import importlib
import json
import shlex
import subprocess
import sys
import threading
import types

import mlflow
import numpy as np
import pytest

from mlflow_doctor import Report
from mlflow_doctor.collect.source import command
from mlflow_doctor.collect.source.collector import SourceCollector
from mlflow_doctor.collect.source.files import hash_module, imported_files
from mlflow_doctor.core.evidence import file as evidence_file
from mlflow_doctor.core.evidence.loop import LoopCounts
from mlflow_doctor.core.evidence.source import Source, SourceFile
from mlflow_doctor.core.evidence.store import EvidenceStore
from mlflow_doctor.render.html import comparison_page
from tests.cli.test_compare import GOOD, POOR, compared, timed
from tests.collect.machine.machines import machine
from tests.curves import changed
from tests.support import cli
from tests.tracking.helpers import log_curve

OLD, NEW = "a1" * 20, "b2" * 20


def run(loss, arguments="", commit=OLD, net="1", uncommitted=(), params=None, torch="2.4"):
    words = command.arguments_of(shlex.split(arguments))
    source = Source([SourceFile("net.py", net, "net.py" in uncommitted)], ["python", "train.py"], words)
    return {
        "loss": loss,
        "params": params or {},
        "tags": {"mlflow.source.git.commit": commit},
        "evidence": [source, LoopCounts(steps=300), machine(packages={"torch": torch})],
    }


@pytest.fixture
def project(tmp_path, monkeypatch):
    """A repository with one committed module, in a process that was started as `python train.py -c run.yaml`."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.setattr("mlflow_doctor.collect.source.collector._MOST_FILES", None)  # The tests' modules count too.
    for name in ("train.py", "floor_of_loss.py", "run.yaml"):
        (tmp_path / name).write_text(f"FLOOR = '{name} as committed'\n")
    for words in ("init -q", "add train.py floor_of_loss.py run.yaml"):
        subprocess.run(["git", *words.split()], check=True)
    main = types.ModuleType("__main__")
    main.__file__ = str(tmp_path / "train.py")
    monkeypatch.setitem(sys.modules, "__main__", main)
    monkeypatch.setattr(sys, "argv", ["train.py", "-c", "run.yaml"])
    yield tmp_path
    sys.modules.pop("floor_of_loss", None)


def collected(during=lambda: None):
    collector = SourceCollector()
    collector.start()
    collector._is_read.wait()
    during()
    collector.stop()
    collector._is_read.wait()
    return collector.collect(wait=True)[0]


def test_an_uncommitted_edit_is_named_and_the_answer_ends_with_the_command(client, project, monkeypatch):
    monkeypatch.setattr("mlflow_doctor.collect.source.collector._CLOSING_WAIT", 60)

    def train(name, values):
        hash_module.cache_clear()  # Each run stands for a new process.
        with mlflow.start_run(run_name=name, tags={"mlflow.source.git.commit": OLD}) as started:
            importlib.import_module("floor_of_loss")
            log_curve(client, started.info.run_id, values.tolist())
        return started

    train("monday", GOOD)
    (project / "floor_of_loss.py").write_text("FLOOR = 'my own idea'\n")
    tuesday = train("tuesday", POOR)
    shown = cli("compare", "tuesday", "monday", "--html", "why.html").stdout
    wanted = f"mlflow-doctor diff --against {OLD[:12]} -- python train.py -c run.yaml"
    assert "floor_of_loss.py" in shown and shown.count("uncommitted") == 1
    assert shown.splitlines()[-1].strip() == wanted and wanted in (project / "why.html").read_text()
    assert "my own idea" not in mlflow.artifacts.load_text(f"{tuesday.info.artifact_uri}/doctor/evidence.json")


def test_settings_files_and_late_imports_are_hashed_and_libraries_are_not(project):
    before = {file.name: file for file in collected(lambda: importlib.import_module("floor_of_loss")).files}
    assert {"train.py", "floor_of_loss.py", "run.yaml"} <= before.keys()
    assert not [name for name in before if name.startswith(("mlflow/", "mlflow_doctor/", "numpy", "json"))]
    for name in ("run.yaml", "floor_of_loss.py"):
        (project / name).write_text("lr = 1\n")
    after = {file.name: file for file in collected().files}  # The process still runs the module that it imported.
    assert [name for name in before if before[name] != after[name]] == ["run.yaml"]
    assert after["run.yaml"].is_uncommitted and not after["train.py"].is_uncommitted


def test_a_module_is_hashed_though_the_run_ends_during_the_first_reading(project, monkeypatch):
    has_listed, has_ended = threading.Event(), threading.Event()

    def slow_listing():
        files = list(imported_files())
        has_listed.set()
        has_ended.wait()
        return files

    monkeypatch.setattr("mlflow_doctor.collect.source.collector.imported_files", slow_listing)
    monkeypatch.setattr("mlflow_doctor.collect.source.collector._CLOSING_WAIT", 60)
    collector = SourceCollector()
    collector.start()
    has_listed.wait()
    importlib.import_module("floor_of_loss")
    collector.stop()
    has_ended.set()
    assert "floor_of_loss.py" in [file.name for file in collector.collect(wait=True)[0].files]


def test_the_hash_of_a_file_that_is_named_like_a_secret_is_stored():
    source = Source([SourceFile("secrets.py", "0a1b2c3d4e5f")])
    assert evidence_file.from_text(evidence_file.to_text(EvidenceStore([source])).encode(), "it")[Source] == source


def test_a_lazy_module_is_not_woken(project, monkeypatch):
    asked = []

    class Lazy(types.ModuleType):
        def __getattribute__(self, name):
            asked.append(name)
            raise AttributeError(name)

    monkeypatch.setitem(sys.modules, "lazy", Lazy("lazy"))
    assert "train.py" in [file.name for file in collected().files] and not asked


def test_code_that_is_given_on_the_command_line_is_not_kept(project, monkeypatch):
    monkeypatch.setitem(sys.modules, "__main__", types.ModuleType("__main__"))
    source = collected()
    assert (source.program, source.arguments) == ([], [])


def test_the_launcher_and_a_module_are_part_of_the_command(project, monkeypatch):
    sys.modules["__main__"].__spec__ = importlib.machinery.ModuleSpec("lab.__main__", None)
    monkeypatch.setenv("TORCHELASTIC_RUN_ID", "none")
    monkeypatch.setenv("LOCAL_WORLD_SIZE", "4")
    assert command.program() == ["torchrun", "--nproc-per-node", "4", "-m", "lab"]


def test_free_text_is_not_stored_and_comes_back_only_from_a_param():
    typed = "fit --lr 1e-3 -p hunter2 -phunter2 --password 123456 --amp model.name=resnet hunter2"
    assert not any(text in repr(command.arguments_of(typed.split())) for text in ("hunter2", "123456", "resnet"))
    ours = run(POOR, typed, params={"model.name": "resnet"})
    rebuilt = "fit --lr 1e-3 -p P ARGUMENT --password PASSWORD --amp model.name=resnet ARGUMENT"
    assert compared(ours, run(GOOD)).next_step.command.endswith(rebuilt)


def test_users_text_is_quoted_for_the_shell():
    ours, theirs = (
        run(loss, "--model x", commit=commit, params={"model": model})
        for loss, commit, model in [(POOR, NEW, "a b; $(date)"), (GOOD, "--help; date", 'it\'s "old"')]
    )
    _, _, option, baseline, _, *words = shlex.split(compared(ours, theirs).next_step.command)
    assert (option, shlex.split(baseline)[-1], words[-1]) == ("--baseline", 'it\'s "old"', "a b; $(date)")


@pytest.mark.parametrize(
    ("baseline", "first", "options", "remark"),
    [
        ({"net": "2", "commit": NEW}, "net.py", f"--against {NEW[:12]}", "with the code of a."),
        ({"net": "2", "uncommitted": ["net.py"]}, "net.py", f"--against {OLD[:12]}", "cannot bring back"),
        ({"net": "2", "commit": ""}, "net.py", "--baseline 'python train.py'", "a copy of its net.py"),
        ({"arguments": "--lr 0.1"}, "--lr", "--baseline 'python train.py --lr 0.1'", "with the code of a."),
        ({"torch": "2.3"}, "torch", "--baseline 'OLD_PYTHON train.py'", "with the torch that b had"),
        ({}, None, "--baseline 'python train.py'", "repeats itself"),
    ],
)
def test_the_command_varies_what_differs(baseline, first, options, remark):
    found = compared(run(POOR), run(GOOD, **baseline))
    assert next((each.name for each in found.differences), None) == first
    assert found.next_step.command == f"mlflow-doctor diff {options} -- python train.py"
    assert remark in found.next_step.advice
    stored = json.loads(json.dumps(Report(comparison=found).to_dict()))
    assert Report.from_dict(stored).comparison.next_step == found.next_step


def test_there_is_no_command_for_logs_or_for_speed():
    assert compared({"loss": POOR}, {"loss": GOOD}).next_step is None
    slower = compared(run(timed(3)), run(timed(1)))
    assert (slower.verdict, slower.next_step) == ("worse", None)


@pytest.mark.parametrize(
    "name", ["test_batch_size", "per_device_eval_batch_size", "data.val.batch_size", "val_check_interval", "save_model"]
)
def test_a_param_that_cannot_change_a_training_is_never_the_cause(name):
    found = compared(run(POOR, params={name: 1000}), run(GOOD, params={name: 1}))
    assert (found.differences, [each.name for each in found.harmless]) == ([], [name])
    page = comparison_page(found, "")
    assert name in page and "Nothing that was recorded differs" not in page


@pytest.mark.parametrize("name", ["test_size", "eval_split", "log_alpha", "resume_from_checkpoint", "train_batch_size"])
def test_a_param_that_only_sounds_harmless_may_be_the_cause(name):
    assert compared(run(POOR, params={name: 4}), run(GOOD, params={name: 1})).differences[0].name == name


def test_a_batch_size_for_each_device_is_a_hyperparameter():
    ours, theirs = ({"per_device_train_batch_size": size, "fold": size} for size in (1, 8))
    assert compared(run(POOR, params=ours), run(GOOD, params=theirs)).differences[0].name.startswith("per_device")


@pytest.mark.parametrize("value", [np.nan, np.inf])
def test_two_runs_that_were_both_lost_are_not_within_noise(value):
    ours, theirs = ({"loss": changed(GOOD, slice(step, None), value), "val_acc": [0.1] * 9} for step in (100, 200))
    found = compared(ours, theirs)
    assert found.verdict == "unknown" and "both end with no finite loss" in found.summary
