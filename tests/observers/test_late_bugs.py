"""Bugs that begin long after the first samples, and that no cheap sign gives away."""

import pytest
import torch
import torch.nn.functional as F

from mlflow_doctor.collect.loop.sampler import Sampler
from tests.observers.loops import Halting, Loop, Regression, watch
from tests.observers.test_look_alikes import OptimizerAccumulatesByItself

ONSET = 220


class Long(Loop):
    epochs, rate = 20, 1e-4


class AddsASoftmax(Long):
    def loss(self, x, y):
        scores = self.model(x)
        return F.cross_entropy(scores.softmax(1) if self.step >= ONSET else scores, y)


class KillsALayer(Long):
    def zero(self):
        if self.step == ONSET:
            self.model.body[3].bias.data -= 50
        super().zero()


class KeepsTheLastBatch(Long):
    def train_step(self, x, y):
        if self.step <= ONSET:
            self.batch = x, y
        return super().train_step(*self.batch)


class KillsALayerUnitByUnit(Long):
    def zero(self):
        self.model.body[3].bias.data[: 30 * min(self.step, ONSET) // ONSET] = -50
        super().zero()


class ClearsTheGradientsTooSoon(Long):
    def update(self):
        if self.step >= ONSET:
            self.optimizer.zero_grad(set_to_none=False)
        super().update()


class Halts(Long, Halting):
    last_real_step = ONSET


class Broadcasts(Long, Regression):
    def loss(self, x, y):
        predicted = self.model(x)
        return ((predicted if self.step >= ONSET else predicted[:, 0]) - y).square().mean()


class ClipsTooLate(Long):
    def update(self):
        super().update()
        if self.step >= ONSET:
            torch.nn.utils.clip_grad_norm_(self.model.parameters(), 0.01)


@pytest.fixture(autouse=True)
def no_time_for_samples(monkeypatch):
    monkeypatch.setattr(Sampler, "_can_afford", lambda *_: False)


@pytest.mark.parametrize(
    ("loop", "rule"),
    [
        (AddsASoftmax, "double-softmax"),
        (KillsALayer, "dead-units"),
        (KillsALayerUnitByUnit, "dead-units"),
        (KeepsTheLastBatch, "repeated-batch"),
        (ClearsTheGradientsTooSoon, "parameters-not-updated"),
        (Halts, "parameters-not-updated"),
        (Broadcasts, "loss-shape-mismatch"),
        (ClipsTooLate, "clipping-misplaced"),
    ],
)
def test_one_pair_of_samples_is_enough_to_start_the_hunt(loop, rule):
    assert ONSET < watch(loop).live[rule] <= 400


def test_a_healthy_run_is_not_followed_up():
    assert watch(Long).loop.sampled_steps == 10 + 8 * 2


def test_an_update_that_comes_after_the_last_sample_still_counts():
    class UpdatesLate(OptimizerAccumulatesByItself):
        period = 60

    kept = []  # as a script keeps its model until the run ends
    watched = watch(lambda log: kept.append(UpdatesLate(log)))
    assert watched.loop.sampled_steps < 20 and not watched.flagged
