"""The fast path only saves time: the evidence is what the recorder would have found alone."""

import random
import time
from concurrent.futures import ThreadPoolExecutor
from itertools import islice

import pytest
import torch
import torch.nn.functional as F
from torch.utils.checkpoint import checkpoint
from torch.utils.data import DataLoader, TensorDataset

from mlflow_doctor.collect.loop.sampler import Sampler
from mlflow_doctor.collect.loop.watchdog import Watchdog
from mlflow_doctor.collect.torch.fast_path import FastPath
from mlflow_doctor.collect.torch.recorder import Recorder
from mlflow_doctor.collect.torch.router import ROUTER
from mlflow_doctor.core.evidence.loop import LoopCounts
from tests.probe import test_look_alikes as healthy
from tests.probe.loops import Images, Loop, Net, Sliced, Tokens, collected, data, started, watch

CLOCKED = {"stretches", "peak_memory", "opened_at", "start", "end", "starting_seconds"}


class Spikes(Loop):
    def loss(self, x, y):
        return super().loss(x, y) * (3 if self.step == 45 else 1)


@pytest.fixture(autouse=True)
def only_the_opening_samples(monkeypatch):
    monkeypatch.setattr(Sampler, "_can_afford", lambda _, step: False)
    monkeypatch.setattr(Watchdog, "look", lambda *_: None)  # It would count the queue, at a moment that varies.


def evidence(loop):
    found = watch(loop, detectors=[]).report.run.evidence.to_dict()["loop"]
    return {
        kind: [{name: value for name, value in record.items() if name not in CLOCKED} for record in records]
        for kind, records in found.items()
        if kind not in ("series", "missing")
    }


@pytest.mark.parametrize(
    "loop",
    [Spikes, Sliced, Images, Tokens, healthy.Gan, healthy.CheckpointedReentrant, healthy.PseudoLabelsEachStep],
)
def test_the_evidence_is_the_same_without_it(monkeypatch, loop):
    with_fast_path = evidence(loop)
    monkeypatch.setattr(FastPath, "choose", lambda *_: None)
    assert with_fast_path == evidence(loop)


class Training:
    """A loop that can be left and taken up again in the middle of a pass."""

    def __init__(self, accumulation=1, norm=False, reentrant=False):
        torch.manual_seed(0)
        self.model, self.accumulation, self.reentrant = Net(norm=norm), accumulation, reentrant
        self.optimizer = torch.optim.Adam(self.model.parameters(), 1e-3)
        self.scheduler = torch.optim.lr_scheduler.StepLR(self.optimizer, 1000)
        self.loader = DataLoader(TensorDataset(*data(400)), 8, shuffle=True)
        self.held_out = DataLoader(TensorDataset(*data(32)), 8)
        self.batches = iter(self.loader)

    def fetch(self):
        if (batch := next(self.batches, None)) is None:
            self.leave_the_pass()
        return batch or next(self.batches)

    def steps(self, count, weight=1):
        for _ in range(count):
            self.optimizer.zero_grad()
            for x, y in (self.fetch() for _ in range(self.accumulation)):
                scores = (
                    checkpoint(self.model, x.requires_grad_(), use_reentrant=True) if self.reentrant else self.model(x)
                )
                (F.cross_entropy(scores, y) * weight).backward()
            self.optimizer.step()
            self.scheduler.step()

    def leave_the_pass(self):
        self.batches = iter(self.loader)

    def spike(self):
        self.steps(1, weight=3)

    def skip_a_batch(self):
        self.fetch()

    def accumulate_otherwise(self):
        self.accumulation = self.accumulation % 3 + 1

    def evaluate(self):
        self.model.eval()
        with torch.no_grad():
            for x, _ in islice(self.held_out, 3):
                self.model(x)
        self.model.train()

    def evaluate_in_train_mode(self):
        with torch.no_grad():
            for x, _ in self.held_out:
                self.model(x)


@pytest.mark.parametrize("seed", range(12))
def test_the_evidence_of_an_irregular_loop_is_the_same_without_it(monkeypatch, seed):
    kept = []  # A scheduler's steps are polled, so one that is gone when the run ends has a few too few.

    def train(log):
        choices = random.Random(seed)
        training = Training(choices.choice([1, 1, 2]), norm=seed % 2, reentrant=seed % 5 == 4)
        kept.append(training)
        changes = [
            "leave_the_pass",
            "spike",
            "skip_a_batch",
            "accumulate_otherwise",
            "evaluate",
            "evaluate_in_train_mode",
        ]
        for change in choices.choices(changes, k=8):
            training.steps(choices.randrange(8, 24))
            getattr(training, change)()

    with_fast_path = evidence(train)
    monkeypatch.setattr(FastPath, "choose", lambda *_: None)
    assert with_fast_path == evidence(train)


def test_another_thread_reads_the_steps_that_are_still_queued():
    training, collector = Training(), started()
    try:
        training.steps(48)
        assert ROUTER.queue
        with ThreadPoolExecutor() as pool:
            found = pool.submit(collected, collector).result()
    finally:
        collector.stop()
    assert (found[LoopCounts].steps, found[LoopCounts].backwards) == (48, 48)


def test_a_queued_call_is_timed_when_it_is_made():
    training, collector = Training(), started()
    try:
        training.steps(45)
        timer = ROUTER.timer
        timer.end_logging(timer.begin_logging(), is_synchronous=True)
        before = dict(timer.seconds)
        with training.model.register_forward_hook(lambda *_: time.sleep(0.05)):
            training.steps(2)
        timer.end_logging(timer.begin_logging(), is_synchronous=True)
        assert timer.steps == 46 and timer.seconds["forward"] - before["forward"] >= 0.1
    finally:
        collector.stop()


def test_a_run_that_has_ended_takes_no_steps_from_the_one_around_it():
    training, outer = Training(), started()
    try:
        training.steps(20)
        inner = started()
        training.steps(45)
        inner.stop()
        training.steps(5)
    finally:
        outer.stop()
    assert (collected(outer)[LoopCounts].steps, collected(inner)[LoopCounts].steps) == (25, 45)


def test_nothing_is_queued_or_timed_once_the_probe_has_failed(monkeypatch):
    training, collector = Training(), started()
    try:
        training.steps(45)
        monkeypatch.setattr(Recorder, "receive", lambda *_: 1 / 0)
        training.steps(20)
        queued = len(ROUTER.queue)
        training.steps(20)
        assert len(ROUTER.queue) <= queued
        assert ROUTER.timer is None and collector._session.recorder.loop.timing.watchdog.stopped.is_set()
    finally:
        collector.stop()


def test_a_routine_step_does_not_reach_the_recorder(monkeypatch):
    heard, receive = set(), Recorder.receive

    def noted(self, *call):
        self.loop.catch_up()
        heard.add(self.loop.step)
        receive(self, *call)

    monkeypatch.setattr(Recorder, "receive", noted)
    watch(Loop, detectors=[])
    assert heard & {*range(42, 60)} == {52, 53}  # The light check, and the backward after it.
