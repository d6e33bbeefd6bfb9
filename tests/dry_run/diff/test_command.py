"""`mlflow-doctor diff`, in a real git repository."""

import json
import subprocess
import sys

import pytest

from tests.support import cli

COMMITTED = """\
import torch

x = torch.load("untracked.pt")
weight = torch.zeros(4, requires_grad=True)
for step in range(3):
    errors = x @ weight - x[:, 0]
    loss = errors.square().mean()
    loss.backward()
    with torch.no_grad():
        weight -= 0.1 * weight.grad
    weight.grad = None
    torch.save(weight, "last.pt")
"""
EDITED = COMMITTED.replace("errors.square()", "errors.abs()")


def git(*arguments):
    identity = ["-c", "user.name=test", "-c", "user.email=test@example.com"]
    return subprocess.run(["git", *identity, *arguments], check=True, capture_output=True, text=True).stdout


@pytest.fixture
def folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("GIT_CEILING_DIRECTORIES", str(tmp_path.parent))
    return tmp_path


def commit(folder, source):
    (folder / "train.py").write_text(source)
    git("init")
    git("add", "train.py")
    git("commit", "-m", "Train")


def diff(*options):
    return cli("diff", *options, "--", sys.executable, "train.py")


def test_an_edit_is_found_at_its_line_and_the_tree_and_the_index_stay(folder, tmp_path_factory):
    import torch

    torch.save(torch.linspace(-1, 2, 64).reshape(16, 4), "untracked.pt")
    commit(folder, COMMITTED)
    (folder / "train.py").write_text(EDITED)
    (folder / "staged.txt").write_text("notes")
    git("add", "staged.txt")
    before = {path: path.read_bytes() for path in folder.rglob("*") if path.is_file()}
    outputs = tmp_path_factory.mktemp("outputs")

    done = diff("--against", "HEAD", "--json-out", outputs / "out.json", "--html", outputs / "out.html")

    assert {path: path.read_bytes() for path in folder.rglob("*") if path.is_file()} == before
    (report,) = json.loads((outputs / "out.json").read_text())["runs"]
    (found,) = report["diagnoses"]
    assert (done.exit_code, found["rule"], found["step"], found["location"]) == (1, "runs-differ", 0, "train.py:7")
    assert "train.py:7" in done.stdout and "train.py:7" in (outputs / "out.html").read_text()
    assert '<g class="baseline">' in (outputs / "out.html").read_text()


def test_a_folder_with_no_repository_is_refused(folder):
    done = diff("--against", "main")
    assert done.exit_code == 2 and "needs a git repository" in done.stderr


@pytest.mark.parametrize("revision", ["no-such-branch", "--output=made.txt"])
def test_an_unknown_revision_is_refused(revision, folder):
    commit(folder, "")
    done = diff(f"--against={revision}")
    assert done.exit_code == 2 and "has no revision" in done.stderr
    assert not (folder / "made.txt").exists()


@pytest.mark.parametrize(
    ("source", "words"),
    [("raise KeyError('lr')", "KeyError: 'lr'"), ("print('done')", "No backward pass of torch was seen")],
)
def test_a_side_that_does_not_train_is_named(source, words, folder):
    commit(folder, source)
    done = diff("--against", "HEAD", "--format", "json", "--fail-on", "never")
    assert (done.exit_code, json.loads(done.stdout)["runs"]) == (2, [])
    assert "The baseline failed" in done.stderr and words in done.stderr


def test_something_to_compare_with_is_needed(folder):
    done = diff()
    assert done.exit_code == 2 and "--against REVISION" in done.stderr
