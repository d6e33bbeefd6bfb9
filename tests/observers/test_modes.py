"""Train and eval mode where there is no layer to ask, or where only some of the model is switched."""

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.optim import swa_utils
from torch.utils.data import DataLoader, TensorDataset

from mlflow_doctor.collect.torch.recording.loaders import Loaders
from tests.observers.loops import Images, Loop, Net, data, mlp, watch
from tests.observers.verdicts import Bugs, LookAlikes, assert_found, assert_quiet

bug, healthy = Bugs(), LookAlikes()


class Functional(nn.Module):
    def __init__(self, rate=0.3):
        super().__init__()
        self.first, self.last, self.rate = nn.Linear(8, 32), nn.Linear(32, 3), rate

    def forward(self, x):
        return self.last(F.dropout(self.first(x).relu(), p=self.rate, training=self.training))


class NotToldTheMode(Functional):
    def forward(self, x):
        return self.last(F.dropout(self.first(x).relu(), 0.3))


class DropsOnPurpose(Functional):
    def forward(self, x):
        return self.last(F.dropout(self.first(x).relu(), 0.3, training=True))


class AsksTheModeItself(Functional):
    def forward(self, x):
        hidden = self.first(x).relu() + 0.1 * torch.randn(32)
        return self.last(F.dropout(hidden, 0.3) if self.training else hidden)


@healthy
class UsesFunctionalDropout(Loop):
    def make_model(self):
        return Functional()


@bug("training-in-eval-mode", by=30, names="Functional")
class StaysInEvalMode(UsesFunctionalDropout):
    def begin_epoch(self):
        pass


@healthy
class StaysInEvalModeWithARateOfZero(StaysInEvalMode):
    def make_model(self):
        return Functional(rate=0.0)


@bug("evaluating-in-train-mode", names="dropout()")
class NeverCallsEval(UsesFunctionalDropout):
    def end_epoch(self):
        self.validate()


class LeavesOutTheTrainingArgument(Loop):
    def make_model(self):
        return NotToldTheMode()


@healthy
class AlwaysDropsOnPurpose(Loop):
    def make_model(self):
        return DropsOnPurpose()


@healthy
class GuardsTheCall(Loop):
    def make_model(self):
        return AsksTheModeItself()


def held_out(x, y):
    return DataLoader(TensorDataset(x, y), 32)


@bug("evaluating-in-train-mode", names="Net")
class SwitchesOnlyTheEncoder(Loop):
    def make_optimizer(self):
        self.model, self.head = mlp(outputs=8), Net(norm=True)
        return torch.optim.Adam([*self.model.parameters(), *self.head.parameters()])

    def loss(self, x, y):
        return F.cross_entropy(self.head(self.model(x)), y)

    def validate(self):
        with torch.no_grad():
            self.log(self.step, val_loss=sum(self.loss(*batch).item() for batch in held_out(*data(64))))


@bug("evaluating-in-train-mode", by=None)
class ClosingTestIsInTrainMode(Images):
    def end_epoch(self):
        super().end_epoch()
        self.model.train()
        if self.epoch == self.epochs - 1:
            with torch.no_grad():
                self.log(self.step, test_loss=sum(self.loss(*batch).item() for batch in held_out(self.x, self.y)))


@healthy
class RecalibratesOnANewLoader(Images):
    def end_epoch(self):
        swa_utils.update_bn(held_out(self.x, self.y), self.model)


@healthy
class ValidatesAndThenRecalibrates(RecalibratesOnANewLoader):
    def end_epoch(self):
        Images.end_epoch(self)
        super().end_epoch()


@healthy
class RecalibratesByHandAndThenValidates(Images):
    def end_epoch(self):
        with torch.no_grad():
            for x, _ in held_out(self.x, self.y):
                self.model(x)
        self.log(self.step, rate=self.rate)
        super().end_epoch()


@healthy
class DrawsPreviewsFromAGeneratorWithDropout(Loop):
    def make_optimizer(self):
        self.critic = nn.Linear(3, 3)
        self.second = torch.optim.Adam(self.critic.parameters())
        return super().make_optimizer()

    def loss(self, x, y):
        return F.cross_entropy(self.critic(self.model(x)), y)

    def update(self):
        self.optimizer.step()
        self.second.step()
        self.second.zero_grad()

    @torch.no_grad()
    def end_epoch(self):
        self.model(next(iter(held_out(*data(8))))[0])


@healthy
class LabelsAPoolOnEachStep(Images):
    def batches(self):
        for (x, y), (unlabelled, _) in zip(self.loader(), held_out(*self.make_data()), strict=True):
            with torch.no_grad():
                guess = self.model(unlabelled).argmax(1)
            yield torch.cat([x, unlabelled]), torch.cat([y, guess])

    def end_epoch(self):
        pass


@pytest.mark.parametrize(("loop", "rule", "by", "names"), bug.cases)
def test_the_bug_is_found(loop, rule, by, names):
    assert_found(loop, rule, by, names)


def test_a_dataset_is_not_taken_for_a_freed_one_at_the_same_address():
    loaders, seen = Loaders(), {}
    for _ in range(20):
        iterator = iter(held_out(*data(4)))
        loaders.note_batch(iterator, None, with_gradients=True)
        seen[loaders.fetching.dataset] = id(iterator._dataset)
        del iterator
    assert len(seen) == 20 > len(set(seen.values()))


@pytest.mark.parametrize("loop", healthy.cases)
def test_it_stays_quiet(loop):
    assert_quiet(loop)


def test_dropout_that_stays_on_in_eval_mode_is_info():
    found = watch(LeavesOutTheTrainingArgument).diagnosis("evaluating-in-train-mode")
    assert found.severity == "info" and "F.dropout" in found.explanation
