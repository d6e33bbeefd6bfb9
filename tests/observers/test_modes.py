"""Train and eval mode where there is no layer to ask, or where only some of the model is switched."""

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.optim import swa_utils
from torch.utils.data import DataLoader, TensorDataset

from mlflow_doctor import Doctor
from mlflow_doctor.collect.torch.recording.loaders import Loaders
from mlflow_doctor.rules.loop.training_in_eval_mode import TrainingInEvalMode
from tests.observers.loops import Images, Loop, Net, Sliced, data, mlp, watch
from tests.observers.verdicts import Bugs, LookAlikes, assert_found, assert_only_info, assert_quiet, source_at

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


def _train(model, between=lambda step: None):
    """Return the finding of 30 steps of training, with a call between each two."""
    optimizer = torch.optim.SGD(model.parameters(), 0.1)
    with Doctor(probe=True, detectors=[TrainingInEvalMode]) as doctor:
        for step in range(30):
            optimizer.zero_grad()
            model(torch.randn(4, 8)).square().mean().backward()
            optimizer.step()
            between(step)
    (found,) = doctor.report().diagnoses
    return found


def _block():
    return nn.Sequential(nn.Linear(8, 8), nn.Dropout(0.1))


@pytest.fixture
def patched():
    """As after `import mlflow`, torch is patched before the script builds its model."""
    Doctor(probe=True).close()


def test_the_eval_call_that_was_never_undone_is_named_and_the_class_is_no_name(patched):
    model, teacher = _block(), _block()

    def between(step):
        if step == 0:
            model.eval()  # undone
            model.train()
        elif step == 2:
            model.train(False)  # never undone
        elif step > 2:
            model.eval()  # changes nothing
            teacher.train().eval()

    found = _train(model, between)
    assert "# never undone" in source_at(found)
    assert (found.problem, found.evidence[0].metric) == (
        "The model is trained in eval mode",
        "a model of class Sequential",
    )


def test_an_eval_call_before_the_run_on_a_wrapper_or_on_a_part(patched):
    wrapped = nn.DataParallel(_block()).eval()
    assert "DataParallel" in source_at(_train(wrapped))
    model = nn.Sequential(_block(), _block().requires_grad_(False), _block())
    model[0].eval()
    model[1].eval()
    found = _train(model)
    assert "model[0]" in source_at(found) and found.problem == "Part of the model is trained in eval mode: 0"


def test_a_pretrained_model_is_in_eval_mode_from_the_line_that_loads_it(patched, tmp_path):
    transformers = pytest.importorskip("transformers")
    config = transformers.GPT2Config(n_layer=1, n_head=1, n_embd=8, vocab_size=8, n_positions=8)
    transformers.GPT2Model(config).save_pretrained(tmp_path)
    model = transformers.GPT2Model.from_pretrained(tmp_path)
    forward = model.forward
    model.forward = lambda rows: forward(inputs_embeds=rows[None]).last_hidden_state
    assert "from_pretrained" in source_at(_train(model))


class HasASecondSet(Loop):
    """Each epoch ends with 20 steps in eval mode on other data."""

    def prepare(self):
        self.first, self.second = self.loader(), held_out(self.x + 0.2, self.y)

    def batches(self):
        yield from self.first
        self.model.eval()
        yield from self.second


class HasASecondSetOfSlices(HasASecondSet):
    def prepare(self):
        self.first, self.second = list(Sliced.batches(self)), [(x + 0.2, y) for x, y in Sliced.batches(self)]


@pytest.mark.parametrize("loop", [HasASecondSet, HasASecondSetOfSlices])
def test_eval_mode_for_a_second_set_is_info(loop):
    assert_only_info(loop, "training-in-eval-mode")


@pytest.mark.parametrize("base", [HasASecondSet, HasASecondSetOfSlices])
def test_eval_mode_that_outlasts_the_second_set_is_a_warning(base):
    class NeverGoesBack(base):
        def begin_epoch(self):
            pass

    assert "training-in-eval-mode" in watch(NeverGoesBack).flagged


@pytest.mark.parametrize("make", [Net, mlp], ids=["of its class", "of another class"])
def test_the_second_set_of_one_model_does_not_excuse_another_model(make):
    class LeavesAnotherInEvalMode(HasASecondSet):
        def make_optimizer(self):
            self.other = make().eval()
            return torch.optim.Adam([*self.model.parameters(), *self.other.parameters()])

        def loss(self, x, y):
            return super().loss(x, y) + F.cross_entropy(self.other(x), y)

    assert watch(LeavesAnotherInEvalMode).flagged == {"training-in-eval-mode"}


def test_models_in_training_mode_do_not_outvote_one_of_their_class():
    class Ensemble(Loop):
        epochs = 1

        def make_optimizer(self):
            self.members = [self.model, Net().eval(), Net()]
            return torch.optim.Adam([weight for each in self.members for weight in each.parameters()])

        def loss(self, x, y):
            return sum(F.cross_entropy(each(x), y) for each in self.members)

    assert "training-in-eval-mode" in watch(Ensemble).flagged


def test_steps_in_eval_mode_that_give_the_validation_loss_are_a_warning_with_no_loader():
    class StepsWhileItValidates(Sliced):
        def validate(self):
            self.log(self.step, val_loss=sum(self.train_step(x + 0.2, y).item() for x, y in self.batches()))

    assert watch(StepsWhileItValidates).flagged == {"training-in-eval-mode"}


@pytest.mark.parametrize("base", [Loop, Sliced])
def test_eval_mode_that_is_left_on_after_a_validation_inside_the_epoch_is_a_warning(base):
    class ValidatesInsideTheEpoch(base):
        def zero(self):
            super().zero()
            if self.step % 20 == 8:
                self.end_epoch()

    assert watch(ValidatesInsideTheEpoch).flagged == {"training-in-eval-mode"}
