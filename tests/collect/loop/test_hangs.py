"""One process that stops. The tests move the watchdog's time on themselves, except in the first."""

import itertools
import pdb
import select
import socket
import sys
import threading
import time
from contextlib import contextmanager
from types import SimpleNamespace

import mlflow
import pytest

from mlflow_doctor import Doctor
from mlflow_doctor.collect.loop import activity, watchdog
from mlflow_doctor.collect.loop.frames import stack_of
from mlflow_doctor.core.evidence.time import TrainingLoader
from mlflow_doctor.engine import live_run
from mlflow_doctor.engine.probe import PROBE
from mlflow_doctor.rules import FAMILIES
from tests.collect.loop import jobs
from tests.support import stored_json


def until(condition):
    deadline = time.monotonic() + 60
    while not (found := condition()):
        assert time.monotonic() < deadline
        time.sleep(0.02)
    return found


def test_a_hang_is_written_while_it_lasts_and_then_withdrawn(client, monkeypatch):
    monkeypatch.setattr(watchdog, "TICK", 0.05)
    monkeypatch.setattr(activity, "_counters", dict)  # This test's own polling would pass for progress.
    monkeypatch.setattr(live_run, "_PAUSE", 0.05)
    monkeypatch.setenv("MLFLOW_DOCTOR_RULES", "hung.minutes=0.005")
    released, done, batches = threading.Event(), threading.Event(), itertools.count()

    def read_from_a_dead_mount(phase):
        if phase == "data" and next(batches) == 25:
            released.wait()

    def train():
        jobs.plain(read_from_a_dead_mount, lambda: None, None)
        while not done.wait(0.01):
            jobs.plain(lambda _: None, lambda: None, None, epochs=1)

    def report_if(is_hung):
        report = stored_json(client, run.info.run_id)
        return report and is_hung == any(each["rule"] == "hung" for each in report["diagnoses"]) and report

    trainer = threading.Thread(target=train, daemon=True)
    with mlflow.start_run() as run:
        trainer.start()
        try:
            report = until(lambda: report_if(True))
            released.set()
            until(lambda: report_if(False))
        finally:
            released.set()
            done.set()
            trainer.join()
    found = next(each for each in report["diagnoses"] if each["rule"] == "hung")
    assert found["step"] >= 20 and "in read_from_a_dead_mount" in found["evidence"][0]["observation"]
    assert f"{found['location']} in read_from_a_dead_mount" in found["evidence"][0]["observation"]
    assert "test_hangs.py:" in found["location"]
    stacks = next(each for each in report["sections"] if each["title"] == "Where each rank is stuck")
    assert any("in __getitem__" in row[2] for row in stacks["table"])


@pytest.fixture
def stuck(monkeypatch, clock):
    """Runs a job up to its 25th step, where it calls `wait(socket)` in that phase until a line is sent."""
    monkeypatch.setattr(watchdog.Watchdog, "start", lambda *_: None)
    monkeypatch.setattr(activity, "_counters", dict)

    @contextmanager
    def run(phase="other", wait=lambda end: end.recv(9), **delays):
        ours, theirs = socket.socketpair()
        calls, arrived, clock.delays = itertools.count(), threading.Event(), delays

        def spend(now):
            clock.spend(now)
            if now == phase and next(calls) == 25:
                arrived.set()
                wait(theirs)

        def after(seconds, step=1.0):
            for _ in range(round(seconds / step)):
                PROBE.runs[0].recorder.timing.watchdog.look(step)
            return doctor._live.report(finished=False, wait=False)

        def has_settled():
            before = stack_of(trainer.ident)
            time.sleep(0.03)
            return before == stack_of(trainer.ident)

        trainer = threading.Thread(target=jobs.plain, args=(spend, lambda: None, None), daemon=True)
        with ours, theirs, Doctor(probe=True, detectors=FAMILIES["time"]) as doctor:
            trainer.start()
            try:
                assert arrived.wait(60) and until(has_settled)
                yield after
            finally:
                ours.sendall(b"continue\n")
                trainer.join()
            assert "hung" in after(0).passed

    return run


@pytest.mark.parametrize("phase", ["data", "forward", "backward", "optimizer", "other"])
def test_ten_still_minutes_are_a_hang(stuck, phase):
    with stuck(phase) as after:
        assert not after(590).flagged_rules
        assert after(50).flagged_rules == ["hung"]


@pytest.mark.skipif(sys.platform != "linux" or sys.version_info < (3, 11), reason="Nothing else tells a sleep.")
def test_a_script_that_sleeps_on_purpose_is_only_info(stuck):
    def sleep_until_told(end):
        while not select.select([end], [], [], 0)[0]:
            time.sleep(0.5)

    with stuck(wait=sleep_until_told) as after:
        found = until(lambda: [each for each in after(700, step=100).diagnoses if each.rule == "hung"])
        assert found[0].severity == "info"


def test_a_job_that_has_paused_long_before_gets_longer(stuck):
    with stuck(checkpoint=400) as after:
        assert not after(1150).flagged_rules
        assert after(200).flagged_rules == ["hung"]


@pytest.mark.parametrize("rates", [(1, 0), (0, 10**8)], ids=["computing", "writing"])
def test_a_process_that_is_at_work_in_one_call_is_not_hung(stuck, monkeypatch, rates):
    looks = itertools.count()
    monkeypatch.setattr(activity, "_counters", lambda: {1: tuple(30 * each * next(looks) for each in rates)})
    with stuck() as after:
        assert "hung" in after(1000).passed


def test_work_is_seen_in_the_real_counters(tmp_path):
    seen, began = activity.Activity(), time.process_time()
    while time.process_time() < began + 0.1:
        (tmp_path / "weights").write_bytes(bytes(10**6))
    seen.update(0.2)
    assert seen.is_computing and (seen.is_transferring or sys.platform != "linux")
    seen.update(600)
    assert not (seen.is_computing or seen.is_transferring)


def in_a_debugger(end):
    with end.makefile() as commands:
        unseen = SimpleNamespace(write=len, flush=tuple)
        pdb.Pdb(stdin=commands, stdout=unseen, nosigint=True, readrc=False).runcall(lambda: None)


def waiting_for_a_server(end):
    with end.makefile() as answer:
        answer.readline()


@pytest.mark.parametrize("wait", [in_a_debugger, waiting_for_a_server])
def test_waiting_for_a_person_or_a_server_is_not_a_hang(stuck, wait):
    with stuck(wait=wait) as after:
        assert "hung" in after(1000).passed


def test_a_dataset_that_waits_for_a_server_is_hung_and_its_line_is_known(stuck):
    with stuck("data", waiting_for_a_server, data=1) as after:
        report = after(700)
        assert report.flagged_rules == ["hung"]
        (place,) = report.run.measurements(TrainingLoader)[0].places
        assert "test_hangs.py:" in place and place.endswith("in waiting_for_a_server")


def test_a_prompt_that_waits_for_its_user_is_not_a_hang(stuck, monkeypatch):
    monkeypatch.setattr(sys, "ps1", ">>> ", raising=False)
    with stuck() as after:
        assert "hung" in after(1000).passed


def test_a_stack_that_changes_is_not_a_hang(stuck, monkeypatch):
    looks = itertools.count()
    monkeypatch.setattr(watchdog, "stack_of", lambda thread: stack_of(thread)[next(looks) // 100 % 2 :])
    with stuck() as after:
        assert "hung" in after(1000).passed


def test_the_time_in_which_the_machine_slept_does_not_count(monkeypatch):
    hours, looks = itertools.count(0, 3600), []
    monkeypatch.setattr(watchdog, "TICK", 0.01)
    monkeypatch.setattr(watchdog, "time", SimpleNamespace(monotonic=lambda: next(hours)))
    monkeypatch.setattr(watchdog.Watchdog, "look", lambda self, elapsed: looks.append((self._loop.timer, elapsed)))
    with Doctor(probe=True, detectors=[]):
        jobs.plain(lambda _: None, lambda: None, None, epochs=1)
        own = PROBE.timer  # Another test may have left a run open.
        until(lambda: any(timer is own for timer, _ in looks))
    assert {elapsed for timer, elapsed in looks if timer is own} == {0.02}
    until(lambda: "mlflow-doctor-watchdog" not in [each.name for each in threading.enumerate()])
