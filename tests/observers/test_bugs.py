"""Real training with one silent bug each, in several spellings. Each must be found by its own rule, and no other."""

import copy
import warnings
from itertools import cycle, islice

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.optim import lr_scheduler
from torch.utils.data import DataLoader, IterableDataset

from tests.observers.loops import Halting, Images, Loop, Net, Regression, Sliced, Tokens, mlp, watch
from tests.observers.verdicts import BACKWARD, MODEL, OPTIMIZER, STEP, Bugs, assert_found

pytestmark = pytest.mark.filterwarnings("ignore:Using a target size")

bug = Bugs()


@bug("missing-zero-grad", names="stem.weight")
class NeverZeroes(Loop):
    def zero(self):
        pass


@bug("missing-zero-grad")
class ZeroesOnceAnEpochAndClips(Tokens):
    def zero(self):
        if self.step % 20 == 0:
            self.optimizer.zero_grad()

    def update(self):
        nn.utils.clip_grad_norm_(self.model.parameters(), 0.5)
        self.optimizer.step()


@bug("missing-zero-grad", names="head.weight")
class ZeroesOnlyPartOfTheModel(Loop):
    def zero(self):
        self.model.stem.zero_grad()
        self.model.body.zero_grad()


@bug("missing-zero-grad", by=50)
class StopsZeroingLate(Loop):
    def zero(self):
        if self.step < 37:
            self.optimizer.zero_grad()


@bug("missing-zero-grad")
class ClosureNeverZeroes(Loop):
    def train_step(self, x, y):
        def closure():
            loss = self.loss(x, y)
            loss.backward()
            return loss

        return self.optimizer.step(closure)


@bug("missing-zero-grad")
class AccumulatesAndNeverZeroes(Sliced):
    def zero(self):
        pass

    def update(self):
        if self.step % 4 == 3:
            self.optimizer.step()


@bug("missing-optimizer-step", by=None, names="weight")
class NeverSteps(Sliced):
    def update(self):
        pass


@bug("missing-optimizer-step", by=25, names="never steps")
class BeginsASecondEpochWithoutAStep(NeverSteps):
    batches = Loop.batches


@bug("missing-optimizer-step", by=525, names="never steps")
class StreamsWithoutAStep(NeverSteps):
    epochs = 1

    def batches(self):
        rows = zip(self.x, self.y, strict=True)

        class Endless(IterableDataset):
            def __iter__(self):
                return cycle(rows)

        return islice(DataLoader(Endless(), 8), 530)


@bug("missing-optimizer-step", by=35, names="never steps")
class StepsOnlyItsSchedulerInALongEpoch(Loop):
    epochs, batch_size = 1, 8

    def prepare(self):
        self.scheduler = torch.optim.lr_scheduler.CosineAnnealingLR(self.optimizer, 80)

    def update(self):
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")
            self.scheduler.step()


@bug("missing-optimizer-step", by=35, names="never steps")
class ValidatesWithinALongEpochAndNeverSteps(Loop):
    epochs, batch_size = 1, 8

    def update(self):
        if self.step % 10 == 9:
            self.end_epoch()
            self.begin_epoch()


@bug("missing-optimizer-step", by=None)
class NeitherStepsNorZeroes(NeverSteps):
    def zero(self):
        pass


@bug("missing-optimizer-step", by=59)
class StopsStepping(Loop):
    def update(self):
        if self.step < 25:
            self.optimizer.step()


@bug("missing-optimizer-step", by=None, names="head")
class ForgetsTheSecondOptimizer(Loop):
    def make_optimizer(self):
        self.second = torch.optim.SGD(self.model.head.parameters(), 0.1)
        return torch.optim.Adam([*self.model.stem.parameters(), *self.model.body.parameters()])

    def zero(self):
        self.model.zero_grad()


@bug("missing-optimizer-step", by=25, names="GradScaler")
class ScalerSkipsEveryStep(Loop):
    line = STEP

    def prepare(self):
        self.scaler = torch.amp.GradScaler("cpu")

    def train_step(self, x, y):
        self.zero()
        loss = self.loss(x, y) * float("inf")
        self.scaler.scale(loss).backward()
        self.scaler.step(self.optimizer)
        self.scaler.update()
        return loss


@bug("parameters-not-updated", names="cleared between")
class ZeroesInPlaceBeforeTheStep(Loop):
    def make_optimizer(self):
        return torch.optim.AdamW(self.model.parameters(), 1e-2, weight_decay=0.1)

    def update(self):
        for parameter in self.model.parameters():
            parameter.grad.zero_()
        self.optimizer.step()


@bug("parameters-not-updated", names="stem.weight")
class DetachesASmallStem(Loop):
    def loss(self, x, y):
        return F.cross_entropy(self.model.head(self.model.body(self.model.stem(x).detach())), y)


@bug("parameters-not-updated", by=50, names="body.0.weight")
class DetachesLate(Loop):
    def loss(self, x, y):
        features = self.model.body(self.model.stem(x))
        return F.cross_entropy(self.model.head(features.detach() if self.step > 33 else features), y)


@bug("parameters-not-updated", names="is 0")
class RateOfZero(Loop):
    line = OPTIMIZER

    rate = 0.0


@bug("parameters-not-updated", names="bfloat16")
class RoundsUpdatesAway(Tokens):
    line = OPTIMIZER

    def make_model(self):
        return super().make_model().bfloat16()

    def make_optimizer(self):
        return torch.optim.SGD(self.model.parameters(), 1e-4)


@bug("parameters-not-updated", by=None, names="no longer change")
class UpdatesStopArriving(Halting):
    pass


@bug("parameters-not-in-optimizer", names="head.weight")
class LeavesTheHeadOut(Loop):
    def make_optimizer(self):
        return torch.optim.Adam([*self.model.stem.parameters(), *self.model.body.parameters()])


@bug("parameters-not-in-optimizer", names="tokens.weight")
class ReplacesTheEmbedding(Tokens):
    def prepare(self):
        self.model.tokens = nn.Embedding(310, 16)


@bug("parameters-not-in-optimizer", by=45, names="head.weight")
class ReplacesTheHeadLate(Loop):
    def zero(self):
        if self.step == 30:
            self.model.head = nn.Linear(32, 3)
        self.optimizer.zero_grad()


@bug("parameters-not-in-optimizer")
class TrainsACopy(Loop):
    def prepare(self):
        self.original, self.model = self.model, copy.deepcopy(self.model)


@bug("parameters-not-in-optimizer", names="Linear")
class KeepsLayersInAList(Loop):
    def prepare(self):
        self.layers = [nn.Linear(32, 32), nn.Linear(32, 32)]

    def loss(self, x, y):
        hidden = self.model.body(self.model.stem(x))
        for layer in self.layers:
            hidden = layer(hidden).tanh()
        return F.cross_entropy(self.model.head(hidden), y)


@bug("parameters-not-in-optimizer", names="Linear")
class ForgetsTheDecoder(Loop):
    def prepare(self):
        self.decoder = nn.Linear(3, 8)

    def loss(self, x, y):
        return F.mse_loss(self.decoder(self.model(x)), x)


@bug("training-in-eval-mode", by=30)
class StaysInEvalModeAfterValidating(Images):
    def begin_epoch(self):
        pass


@bug("training-in-eval-mode", names="block")
class PretrainedPartIsInEvalMode(Tokens):
    def begin_epoch(self):
        self.model.train()
        self.model.block.eval()


@bug("evaluating-in-train-mode", names="body.1")
class ValidatesWithDropoutOn(Sliced):
    def end_epoch(self):
        self.validate()


@bug("evaluating-in-train-mode", by=None)
class ValidatesOnceInInferenceMode(Loop):
    epochs = 1

    def end_epoch(self):
        with torch.inference_mode():
            self.log(self.step, val_accuracy=(self.model(self.x).argmax(1) == self.y).float().mean().item())


@bug("evaluating-in-train-mode")
class ValidatesWithGradientsOnALoader(Loop):
    def prepare(self):
        self.training, self.held_out = self.loader(), self.loader(shuffle=False)

    def batches(self):
        return self.training

    def end_epoch(self):
        self.log(self.step, val_loss=sum(self.loss(*batch).item() for batch in self.held_out))


@bug("evaluating-in-train-mode")
class ValidatesWithGradientsAndBatchNorm(Images):
    line = BACKWARD  # Such a pass shows only at the next backward.

    def end_epoch(self):
        self.log(self.step, val_loss=self.loss(self.x[:64], self.y[:64]).item())


@bug("evaluating-in-train-mode", by=40)
class ForgetsEvalModeLater(Images):
    def end_epoch(self):
        self.model.train(self.epoch > 0)
        self.validate()


@bug("double-softmax", names="3.weight")
class SoftmaxLayerAtTheEnd(Loop):
    def make_model(self):
        return nn.Sequential(*mlp(), nn.Softmax(-1))


@bug("double-softmax")
class SoftmaxReshapedAndSmoothed(Tokens):
    def loss(self, x, y):
        return F.cross_entropy(self.model(x).softmax(-1).transpose(1, 2), y, label_smoothing=0.1)


@bug("double-softmax", names="sigmoid")
class SigmoidBeforeLogitLoss(Regression):
    def loss(self, x, y):
        return F.binary_cross_entropy_with_logits(self.model(x).sigmoid().squeeze(1), (y > 0).float())


@bug("loss-shape-mismatch", names="[32, 1]")
class L1Broadcasts(Regression):
    def loss(self, x, y):
        return F.l1_loss(self.model(x), y)


@bug("loss-shape-mismatch")
class HuberTargetIsAColumn(Regression):
    def loss(self, x, y):
        return F.huber_loss(self.model(x).squeeze(1), y[:, None])


@bug("loss-shape-mismatch")
class HandWrittenErrorBroadcasts(Regression):
    line = BACKWARD

    def loss(self, x, y):
        return ((y - self.model(x)) ** 2).mean()


@bug("labels-all-ignored", names="-100")
class EveryLabelIsMasked(Tokens):
    def loss(self, x, y):
        return super().loss(x, torch.full_like(y, -100))


@bug("labels-all-ignored", by=40)
class LabelsArePaddingFromSomePointOn(Tokens):
    def loss(self, x, y):
        labels = y.flatten() * (self.step < 31)
        return F.cross_entropy(self.model(x).flatten(0, 1), labels, ignore_index=0, reduction="sum")


@bug("repeated-batch", names="DataLoader")
class MakesANewIteratorEachStep(Loop):
    def batches(self):
        return (next(iter(self.loader(shuffle=False))) for _ in range(20))


@bug("repeated-batch", names="never got")
class UsesAStaleVariable(Tokens):
    def train_step(self, x, y):
        self.first = getattr(self, "first", (x, y))
        return super().train_step(*self.first)


@bug("repeated-batch", by=59, names="slice")
class IndexStopsAdvancing(Loop):
    line = MODEL

    def batches(self):
        for _ in range(20):
            start = 32 * min(self.step, 15)
            yield self.x[start : start + 32], self.y[start : start + 32]


@bug("scheduler-not-stepped", by=125, names="StepLR")
class NeverStepsTheScheduler(Loop):
    epochs = 7

    def prepare(self):
        self.scheduler = lr_scheduler.StepLR(self.optimizer, 3)


@bug("scheduler-not-stepped", names="OneCycleLR")
class NeverStepsOneCycle(Sliced):
    def prepare(self):
        self.scheduler = lr_scheduler.OneCycleLR(self.optimizer, 1e-2, total_steps=60)


@bug("unnormalized-inputs", names="input of 0")
class RawPixels(Images):
    rate = 1e-4

    def make_model(self):
        return nn.Sequential(nn.Conv2d(1, 12, 3), nn.ReLU(), nn.Flatten(), nn.Linear(192, 3))

    def loss(self, x, y):
        return super().loss(x * 255, y)


@bug("unnormalized-inputs")
class OneFeatureInItsOwnUnits(Regression):
    rate = 1e-4

    def loss(self, x, y):
        return super().loss(x + torch.tensor([0.0] * 7 + [1990.0]), y)


@bug("dead-units", names="body.0")
class NegativeBias(Loop):
    def prepare(self):
        nn.init.constant_(self.model.body[0].bias, -20)


@pytest.mark.parametrize(("loop", "rule", "by", "names"), bug.cases)
def test_the_bug_is_found(loop, rule, by, names):
    assert_found(loop, rule, by, names)


@pytest.mark.parametrize(
    "loop",
    [NeverZeroes, NeverSteps, ZeroesInPlaceBeforeTheStep, DetachesASmallStem, RoundsUpdatesAway, LeavesTheHeadOut,
     PretrainedPartIsInEvalMode, ValidatesWithDropoutOn, SoftmaxLayerAtTheEnd, L1Broadcasts, EveryLabelIsMasked,
     MakesANewIteratorEachStep, NeverStepsOneCycle, RawPixels, NegativeBias],
)  # fmt: skip
def test_ten_steps_are_enough(loop):
    class Trial(loop):
        epochs = 1

        def batches(self):
            return (batch for _, batch in zip(range(10), super().batches(), strict=False))

    rule = next(case.values[1] for case in bug.cases if case.values[0] is loop)
    assert rule in watch(Trial).flagged


def test_a_bug_that_begins_after_a_thousand_steps_is_found():
    def train(log):
        model = Net()
        optimizer = torch.optim.SGD(model.parameters(), 0.01)
        for step in range(1100):
            model.train(step < 1050)
            optimizer.zero_grad()
            F.cross_entropy(model(torch.randn(8, 8)), torch.randint(3, (8,))).backward()
            optimizer.step()

    watched = watch(train)
    assert watched.diagnosis("training-in-eval-mode").step == 1050
    assert watched.loop.sampled_steps < 250


def test_not_learning_is_shown_under_its_cause():
    class Longer(NeverSteps):
        epochs = 12

    watched = watch(Longer, detectors=None)
    assert watched.diagnosis("not-learning").explained_by == "missing-optimizer-step"
