"""A second stage of training is told from a blow-up by what the loop does differently."""

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

from mlflow_doctor.collect.loop.sampler import Sampler
from mlflow_doctor.core.evidence.stages import ObjectiveChange, RisingWeights
from mlflow_doctor.rules.curves import Divergence, LossSpike
from tests.observers.loops import watch

SECOND_STAGE = 40


def loader(noise):
    inputs = torch.randn(160, 4)
    return DataLoader(TensorDataset(inputs, inputs.sum(1, keepdim=True) + noise * torch.randn(160, 1)), 32)


def training(second_stage):
    def train(log):
        model = nn.Linear(4, 1)
        optimizer = torch.optim.SGD(model.parameters(), 0.05)
        first, second = loader(0.3), loader(3)
        step = 0
        while step < 2 * SECOND_STAGE:
            change = second_stage if step >= SECOND_STAGE else None
            for x, y in second if change == "data" else first:
                output = model(x)
                loss = F.mse_loss(output, y + 3 * torch.randn_like(y) * (change == "nothing"))
                if change == "loss" or (second_stage == "turns" and step % 2):
                    loss = loss + (output.tanh() - 3).abs().mean()
                if second_stage == "weights":
                    loss = loss + (20 if change else 0.1) * F.mse_loss(output, y.roll(1)).tanh()
                if second_stage == "annealing":
                    loss = loss + step / 1000 * output.abs().mean()
                optimizer.zero_grad()
                loss.backward()
                optimizer.step()
                log(step, loss=loss.item())
                step += 1

    return watch(train, detectors=[Divergence, LossSpike])


@pytest.mark.parametrize("part", ["data", "loss", "weights"])
def test_a_second_stage_is_seen_at_its_jump_with_no_sample_there(part, monkeypatch):
    monkeypatch.setattr(Sampler, "_can_afford", lambda *_: False)
    monkeypatch.setattr(Sampler, "request", lambda *_: None)
    watched = training(part)
    (change,) = watched.evidence.all(ObjectiveChange)
    assert (change.step, change.parts) == (SECOND_STAGE, [part])
    assert (watched.flagged, watched.live) == (set(), {})
    assert watched.diagnosis("loss-spike").step == SECOND_STAGE


def test_the_same_jump_in_an_unchanged_loop_is_a_fault():
    watched = training("nothing")
    assert watched.evidence.all(ObjectiveChange) == []
    assert "divergence" in watched.flagged


def test_objectives_that_take_turns_are_one_stage():
    assert training("turns").evidence.all(ObjectiveChange) == []


def test_a_weight_that_changes_on_every_step_makes_no_stage():
    assert training("annealing").evidence.all(ObjectiveChange) == []


def test_a_loss_that_rises_with_the_weight_of_a_term_is_info(monkeypatch):
    monkeypatch.setattr(Sampler, "_can_afford", lambda *_: True)

    def train(log):
        model = nn.Linear(4, 1)
        optimizer = torch.optim.SGD(model.parameters(), 0.03)
        for step, (x, y) in enumerate([*loader(0.1)] * 30):
            output = model(x)
            weight = 0.8 * min(1, max(0, step - 70) / 50)
            loss = F.mse_loss(output, y) + weight * (1 + output.tanh().abs().mean() / 100)
            optimizer.zero_grad()
            loss.backward()
            optimizer.step()
            log(step, loss=loss.item())

    watched = watch(train, detectors=[Divergence])
    assert watched.diagnosis("divergence").severity == "info" and not watched.live


def weighted(term, monkeypatch, rate=lambda step: 0.03):
    """Train with a second term, which `term(value, step)` gives its weight."""
    monkeypatch.setattr(Sampler, "_can_afford", lambda *_: True)

    def train(log):
        model = nn.Linear(4, 1)
        optimizer = torch.optim.SGD(model.parameters(), 0.03)
        for step, (x, y) in enumerate([*loader(0.1)] * 40):
            optimizer.param_groups[0]["lr"] = rate(step)
            output = model(x)
            loss = F.mse_loss(output, y) + term(1 + output.tanh().abs().mean() / 100, step)
            optimizer.zero_grad()
            loss.backward()
            optimizer.step()
            log(step, loss=loss.item())

    return watch(train, detectors=[Divergence])


def annealed(value, step):
    return value * min(0.8, max(0, step - 50) / 50)


@pytest.mark.parametrize("diverges", [False, True])
def test_annealing_does_not_excuse_a_later_divergence(diverges, monkeypatch):
    watched = weighted(annealed, monkeypatch, rate=lambda step: 1 if diverges and step > 160 else 0.03)
    (rising,) = watched.evidence.all(RisingWeights)
    assert rising.is_over and watched.flagged == ({"divergence"} if diverges else set())
    assert all(change.step < 90 for change in watched.evidence.all(ObjectiveChange))


@pytest.mark.parametrize(
    "form", [lambda value, weight: value / (1 / weight), lambda value, weight: -value * weight * -2 / 2]
)
def test_a_weight_is_read_however_it_is_written(form, monkeypatch):
    watched = weighted(lambda value, step: form(value, 4 if step >= 100 else 0.125), monkeypatch)
    (change,) = watched.evidence.all(ObjectiveChange)
    assert (change.parts, change.growth) == (["weights"], 32)


@pytest.mark.parametrize(
    "term", [lambda value, step: value / (50 + step * 37 % 11), lambda value, step: torch.tensor(1.0) / value]
)
def test_a_divisor_that_varies_is_no_schedule(term, monkeypatch):
    assert weighted(term, monkeypatch).evidence.all(RisingWeights) == []
