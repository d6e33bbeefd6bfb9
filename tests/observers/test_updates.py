"""Mistakes in the model, its checkpoints and its updates, and what only looks like one."""

import copy
import time
from collections import deque

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.nn.utils import clip_grad_norm_
from transformers import Trainer, TrainingArguments, get_linear_schedule_with_warmup

from mlflow_doctor import Doctor
from mlflow_doctor.collect.loop.sampler import Sampler
from mlflow_doctor.core.evidence.loop import LoopCounts
from mlflow_doctor.core.evidence.state import RetainedGraphs
from mlflow_doctor.core.evidence.store import EvidenceStore
from mlflow_doctor.rules.curves import LrAnomaly, NotLearning
from mlflow_doctor.rules.updates.graph_retained import GraphRetained
from mlflow_doctor.testing import assert_fires, make_run
from tests.observers.language import Llama
from tests.observers.loops import Loop, Net, Sliced, data, mlp, watch
from tests.observers.verdicts import (
    BACKWARD,
    OPTIMIZER,
    Bugs,
    LookAlikes,
    assert_found,
    assert_only_info,
    assert_quiet,
    source_at,
)

bug, healthy = Bugs(), LookAlikes()


class Loads(Loop):
    epochs = 1

    def prepare(self):
        for state in self.checkpoints(Net().state_dict()):
            self.model.load_state_dict(state, strict=False)


@bug("weights-not-loaded", names="module.body.0.weight")
class KeysHaveAPrefix(Loads):
    def checkpoints(self, state):
        yield {
            f"module.{key}": value
            for key, value in sorted(state.items(), key=lambda item: "bias" in item[0])
            if "body" in key
        }


@bug("weights-not-loaded", names="given state_dict")
class LoadsTheWholeCheckpoint(Loads):
    def checkpoints(self, state):
        yield {"state_dict": state, "epoch": 3}


@healthy
class TriesAgainWithoutThePrefix(KeysHaveAPrefix):
    def checkpoints(self, state):
        yield from super().checkpoints(state)
        yield state


@healthy
class HasANewHead(Loads):
    def checkpoints(self, state):
        yield {key.replace("head", "projector.head"): value for key, value in state.items()}


@healthy
class LoadsShards(Loads):
    def checkpoints(self, state):
        yield {"other_stage.weight": torch.ones(1)}
        yield from ({key: value} for key, value in state.items())


@bug("softmax-wrong-dimension", names="dim=0 of scores of shape [32, 3]")
class LogSoftmaxOverTheBatch(Loop):
    def loss(self, x, y):
        return F.nll_loss(self.model(x).log_softmax(0), y)


@bug("softmax-wrong-dimension", names="single unit")
class SoftmaxOverOneUnit(Loop):
    epochs = 1

    def make_model(self):
        return Net(outputs=1)

    def loss(self, x, y):
        return F.binary_cross_entropy(self.model(x).softmax(1)[:, 0], (y > 0).float())


@bug("softmax-wrong-dimension", names="dim=0")
class DistilsOverTheBatch(Loop):
    def loss(self, x, y):
        return F.kl_div((self.model(x) / 2).log_softmax(0), x[:, :3].softmax(0), reduction="batchmean")


@bug("softmax-wrong-dimension", names="dim=0")
class AddsAConstantBeforeTheLogarithm(Loop):
    def loss(self, x, y):
        return F.nll_loss((self.model(x).softmax(0) + 1e-8).log(), y)


@healthy
class MixesOneComponent(Loop):
    def make_model(self):
        return nn.ModuleList([nn.Linear(8, 1), nn.Linear(8, 1)])

    def loss(self, x, y):
        weights, means = (each(x) for each in self.model)
        return -(weights.log_softmax(1) - (means - x[:, :1]) ** 2).logsumexp(1).mean()


@healthy
class ContrastsBothWays(Loop):
    def loss(self, x, y):
        scores, own = self.model(x) @ self.model(x + 0.1).T, torch.arange(len(x))
        return F.nll_loss(scores.log_softmax(0), own) + F.nll_loss(scores.log_softmax(1), own)


@healthy
class PoolsABagByAttention(Loop):
    def loss(self, x, y):
        scores = self.model(x)
        return F.cross_entropy((scores[:, :1].softmax(0) * scores).sum(0, keepdim=True), y[:1])


@bug("clipping-misplaced", names="no effect")
class ClipsAfterTheStep(Loop):
    limit = 1.0

    def update(self):
        self.optimizer.step()
        clip_grad_norm_(self.model.parameters(), self.limit)


@bug("clipping-misplaced", names="no effect")
class ClipsBeforeBackward(Loop):
    def zero(self):
        super().zero()
        clip_grad_norm_(self.model.parameters(), 1.0)


@healthy
class OnlyMeasuresTheNorm(ClipsAfterTheStep):
    limit = float("inf")


@bug("clipping-misplaced", names="before they are unscaled")
class ClipsScaledGradients(Loop):
    def prepare(self):
        self.scaler = torch.amp.GradScaler("cpu")

    def limit(self):
        return 1.0

    def train_step(self, x, y):
        self.zero()
        self.scaler.scale(loss := self.loss(x, y)).backward()
        clip_grad_norm_(self.model.parameters(), self.limit())
        self.scaler.step(self.optimizer)
        self.scaler.update()
        return loss


@healthy
class ScalesTheLimit(ClipsScaledGradients):
    def limit(self):
        return self.scaler.get_scale()


@healthy
class UnscalesFirst(ClipsScaledGradients):
    def limit(self):
        self.scaler.unscale_(self.optimizer)
        return 1.0


@healthy
class MeasuresAndThenUnscalesAndClips(UnscalesFirst):
    def limit(self):
        clip_grad_norm_(self.model.parameters(), float("inf"))
        return super().limit()


@healthy
class ClipsOnlyTheFirstOfTwoLosses(Loop):
    def zero(self):
        super().zero()
        self.loss(*data(32)).backward()
        clip_grad_norm_(self.model.parameters(), 1.0)


@healthy
class TrainsInHalfPrecision(UnscalesFirst):
    epochs, growth = 2, 1

    def loss(self, x, y):
        with torch.autocast("cpu", torch.float16):
            hidden = self.model.stem(x) * self.growth**self.step
            return F.cross_entropy(self.model.head(self.model.body(F.layer_norm(hidden, (8,)))), y)


@bug("precision-overflow", by=35, names="after stem")
class OutgrowsHalfPrecision(TrainsInHalfPrecision):
    growth = 1.5


@bug("precision-overflow", by=35, names="after stem")
class OutgrowsHalfPrecisionInAResidualBranch(OutgrowsHalfPrecision):
    def loss(self, x, y):
        with torch.autocast("cpu", torch.float16):
            hidden = x * self.model.stem.bias + self.model.stem(x) * self.growth**self.step
            hidden = hidden * hidden.pow(2).mean(1, keepdim=True).rsqrt()
            return F.cross_entropy(self.model.head(self.model.body(hidden)), y)


@bug("precision-overflow", names="The input of stem")
class HasInputsBeyondHalfPrecision(TrainsInHalfPrecision):
    line = BACKWARD  # The first forward pass is not traced.

    def make_data(self):
        x, y = super().make_data()
        x[:, 0] += 1e5
        return x, y


@bug("graph-retained", by=None)
class AddsUpLosses(Loop):
    total = 0

    def train_step(self, x, y):
        self.total = self.total + (loss := super().train_step(x, y))
        return loss


@bug("graph-retained", by=80)
class AddsUpTheLossesOfEachEpoch(AddsUpLosses):
    epochs, batch_size = 2, 10

    def begin_epoch(self):
        self.model.train()
        self.total = 0


@healthy
class KeepsTheFirstLossAndAWindow(Loop):
    def prepare(self):
        self.first, self.latest = [], deque(maxlen=20)

    def train_step(self, x, y):
        self.latest.append(super().train_step(x, y))
        self.first = self.first or [self.latest[0]]
        return self.latest[-1]


@bug("parameters-not-updated", names="No parameter is trainable")
class FreezesEverything(Loop):
    line = OPTIMIZER

    def prepare(self):
        self.model.requires_grad_(False)

    def loss(self, x, y):
        return super().loss(x.requires_grad_(), y)


@healthy
class StepsTheOptimizerOfAModelForAnotherMode(Loop):
    def prepare(self):
        self.spare = mlp(outputs=8)
        self.other = torch.optim.Adam(self.spare.parameters())

    def update(self):
        super().update()
        self.other.step()


@bug("parameters-not-updated", names="No gradient reaches")
class DetachesTheGenerator(Loop):
    def prepare(self):
        self.generator = mlp(outputs=8)
        self.other = torch.optim.Adam(self.generator.parameters())

    def train_step(self, x, y):
        fake = self.generator(torch.randn_like(x)).detach()
        loss = super().train_step(torch.cat([x, fake]), torch.cat([y, y * 0]))
        self.other.zero_grad()
        self.model(fake).mean().backward()
        self.other.step()
        return loss


@healthy
class UpdatesByHand(Loop):
    def make_optimizer(self):
        return None

    def zero(self):
        self.model.zero_grad()

    def update(self):
        clip_grad_norm_(self.model.parameters(), 0.25)
        for parameter in self.model.parameters():
            parameter.data.add_(parameter.grad, alpha=-0.1)


@bug("missing-zero-grad", names="not cleared")
class UpdatesByHandWithoutZeroing(UpdatesByHand):
    line = BACKWARD

    def zero(self):
        pass


@pytest.mark.parametrize(("loop", "rule", "by", "names"), bug.cases)
def test_the_bug_is_found(loop, rule, by, names):
    assert_found(loop, rule, by, names)


@pytest.mark.parametrize("loop", healthy.cases)
def test_it_stays_quiet(loop):
    assert_quiet(loop)


@pytest.mark.parametrize("rows", [32, 10], ids=["longer than an epoch", "shorter than an epoch"])
def test_a_long_window_of_losses_is_info(rows):
    class KeepsAWindow(KeepsTheFirstLossAndAWindow):
        epochs, batch_size = rows // 10, rows

        def prepare(self):
            self.first, self.latest = [None], deque(maxlen=50)

    assert_only_info(KeepsAWindow, "graph-retained")


@pytest.mark.parametrize("entry", [lambda loss: loss, lambda loss: {"loss": loss}], ids=["tensors", "dictionaries"])
def test_a_window_that_is_longer_than_the_run_is_info(entry):
    class KeepsALongWindow(Loop):
        def prepare(self):
            self.latest = deque(maxlen=100)

        def train_step(self, x, y):
            loss = super().train_step(x, y)
            self.latest.append(entry(loss))
            return loss

    assert_only_info(KeepsALongWindow, "graph-retained")


def test_a_short_window_does_not_excuse_a_sum_beside_it():
    class KeepsBoth(AddsUpLosses, KeepsTheFirstLossAndAWindow):
        pass

    assert watch(KeepsBoth).flagged == {"graph-retained"}


class KeepsTheSumOfTheEpochBefore(AddsUpTheLossesOfEachEpoch):
    """As `train_loss = train_one_epoch()` does."""

    epochs, batch_size = 3, 16

    def end_epoch(self):
        self.train_loss = self.total


class AddsUpEachEpochOfSlices(AddsUpTheLossesOfEachEpoch):
    batches = Sliced.batches


class KeepsAWindowOfSlices(KeepsTheFirstLossAndAWindow):
    epochs, batch_size, batches = 2, 10, Sliced.batches

    def prepare(self):
        self.first, self.latest = [None], deque(maxlen=50)


class ClearsItsSumWithinAnEpoch(AddsUpLosses):
    epochs, batch_size = 1, 8

    def zero(self):
        super().zero()
        if self.step == 50:
            self.total = 0

    def train_step(self, x, y):
        loss = Loop.train_step(self, x, y)
        self.total = self.total + loss
        return loss


@pytest.mark.parametrize(
    ("loop", "severity"),
    [
        (KeepsTheSumOfTheEpochBefore, "warning"),
        (AddsUpEachEpochOfSlices, "warning"),
        (KeepsAWindowOfSlices, "info"),
        (ClearsItsSumWithinAnEpoch, "info"),
    ],
)
def test_the_sum_of_an_epoch_is_told_from_a_window(loop, severity, monkeypatch):
    monkeypatch.setattr(Sampler, "_can_afford", lambda *_: True)
    assert watch(loop, detectors=[GraphRetained]).diagnosis("graph-retained").severity == severity


class ListsItsLosses(Loop):
    epochs, batch_size = 2, 10

    def prepare(self):
        self.losses = []

    def train_step(self, x, y):
        self.losses.append(super().train_step(x, y))
        return self.losses[-1]


@pytest.mark.parametrize(("base", "count"), [(Loop, 1), (Loop, 2), (Sliced, 2)])
def test_a_list_of_losses_that_is_emptied_each_epoch_is_info(base, count):
    class EmptiesIt(ListsItsLosses, base):
        epochs = count

        def end_epoch(self):
            self.losses.clear()

    assert_only_info(EmptiesIt, "graph-retained")


def test_a_list_of_losses_that_is_never_emptied_is_a_warning():
    watched = watch(ListsItsLosses)
    assert watched.flagged == {"graph-retained"}
    assert 10 < watched.evidence[RetainedGraphs].operations < 20


@pytest.mark.parametrize(("operations", "severity"), [(20, "info"), (400, "warning")])
def test_graphs_that_take_much_memory_are_a_warning_while_the_run_goes_on(operations, severity):
    kept = RetainedGraphs(0, 16, 2000, "", release="epoch", is_listed=True, operations=operations)
    evidence = EvidenceStore([LoopCounts(steps=2000), kept])
    assert_fires(GraphRetained(), make_run(evidence=evidence, finished=False), severity=severity)


def test_a_load_from_before_the_run_is_judged_and_its_prefix_named():
    with Doctor(probe=True):  # That installs the hooks, as importing mlflow does.
        model = Net()
    model.load_state_dict({f"_orig_mod.{key}": value for key, value in model.state_dict().items()}, strict=False)
    loop = type("Loaded", (Loop,), {"epochs": 1, "make_model": lambda self: model})
    assert "remove the prefix '_orig_mod.'" in watch(loop).diagnosis("weights-not-loaded").suggestions[0]


def resumed(restores, first_step=200, schedule=lambda optimizer: torch.optim.lr_scheduler.StepLR(optimizer, 8)):
    """A process that goes on from another's checkpoint, in a new run."""

    class Earlier(Loop):
        epochs = 1

        def prepare(self):
            self.scheduler = schedule(self.optimizer)

        def update(self):
            self.optimizer.step()
            self.scheduler.step()

    class Later(Earlier):
        def prepare(self):
            super().prepare()
            self.step = first_step
            for part in restores:
                getattr(self, part).load_state_dict(copy.deepcopy(getattr(earlier, part).state_dict()))

    earlier = Earlier(lambda step, **metrics: None)
    return watch(Later)


@pytest.mark.parametrize(
    ("restores", "first_step", "problem"),
    [
        (["model"], 200, "optimizer and scheduler"),
        (["model", "scheduler"], 200, "its optimizer"),
        (["model", "optimizer", "scheduler"], 200, None),
        (["model"], 0, None),
    ],
)
def test_a_resume_must_restore_what_a_fine_tune_need_not(restores, first_step, problem):
    watched = resumed(restores, first_step=first_step)
    assert watched.flagged == ({"state-not-restored"} if problem else set())
    assert not problem or watched.diagnosis("state-not-restored").problem.endswith(problem)
    assert not problem or "load_state_dict" in source_at(watched.diagnosis("state-not-restored"))


@pytest.mark.parametrize(("decay", "rules"), [(0.9, {"state-not-restored"}), (1, set())])
def test_a_schedule_that_is_not_restored_matters_if_it_changes_the_rate(decay, rules):
    def schedule(optimizer):
        return torch.optim.lr_scheduler.LambdaLR(optimizer, lambda step: decay**step)

    assert resumed(["model", "optimizer"], schedule=schedule).flagged == rules


@pytest.mark.parametrize(
    ("restores", "rate", "rules"),
    [(0, 1e-2, ["weights-not-loaded"]), (1, 1e-2, ["state-not-restored"]), (1, 1e-3, []), (2, 1e-2, [])],
)
def test_a_run_that_is_opened_again(client, restores, rate, rules):
    import mlflow

    from tests.support import stored_json

    def log(step, **metrics):
        points.extend(
            mlflow.entities.Metric(name, value, int(time.time() * 1000), step) for name, value in metrics.items()
        )

    class Later(Loop):
        def make_data(self):
            return earlier.x, earlier.y

        def prepare(self):
            self.step = earlier.step
            for part in ("model", "optimizer")[:restores]:
                getattr(self, part).load_state_dict(getattr(earlier, part).state_dict())

    Later.rate, points = rate, []
    with mlflow.start_run() as run:
        mlflow.log_param("lr", Loop.rate)
        mlflow.log_metric("lr", 0.9 * Loop.rate, step=10)  # A schedule has left its peak when it is first logged.
        earlier = Loop(log)
        client.log_batch(run.info.run_id, points)
    points = []
    with mlflow.start_run(run.info.run_id):
        Later(log)
        client.log_batch(run.info.run_id, points)
    found = stored_json(client, run.info.run_id)["diagnoses"]
    assert [each["rule"] for each in found if each["severity"] != "info" and not each["explained_by"]] == rules


@pytest.mark.parametrize("passes_the_count_on", [False, True])
def test_the_trainer_must_be_given_a_loss_over_all_of_a_steps_tokens(tmp_path, passes_the_count_on):
    class Wrapper(nn.Module):
        def __init__(self):
            super().__init__()
            self.lm = Llama.make_model(None)

        def forward(self, input_ids, labels, **kwargs):
            return self.lm(input_ids=input_ids, labels=labels, **(kwargs if passes_the_count_on else {}))

    def train(log):
        settings = {"per_device_train_batch_size": 2, "gradient_accumulation_steps": 3, "max_steps": 6}
        arguments = TrainingArguments(
            tmp_path, use_cpu=True, report_to=[], save_strategy="no", disable_tqdm=True, **settings
        )
        Trainer(Wrapper(), arguments, train_dataset=[Llama.row(None) for _ in range(40)]).train()

    assert watch(train).flagged == (set() if passes_the_count_on else {"accumulation-not-averaged"})


def test_a_weighted_loss_that_the_trainer_divides_is_averaged(tmp_path):
    class Weighted(nn.Linear):
        def forward(self, x, labels):
            return {"loss": 3 * F.cross_entropy(super().forward(x), labels)}

    def train(log):
        settings = {"gradient_accumulation_steps": 3, "max_steps": 6, "save_strategy": "no", "disable_tqdm": True}
        rows = [{"x": x, "labels": y} for x, y in zip(*data(), strict=True)]
        Trainer(Weighted(8, 3), TrainingArguments(tmp_path, use_cpu=True, report_to=[], **settings), None, rows).train()

    assert_quiet(train)


@pytest.mark.parametrize(
    ("schedule", "is_flagged"),
    [
        (lambda optimizer: torch.optim.lr_scheduler.MultiStepLR(optimizer, [4, 8]), True),
        (lambda optimizer: torch.optim.lr_scheduler.MultiStepLR(optimizer, [30, 45]), False),
        (lambda optimizer: torch.optim.lr_scheduler.StepLR(optimizer, 1, 0.5), True),
        (lambda optimizer: torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.9), False),
        (lambda optimizer: torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, Loop.epochs), True),
        (lambda optimizer: torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, 20), False),
        (lambda optimizer: torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, 60), False),
    ],
)
def test_a_schedule_for_epochs_that_is_stepped_after_each_batch(schedule, is_flagged):
    class Scheduled(Loop):
        def prepare(self):
            self.scheduler = schedule(self.optimizer)

        def update(self):
            self.optimizer.step()
            self.scheduler.step()

    problems = [each.problem for each in watch(Scheduled, detectors=[LrAnomaly]).report.diagnoses]
    assert ["is stepped after each batch" in each for each in problems] == [True] * is_flagged


@pytest.mark.parametrize(
    ("schedule", "is_flagged"),
    [
        (lambda optimizer: get_linear_schedule_with_warmup(optimizer, 500, 60), True),
        (lambda optimizer: get_linear_schedule_with_warmup(optimizer, 40, 60), False),
        (lambda optimizer: torch.optim.lr_scheduler.LambdaLR(optimizer, lambda step: min(1, step / 400)), True),
        (lambda optimizer: torch.optim.lr_scheduler.LambdaLR(optimizer, lambda step: min(1, step / 40)), False),
        (lambda optimizer: torch.optim.lr_scheduler.ExponentialLR(optimizer, 1.01), False),
    ],
)
def test_a_warm_up_as_long_as_the_run(schedule, is_flagged):
    class Scheduled(Loop):
        def prepare(self):
            self.scheduler = schedule(self.optimizer)

        def update(self):
            self.optimizer.step()
            self.scheduler.step()

    kept = []  # A script keeps its optimizer until the run ends.
    assert ("lr-anomaly" in watch(lambda log: kept.append(Scheduled(log)), detectors=None).flagged) == is_flagged


@pytest.mark.parametrize("is_trained", [True, False])
def test_a_flat_loss_is_info_if_the_process_had_trained_the_model_before(is_trained):
    x = torch.randn(640, 8)
    y = 3 * x[:, :1] + 0.5 * torch.randn(640, 1)
    model = nn.Linear(8, 1)

    def train(log, rate):
        optimizer = torch.optim.Adam(model.parameters(), rate)
        for step in range(150):
            optimizer.zero_grad()
            loss = F.mse_loss(model(x), y)
            loss.backward()
            optimizer.step()
            log(step, loss=loss.item())

    if is_trained:
        train(lambda step, loss: None, rate=0.1)
    watched = watch(lambda log: train(log, rate=1e-5), detectors=[NotLearning])
    assert watched.diagnosis("not-learning").severity == ("info" if is_trained else "warning")
