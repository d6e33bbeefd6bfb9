import os
import socketserver
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest
from mlflow_doctor_notify.message import Notice
from mlflow_doctor_notify.outbox import Outbox
from mlflow_doctor_notify.settings import Settings

from mlflow_doctor import Diagnosis

NAN_RUN = """
from mlflow_doctor import Doctor
def fail():
    doctor = Doctor()
    for step in range(30):
        doctor.log(step, loss=float("nan") if step > 20 else 1 / (1 + step))
    doctor.close()
"""


def notice(run, severity="warning"):
    return Notice(run, None, Diagnosis("plateau", severity, "It is flat"))


def test_the_first_is_sent_soon_and_the_rest_wait_for_the_interval(inbox):
    outbox, settings = Outbox(), Settings((inbox.url,), interval=3600)
    outbox.put(notice("first"), settings)
    assert "first" in inbox.next()["title"]
    for number in range(500):
        outbox.put(notice(f"run-{number}", "critical" if number == 400 else "warning"), settings)
    assert outbox._timer.interval > 3000
    outbox.flush(rationed=False)
    assert inbox.next()["title"] == "mlflow-doctor: plateau in run-400 (+499 more)"
    assert inbox.messages.empty()


def test_the_ends_of_many_runs_cannot_jump_the_interval_for_ever(inbox, monkeypatch):
    monkeypatch.setattr("mlflow_doctor_notify.outbox._EARLY_MESSAGES", 1)
    outbox, settings = Outbox(), Settings((inbox.url,), interval=3600)
    for number in range(4):
        outbox.put(notice(f"run-{number}"), settings)
        outbox.flush(rationed=True)
    outbox.flush(rationed=False)
    titles = {inbox.next()["title"], inbox.next()["title"]}
    assert titles == {"mlflow-doctor: plateau in run-0", "mlflow-doctor: plateau in run-1 (+2 more)"}


def test_unconfigured_it_does_nothing(python, monkeypatch):
    monkeypatch.delenv("MLFLOW_DOCTOR_NOTIFY_URLS")
    check = (
        "import sys, threading; print({'apprise', 'mlflow_doctor_notify'} & {*sys.modules}, threading.active_count())"
    )
    assert python("-c", f"import sys, threading{NAN_RUN}fail()\n{check}").stdout == "{'mlflow_doctor_notify'} 1\n"


def test_a_hung_service_holds_up_neither_training_nor_the_exit(python, inbox):
    inbox.may_answer.clear()
    impatient = "import mlflow_doctor_notify as plugin; assert plugin._outbox._flush_left <= 5\n"
    impatient += "plugin._outbox._flush_left = 0.2"
    assert python("-c", f"{impatient}\n{NAN_RUN}\nfail()").returncode == 0
    assert "non-finite" in inbox.next()["title"]


@pytest.mark.trial
def test_a_hung_store_and_a_hung_service_share_ten_seconds(python, inbox):
    inbox.may_answer.clear()
    script = """
import atexit, time
atexit.register(lambda: print(time.monotonic() - ended))
import mlflow, mlflow_doctor
from mlflow_doctor.tracking import stored
stored.write = lambda *args, **kwargs: time.sleep(60)
mlflow.set_tracking_uri("sqlite:///mlflow.db")
with mlflow.start_run():
    for step in range(10):
        mlflow.log_metric("loss", float("nan") if step > 5 else 1 / (1 + step), step)
    ended = time.monotonic()
"""
    assert 8 < float(python("-c", script).stdout) < 11
    assert "non-finite" in inbox.next()["title"]


def test_failures_are_reported_without_secrets_even_in_a_debug_log(python, inbox, monkeypatch):
    inbox.status = 500
    monkeypatch.setenv("MLFLOW_DOCTOR_NOTIFY_URLS", f"hunter2://hunter2 {inbox.url}")
    patient = "import mlflow_doctor_notify as plugin; plugin._outbox._flush_left = 60"
    done = python("-c", f"import logging; logging.basicConfig(level=1)\n{NAN_RUN}\nfail()\n{patient}")
    assert "does not understand URL 1 of 2" in done.stderr
    assert "URL 2 of 2 was not delivered" in done.stderr
    assert "hunter2" not in done.stdout + done.stderr


def test_a_forked_worker_sends_its_own_and_not_its_parents(python, inbox):
    script = f"""{NAN_RUN}
import multiprocessing
fail()
worker = multiprocessing.get_context("fork").Process(target=fail)
worker.start()
worker.join()
"""
    assert python("-c", script).returncode == 0
    assert [inbox.next()["message"].count("CRITICAL non-finite") for _ in range(2)] == [1, 1]
    assert inbox.messages.empty()


@pytest.mark.trial
def test_a_hang_is_sent_while_the_job_is_still_stuck(python, inbox, tmp_path, monkeypatch):
    monkeypatch.setenv("MLFLOW_DOCTOR_RULES", "hung.minutes=0.02")
    os.mkfifo(tmp_path / "shard")
    script = """
import mlflow, torch
model = torch.nn.Linear(4, 1)
optimizer = torch.optim.SGD(model.parameters(), 0.1)
mlflow.set_tracking_uri("sqlite:///mlflow.db")
with mlflow.start_run():
    for step in range(40):
        optimizer.zero_grad()
        model(torch.randn(8, 4)).square().mean().backward()
        optimizer.step()
    open("shard").read()
"""
    with ThreadPoolExecutor() as pool:
        job = pool.submit(python, "-c", script)
        try:
            assert "hung" in inbox.next()["title"]
        finally:
            if not job.done():
                (tmp_path / "shard").write_text("")
    assert job.result().returncode == 0


def test_watch_sends_too(python, inbox, tmp_path):
    rows = "".join(f"{step},{'nan' if step > 20 else 1 / (1 + step)}\n" for step in range(30))
    (tmp_path / "log.csv").write_text(f"step,loss\n{rows}")
    assert python("-m", "mlflow_doctor", "watch", "log.csv", "--once").returncode == 1
    assert inbox.next()["title"] == "mlflow-doctor: non-finite in log.csv"


class MailHandler(socketserver.StreamRequestHandler):
    def handle(self):
        self.wfile.write(b"220 ready\r\n")
        for line in self.rfile:
            if line.upper().startswith(b"DATA"):
                self.wfile.write(b"354 go on\r\n")
                self.server.mail = b"".join(iter(self.rfile.readline, b".\r\n"))
            self.wfile.write(b"221 bye\r\n" if line.upper().startswith(b"QUIT") else b"250 ok\r\n")


def test_e_mail_leaves_the_global_random_state_alone(python, monkeypatch):
    with socketserver.TCPServer(("127.0.0.1", 0), MailHandler) as server:
        receiving = threading.Thread(target=server.handle_request, daemon=True)
        receiving.start()
        url = f"mailto://127.0.0.1:{server.server_address[1]}?from=job@example.com&to=me@example.com"
        monkeypatch.setenv("MLFLOW_DOCTOR_NOTIFY_URLS", url)
        last_words = "state = random.getstate(); atexit.register(lambda: print(random.getstate() == state))"
        done = python("-c", f"import atexit, random; {last_words}\n{NAN_RUN}\nfail()")
        receiving.join(60)
    assert b"Subject: mlflow-doctor: non-finite" in server.mail
    assert done.stdout == "True\n"
