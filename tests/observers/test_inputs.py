"""Faults in the data that reaches the model: its size, and a batch that never changes."""

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from accelerate.data_loader import prepare_data_loader
from torch import nn
from torch.utils.data import DataLoader, IterableDataset, TensorDataset

from mlflow_doctor import testing
from mlflow_doctor.core.evidence.batches import SplitInputs
from mlflow_doctor.rules.batches import PreprocessingMismatch
from tests.observers.loops import Images, Loop, Tokens, data, mlp, watch
from tests.observers.verdicts import MODEL, Bugs, LookAlikes, assert_found, assert_only_info, assert_quiet

bug, healthy = Bugs(), LookAlikes()


class Sequences(nn.Module):
    def __init__(self, kind):
        super().__init__()
        self.reader, self.out = kind(2, 12, batch_first=True), nn.Linear(12, 3)

    def forward(self, x):
        return self.out(self.reader(x.view(-1, 4, 2))[0][:, -1])


@bug("unnormalized-inputs", by=35)
class ScalingIsLostInTheSecondStage(Loop):
    rate = 1e-3

    def loss(self, x, y):
        return super().loss(x * (5000 if self.epoch else 1), y)


@healthy
class OneBatchInFiveIsLarge(Loop):
    rate = 1e-3

    def loss(self, x, y):
        return super().loss(x * (80 if self.step % 5 == 4 else 1), y)


@healthy
class InputsGrowOverACurriculum(Loop):
    rate = 1e-3

    def loss(self, x, y):
        return super().loss(x * (1 + self.step), y)


@bug("unnormalized-inputs", names="input of reader'")
class RawSeriesIntoAnLstm(Loop):
    def make_model(self):
        return Sequences(nn.LSTM)

    def loss(self, x, y):
        return super().loss(x + 900, y)


@bug("unnormalized-inputs", names="input of rest.0")
class RawColumnsBesideEmbeddedOnes(Loop):
    offset, rate = 700, 1e-4

    def make_model(self):
        return nn.ModuleDict({"kinds": nn.Embedding(2, 3), "rest": mlp()})

    def loss(self, x, y):
        columns = [self.model.kinds((x[:, 0] > 0).long()), x[:, :5] + self.offset]
        return F.cross_entropy(self.model.rest(torch.cat(columns, 1)), y)


@healthy
class ScaledColumnsBesideEmbeddedOnes(RawColumnsBesideEmbeddedOnes):
    offset = 0


@bug("unnormalized-inputs", names="from data of size")
class RawDataThroughAFrozenBackbone(Loop):
    scale = 500

    def make_data(self):
        x, y = data()
        return x * self.scale, y

    def make_model(self):
        return nn.Sequential(nn.Linear(8, 8).requires_grad_(False), nn.Linear(8, 3))


@healthy
class FrozenBackboneThatScalesItsInput(RawDataThroughAFrozenBackbone):
    def loss(self, x, y):
        return super().loss(x / self.scale, y)


@healthy
class FrozenBackboneWithLargeFeatures(RawDataThroughAFrozenBackbone):
    scale = 1

    def prepare(self):
        self.model[0].weight.mul_(200)


@healthy
class DecibelsIntoALayerWithBatchNorm(Images):
    def loss(self, x, y):
        return super().loss(-90 * x, y)


@bug("unnormalized-inputs")
class DecibelsIntoAFrozenBatchNorm(DecibelsIntoALayerWithBatchNorm):
    rate = 1e-4

    def begin_epoch(self):
        self.model.train()[1].requires_grad_(False).eval()


class Stuck(Loop):
    """Every batch is `self.batch()`."""

    epochs = 2

    def batches(self):
        return (self.batch() for _ in range(20))


class CopiesTheSameRowsOfAnArray(Stuck):
    def prepare(self):
        self.table = np.random.default_rng(0).normal(size=(640, 8))

    def batch(self):
        return torch.tensor(self.table[:32], dtype=torch.float32), torch.tensor(self.table[:32, :3].argmax(1))


@bug("repeated-batch", names="DataLoader has 20")
class AugmentsTheFirstBatchOfANewIterator(Stuck):
    def batch(self):
        x, y = next(iter(self.loader(shuffle=False)))
        return x + 0.1 * torch.randn_like(x), y


class FullBatchOnTheFirstFifth(Stuck):
    def batch(self):
        return self.x[:128], self.y[:128]

    @torch.no_grad()
    def validate(self):
        self.log(self.step, val_loss=self.loss(self.x[-128:], self.y[-128:]).item())


class FullBatchOnASmallSlice(FullBatchOnTheFirstFifth):
    def make_data(self):
        return data(3200)

    def batch(self):
        return self.x[256:512], self.y[256:512]


class OverfitsOneBatchOnPurpose(Stuck):
    def prepare(self):
        self.kept = next(iter(self.loader()))

    def batch(self):
        return self.kept

    def validate(self):
        pass


@bug("repeated-batch", by=None, names="5 times its size")
class IndexIsStuckAtZeroInASmallSet(FullBatchOnTheFirstFifth):
    epochs, rate, line = 5, 3e-2, MODEL

    def make_data(self):
        """A fifth of the rows is too little to learn this from."""
        x = torch.randn(640, 8)
        return x, (x[:, :3] * x[:, 3:6]).argmax(1)


@healthy
class FewShotsByIndex(Stuck):
    def prepare(self):
        self.rows = torch.randperm(640)[:64]

    def batch(self):
        return self.x[self.rows], self.y[self.rows]


@bug("repeated-batch", by=59, names="used up")
class SwallowsStopIteration(Stuck):
    def prepare(self):
        self.iterator, self.latest = iter(self.loader()), None
        for _ in range(12):
            next(self.iterator)

    def batch(self):
        self.latest = next(self.iterator, self.latest)
        return self.latest


@healthy
class NewIteratorOverShuffledData(Stuck):
    def batch(self):
        return next(iter(self.loader()))


@healthy
class LabelledPoolGrowsEachRound(Stuck):
    def prepare(self):
        self.order = torch.randperm(640).tolist()

    def begin_epoch(self):
        self.model.train()
        self.pool = self.order[: 40 * (self.epoch + 1)]

    def batch(self):
        return self.x[self.pool], self.y[self.pool]


@healthy
class FewShotsByMask(LabelledPoolGrowsEachRound):
    def begin_epoch(self):
        self.model.train()
        self.pool = torch.arange(640) % 16 == 0


@healthy
class SmallSplitCopiedOnce(CopiesTheSameRowsOfAnArray):
    def prepare(self):
        super().prepare()
        self.split = tuple(each[:30].clone() for each in super().batch())

    def batch(self):
        return self.split


@healthy
class FullBatchOnAFewColumns(Stuck):
    def prepare(self):
        self.table = np.random.default_rng(0).normal(size=(100, 64))

    def batch(self):
        return torch.tensor(self.table[:, :8], dtype=torch.float32), torch.tensor(self.table[:, :3].argmax(1))


@healthy
class FullBatchOnAHeldOutTenth(Stuck):
    def batch(self):
        return self.x[576:], self.y[576:]


@healthy
class FullBatchIntoAGru(Stuck):
    def make_model(self):
        return Sequences(nn.GRU)

    def batch(self):
        return self.x, self.y


@pytest.mark.parametrize(("loop", "rule", "by", "names"), bug.cases)
def test_the_bug_is_found(loop, rule, by, names):
    assert_found(loop, rule, by, names)


@pytest.mark.parametrize("loop", healthy.cases)
def test_it_stays_quiet(loop):
    assert_quiet(loop)


@pytest.mark.parametrize("loop", [FullBatchOnTheFirstFifth, FullBatchOnASmallSlice, OverfitsOneBatchOnPurpose])
def test_one_batch_that_does_no_harm_is_info(loop):
    assert_only_info(loop, "repeated-batch")


@pytest.mark.parametrize(
    "take",
    [lambda loop: next(iter(loop.loader())), lambda loop: (loop.x[:32], loop.y[:32])],
    ids=["fetched", "sliced"],
)
def test_a_batch_that_is_taken_once_and_learned_by_heart_is_info(take):
    class OverfitsIt(IndexIsStuckAtZeroInASmallSet):
        def prepare(self):
            self.kept = take(self)

        def batch(self):
            return self.kept

    assert_only_info(OverfitsIt, "repeated-batch")


def test_pixels_for_a_layer_whose_weights_are_made_for_them_are_info():
    class TakesRawPixels(Images):
        epochs, rate = 1, 1e-4

        def prepare(self):
            self.model[0].weight.data /= 255

        def loss(self, x, y):
            return super().loss(255 * x, y)

    assert_only_info(TakesRawPixels, "unnormalized-inputs")


def taking_raw_pixels(*after_the_convolution):
    class TakesRawPixels(Images):
        epochs, rate = 1, 1e-4

        def make_model(self):
            return nn.Sequential(nn.Conv2d(1, 12, 3), *after_the_convolution, nn.Flatten(), nn.LazyLinear(3))

        def prepare(self):
            self.model(self.x)

        def loss(self, x, y):
            return super().loss(255 * x, y)

    return TakesRawPixels


@pytest.mark.parametrize(
    "layers",
    [
        [nn.BatchNorm2d(12), nn.ReLU()],
        [nn.InstanceNorm2d(12), nn.ReLU()],
        [nn.ReLU(), nn.MaxPool2d(2), nn.GroupNorm(2, 12)],
    ],
)
def test_raw_pixels_whose_size_a_norm_after_the_convolution_cancels_are_info(layers):
    assert_only_info(taking_raw_pixels(*layers), "unnormalized-inputs")


def test_raw_pixels_that_saturate_an_activation_before_the_norm_are_a_warning():
    assert watch(taking_raw_pixels(nn.Tanh(), nn.BatchNorm2d(12))).flagged == {"unnormalized-inputs"}


@pytest.mark.parametrize(("pretrained_on", "severity"), [(255, "info"), (1, "warning")])
def test_a_frozen_batch_norm_tells_which_pixels_the_model_was_made_for(pretrained_on, severity):
    class FineTunes(taking_raw_pixels(nn.BatchNorm2d(12, momentum=1), nn.ReLU())):
        def prepare(self):
            self.model(pretrained_on * self.x)

        def begin_epoch(self):
            self.model.train()[1].requires_grad_(False).eval()

    assert watch(FineTunes).diagnosis("unnormalized-inputs").severity == severity


def test_a_late_jump_is_dated():
    assert 20 <= watch(ScalingIsLostInTheSecondStage).diagnosis("unnormalized-inputs").step < 30


def test_large_inputs_before_a_normalisation_are_info():
    assert watch(DecibelsIntoALayerWithBatchNorm).diagnosis("unnormalized-inputs").severity == "info"


def test_token_ids_are_a_skip_that_does_not_blame_compiling():
    (skip,) = (each for each in watch(Tokens).report.skipped if each.rule == "unnormalized-inputs")
    assert "compiled" not in skip.reason


class Stream(IterableDataset):
    def __init__(self, x, y):
        self.x, self.y = x, y

    def __iter__(self):
        return zip(self.x, self.y, strict=True)


@pytest.mark.parametrize(
    "loader_of",
    [
        lambda x, y: DataLoader(TensorDataset(x, y), 32, num_workers=1, persistent_workers=True),
        lambda x, y: DataLoader(TensorDataset(x, y), 32, sampler=range(640)),
        lambda x, y: DataLoader(TensorDataset(x, y), batch_sampler=torch.arange(640).view(20, 32).tolist()),
        lambda x, y: DataLoader(Stream(x, y), 32),
        lambda x, y: prepare_data_loader(DataLoader(TensorDataset(x, y), 32), num_processes=1, process_index=0),
    ],
    ids=["persistent workers", "own sampler", "own batches", "iterable", "accelerate"],
)
def test_a_loader_that_is_started_again_for_each_step_is_named(loader_of):
    class Restarts(Loop):
        epochs = 1

        def batches(self):
            loader = loader_of(self.x, self.y)
            return (next(iter(loader)) for _ in range(24))

    assert watch(Restarts).flagged == {"repeated-batch"}


def test_a_note_on_one_input_does_not_hide_a_mismatch_of_the_next():
    usual, raw = [(0.0, 1.0)] * 8, [(120.0, 60.0)] * 3
    inputs = [SplitInputs("image", 4, usual, usual), SplitInputs("image", 4, usual, raw)]
    inputs.append(SplitInputs("depth", 4, usual, raw))
    found = testing.assert_fires(PreprocessingMismatch, testing.make_run(evidence=testing.loop_evidence(*inputs)))
    assert found.evidence[0].metric == "depth"
