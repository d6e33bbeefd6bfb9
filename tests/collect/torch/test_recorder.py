"""The recorder counts a loop rightly, whichever runs are open, and the fast path only saves time."""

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
from mlflow_doctor.collect.torch.recording.fast_path import FastPath
from mlflow_doctor.collect.torch.recording.loop import RecordedLoop
from mlflow_doctor.collect.torch.recording.recorder import Recorder
from mlflow_doctor.core.evidence.loop import LoopCounts
from mlflow_doctor.engine.probe import PROBE
from tests.observers import test_look_alikes as healthy
from tests.observers.loops import Images, Loop, Net, Sliced, Tokens, collected, data, observed, started

CLOCKED = {"stretches", "peak_memory", "opened_at", "start", "end", "starting_seconds"}


@pytest.fixture(autouse=True)
def only_the_opening_samples(monkeypatch):
    monkeypatch.setattr(Sampler, "_can_afford", lambda _, step: False)


def ignore(step, **metrics):
    pass


def evidence(train):
    torch.manual_seed(0)
    found = observed(lambda: train(ignore)).to_dict()["given"]
    return {
        kind: [{name: value for name, value in record.items() if name not in CLOCKED} for record in records]
        for kind, records in found.items()
        if kind not in ("series", "missing")
    }


def assert_same_without_the_fast_path(train, monkeypatch):
    found = []
    for _ in range(2):  # The line is part of the evidence.
        found.append(evidence(train))
        monkeypatch.setattr(FastPath, "open_if_routine", lambda _: None)
    assert found[0] == found[1]
    return found[0]


class Spikes(Loop):
    def loss(self, x, y):
        return super().loss(x, y) * (3 if self.step == 45 else 1)


@pytest.mark.parametrize(
    "loop",
    [Spikes, Sliced, Images, Tokens, healthy.Gan, healthy.CheckpointedReentrant, healthy.PseudoLabelsEachStep],
)
def test_the_evidence_is_the_same_without_the_fast_path(monkeypatch, loop):
    assert_same_without_the_fast_path(loop, monkeypatch)


def test_a_routine_step_does_not_reach_the_recorder(monkeypatch):
    heard, hear = set(), Recorder.hear
    monkeypatch.setattr(Recorder, "hear", lambda self, *call: heard.add(self.loop.step) or hear(self, *call))
    observed(lambda: Loop(ignore))
    assert len({*range(42, 60)} - heard) >= 8 and 52 in heard  # That one has a light check.


class PausableLoop:
    """A loop that can be left and taken up again in the middle of a pass."""

    def __init__(self, accumulation=1, norm=False, reentrant=False):
        torch.manual_seed(0)
        self.model, self.accumulation, self.reentrant = Net(norm=norm), accumulation, reentrant
        self.optimizer = torch.optim.Adam(self.model.parameters(), 1e-3)
        self.scheduler = torch.optim.lr_scheduler.StepLR(self.optimizer, 1000)
        self.loader = DataLoader(TensorDataset(*data(400)), 8, shuffle=True)
        self.held_out = DataLoader(TensorDataset(*data(32)), 8)
        self.batches = iter(self.loader)
        self.backwards = 0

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
                self.backwards += 1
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


CHANGES = ["leave_the_pass", "spike", "skip_a_batch", "accumulate_otherwise", "evaluate", "evaluate_in_train_mode"]


@pytest.mark.parametrize("seed", range(12))
def test_an_irregular_loop_is_counted_as_it_counts_itself_either_way(monkeypatch, seed):
    def train(log):
        choices = random.Random(seed)
        training = PausableLoop(choices.choice([1, 1, 2]), norm=seed % 2, reentrant=seed % 5 == 4)
        kept.append(training)
        for change in choices.choices(CHANGES, k=8):
            training.steps(choices.randrange(8, 24))
            getattr(training, change)()

    kept = []  # A scheduler's steps are polled, so one that is gone when the run ends has a few too few.
    (counts,) = assert_same_without_the_fast_path(train, monkeypatch)["loop"]
    assert (counts["steps"], counts["backwards"]) == (kept[0].scheduler.last_epoch, kept[0].backwards)


def test_another_thread_reads_the_steps_so_far():
    training, collector = PausableLoop(), started()
    try:
        training.steps(48)
        with ThreadPoolExecutor() as pool:
            found = pool.submit(collected, collector).result()
    finally:
        collector.stop()
    assert (found[LoopCounts].steps, found[LoopCounts].backwards) == (48, 48)


def test_a_step_that_is_not_sampled_is_timed():
    training, collector = PausableLoop(), started()
    try:
        training.steps(45)
        timer = PROBE.timer
        timer.end_logging(timer.begin_logging(), is_synchronous=True)
        before = dict(timer.seconds)
        with training.model.register_forward_hook(lambda *_: time.sleep(0.05)):
            training.steps(2)
        timer.end_logging(timer.begin_logging(), is_synchronous=True)
        assert timer.steps == 46 and timer.seconds["forward"] - before["forward"] >= 0.1
    finally:
        collector.stop()


def test_a_run_that_has_ended_takes_no_steps_from_the_one_around_it():
    training, outer = PausableLoop(), started()
    try:
        training.steps(20)
        inner = started()
        training.steps(45)
        inner.stop()
        training.steps(5)
    finally:
        outer.stop()
    assert (collected(outer)[LoopCounts].steps, collected(inner)[LoopCounts].steps) == (25, 45)


def test_nothing_is_timed_once_the_probe_has_failed(monkeypatch):
    training, collector = PausableLoop(), started()
    try:
        training.steps(15)
        monkeypatch.setattr(RecordedLoop, "count_backward", lambda *_: 1 / 0)
        training.steps(10)
        assert PROBE.timer is None and collector.recorder.timing.watchdog.stopped.is_set()
    finally:
        collector.stop()
