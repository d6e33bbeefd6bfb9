"""The gradient norm and learning rate that the probe measures, and the first layer that it names."""

import copy
from unittest import mock

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch import nn

from mlflow_doctor import LoopObserver
from mlflow_doctor.analysis.curves.advice import first_layer
from mlflow_doctor.collect.loop.values import spread
from mlflow_doctor.collect.torch.recording.survey import pattern_of
from mlflow_doctor.collect.torch.tensors import sample
from mlflow_doctor.core.evidence.facts import Question, Tally
from mlflow_doctor.observers import GradientNorm
from tests.observers.loops import Loop, Regression, watch


@pytest.mark.parametrize(("scaled", "fused", "clipped"), [(0, 0, 1), (1, 0, 1), (1, 1, 0), (1, 0, "while scaled")])
def test_the_norm_is_unscaled_and_unclipped(scaled, fused, clipped):
    norms, rates = [], []

    class Measured(Loop):
        epochs = 1

        def make_optimizer(self):
            return torch.optim.Adam(self.model.parameters(), 0.01, fused=bool(fused))

        def prepare(self):
            self.scaler = torch.amp.GradScaler("cpu", init_scale=64.0, enabled=bool(scaled))
            self.scheduler = torch.optim.lr_scheduler.ExponentialLR(self.optimizer, 0.9)

        def train_step(self, x, y):
            self.zero()
            loss = self.loss(x, y)
            self.scaler.scale(loss).backward()
            norms.append(
                float(torch.cat([p.grad.flatten() for p in self.model.parameters()]).norm()) / (64 if scaled else 1)
            )
            rates.append(self.scheduler.get_last_lr()[0])
            if clipped == 1:
                self.scaler.unscale_(self.optimizer)
            if clipped:
                nn.utils.clip_grad_norm_(self.model.parameters(), 0.01)
            self.scaler.step(self.optimizer)
            self.scaler.update()
            self.scheduler.step()
            return loss

    watched = watch(Measured)
    for role, truth in (("grad_norm", norms), ("lr", rates)):
        measured = next(each for each in watched.evidence.series() if each.name == f"measured/{role}")
        assert list(measured.steps[:10]) == list(range(10))
        assert list(measured.values) == pytest.approx([truth[step] for step in measured.steps], rel=1e-3)
    if scaled and clipped:
        assert watched.values("unscale") == {"late" if clipped == "while scaled" else "first"}


class NanInput(Loop):
    def loss(self, x, y):
        return super().loss(x * (np.nan if self.step == 33 else 1), y)


class NanWeight(Loop):
    def zero(self):
        super().zero()
        if self.step == 33:
            self.model.body[3].weight.data[5, 7] = np.nan


class NanAfterALayer(Loop):
    def loss(self, x, y):
        hidden = self.model.stem(x)
        return nn.functional.cross_entropy(
            self.model.head(self.model.body(hidden.log() if self.step == 33 else hidden)), y
        )


def first_affected(watched, rule):
    return [(each.metric, int(each.observation.split()[-1])) for each in first_layer(watched.report.run, rule)]


class NanGradient(Loop):
    def loss(self, x, y):
        return super().loss(x, y) + ((0 * self.model.body[0].weight.sum()).sqrt() if self.step == 5 else 0)


@pytest.mark.parametrize(
    ("loop", "name", "step"),
    [
        (NanInput, "the input of stem", 33),
        (NanWeight, "body.3.weight", 33),
        (NanAfterALayer, "stem.weight", 33),
        (NanGradient, "body.0.weight", 5),
    ],
)
def test_the_first_layer_to_go_nan_is_named(loop, name, step):
    watched = watch(loop, detectors=None)
    assert first_affected(watched, "non-finite") == [(name, step)]
    assert name in [each.metric for each in watched.diagnosis("non-finite").evidence]


def test_the_layer_whose_gradient_explodes_is_named():
    class Explodes(Regression):
        def loss(self, x, y):
            return super().loss(x, y) + (1e5 * self.model.body[3].weight.square().sum() if self.step >= 33 else 0)

    assert first_affected(watch(Explodes), "gradient-explosion") == [("body.3.weight", 33)]


def test_an_explosion_that_fades_is_dated_by_its_start():
    class Fades(Regression):
        def loss(self, x, y):
            if self.step < 33:
                return super().loss(x, y)
            return 1e-3 * super().loss(x, y) + 1e5 * 0.99**self.step * self.model.stem.bias.sum()

    assert first_affected(watch(Fades), "gradient-explosion") == [("stem.bias", 33)]


def test_the_layer_at_which_gradients_vanish_is_named():
    class Deep(Loop):
        def make_model(self):
            blocks = [layer for _ in range(16) for layer in (nn.Linear(8, 8), nn.Sigmoid())]
            return nn.Sequential(*blocks, nn.Linear(8, 3))

    [(name, _)] = first_affected(watch(Deep), "gradient-vanishing")
    assert name in {f"{at}.weight" for at in range(6, 20)}


def test_weights_that_cannot_be_read_give_no_gradient_norm():
    class Complex(Regression):
        def make_model(self):
            return nn.Linear(8, 1, dtype=torch.cfloat)

        def loss(self, x, y):
            return (self.model(x.cfloat()).squeeze(1) - y).abs().mean()

    watched = watch(Complex, detectors=None)
    assert [each.name for each in watched.evidence.series()] == ["measured/lr"] and not watched.live


def test_a_healthy_loop_has_no_layer_to_blame():
    watched = watch(Loop)
    assert not any(first_affected(watched, rule) for rule in ("non-finite", "gradient-explosion", "gradient-vanishing"))


def test_a_curve_stays_bounded_and_spread():
    observer = GradientNorm()
    observer.loop = mock.Mock()
    for observer.loop.step in range(3000):
        observer._add("lr", 1.0)
    (steps,) = (series.steps for series in observer.measurements())
    assert len(steps) == 300 and steps[0] == 0 and steps[-1] == 2999 and np.diff(steps).max() < 60


@given(st.lists(st.sampled_from("ab"), min_size=1, max_size=40))
def test_a_tally_agrees_with_counting_by_hand(answers):
    observer = LoopObserver()
    observer.loop = mock.Mock()
    for step, answer in enumerate(answers):
        observer.count(Question("question"), answer, step=step)
    text = "".join(answers)
    for value, tally in observer.fact_counter.facts()[0].answers.items():
        longest = max(text.replace("b" if value == "a" else "a", " ").split(), key=len)
        assert tally == Tally(text.count(value), text.index(value), len(longest), text.index(longest))


@given(st.integers(0, 300), st.integers(2, 20))
def test_spread_keeps_the_ends_and_repeats_nothing(length, most):
    chosen = spread(range(length), most)
    assert len(set(chosen)) == min(length, most)
    assert not length or (chosen[0], chosen[-1]) == (0, length - 1)


@given(st.integers(1, 40), st.integers(1, 40))
def test_a_sample_does_not_depend_on_memory_layout(rows, columns):
    tensor = torch.arange(rows * columns, dtype=torch.float32).view(rows, columns)
    plain, transposed = sample([tensor, tensor.T.contiguous().T])
    assert (plain == transposed).all() and len(set(plain)) >= min(rows * columns, 64) * 0.8


@given(st.permutations(range(3)), st.integers(0, 3), st.integers(1, 3), st.booleans())
def test_a_sample_of_any_view_is_that_of_its_copy(axes, start, step, is_expanded):
    view = torch.arange(4 * 5 * 6).view(4, 5, 6).permute(axes)[start:, ::step]
    if is_expanded:
        view = view[:, :1].expand(-1, 7, -1)
    sampled, copied = sample([view, view.clone(memory_format=torch.contiguous_format)])
    assert (sampled == copied).all()
    assert sampled[0] == view[0, 0, 0]


def test_patterns_leave_only_layer_numbers_open():
    names = ["layers.12.fc1.weight", "0.weight", "rnn.weight_ih_l3", "h.0.ln_2.bias"]
    assert list(map(pattern_of, names)) == ["layers.*.fc1.weight", "*.weight", "rnn.weight_ih_l*", "h.*.ln_2.bias"]


@pytest.mark.parametrize("is_restored", [False, True])
def test_weights_that_go_nan_after_the_last_logged_point_are_critical_unless_restored(is_restored):
    class BreaksUnlogged(Loop):
        epochs = 1

        def end_epoch(self):
            sound = copy.deepcopy(self.model.state_dict())
            self.zero()
            (self.model.head.weight * 0).sum().sqrt().backward()
            self.update()
            if is_restored:
                self.model.load_state_dict(sound)
            kept.append(self.model)

    kept = []
    found = [each for each in watch(BreaksUnlogged, detectors=None).report.diagnoses if each.severity == "critical"]
    assert [each.problem for each in found] == ([] if is_restored else ["The weights became NaN"])
