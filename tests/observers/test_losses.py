"""Faults in how a loss is put together, in many spellings, and the deliberate losses that resemble them."""

import inspect

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.distributions import Categorical, Normal

from tests.observers.loops import Loop, Net, Regression, Tokens, mlp, watch
from tests.observers.verdicts import BACKWARD, assert_found, assert_only_info, assert_quiet
from tests.versions import needs_torch

pytestmark = pytest.mark.filterwarnings("ignore:Using a target size")


def trained_with(criterion, base=Regression, outputs=1):
    """One epoch on `criterion(prediction, target)`. A regression gives it `[32, 1]` and `[32]`."""

    class Case(base):
        epochs = 1
        # A loss that is written by hand has no call of torch's to point at.
        line = r"F\.\w+\(" if "F." in inspect.getsource(criterion) else BACKWARD

        def make_model(self):
            return mlp(outputs)

        def loss(self, x, y):
            return criterion(self.model(x), y)

    return Case


def noise(*shape):
    return torch.randn(*shape)


def clipped_surrogate(score, advantage):
    ratio = (score - score.detach()).exp()
    return -torch.min(ratio * advantage, ratio.clamp(0.8, 1.2) * advantage).mean()


CROSSED = {
    "halved": lambda p, y: ((p - y).square() / 2).mean(),
    "times itself": lambda p, y: ((gap := p - y) * gap).sum(),
    "reduced later": lambda p, y: F.smooth_l1_loss(p, y, reduction="none").mean(),
    "weighted by example": lambda p, y: (F.mse_loss(p, y, reduction="none") * torch.rand(len(y))).mean(),
    "summed and then averaged": lambda p, y: (y - p).abs().sum(-1).mean(),
    "norm": lambda p, y: torch.linalg.vector_norm(y - p),
    "Charbonnier": lambda p, y: ((y - p) ** 2 + 1e-6).sqrt().mean(),
    "Gaussian likelihood": lambda p, y: -Normal(p, 0.5).log_prob(y).mean(),
    "cross-entropy by hand": lambda p, y: -((y > 0) * p.sigmoid().log() + (y <= 0) * (-p).sigmoid().log()).mean(),
    "clipped surrogate": clipped_surrogate,
    "arguments swapped": lambda p, y: F.mse_loss(y, p),
    "unsqueezed for torch's loss": lambda p, y: F.mse_loss(p[:, 0].unsqueeze(1), y),
    "with a penalty": lambda p, y: (p - y).pow(2).mean() + 0.01 * p.pow(2).mean(),
    "in bfloat16": lambda p, y: (p.bfloat16() - y.bfloat16()).pow(2).mean(),
}


@pytest.mark.parametrize("criterion", CROSSED.values(), ids=CROSSED)
def test_an_accidental_broadcast_is_found(criterion):
    assert_found(trained_with(criterion), "loss-shape-mismatch", 5, "[32, 32]")


def test_the_mean_distance_between_two_sets_is_info():
    class Columns(Regression):
        def make_data(self):
            x, y = super().make_data()
            return x, y[:, None]

    assert_only_info(trained_with(lambda a, b: (a - b.T).abs().mean(), Columns), "loss-shape-mismatch")


@needs_torch("2.5", "an older autograd does not show the shape of a sum that is then broadcast")
def test_a_broadcast_against_a_target_that_is_trained_too_is_found():
    class Bootstraps(Regression):
        epochs, line = 1, BACKWARD

        def loss(self, x, y):
            return (self.model(x) - (y + 0.5 * self.model(x.flip(0)).squeeze(1))).pow(2).mean()

    assert_found(Bootstraps, "loss-shape-mismatch", 5, "[32, 32]")


def test_a_broadcast_is_found_under_a_penalty_for_each_parameter():
    class Decays(Regression):
        epochs, line = 1, BACKWARD

        def loss(self, x, y):
            loss = (self.model(x) - y).abs().mean()
            for parameter in [*self.model.parameters()] * 10:
                loss = loss + 1e-6 * parameter.pow(2).sum()
            return loss

    assert_found(Decays, "loss-shape-mismatch", 5, "[32, 32]")


def pinball(p, y):
    gaps, levels = y - p, torch.linspace(0.05, 0.95, len(y))[:, None]
    return ((levels - (gaps < 0).float()).abs() * F.huber_loss(p, y, reduction="none")).mean()


def kernel(a, b):
    return (-((a - b.T) ** 2)).exp().mean()


PAIRWISE = {
    "energy distance": lambda p, y: (p - y).abs().mean() - (p - p.T).abs().mean() / 2,
    "energy distance by torch": lambda p, y: 2 * F.l1_loss(p, y) - F.l1_loss(p, p.T),
    "energy distance to a detached copy": lambda p, y: 2 * (p - y).abs().mean() - (p - p.detach().T).abs().mean(),
    "energy distance by pdist": lambda p, y: 2 * (p - y).abs().mean() - torch.pdist(p).mean(),
    "ensemble score by sorting": lambda p, y: (
        (p - y).abs().mean() - (p[:, 0].sort().values * torch.linspace(-1, 1, len(y))).mean()
    ),
    "kernel discrepancy": lambda p, y: kernel(p, p) - 2 * kernel(p, y[:, None]),
    "hinge against a bank": lambda p, y: F.relu(1 - (p - y)).mean(),
    "squared hinge": lambda p, y: F.relu(y - p).pow(2).mean(),
    "logistic ranking": lambda p, y: F.softplus((p.T - p) * (y[:, None] - y).sign()).mean(),
    "masked pairs": lambda p, y: ((p - y) ** 2 * (y[:, None] > y)).mean(),
    "diagonal": lambda p, y: ((p - y) ** 2).diagonal().mean(),
    "nearest neighbour": lambda p, y: ((p - y) ** 2).min(0).values.mean(),
    "contrastive": lambda p, y: F.cross_entropy(-((p - y) ** 2), torch.arange(len(y))),
    "distances to anchors": lambda p, y: ((p - y).abs() - (y[:, None] - y).abs()).pow(2).mean(),
    "quantiles": pinball,
    "unsqueezed": lambda p, y: (p[:, 0][:, None] - y).abs().mean(),
    "its own variance": lambda p, y: F.mse_loss(p[:, 0], y) + 0.01 * (p - p.squeeze(1)).pow(2).mean(),
    "linear kernel": lambda p, y: (p * p.T).mean() - 2 * (p * y[None]).mean(),
    "as many raters as examples": lambda p, y: F.mse_loss(p, y[:, None] + noise(len(y), len(y))),
    "one target repeated": lambda p, y: F.mse_loss(p, y[:, None].repeat(1, len(y))),
}


@pytest.mark.parametrize("criterion", PAIRWISE.values(), ids=PAIRWISE)
def test_a_loss_that_is_meant_to_be_pairwise_is_quiet(criterion):
    assert_quiet(trained_with(criterion))


def hot(y):
    return F.one_hot(y, 3).float()


SQUASHED = {
    "sigmoid into cross-entropy": (lambda z, y: F.cross_entropy(z.sigmoid(), y), "sigmoid"),
    "softmax into a logistic loss": (lambda z, y: F.binary_cross_entropy_with_logits(z.softmax(1), hot(y)), "softmax"),
    "two sigmoids": (lambda z, y: F.binary_cross_entropy(z.sigmoid().sigmoid(), hot(y)), "Sigmoid"),
    "as a policy's logits": (lambda z, y: -Categorical(logits=z.softmax(-1)).log_prob(y).mean(), "Softmax"),
    "through a temperature": (lambda z, y: -((z.softmax(1) / 4).log_softmax(1) * hot(y)).mean(), "Softmax"),
    "logits into nll_loss": (lambda z, y: F.nll_loss(z + 1, y), "nll_loss expects"),
    "probabilities into kl_div": (lambda z, y: F.kl_div(z.softmax(1), hot(y), reduction="batchmean"), "kl_div"),
    "rectified logits": (lambda z, y: F.cross_entropy(z.relu(), y), "ReLU"),
    "without the logarithm": (lambda z, y: F.nll_loss(z.softmax(1), y) / 2, "nll_loss"),
}


@pytest.mark.parametrize(("criterion", "names"), SQUASHED.values(), ids=SQUASHED)
def test_probabilities_in_place_of_logits_are_found(criterion, names):
    assert_found(trained_with(criterion, Loop, 3), "double-softmax", 5, names)


def focal(z, y):
    chance = -F.nll_loss(z.softmax(1), y, reduction="none")
    return -((1 - chance) ** 2 * chance.log()).mean()


ON_PROBABILITIES = {
    "a bounded score, scaled up": lambda z, y: F.cross_entropy(16 * z.sigmoid(), y),
    "a low temperature": lambda z, y: F.cross_entropy(z.softmax(1) / 0.05, y),
    "a gate": lambda z, y: F.cross_entropy(z.sigmoid() * z, y),
    "attention pooling": lambda z, y: F.cross_entropy(z.softmax(1) @ (8 * torch.eye(3)), y),
    "Dice": lambda z, y: 1 - 2 * (z.softmax(1) * hot(y)).sum() / (z.softmax(1).sum() + len(y)),
    "focal": focal,
    "noise-robust": lambda z, y: 1 + F.nll_loss(z.softmax(1), y),
    "a policy's probabilities": lambda z, y: -Categorical(probs=z.softmax(1)).log_prob(y).mean(),
    "a policy's logits": lambda z, y: -Categorical(logits=z).log_prob(y).mean(),
    "one sigmoid": lambda z, y: F.binary_cross_entropy(z.sigmoid(), hot(y)),
    "a softmax into binary cross-entropy": lambda z, y: F.binary_cross_entropy(z.softmax(1), hot(y)),
    "a smooth maximum": lambda z, y: F.cross_entropy(z, y) + 0.01 * z.softmax(1).logsumexp(1).mean(),
}


@pytest.mark.parametrize("criterion", ON_PROBABILITIES.values(), ids=ON_PROBABILITIES)
def test_a_loss_that_is_meant_for_probabilities_is_quiet(criterion):
    assert_quiet(trained_with(criterion, Loop, 3))


class Unlabelled(Tokens):
    """No labels, and a penalty on the logits."""

    epochs, weight = 2, 1e-4

    def labels(self, y):
        return torch.full_like(y, -100)

    def loss(self, x, y):
        logits = self.model(x).flatten(0, 1)
        penalty = logits.logsumexp(1).square().mean()
        return F.cross_entropy(logits, self.labels(y).flatten(), reduction="sum") + self.weight * penalty


def test_a_run_that_only_ever_trained_on_a_penalty_is_flagged_at_its_end():
    watched = watch(Unlabelled)
    assert watched.flagged == {"labels-all-ignored"}
    assert not watched.live


def test_no_labels_beside_a_real_objective_is_only_info():
    class OtherObjective(Unlabelled):
        weight = 0.1

    assert watch(OtherObjective).diagnosis("labels-all-ignored").severity == "info"


def test_labels_that_come_in_a_later_stage_are_quiet():
    class Staged(Unlabelled):
        def labels(self, y):
            return y if self.epoch else super().labels(y)

    assert_quiet(Staged)


def test_dead_relu6_units_are_found():
    class Capped(Loop):
        def make_model(self):
            model = Net()
            model.body[2] = nn.ReLU6(inplace=True)
            nn.init.constant_(model.body[0].bias, -20)
            return model

    assert_found(Capped, "dead-units", 20, "body.0")


class SparseTargets(Regression):
    alive = 1

    def make_model(self):
        model = nn.Sequential(*mlp(30), nn.ReLU())
        nn.init.constant_(model[3].bias, -20)
        nn.init.constant_(model[3].bias[: self.alive], 2)
        return model

    def loss(self, x, y):
        return F.mse_loss(self.model(x), F.pad(y.abs()[:, None], (0, 29)))


def test_an_output_that_is_mostly_zero_is_quiet():
    assert_quiet(SparseTargets)


def test_an_output_that_is_all_zero_is_dead():
    class Silent(SparseTargets):
        alive = 0

    assert "100%" in watch(Silent).diagnosis("dead-units").problem
