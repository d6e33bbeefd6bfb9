"""The first live warning of a run ends with a command that shows more, and that works as it is printed."""

import os
import re
import shlex

import mlflow
import pytest

from mlflow_doctor.tracking.show_command import show_command
from tests.support import cli
from tests.tracking.helpers import BROKEN, log_curve, stored_run


def commands_in(printed):
    return re.findall(r"^  more +(.*)", printed, re.MULTILINE)


def followed(command, monkeypatch):
    """Return what the command prints in another folder, and with no store named."""
    os.mkdir("elsewhere")
    monkeypatch.chdir("elsewhere")
    monkeypatch.delenv("MLFLOW_TRACKING_URI")
    monkeypatch.setattr(mlflow.tracking._tracking_service.utils, "_tracking_uri", None)
    program, *arguments = shlex.split(command)
    assert program == "mlflow-doctor"
    return cli(*arguments).stdout


def test_each_run_says_it_once(client, capsys, monkeypatch):
    for _ in range(2):
        with pytest.raises(KeyError), mlflow.start_run() as run:
            log_curve(client, run.info.run_id, BROKEN)
            raise KeyError(run.info.run_id)
        printed = capsys.readouterr().err
        assert "CRITICAL non-finite" in printed and "CRITICAL crashed" in printed
        [command] = commands_in(printed)
    assert f"{run.info.run_id}: CRITICAL" in followed(command, monkeypatch)


def test_watch_says_it_once(client, switched_off, monkeypatch):
    run_id = stored_run(client, BROKEN, status="RUNNING", start_time=1_700_000_000_000)
    printed = cli("watch", "--once").stdout
    assert "non-finite" in printed and "stalled" in printed
    [command] = commands_in(printed)
    assert f"{run_id}: CRITICAL" in followed(command, monkeypatch)


@pytest.mark.parametrize(
    ("uri", "ending"),
    [
        ("sqlite:///my runs.db", "--tracking-uri 'sqlite:///{}/my runs.db'"),
        ("sqlite:////data/mlflow.db", "--tracking-uri sqlite:////data/mlflow.db"),
        ("./mlruns", "--tracking-uri {}/mlruns"),
        ("file:mlruns", "--tracking-uri {}/mlruns"),
        ("file:///data/mlruns", "--tracking-uri file:///data/mlruns"),
        ("databricks", "--tracking-uri databricks"),
        ("http://localhost:5000", "--tracking-uri http://localhost:5000"),
        ("postgresql://me:hunter2@localhost/db", " # with this run's store in MLFLOW_TRACKING_URI"),
        ("postgresql://me:my pass@localhost/db", " # with this run's store in MLFLOW_TRACKING_URI"),
        ("mssql+pyodbc:///?odbc_connect=UID%3Dsa%3BPWD%3Dx", " # with this run's store in MLFLOW_TRACKING_URI"),
        ("sqlite:///left-behind.db", " # with this run's store in MLFLOW_TRACKING_URI"),
    ],
)
def test_the_store_is_named_from_anywhere_and_without_its_password(uri, ending, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "my runs.db").touch()
    (tmp_path / "mlruns").mkdir(exist_ok=True)
    assert show_command("abc", uri) == f"mlflow-doctor show abc {ending.format(os.getcwd())}"


def test_a_store_that_ends_with_the_process_has_no_command(monkeypatch):
    assert show_command("abc", "sqlite:///:memory:") == ""
    monkeypatch.setenv("CHECKED_BY_MLFLOW_DOCTOR", "1")
    assert show_command("abc", "sqlite:///mlflow.db") == ""
