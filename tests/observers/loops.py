"""A small training loop whose every part can be swapped, and a way to watch one."""

import sys
from dataclasses import dataclass, field
from unittest import mock

import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

from mlflow_doctor import Config, Doctor, Report, RunContext
from mlflow_doctor.core.evidence.facts import Fact
from mlflow_doctor.core.evidence.loop import LoopCounts
from mlflow_doctor.core.evidence.measurement import Missing
from mlflow_doctor.core.evidence.store import EvidenceStore
from mlflow_doctor.engine.probe import loop_collector
from mlflow_doctor.rules import FAMILIES

torch.set_num_threads(1)
RULES = [*FAMILIES["loop"], *FAMILIES["batches"], *FAMILIES["updates"]]


@dataclass
class Watched:
    report: Report
    live: dict = field(default_factory=dict)
    """The step at which each rule first warned while the run went on."""

    @property
    def evidence(self):
        return self.report.run.evidence

    @property
    def loop(self):
        return self.evidence[LoopCounts]

    @property
    def flagged(self):
        return set(self.report.flagged_rules)

    def diagnosis(self, rule):
        return next(found for found in self.report.diagnoses if found.rule == rule)

    def values(self, kind, subject=None):
        facts = [each for each in self.evidence.all(Fact) if each.question == kind and subject in (None, each.subject)]
        return {value for fact in facts for value in fact.answers}


def watch(train, config=None, detectors=RULES, may_fail=False):
    """Run `train(log)` under the probe. Two in five calls of `log` are sure to be checked."""
    live = {}
    torch.manual_seed(0)
    with Doctor(config, probe=True, detectors=detectors) as doctor:
        doctor.set_auto_print(False)

        doctor.check = mock.Mock(wraps=doctor.check)

        def log(step, **metrics):
            checks = doctor.check.call_count
            doctor.log(step, **metrics)
            if step % 5 in (0, 4) and doctor.check.call_count == checks:
                doctor.check()
            for found in doctor.diagnoses:
                if found.severity != "info":
                    live.setdefault(found.rule, step)

        # Nobody reads the sections of these many checks, which are an eighth of their cost.
        with mock.patch("mlflow_doctor.engine.builtin.built_in_sections", return_value=[]):
            train(log)
    report = doctor.report()
    assert LoopCounts in report.run.evidence, report.run.lacks(LoopCounts)
    reasons = [each.reason for each in report.run.evidence.all(Missing)]
    assert may_fail or not [why for why in reasons if "failed" in why or "could not read" in why], reasons
    assert not [skip for skip in report.skipped if "the rule failed" in skip.reason], report.skipped
    return Watched(report, live)


def started():
    collector = loop_collector(RunContext("", Config()))
    collector.start()
    return collector


def observed(train):
    collector = started()
    try:
        train()
    finally:
        collector.stop()
    return collected(collector)


def collected(collector):
    return EvidenceStore(collector.collect(wait=True))


def mlp(outputs=3, width=24):
    return nn.Sequential(nn.Linear(8, width), nn.ReLU(), nn.Dropout(0.2), nn.Linear(width, outputs))


class Net(nn.Module):
    def __init__(self, outputs=3, norm=False):
        super().__init__()
        self.stem = nn.Linear(8, 8)
        middle = nn.BatchNorm1d(32) if norm else nn.Dropout(0.2)
        self.body = nn.Sequential(nn.Linear(8, 32), middle, nn.ReLU(), nn.Linear(32, 32), nn.ReLU())
        self.head = nn.Linear(32, outputs)

    def forward(self, x):
        return self.head(self.body(self.stem(x)))


def data(rows=640):
    x = torch.randn(rows, 8)
    return x, (x[:, :3] + 0.1 * torch.randn(rows, 3)).argmax(1)


class Loop:
    """Three epochs of 20 steps. Subclass it and change one thing."""

    epochs, batch_size, rate = 3, 32, 1e-2

    def __init__(self, log):
        self.log, self.step = log, 0
        self.x, self.y = self.make_data()
        self.model = self.make_model()
        self.optimizer = self.make_optimizer()
        self.prepare()
        for epoch in range(self.epochs):
            self.epoch = epoch
            self.begin_epoch()
            for batch in self.batches():
                log(self.step, loss=self.train_step(*batch).item())
                self.step += 1
            self.end_epoch()

    def make_data(self):
        return data()

    def make_model(self):
        return Net()

    def make_optimizer(self):
        return torch.optim.Adam(self.model.parameters(), self.rate)

    def prepare(self):
        pass

    def begin_epoch(self):
        self.model.train()

    def loader(self, shuffle=True):
        return DataLoader(TensorDataset(self.x, self.y), self.batch_size, shuffle=shuffle)

    def batches(self):
        return self.loader()

    def loss(self, x, y):
        return F.cross_entropy(self.model(x), y)

    def train_step(self, x, y):
        self.zero()
        loss = self.loss(x, y)
        loss.backward()
        self.update()
        return loss

    def zero(self):
        self.optimizer.zero_grad()

    def update(self):
        self.optimizer.step()

    def end_epoch(self):
        self.model.eval()
        self.validate()

    def validate(self):
        with torch.no_grad():
            self.log(self.step, val_loss=self.loss(self.x[:64], self.y[:64]).item())


class Sliced(Loop):
    """Without a DataLoader."""

    def batches(self):
        return zip(self.x.split(self.batch_size), self.y.split(self.batch_size), strict=True)


class Halting(Loop):
    """From some step on, the kernel behind Adam's step does nothing."""

    epochs, last_real_step = 6, 9

    def update(self):
        module = sys.modules["torch.optim.adam"]
        with mock.patch.object(module, "adam", module.adam if self.step <= self.last_real_step else mock.Mock()):
            self.optimizer.step()


class Regression(Loop):
    def make_data(self):
        x = torch.randn(640, 8)
        return x, x[:, 0] - x[:, 1]

    def make_model(self):
        return Net(outputs=1)

    def loss(self, x, y):
        return F.mse_loss(self.model(x).squeeze(1), y)


class Images(Loop):
    def make_data(self):
        return torch.rand(640, 1, 6, 6), torch.randint(3, (640,))

    def make_model(self):
        return nn.Sequential(nn.Conv2d(1, 12, 3), nn.BatchNorm2d(12), nn.ReLU(), nn.Flatten(), nn.Linear(192, 3))


class TokenModel(nn.Module):
    def __init__(self):
        super().__init__()
        self.tokens, self.positions = nn.Embedding(300, 16), nn.Embedding(64, 16)
        self.block = nn.TransformerEncoderLayer(16, 2, 32, batch_first=True)
        self.out = nn.Linear(16, 300)
        self.register_buffer("places", torch.arange(64))

    def forward(self, ids):
        return self.out(self.block(self.tokens(ids) + self.positions(self.places[: ids.shape[1]])))


class Tokens(Loop):
    batch_size = 8

    def make_data(self):
        ids = torch.randint(300, (160, 6))
        return ids, ids % 7

    def make_model(self):
        return TokenModel()

    def loss(self, x, y):
        return F.cross_entropy(self.model(x).flatten(0, 1), y.flatten())
