"""Bugs that begin long after the first samples, and that no cheap sign gives away."""

import pytest
import torch.nn.functional as F

from mlflow_doctor.collect.loop.sampler import Sampler
from tests.observers.loops import Loop, watch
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


@pytest.fixture(autouse=True)
def a_budget_for_one_pair(monkeypatch):
    monkeypatch.setattr(Sampler, "_can_afford", lambda _, step: 270 <= step < 280)


@pytest.mark.parametrize(
    ("loop", "rule"),
    [(AddsASoftmax, "double-softmax"), (KillsALayer, "dead-units"), (KeepsTheLastBatch, "repeated-batch")],
)
def test_one_pair_of_samples_is_enough_to_start_the_hunt(loop, rule):
    assert ONSET < watch(loop).live[rule] <= 330


def test_a_healthy_run_is_not_followed_up():
    assert watch(Long).loop.sampled_steps == 12


def test_an_update_that_comes_after_the_last_sample_still_counts():
    kept = []  # as a script keeps its model until the run ends
    watched = watch(lambda log: kept.append(OptimizerAccumulatesByItself(log)))
    assert watched.loop.sampled_steps == 10 and not watched.flagged
