"""Mistakes in the order, the scale and the values of batches, and what only looks like one."""

import copy
import math

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.data import DataLoader, DistributedSampler, Subset, TensorDataset

from mlflow_doctor.analysis.curves.task import task
from mlflow_doctor.collect.torch import tensors
from mlflow_doctor.collect.torch.recording import late_reads
from mlflow_doctor.core.evidence.batches import BadRow, LossJump
from tests.observers.loops import Images, Loop, Net, Regression, Sliced, data, watch
from tests.observers.verdicts import BACKWARD, Bugs, LookAlikes, assert_found, assert_only_info, assert_quiet

bug, healthy = Bugs(), LookAlikes()


@healthy
class StoredByClass(Loop):
    def make_data(self):
        x, y = data()
        return x[y.argsort()], y.sort().values


@bug("data-not-shuffled", names="sorted by class")
class SortedByClass(StoredByClass):
    def batches(self):
        return self.loader(shuffle=False)


@bug("data-not-shuffled", by=45)
class SortedWithoutALoader(Sliced):
    line = BACKWARD

    batch_size = 16

    def make_data(self):
        return torch.randn(640, 8), torch.arange(640) // 160

    def make_model(self):
        return Net(outputs=4)


@bug("data-not-shuffled", by=None)
class SortedInBatchesOfFour(SortedByClass):
    epochs, batch_size = 1, 4


@bug("data-not-shuffled", by=None)
class ClassesLastUnderTwoBatches(SortedByClass):
    batch_size = 128


@bug("data-not-shuffled")
class ShortClassesWithoutALoader(SortedWithoutALoader):
    batch_size = 64


@bug("data-not-shuffled")
class ManySmallClassesInOrder(SortedByClass):
    def make_data(self):
        return torch.randn(640, 8), torch.arange(640) // 5

    def make_model(self):
        return Net(outputs=128)


@healthy
class AFewRowsOfEachOfAFewClasses(ManySmallClassesInOrder):
    def make_data(self):
        return torch.randn(640, 8), torch.randperm(128).repeat_interleave(5)


@healthy
class ARareClass(SortedByClass):
    def make_data(self):
        return torch.randn(640, 8), (torch.arange(640) % 213 == 191).long()


class Reader(nn.Module):
    def __init__(self):
        super().__init__()
        self.rnn, self.out = nn.LSTM(2, 8, batch_first=True), nn.Linear(8, 3)

    def forward(self, x):
        return self.out(self.rnn(x.view(-1, 4, 2))[0][:, -1])


@healthy
class ASeriesWithRegimes(SortedByClass):
    def make_data(self):
        return torch.randn(640, 8), torch.arange(640) // 100 % 3

    def make_model(self):
        return Reader()


@healthy
class ASeriesWithRegimesReadByAnMlp(ASeriesWithRegimes):
    make_model = Loop.make_model


@healthy
class ASeriesWhoseFirstRegimeIsLong(ASeriesWithRegimesReadByAnMlp):
    def make_data(self):
        return torch.randn(640, 8), torch.tensor([1, 1, 1, 0, 0, 2, 2, 1]).repeat_interleave(80)


@bug("data-not-shuffled", by=33, names="same order")
class NeverSetsTheEpoch(Loop):
    def prepare(self):
        self.sampler = DistributedSampler(self.x, num_replicas=1, rank=0)

    def batches(self):
        return DataLoader(TensorDataset(self.x, self.y), self.batch_size, sampler=self.sampler)


@healthy
class SetsTheEpoch(NeverSetsTheEpoch):
    def begin_epoch(self):
        self.model.train()
        self.sampler.set_epoch(self.epoch)


@bug("data-not-shuffled", by=33, names="RandomSampler")
class SeedsEachEpoch(Loop):
    def begin_epoch(self):
        self.model.train()
        torch.manual_seed(1)


@healthy
class NormalisesBothSplits(Images):
    def scaled(self, x):
        return (x - 0.5) / 0.29

    def train_step(self, x, y):
        return super().train_step(self.scaled(x) * (0.6 + 0.8 * torch.rand(len(x), 1, 1, 1)), y)

    @torch.no_grad()
    def validate(self):
        for x, y in DataLoader(TensorDataset(self.held_out(self.x[:64]), self.y[:64]), 8):
            self.loss(x, y)

    def held_out(self, x):
        return self.scaled(x)


@bug("preprocessing-mismatch", names="the input of 0")
class NormalisesOnlyTraining(NormalisesBothSplits):
    def held_out(self, x):
        return x


@bug("preprocessing-mismatch", names="the input of 0")
class HasAWeightOfItsOwn(NormalisesOnlyTraining):
    def make_model(self):
        model = super().make_model()
        model.token = nn.Parameter(torch.ones(1), requires_grad=False)
        return model


@bug("preprocessing-mismatch")
class ValidatesOnRawColumnsWithoutALoader(Loop):
    @torch.no_grad()
    def validate(self):
        self.model(5 * self.x[:64] + 20)


@bug("preprocessing-mismatch")
class CentresOnlyTraining(Images):
    """One batch of training is near those of evaluation."""

    def train_step(self, x, y):
        return super().train_step(2 * x - (0.7 if self.step == 3 else 1.05), y)

    validate = NormalisesBothSplits.validate

    def held_out(self, x):
        return x


@bug("preprocessing-mismatch")
class TurnsGradientsOffForEachSmallBatch(NormalisesOnlyTraining):
    def validate(self):
        for x, y in DataLoader(TensorDataset(self.x[:64], self.y[:64]), 8):
            with torch.no_grad():
                self.loss(x, y)


@bug("preprocessing-mismatch")
class EvaluatesWithGradientsOn(NormalisesOnlyTraining):
    def validate(self):
        for x, y in DataLoader(TensorDataset(self.x[:64], self.y[:64]), 8):
            self.loss(x, y)


def test_a_closing_test_set_that_is_prepared_differently_is_noted():
    class NormalisesAllButTheTestSet(NormalisesBothSplits):
        def end_epoch(self):
            super().end_epoch()
            if self.epoch == self.epochs - 1:
                self.held_out = lambda x: x
                self.validate()

    assert_only_info(NormalisesAllButTheTestSet, "preprocessing-mismatch")
    assert "preprocessing-mismatch" not in [found.rule for found in watch(NormalisesBothSplits).report.diagnoses]


class FrozenBackbone(nn.Module):
    def __init__(self):
        super().__init__()
        self.backbone, self.head = nn.Conv2d(1, 2, 3).requires_grad_(False), nn.Linear(32, 3)

    def forward(self, x):
        with torch.no_grad():
            features = self.backbone(x).flatten(1)
        return self.head(features)


@bug("preprocessing-mismatch", names="the input of backbone")
class NormalisesOnlyTrainingForAFrozenBackbone(NormalisesOnlyTraining):
    def make_model(self):
        return FrozenBackbone()


@healthy
class MasksMostPixelsInTraining(CentresOnlyTraining):
    def train_step(self, x, y):
        return Images.train_step(self, x * (torch.rand(x.shape) < 0.2), y)


@healthy
class ForecastsASeriesWithATrend(Regression):
    def make_data(self):
        self.windows = (torch.arange(800) / 200).exp().div(50).unfold(0, 9, 1)
        return self.windows[:640, :8], self.windows[:640, 8]

    def batches(self):
        return self.loader(shuffle=False)

    @torch.no_grad()
    def validate(self):
        self.model(self.windows[640:, :8])


@healthy
class ShufflesASeriesWithATrend(ForecastsASeriesWithATrend):
    batches = Loop.batches


@bug("training-on-validation", by=45)
class StepsInItsValidationLoop(Loop):
    metric = "val_loss"

    def prepare(self):
        self.training_set = self.loader()

    def batches(self):
        return self.training_set

    def make_model(self):
        return nn.Linear(8, 3)

    def validate(self):
        losses = [self.train_step(x, y).item() for x, y in DataLoader(TensorDataset(*data(96)), 32)]
        self.log(self.step, **{self.metric: sum(losses)})
        self.best = copy.deepcopy(self.model)


class TrainsOnASecondSetInEvalMode(StepsInItsValidationLoop):
    metric = "replay_loss"


class AndThenValidates(TrainsOnASecondSetInEvalMode):
    def validate(self):
        super().validate()
        Loop.validate(self)


class ValidatesOnALoaderFirst(TrainsOnASecondSetInEvalMode):
    def validate(self):
        with torch.no_grad():
            losses = [self.loss(x, y).item() for x, y in DataLoader(TensorDataset(*data(96)), 32)]
        super().validate()
        self.log(self.step, val_loss=sum(losses))


@bug("training-on-validation", by=50)
class StepsInItsValidationLoopAndScoresATestSet(StepsInItsValidationLoop):
    def validate(self):
        super().validate()
        self.score_a_test_set()

    def score_a_test_set(self):
        with torch.no_grad():
            losses = [self.loss(x, y).item() for x, y in DataLoader(TensorDataset(*data(96)), 32)]
        self.log(self.step, test_loss=sum(losses))


class ValidatesAndTestsOnOtherData(ValidatesOnALoaderFirst):
    first_tested_epoch = 0

    def validate(self):
        super().validate()
        if self.epoch >= self.first_tested_epoch:
            StepsInItsValidationLoopAndScoresATestSet.score_a_test_set(self)


class ValidatesAndClosesWithATest(ValidatesAndTestsOnOtherData):
    first_tested_epoch = 2


@healthy
class AlternatesTwoTrainingSets(StepsInItsValidationLoop):
    def end_epoch(self):
        self.validate()
        self.model.eval()


@healthy
class AdaptsToTheTestSetLast(StepsInItsValidationLoop):
    def validate(self):
        if self.epoch == self.epochs - 1:
            super().validate()
            self.model.eval()


@healthy
class AdaptsAndGoesBack(StepsInItsValidationLoop):
    def validate(self):
        saved = copy.deepcopy(self.model.state_dict())
        super().validate()
        self.model.load_state_dict(saved)


@healthy
class AdaptsACopyToEachTask(StepsInItsValidationLoop):
    def validate(self):
        learner = copy.deepcopy(self.model)
        optimizer = torch.optim.SGD(learner.parameters(), 0.1)
        for x, y in DataLoader(TensorDataset(*data(96)), 32):
            optimizer.zero_grad()
            F.cross_entropy(learner(x), y).backward()
            optimizer.step()


@healthy
class TrainsOnEachFoldInTurn(StepsInItsValidationLoop):
    def begin_epoch(self):
        self.model = self.make_model()
        self.optimizer = self.make_optimizer()
        self.x, self.y = self.x.roll(64, 0), self.y.roll(64)

    batches, validate = Loop.batches, Loop.validate


@bug("non-finite-input", names="row 123 of the dataset")
class OneRowHoldsNan(Regression):
    epochs = 1

    def make_data(self):
        x, y = super().make_data()
        x[123, 2] = math.nan
        return x, y


@bug("non-finite-input", names="there is NaN or infinity in the input of")
class TheLoopMakesAFiniteRowNan(Regression):
    epochs = 1

    def make_data(self):
        x, y = super().make_data()
        x[123] = 0
        return x, y

    def loss(self, x, y):
        return super().loss(x / x.norm(dim=1, keepdim=True), y)


@bug("non-finite-input", names="row 77 of the dataset, there is NaN or infinity in batch[1]")
class OneTargetIsInfiniteWithWorkers(Regression):
    epochs = 1

    def make_data(self):
        x, y = super().make_data()
        y[77] = math.inf
        return x, y

    def batches(self):
        return DataLoader(TensorDataset(self.x, self.y), self.batch_size, shuffle=True, num_workers=2)


@healthy
class MasksMissingValues(Regression):
    def make_data(self):
        x, y = super().make_data()
        return x.masked_fill(torch.rand(x.shape) < 0.1, math.nan), y

    def loss(self, x, y):
        return super().loss(x.nan_to_num(), y)


@pytest.mark.parametrize(("loop", "rule", "by", "names"), bug.cases)
def test_the_bug_is_found(loop, rule, by, names):
    assert_found(loop, rule, by, names)


@pytest.mark.parametrize("loop", healthy.cases)
def test_it_stays_quiet(loop):
    assert_quiet(loop)


@pytest.mark.parametrize(
    "loop",
    [
        TrainsOnASecondSetInEvalMode,
        AndThenValidates,
        ValidatesOnALoaderFirst,
        ValidatesAndTestsOnOtherData,
        ValidatesAndClosesWithATest,
    ],
)
def test_a_second_training_set_in_eval_mode_is_info(loop):
    assert_only_info(loop, "training-on-validation")


def test_a_loss_that_is_read_late_still_gives_the_step_and_the_row(monkeypatch):
    class Arrival:
        query = synchronize = staticmethod(lambda: True)

    class InOrder(OneRowHoldsNan):
        batch_size = 4

        def batches(self):
            return self.loader(shuffle=False)

    monkeypatch.setattr(tensors, "is_at_hand", lambda tensor: False)
    monkeypatch.setattr(late_reads, "begin_copy", lambda tensor: (tensor.clone(), Arrival))
    run = watch(InOrder).report.run
    assert [(row.step, row.index) for row in run.measurements(BadRow)] == [(30, 123)]
    assert [jump.rows for jump in run.measurements(LossJump) if jump.step == 30] == [[120, 121, 122, 123]]


def test_a_spike_lists_the_rows_of_its_step():
    class Outlier(Regression):
        epochs, batch_size, rate = 1, 8, 1e-3

        def make_data(self):
            x, y = super().make_data()
            y[500] = 300
            return x, y

        def batches(self):
            return self.loader(shuffle=False)

    spike = watch(Outlier, detectors=None).diagnosis("loss-spike")
    assert "rows 496, 497, 498, 499, 500, 501, 502, 503" in str(spike.evidence)


def test_labels_that_only_evaluation_has_are_a_split_mismatch():
    class NeverTrainsOnOneClass(Loop):
        def batches(self):
            return DataLoader(TensorDataset(self.x[self.y < 2], self.y[self.y < 2]), 32, shuffle=True)

        @torch.no_grad()
        def validate(self):
            losses = [F.cross_entropy(self.model(x), y) for x, y in DataLoader(TensorDataset(self.x, self.y), 64)]
            self.log(self.step, val_loss=float(sum(losses) / len(losses)))

    watched = watch(NeverTrainsOnOneClass, detectors=None)
    assert 0.25 < task(watched.report.run).unseen_label_share < 0.4
    assert watched.diagnosis("split-mismatch").severity == "warning"


def test_a_bad_row_behind_subsets_is_named_by_its_place_in_the_dataset():
    class Split(Loop):
        epochs = 1

        def batches(self):
            self.x[555, 2] = float("nan")
            odd = Subset(TensorDataset(self.x, self.y), torch.arange(1, 640, 2))
            return DataLoader(Subset(odd, range(319, 100, -1)), 32)

    run = watch(Split).report.run
    assert [row.index for row in run.measurements(BadRow)] == [555]
    assert 555 in run.measurements(LossJump)[0].rows
