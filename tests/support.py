"""What tests of several rooms share."""

import contextlib
import json
import os
import shutil
import signal
import socket
import subprocess
import sys
import textwrap
import time
import urllib.request
from pathlib import Path

import pytest
from click.testing import CliRunner

from tests.warm import ROOT, WarmPython

WITH_MLFLOW = WarmPython(
    "mlflow",
    "mlflow.store.model_registry.sqlalchemy_store",
    "mlflow.store.tracking.sqlalchemy_store",
)
"""For a script that begins by importing MLflow. The rest of the doctor is still imported with its first run."""


def cli(*arguments):
    """Run the command in this process. The result has `exit_code`, `stdout` and `stderr`."""
    from mlflow_doctor.cli.main import main

    before = dict(os.environ)
    try:
        return CliRunner().invoke(main, [str(argument) for argument in arguments], catch_exceptions=False)
    finally:
        for name in os.environ.keys() - before.keys():
            del os.environ[name]


def cli_json(*arguments):
    return json.loads(cli(*arguments, "--format", "json").stdout)


def python_path(*folders):
    """The PYTHONPATH of a child that also needs the tests' own modules, and these folders."""
    return os.pathsep.join(map(str, [ROOT, *folders, os.environ["PYTHONPATH"]]))


def run_python(arguments, folder, timeout=240, warm=None, **environment):
    """Run Python with these arguments: a new one, or a fork of the `warm` one."""
    environment = {**os.environ, **environment}
    if warm:
        return warm.run(arguments, folder, environment, timeout)
    command = [sys.executable, *arguments]
    return subprocess.run(command, cwd=folder, env=environment, capture_output=True, text=True, timeout=timeout)


def run_script(source, folder, check=True, timeout=240, warm=None, **environment):
    """Run Python source as a script in a process of its own."""
    path = Path(folder, "script.py")
    path.write_text(textwrap.dedent(source))
    done = run_python([str(path)], folder, timeout, warm, **environment)
    assert not check or done.returncode == 0, done.stderr
    return done


def stored_json(client, run_id, name="report.json"):
    """A file in the run's doctor/ folder, parsed strictly, or None."""
    from mlflow_doctor.tracking.artifacts import DoctorFolder

    text = DoctorFolder(client.tracking_uri, client.get_run(run_id).info.artifact_uri).read(name)
    return None if text is None else json.loads(text, parse_constant=_not_strict)


def _not_strict(constant):
    raise AssertionError(f"{constant} is not JSON")


def flagged(report):
    """The rules with a warning or worse in a report's JSON."""
    return {found["rule"] for found in report["diagnoses"] if found["severity"] != "info"}


def eventually(condition, seconds=60):
    deadline = time.monotonic() + seconds
    while not (result := condition()):
        assert time.monotonic() < deadline, "the condition never held"
        time.sleep(0.05)
    return result


def require_program(*names):
    """The path of the first of these that is installed. CI must have it."""
    found = next(filter(None, map(shutil.which, names)), None)
    if found is None:
        (pytest.fail if os.environ.get("CI") else pytest.skip)(f"{names[0]} is not installed")
    return found


def free_port():
    with socket.socket() as listener:
        listener.bind(("127.0.0.1", 0))
        return listener.getsockname()[1]


class Server:
    def __init__(self, folder):
        self.folder, self.port = Path(folder), free_port()
        self.url = f"http://127.0.0.1:{self.port}"

    def start(self):
        command = [sys.executable, "-m", "mlflow", "server", "--host", "127.0.0.1", "--port", str(self.port)]
        command += ["--workers", "1", "--backend-store-uri", f"sqlite:///{self.folder / 'mlflow.db'}"]
        command += ["--artifacts-destination", str(self.folder / "artifacts")]
        environment = {**os.environ, "MLFLOW_SERVER_ENABLE_JOB_EXECUTION": "false"}
        environment["PATH"] = f"{Path(sys.executable).parent}{os.pathsep}{environment['PATH']}"
        with (self.folder / "server.log").open("a") as log:
            self.process = subprocess.Popen(
                command, cwd=self.folder, env=environment, stdout=log, stderr=log, start_new_session=True
            )
        eventually(self._answers, seconds=180)

    def _answers(self):
        assert self.process.poll() is None, (self.folder / "server.log").read_text()
        with contextlib.suppress(OSError), urllib.request.urlopen(f"{self.url}/health", timeout=2):
            return True
        return False

    def signal(self, number):
        with contextlib.suppress(ProcessLookupError):
            os.killpg(self.process.pid, number)

    def kill(self):
        self.signal(signal.SIGKILL)
        self.process.wait()

    def __enter__(self):
        self.start()
        return self

    def __exit__(self, *exception):
        self.kill()
