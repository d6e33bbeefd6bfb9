"""Schedulers that have no effect, and ones that only look so for a while."""

from itertools import islice

import pytest
import torch
from torch.optim import lr_scheduler
from transformers import get_linear_schedule_with_warmup

from mlflow_doctor.collect.loop.sampler import Sampler
from mlflow_doctor.core.evidence.process import Ending
from mlflow_doctor.rules import SchedulerNotStepped
from mlflow_doctor.testing import assert_skipped, make_run
from tests.observers.loops import Loop, watch
from tests.observers.verdicts import OPTIMIZER, Bugs, LookAlikes, assert_found, assert_only_info, assert_quiet

pytestmark = pytest.mark.filterwarnings("ignore:Detected call of `lr_scheduler.step")
bug, healthy = Bugs(), LookAlikes()
RULE = "scheduler-not-stepped"


@bug(RULE, by=125, names="never stepped")
class NeverStepsAChain(Loop):
    epochs = 7

    def prepare(self):
        parts = [lr_scheduler.LinearLR(self.optimizer, 0.1), lr_scheduler.CosineAnnealingLR(self.optimizer, 50)]
        self.scheduler = lr_scheduler.SequentialLR(self.optimizer, parts, [5])


@bug(RULE, by=None, names="only after training")
class StepsAfterTheLastEpoch(Loop):
    line = r"scheduler\.step\("

    def prepare(self):
        self.scheduler = lr_scheduler.CosineAnnealingLR(self.optimizer, 3)

    def end_epoch(self):
        if self.epoch == self.epochs - 1:
            self.scheduler.step()


@bug(RULE, by=None, names="too seldom")
class StepsAScheduleOfBatchesEachEpoch(StepsAfterTheLastEpoch):
    def prepare(self):
        self.scheduler = lr_scheduler.CosineAnnealingLR(self.optimizer, 60)

    def end_epoch(self):
        self.scheduler.step()


@bug(RULE, by=None, names="not the one that steps")
class SchedulesAReplacedOptimizer(StepsAScheduleOfBatchesEachEpoch):
    line = OPTIMIZER

    def prepare(self):
        self.scheduler = lr_scheduler.StepLR(self.optimizer, 1)
        self.optimizer = self.make_optimizer()


@bug(RULE, by=None, names="too seldom")
class StepsAHuggingFaceScheduleEachEpoch(StepsAScheduleOfBatchesEachEpoch):
    def prepare(self):
        self.scheduler = get_linear_schedule_with_warmup(self.optimizer, 6, 60)


@bug(RULE, by=90, names="not the one that steps")
class ReplacesTheOptimizerAndKeepsTheScheduler(StepsAScheduleOfBatchesEachEpoch):
    line = OPTIMIZER

    epochs = 6

    def prepare(self):
        self.scheduler = lr_scheduler.StepLR(self.optimizer, 1)

    def begin_epoch(self):
        self.model.train()
        if self.epoch == 2:
            self.optimizer = self.next_optimizer()

    def next_optimizer(self):
        return self.make_optimizer()


@healthy
class FinishesWithAnotherMethod(ReplacesTheOptimizerAndKeepsTheScheduler):
    def next_optimizer(self):
        return torch.optim.ASGD(self.model.parameters())


@healthy
class ReplacesBoth(ReplacesTheOptimizerAndKeepsTheScheduler):
    def next_optimizer(self):
        optimizer = self.make_optimizer()
        self.scheduler = lr_scheduler.StepLR(optimizer, 1)
        return optimizer


@healthy
class TwoOptimizersTakeAnEpochEach(ReplacesTheOptimizerAndKeepsTheScheduler):
    def prepare(self):
        super().prepare()
        self.both = self.optimizer, self.make_optimizer()

    def begin_epoch(self):
        self.model.train()
        self.optimizer = self.both[self.epoch % 2]


@healthy
class StopsEarlyAfterAboutAsManyStepsAsItPlannedEpochs(StepsAScheduleOfBatchesEachEpoch):
    epochs, batch_size = 5, 31

    def prepare(self):
        self.scheduler = lr_scheduler.CosineAnnealingLR(self.optimizer, 100)


@healthy
class OneCycleOverEpochs(StepsAScheduleOfBatchesEachEpoch):
    epochs = 5

    def prepare(self):
        self.scheduler = lr_scheduler.OneCycleLR(self.optimizer, 1e-2, total_steps=6)

    def batches(self):
        return [(self.x, self.y)]


@healthy
class OneEpochAndThenItsStep(StepsAfterTheLastEpoch):
    epochs = 1


@healthy
class DecaysFromTheFifthEpoch(Loop):
    epochs = 6

    def prepare(self):
        self.scheduler = lr_scheduler.CosineAnnealingLR(self.optimizer, 2)

    def update(self):
        self.optimizer.step()
        if self.step >= 80 and self.step % 20 == 0:
            self.scheduler.step()


@healthy
class StepsEachBatchToTheEnd(DecaysFromTheFifthEpoch):
    def prepare(self):
        self.scheduler = lr_scheduler.CosineAnnealingLR(self.optimizer, 120)

    def update(self):
        self.optimizer.step()
        self.scheduler.step()


@healthy
class ChangesToAScheduledOptimizer(Loop):
    epochs, scheduler = 6, None

    def end_epoch(self):
        if self.scheduler:
            self.scheduler.step()
        if self.epoch == 3:
            self.optimizer = torch.optim.SGD(self.model.parameters(), 0.01)
            self.scheduler = lr_scheduler.StepLR(self.optimizer, 1)


@healthy
class CopiesTheRateFromADummyOptimizer(SchedulesAReplacedOptimizer):
    def end_epoch(self):
        self.scheduler.step()
        self.optimizer.param_groups[0]["lr"] = self.scheduler.get_last_lr()[0]


@healthy
class SchedulesTheWrapperAroundTheOptimizer(StepsAScheduleOfBatchesEachEpoch):
    def prepare(self):
        wrapper = torch.optim.Optimizer(self.optimizer.param_groups, {})
        self.scheduler = lr_scheduler.StepLR(wrapper, 30)


@healthy
class SchedulesTheOptimizerOfTheNextStage(StepsAScheduleOfBatchesEachEpoch):
    epochs = 5

    def prepare(self):
        self.second = torch.optim.SGD(self.model.parameters(), 0.01)
        self.scheduler = lr_scheduler.CosineAnnealingLR(self.second, 5)

    def end_epoch(self):
        self.scheduler.step()
        if self.epoch == 2:
            self.optimizer = self.second


@healthy
class ShortStageEndsBeforeItsScheduleMatters(Loop):
    epochs = 7

    def end_epoch(self):
        if self.epoch == 3:
            self.optimizer = self.make_optimizer()
            self.scheduler = lr_scheduler.StepLR(self.optimizer, 1)

    def update(self):
        self.optimizer.step()
        if self.step == 139:
            self.scheduler.step()


@pytest.mark.parametrize(("loop", "rule", "by", "names"), bug.cases)
def test_the_bug_is_found(loop, rule, by, names):
    assert_found(loop, rule, by, names)


@pytest.mark.parametrize("loop", healthy.cases)
def test_it_stays_quiet(loop):
    assert_quiet(loop)


def test_a_rate_that_no_sample_has_read_is_not_taken_for_zero(monkeypatch):
    monkeypatch.setattr(Sampler, "_can_afford", lambda _, step: False)
    assert_quiet(ShortStageEndsBeforeItsScheduleMatters)


def never_stepped(schedule, count):
    class Unstepped(Loop):
        epochs, batch_size = count, 64

        def prepare(self):
            self.scheduler = schedule(self.optimizer)

    return Unstepped


@pytest.mark.parametrize(
    ("schedule", "epochs"),
    [
        (lambda optimizer: lr_scheduler.CosineAnnealingLR(optimizer, 20), 4),
        (lambda optimizer: lr_scheduler.ExponentialLR(optimizer, 0.9), 14),
        (lambda optimizer: lr_scheduler.StepLR(optimizer, 1, 0.9), 14),
        (lambda optimizer: lr_scheduler.MultiStepLR(optimizer, [30, 60]), 7),
    ],
)
def test_a_step_under_a_condition_that_this_run_may_not_reach_is_info(schedule, epochs):
    assert_only_info(never_stepped(schedule, epochs), RULE)


@pytest.mark.parametrize(
    ("schedule", "epochs"),
    [
        (lambda optimizer: lr_scheduler.CosineAnnealingLR(optimizer, 4), 4),
        (lambda optimizer: lr_scheduler.CosineAnnealingLR(optimizer, 40), 4),
        (lambda optimizer: lr_scheduler.LinearLR(optimizer, 0.1, total_iters=20), 3),
        (lambda optimizer: lr_scheduler.MultiStepLR(optimizer, [4, 60]), 7),
    ],
)
def test_a_schedule_that_was_laid_out_to_act_in_this_run_is_a_warning(schedule, epochs):
    assert_found(never_stepped(schedule, epochs), RULE, None, "never stepped")


@pytest.mark.parametrize(("improves_until", "severity"), [(2, "warning"), (15, "info")])
def test_a_scheduler_that_waits_for_a_plateau_is_due_only_after_one(improves_until, severity):
    class Validates(never_stepped(lr_scheduler.ReduceLROnPlateau, 16)):
        batch_size = 160

        def validate(self):
            self.log(self.step, val_loss=1 / (1 + min(self.epoch, improves_until)))

    assert watch(Validates).diagnosis(RULE).severity == severity


def test_a_decay_that_is_started_late_by_hand_is_quiet_while_it_waits():
    class StartsLate(never_stepped(lambda optimizer: lr_scheduler.ExponentialLR(optimizer, 0.9), 16)):
        batch_size = 160

        def end_epoch(self):
            if self.epoch > 13:
                self.scheduler.step()

    assert_quiet(StartsLate)


@pytest.mark.parametrize("batches", [5, 10], ids=["part of an epoch", "one epoch"])
def test_a_run_of_one_epoch_says_nothing_of_its_scheduler(batches):
    class OneEpoch(never_stepped(lambda optimizer: lr_scheduler.StepLR(optimizer, 1), 1)):
        def batches(self):
            return islice(self.loader(), batches)

    assert not watch(OneEpoch).report.diagnoses


def test_a_run_that_was_stopped_inside_its_first_epoch_says_nothing_of_its_scheduler():
    class Scheduled(Loop):
        epochs = 1

        def prepare(self):
            self.scheduler = torch.optim.lr_scheduler.StepLR(self.optimizer, 1)

        def batches(self):
            return islice(self.loader(), 12)

    evidence = watch(Scheduled).evidence
    evidence.put("ending", [Ending("stopped")])
    assert "not stepped yet" in assert_skipped(SchedulerNotStepped, make_run(evidence=evidence, finished=True))


@pytest.mark.parametrize(("horizon", "steps"), [(30, 30), (64, 60)], ids=["inside an epoch", "near the horizon"])
def test_a_run_that_may_have_stopped_early_at_its_number_of_epochs_is_info(horizon, steps):
    class StopsEarly(StepsAScheduleOfBatchesEachEpoch):
        def prepare(self):
            self.scheduler = lr_scheduler.CosineAnnealingLR(self.optimizer, horizon)

        def batches(self):
            return islice(self.loader(), steps - self.step)

        def end_epoch(self):
            if self.step % 20 == 0:
                self.scheduler.step()

    assert_only_info(StopsEarly, RULE)


def test_a_scheduler_that_waits_for_a_plateau_does_not_excuse_one_beside_it():
    class HasBoth(StepsAScheduleOfBatchesEachEpoch):
        def prepare(self):
            super().prepare()
            self.plateau = lr_scheduler.ReduceLROnPlateau(self.optimizer)

        def end_epoch(self):
            super().end_epoch()
            self.plateau.step(1.0)

    assert_found(HasBoth, RULE, None, "too seldom")


def test_a_scheduler_that_is_not_yet_due_does_not_hide_that_of_another_optimizer():
    class HasTwo(Loop):
        epochs = 1

        def make_optimizer(self):
            self.other = torch.optim.Adam(self.model.head.parameters())
            return torch.optim.Adam([*self.model.stem.parameters(), *self.model.body.parameters()])

        def prepare(self):
            self.waits = lr_scheduler.StepLR(self.optimizer, 1)
            self.forgotten = lr_scheduler.OneCycleLR(self.other, 0.01, total_steps=20)

        def update(self):
            self.optimizer.step()
            self.other.step()
            self.other.zero_grad()

    assert "OneCycleLR" in watch(HasTwo).diagnosis(RULE).problem


def test_a_short_run_with_no_end_of_an_epoch_says_nothing_of_a_schedule_of_its_length():
    class StopsAtOnce(never_stepped(lambda optimizer: lr_scheduler.CosineAnnealingLR(optimizer, 20), 1)):
        def batches(self):
            return [(self.x, self.y)] * 20

        def end_epoch(self):
            pass

    assert not watch(StopsAtOnce).report.diagnoses
