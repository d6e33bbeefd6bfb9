"""No command replaces a file that is not its own earlier output."""

import json
import os
import shutil
import sqlite3
import subprocess
import sys
from contextlib import closing

import pytest

from mlflow_doctor.cli.output_file import INVARIANTS, PAGE, OutputFile
from mlflow_doctor.core.errors import InputError
from tests.support import ROOT, cli
from tests.tracking.helpers import HEALTHY, stored_run

LOG = "step,loss\n" + "".join(f"{step},{loss}\n" for step, loss in enumerate(HEALTHY))
THEIRS = [
    LOG,
    "<!doctype html>\n<html lang='en'>\n<head>\n<title>Notes on mlflow-doctor</title>",
    '{"schema_version": 1, "runs": [{"id": 7}]}',
    "\0\0\0\0",
    (ROOT / "tests/analysis/invariants/invariants-v1.json").read_text(),
]
RELEASED = {
    "--html": '<!doctype html>\n<html lang="en">\n<head>\n<meta charset="utf-8">\n<title>a · mlflow-doctor</title>\n',
    "--json-out": '{"schema_version": 1, "runs": [\n{\n  "schema_version": 1,\n  "source": "a",\n',
}


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "log.csv").write_text(LOG)


@pytest.mark.parametrize("option", RELEASED)
@pytest.mark.parametrize("content", THEIRS, ids=["log", "page", "json", "zeros", "invariants"])
def test_another_file_is_refused_before_any_work_even_through_a_link(tmp_path, option, content):
    (tmp_path / "theirs").write_text(content)
    (tmp_path / "link").symlink_to("theirs")
    for name in ("theirs", "link"):
        result = cli("analyze", option, name, "log.csv")
        assert (result.exit_code, result.stdout) == (2, "")
        assert f"{name} exists and is not" in result.stderr
    assert (tmp_path / "theirs").read_text() == content


@pytest.mark.parametrize("option", RELEASED)
def test_an_empty_file_and_our_own_earlier_output_are_replaced(tmp_path, option):
    path = tmp_path / "out"
    for content in ("", RELEASED[option]):
        path.write_text(content, encoding="utf-8")
        assert cli("analyze", option, path, "missing.csv").exit_code == 2
        assert "missing.csv" in path.read_text(encoding="utf-8")
        assert cli("compare", option, path, "log.csv", "log.csv").exit_code == 0
        assert "missing.csv" not in path.read_text(encoding="utf-8")
        assert cli("analyze", option, path, "log.csv").exit_code == 0


def test_a_file_that_appears_while_the_command_works_is_kept(tmp_path):
    output = OutputFile(tmp_path / "out", PAGE)
    (tmp_path / "out").write_text(LOG)
    with pytest.raises(InputError, match="left as it is"), output.open():
        pass
    assert (tmp_path / "out").read_text() == LOG


def test_a_pipe_is_written_and_stdout_that_is_appended_to_a_log_keeps_the_log(tmp_path):
    reading, writing = os.pipe()
    command = [sys.executable, "-m", "mlflow_doctor", "analyze", "log.csv"]
    command += ["--html", "/dev/stdout", "--json-out", f"/dev/fd/{writing}"]
    (tmp_path / "job.log").write_text("earlier lines\n")
    with (tmp_path / "job.log").open("a") as log, open(reading) as pipe:
        with subprocess.Popen(command, stdout=log, pass_fds=[writing]) as process:
            os.close(writing)
            assert json.load(pipe)["runs"][0]["status"] == "healthy"
        assert process.returncode == 0
    written = (tmp_path / "job.log").read_text(encoding="utf-8")
    assert written.startswith("earlier lines\nlog.csv: HEALTHY") and written.endswith("</html>")


def test_learn_replaces_only_invariants(tmp_path):
    result = cli("learn", "0" * 32, "-o", "log.csv")
    assert result.exit_code == 2 and "is not an invariants file" in result.stderr
    assert (tmp_path / "log.csv").read_text() == LOG
    released = shutil.copy(ROOT / "tests/analysis/invariants/invariants-v1.json", tmp_path / "released.json")
    with OutputFile(released, INVARIANTS).open() as file:
        file.write("new")
    assert released.read_text() == "new"


def test_the_demo_leaves_another_store_or_database_alone(client, switched_off, tmp_path):
    stored_run(client, HEALTHY)
    (tmp_path / "other").mkdir()
    with closing(sqlite3.connect(tmp_path / "other/mlflow.db")) as database:
        database.execute("CREATE TABLE notes (text)")
    for folder in (tmp_path, tmp_path / "other"):
        before = (folder / "mlflow.db").read_bytes()
        result = cli("demo", "--folder", folder)
        assert result.exit_code == 2 and "is not the demo's store" in result.stderr
        assert (folder / "mlflow.db").read_bytes() == before
