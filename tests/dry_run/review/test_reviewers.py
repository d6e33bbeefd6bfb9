"""`--model` against a server on loopback, and `--reviewer` with real programs."""

import json
import sys
import threading
import time
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import psutil
import pytest

from mlflow_doctor.core.errors import InputError
from mlflow_doctor.dry_run.review.reviewers import Model, Program, ReviewerFailed
from tests.support import eventually, free_port


def answer(content, finish_reason="stop"):
    return {"choices": [{"finish_reason": finish_reason, "message": {"role": "assistant", "content": content}}]}


ANSWERS = {
    "good": (200, answer('{"findings": []}')),
    "slow": (200, answer("late")),
    "cut": (200, answer('{"findings": [', "length")),
    "empty": (200, {"choices": []}),
    "small": (400, {"error": {"message": "The context holds 2048 tokens."}}),
    "locked": (401, {"error": {"message": "Incorrect API key: sk-abcdefghijklmnopqrstuvw7"}}),
    "busy": (429, {"error": {"message": "Slow down."}}),
    "broken": (500, "<html>Bad gateway</html>"),
}


class Handler(BaseHTTPRequestHandler):
    def do_POST(self):
        request = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
        self.server.requests.append((self.path, request))
        status, body = ANSWERS[request["model"]]
        if request["model"] == "slow":
            time.sleep(1)
            return
        self.send_response(status)
        self.send_header("Content-Type", "application/json")
        self.send_header("Retry-After-Ms", "1")
        self.end_headers()
        self.wfile.write(json.dumps(body).encode())

    def log_message(self, *arguments):
        pass


@pytest.fixture(scope="module")
def models():
    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        server.requests = []
        server.url = f"http://127.0.0.1:{server.server_port}/v1"
        threading.Thread(target=server.serve_forever, daemon=True).start()
        yield server
        server.shutdown()


@pytest.fixture(autouse=True)
def no_account(monkeypatch):
    monkeypatch.delenv("OPENAI_API_KEY", raising=False)
    monkeypatch.delenv("OPENAI_BASE_URL", raising=False)


def test_a_local_server_gets_the_prompt_and_needs_no_key(models):
    model = Model("good", models.url)
    assert (model.destination, model.ask("Read this.", 10)) == ("the model good at 127.0.0.1", '{"findings": []}')
    path, request = models.requests[-1]
    assert (path, request["messages"]) == ("/v1/chat/completions", [{"role": "user", "content": "Read this."}])


@pytest.mark.parametrize(
    ("name", "words"),
    [
        ("slow", "did not answer in"),
        ("cut", "cut off at its limit"),
        ("empty", "gave no answer"),
        ("small", "2048 tokens.*--max-lines"),
        ("locked", "401"),
        ("busy", "Slow down"),
        ("broken", "gave no answer"),
    ],
)
def test_each_failure_of_a_model_is_a_sentence(name, words, models):
    with pytest.raises(ReviewerFailed, match=words) as raised:
        Model(name, models.url).ask("Read this.", 0.2 if name == "slow" else 10)
    assert "sk-abc" not in str(raised.value)


def test_a_server_that_is_not_there():
    with pytest.raises(ReviewerFailed, match="Connection error"):
        Model("good", f"http://127.0.0.1:{free_port()}/v1").ask("Read this.", 10)


def test_a_hosted_model_needs_a_key():
    with pytest.raises(InputError, match="OPENAI_API_KEY"):
        Model("good", None)


def test_a_program_reads_the_prompt_on_stdin():
    assert Program(["tr", "a-z", "A-Z"]).ask("read this", 10) == "READ THIS"


def test_a_program_that_does_not_read_a_long_prompt_still_answers():
    assert Program(["echo", "done"]).ask("x" * 1_000_000, 10) == "done\n"


@pytest.mark.parametrize(
    ("command", "words"),
    [
        (["no-such-agent"], "cannot be started"),
        ([sys.executable, "-c", "print('{\"findings\": []}'); exit('Log in first.')"], "status 1. Log in first."),
    ],
)
def test_each_failure_of_a_program_is_a_sentence(command, words):
    with pytest.raises(ReviewerFailed, match=words):
        Program(command).ask("Read this.", 10)


def test_a_slow_program_is_ended_with_its_children(tmp_path):
    with pytest.raises(ReviewerFailed, match="did not answer"):
        Program(["sh", "-c", f"sleep 600 & echo $! > {tmp_path}/pid; wait"]).ask("", 0.5)
    pid = int((tmp_path / "pid").read_text())
    eventually(lambda: not psutil.pid_exists(pid) or psutil.Process(pid).status() == psutil.STATUS_ZOMBIE)
