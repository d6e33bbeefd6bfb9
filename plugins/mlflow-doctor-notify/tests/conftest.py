import json
import os
import queue
import shutil
import subprocess
import sys
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

import pytest

os.environ["MLFLOW_DISABLE_TELEMETRY"] = "true"
# Importable but not installed, so that the plugin takes no part in any other test.
sys.path.insert(0, str(Path(__file__).parent.parent))


class Inbox(ThreadingHTTPServer):
    """A webhook on loopback."""

    def __init__(self):
        super().__init__(("127.0.0.1", 0), _Handler)
        self.messages, self.status, self.may_answer = queue.Queue(), 200, threading.Event()
        self.may_answer.set()
        self.address = f"127.0.0.1:{self.server_port}"
        self.url = f"json://user:hunter2@{self.address}/hunter2"

    def next(self):
        return self.messages.get(timeout=60)


class _Handler(BaseHTTPRequestHandler):
    def do_POST(self):
        self.server.messages.put(json.loads(self.rfile.read(int(self.headers["Content-Length"]))))
        self.server.may_answer.wait()
        self.send_response(self.server.status)
        self.end_headers()

    def log_message(self, *_):
        pass


@pytest.fixture
def inbox(monkeypatch):
    """The webhook that the plugin is set to send to."""
    for name in [name for name in os.environ if name.startswith("MLFLOW_DOCTOR")]:
        monkeypatch.delenv(name)
    with Inbox() as server:
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        monkeypatch.setenv("MLFLOW_DOCTOR_NOTIFY_URLS", server.url)
        monkeypatch.setenv("NO_PROXY", "127.0.0.1")
        yield server
        server.may_answer.set()
        server.shutdown()


@pytest.fixture(scope="session")
def installed(tmp_path_factory):
    """A folder that pip has installed the plugin into. It builds from a copy, to leave nothing in the tree."""
    folder = tmp_path_factory.mktemp("notify")
    source = shutil.copytree(Path(__file__).parent.parent, folder / "source")
    pip = [sys.executable, "-m", "pip", "install", "--quiet", "--no-index", "--no-deps", "--no-build-isolation"]
    subprocess.run([*pip, "--target", folder / "site", source], check=True)
    return folder / "site"


@pytest.fixture
def python(installed, inbox, tmp_path):
    """Runs Python with the plugin installed."""

    def run(*arguments):
        paths = filter(None, [str(installed), os.environ.get("PYTHONPATH")])
        environment = {**os.environ, "PYTHONPATH": os.pathsep.join(paths)}
        command = [sys.executable, *arguments]
        return subprocess.run(command, cwd=tmp_path, env=environment, capture_output=True, text=True, timeout=120)

    return run
