"""Gradients that never reach a step, and methods that hold some back on purpose."""

import pytest
import torch
import torch.nn.functional as F
from torch import nn

from mlflow_doctor.collect.loop.sampler import Sampler
from tests.observers.loops import Halting, Loop, Net, mlp, watch
from tests.observers.verdicts import MODEL, Bugs, LookAlikes, assert_found, assert_quiet

bug, healthy = Bugs(), LookAlikes()


@bug("missing-optimizer-step", by=None, names="79 of the 80 batches")
class StepsOutsideTheLoopOverBatches(Loop):
    batch_size = 8

    def update(self):
        pass

    def end_epoch(self):
        self.optimizer.step()


@bug("missing-optimizer-step", by=45, names="3 of the 4 batches")
class ZeroesInsideTheAccumulation(Loop):
    def update(self):
        if self.step % 4 == 3:
            nn.utils.clip_grad_norm_(self.model.parameters(), 0.1)
            self.optimizer.step()


@bug("missing-optimizer-step", by=45, names="3 of the 4 batches")
class ZeroesInPlaceBeforeTheLastBatch(ZeroesInsideTheAccumulation):
    def zero(self):
        if self.step % 4 == 3:
            self.model.zero_grad(set_to_none=False)


@bug("missing-optimizer-step", by=45, names="1 of the 2 batches")
class ZeroesInsideAnAccumulationOfTwo(Loop):
    def update(self):
        if self.step % 2:
            self.optimizer.step()


@healthy
class NowAndThenProjectsOntoTheBatchBefore(Loop):
    def update(self):
        if self.step % 12 == 11:
            for parameter in self.model.parameters():
                parameter.grad.mul_(0.5)
        if self.step % 2:
            self.optimizer.step()


@healthy
class DropsWhatIsLeftOfAnEpoch(Loop):
    epochs, batch_size = 12, 92

    def begin_epoch(self):
        self.step = 0
        self.optimizer.zero_grad()

    def zero(self):
        pass

    def update(self):
        if self.step == 3:
            self.optimizer.step()
            self.optimizer.zero_grad()

    def end_epoch(self):
        pass


@healthy
class AddsUpGradientsByHand(Loop):
    def update(self):
        gradients = [each.grad.clamp(-1, 1) for each in self.model.parameters()]
        self.sums = [a + b for a, b in zip(gradients, self.sums, strict=True)] if self.step % 4 else gradients
        if self.step % 4 == 3:
            for parameter, total in zip(self.model.parameters(), self.sums, strict=True):
                parameter.grad.copy_(total)
            self.optimizer.step()


@healthy
class AdaptsOnOneBatchAndLearnsFromTheNext(Loop):
    def update(self):
        if self.step % 2 == 0:
            self.kept = [each.detach().clone() for each in self.model.parameters()]
        for parameter, kept in zip(self.model.parameters(), self.kept, strict=True):
            parameter.data = kept if self.step % 2 else kept - 0.1 * parameter.grad
        if self.step % 2:
            self.optimizer.step()


@bug("parameters-not-updated", names="backward is never called")
class NeverCallsBackward(Loop):
    def train_step(self, x, y):
        self.zero()
        loss = self.loss(x, y)
        self.update()
        return loss


@healthy
class AssignsGradientsWithoutBackward(Loop):
    def train_step(self, x, y):
        loss, parameters = self.loss(x, y), list(self.model.parameters())
        for parameter, gradient in zip(parameters, torch.autograd.grad(loss, parameters), strict=True):
            parameter.grad = gradient
        if self.step == 59:  # so that there is a loop to report on
            self.loss(x, y).backward()
        self.update()
        return loss


@healthy
class WindsTheOptimizerForwardFirst(Loop):
    def prepare(self):
        for _ in range(30):
            self.optimizer.step()
        self.log(0, rate=self.rate)


@healthy
class MovesTheWeightsByForwardPassesAlone(Loop):
    @torch.no_grad()
    def train_step(self, x, y):
        self.zero()
        for parameter in self.model.parameters():
            parameter += 1e-3 * torch.randn_like(parameter)
        self.update()
        if self.step == 59:  # so that there is a loop to report on
            with torch.enable_grad():
                self.loss(x, y).backward()
            self.update()
        return self.loss(x, y)


@healthy
class WindsForwardAndMeasuresTheLossFirst(WindsTheOptimizerForwardFirst):
    def prepare(self):
        super().prepare()
        self.log(0, loss=1.1)
        self.log(1, loss=1.1)
        self.step = 2


@bug("parameters-not-updated", by=None, names="exactly 0")
class ClipsToZero(Loop):
    def update(self):
        nn.utils.clip_grad_norm_(self.model.parameters(), 0.0)
        self.optimizer.step()


class AddsASecondLossAsANumber(Loop):
    def make_model(self):
        model = Net()
        model.box = nn.Linear(32, 2)
        return model

    def loss(self, x, y):
        features = self.model.body(self.model.stem(x))
        return F.cross_entropy(self.model.head(features), y) + nn.MSELoss()(self.model.box(features), x[:, :2]).item()


@healthy
class SecondLossStartsInTheThirdEpoch(AddsASecondLossAsANumber):
    def loss(self, x, y):
        features = self.model.body(self.model.stem(x))
        losses = [F.cross_entropy(self.model.head(features), y), F.mse_loss(self.model.box(features), x[:, :2])]
        return sum(losses[: 1 + (self.epoch > 1)])


@bug("parameters-not-updated", names="does run")
class CutsOffASmallModelOfTheSameClass(Loop):
    def make_optimizer(self):
        self.model, self.encoder = mlp(width=128), mlp(outputs=8, width=8)
        return torch.optim.Adam([*self.model.parameters(), *self.encoder.parameters()])

    def loss(self, x, y):
        return super().loss(torch.tensor(self.encoder(x).tolist()), y)


@healthy
class TakesFeaturesFromTheLayerBelowTheTop(Loop):
    def make_model(self):
        return nn.ModuleDict({"layers": nn.ModuleList(nn.Linear(8, 8) for _ in range(6)), "head": nn.Linear(8, 3)})

    def loss(self, x, y):
        states = [x]
        for layer in self.model.layers:
            states.append(states[-1] + layer(states[-1]).tanh())
        return F.cross_entropy(self.model.head(states[-2]), y)


@healthy
class IgnoresAnAuxiliaryOutput(Loop):
    def make_model(self):
        return nn.ModuleDict({"stem": nn.Linear(8, 8), "AuxLogits": nn.Linear(8, 3), "rest": mlp()})

    def loss(self, x, y):
        features = self.model.stem(x)
        self.model.AuxLogits(features)
        return F.cross_entropy(self.model.rest(features), y)


@healthy
class LbfgsHasConverged(Loop):
    def make_optimizer(self):
        self.model = nn.Linear(8, 3)
        return torch.optim.LBFGS(self.model.parameters(), line_search_fn="strong_wolfe")

    def batches(self):
        return [(self.x, self.y)] * 10

    def train_step(self, x, y):
        def closure():
            self.zero()
            loss = self.loss(x, y) + 0.01 * self.model.weight.square().sum()
            loss.backward()
            return loss

        return self.optimizer.step(closure)


@bug("parameters-not-in-optimizer", by=None, names="unfrozen after")
class UnfreezesWhatTheOptimizerNeverGot(Loop):
    epochs = 6

    def make_optimizer(self):
        self.model.requires_grad_(False).head.requires_grad_(True)
        return torch.optim.Adam(self.model.head.parameters())

    def end_epoch(self):
        self.model.requires_grad_(True)


@bug("parameters-not-in-optimizer", names="[3, 16]")
class BuildsTheHeadInForward(Loop):
    line = MODEL

    def make_model(self):
        return mlp(outputs=16)

    def loss(self, x, y):
        return F.cross_entropy(nn.Linear(16, 3)(self.model(x)), y)


@healthy
class BuildsAFixedFilterInForward(Loop):
    def loss(self, x, y):
        blur = nn.Linear(3, 3, bias=False)
        blur.weight.data = torch.eye(3) + 0.1
        return F.cross_entropy(blur(self.model(x)), y)


@healthy
class AugmentsWithARandomLayer(Loop):
    def loss(self, x, y):
        return super().loss(x + 0.1 * nn.Linear(8, 8)(x), y)


@healthy
class CondensesADatasetThroughRandomNetworks(Loop):
    def make_optimizer(self):
        self.images = nn.Parameter(torch.randn(10, 8))
        return torch.optim.SGD([self.images], 0.1)

    def loss(self, x, y):
        network = mlp(outputs=16)
        return (network(self.images).mean(0) - network(x).mean(0)).square().sum()

    def end_epoch(self):
        pass


@healthy
class AdaptsANewHeadToEachTask(BuildsTheHeadInForward):
    def loss(self, x, y):
        head, features = nn.Linear(16, 3, bias=False), self.model(x)
        (slope,) = torch.autograd.grad(F.cross_entropy(head(features[:16]), y[:16]), head.weight, create_graph=True)
        return F.cross_entropy(F.linear(features[16:], head.weight - slope), y[16:])

    def end_epoch(self):
        pass


@pytest.mark.parametrize(("loop", "rule", "by", "names"), bug.cases)
def test_the_bug_is_found(loop, rule, by, names):
    assert_found(loop, rule, by, names)


@pytest.mark.parametrize("loop", healthy.cases)
def test_it_stays_quiet(loop):
    assert_quiet(loop)


def test_a_loss_that_is_cut_off_from_everything_is_critical():
    class Rewraps(Loop):
        def loss(self, x, y):
            return torch.tensor(super().loss(x, y).item(), requires_grad=True)

    found = watch(Rewraps).diagnosis("parameters-not-updated")
    assert found.severity == "critical" and ".item()" in found.suggestions[0]


def test_a_deep_model_is_seen_to_stop_moving_at_the_next_samples(monkeypatch):
    """No cheap sign gives it away, and a run this short may be over before the real budget pays for a pair."""
    monkeypatch.setattr(Sampler, "_can_afford", lambda _, step: step == 17 or step % 3 == 0)

    class Halts(Halting):
        last_real_step = 14

        def make_model(self):
            return nn.Sequential(*[nn.Sequential(nn.Linear(8, 8), nn.LayerNorm(8)) for _ in range(10)], mlp())

    assert "no longer change" in watch(Halts).diagnosis("parameters-not-updated").problem


def test_a_small_head_that_runs_without_a_gradient_is_info():
    found = watch(AddsASecondLossAsANumber).diagnosis("parameters-not-updated")
    assert found.severity == "info" and "box.weight" in found.problem and "does run" in found.explanation
