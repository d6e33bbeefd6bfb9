"""Healthy loops that differ from a bug only by a sign of intent, which the evidence must carry."""

import contextlib
import copy
import io

import mlflow
import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.checkpoint import checkpoint
from torch.utils.data import DataLoader, TensorDataset

from mlflow_doctor import Doctor
from mlflow_doctor.collect.loop.sampler import Sampler
from mlflow_doctor.rules.curves import NotLearning, Overfitting
from mlflow_doctor.rules.loop import MissingOptimizerStep
from tests.observers.loops import Loop, Net, Sliced, data, watch
from tests.observers.verdicts import assert_only_info, assert_quiet
from tests.support import flagged, stored_json


def measure_gradients(loop, batches):
    """Run backward and log the loss for each batch, with no step of the optimizer."""
    for x, y in batches:
        loop.zero()
        loss = loop.loss(x, y)
        loss.backward()
        loop.log(loop.step, loss=loss.item())
        loop.step += 1


class HasAFirstStage(Loop):
    stage_ends = 40

    def loss(self, x, y):
        with torch.set_grad_enabled(self.step >= self.stage_ends):
            features = self.model.body(self.model.stem(x))
        return F.cross_entropy(self.model.head(features), y)


def test_a_first_stage_under_no_grad_is_quiet():
    assert_quiet(HasAFirstStage)


def test_a_part_that_is_frozen_by_no_grad_is_info():
    class NeverEnds(HasAFirstStage):
        epochs = 1

    assert_only_info(NeverEnds, "parameters-not-updated")


@pytest.mark.filterwarnings("ignore:None of the inputs have requires_grad")
def test_a_part_that_a_reentrant_checkpoint_cuts_off_is_not_taken_for_frozen():
    class CutsOffTheBody(Loop):
        def loss(self, x, y):
            features = checkpoint(lambda x: self.model.body(self.model.stem(x)), x, use_reentrant=True)
            return F.cross_entropy(self.model.head(features), y)

    assert watch(CutsOffTheBody).live["parameters-not-updated"] <= 20


def test_a_part_that_is_frozen_by_a_rate_of_zero_is_info():
    class FreezesByItsRate(Loop):
        epochs = 1

        def make_optimizer(self):
            rest = [*self.model.stem.parameters(), *self.model.body.parameters()]
            return torch.optim.SGD([{"params": rest}, {"params": self.model.head.parameters(), "lr": 0.0}], 0.1)

    found = watch(FreezesByItsRate).diagnosis("parameters-not-updated")
    assert found.severity == "info" and "head.weight" in found.problem


@pytest.mark.parametrize(("base", "training"), [(Loop, False), (Loop, True), (Sliced, True)])
def test_a_logged_pass_for_gradients_before_training_is_quiet(base, training):
    class MeasuresImportanceFirst(base):
        epochs = 1

        def prepare(self):
            self.model.train(training)
            measure_gradients(self, self.batches())

    assert_quiet(MeasuresImportanceFirst)


def test_units_that_wake_are_seen_to_in_a_loop_that_earns_no_samples(monkeypatch):
    class Wakes(Loop):
        epochs = 5

        def begin_epoch(self):
            super().begin_epoch()
            if self.epoch < 2:
                self.model.body[0].bias.data[:26] = 0 if self.epoch else -20

    monkeypatch.setattr(Sampler, "_can_afford", lambda *_: False)
    assert "dead-units" not in [found.rule for found in watch(Wakes).report.diagnoses]


class GathersGradientsAfterTraining(Loop):
    passes = 1

    def end_epoch(self):
        if self.epoch < self.epochs - 1:
            return
        for _ in range(self.passes):
            measure_gradients(self, DataLoader(TensorDataset(self.x, self.y), 8))


def test_one_logged_pass_after_training_is_info():
    assert_only_info(GathersGradientsAfterTraining, "missing-optimizer-step")


def test_a_second_stage_that_never_steps_is_critical():
    class ForgetsTheStep(GathersGradientsAfterTraining):
        passes = 3

    assert watch(ForgetsTheStep).diagnosis("missing-optimizer-step").severity == "critical"


def test_a_loop_that_stops_stepping_is_critical_within_its_epoch():
    class StopsStepping(Loop):
        epochs, batch_size = 1, 4

        def update(self):
            if self.step < 60:
                super().update()

    assert watch(StopsStepping).diagnosis("missing-optimizer-step").severity == "critical"


def test_a_long_logged_pass_is_quiet():
    class MeasuresFirst(Loop):
        def prepare(self):
            measure_gradients(self, DataLoader(TensorDataset(self.x, self.y), 2))

    watched = watch(MeasuresFirst, detectors=[MissingOptimizerStep, NotLearning])
    assert (watched.flagged, watched.live) == (set(), {})


@pytest.mark.parametrize(("zeroes", "warned"), [("model", set()), ("optimizer", {"missing-optimizer-step"})])
def test_a_very_long_logged_pass_is_the_training_only_if_it_uses_the_optimizer(zeroes, warned):
    class MeasuresFirst(Loop):
        epochs = 1

        def prepare(self):
            for x, y in DataLoader(TensorDataset(self.x, self.y), 1):
                getattr(self, zeroes).zero_grad()
                loss = self.loss(x, y)
                loss.backward()
                if self.step % 20 == 0:
                    self.log(self.step, loss=loss.item())
                self.step += 1

    live = watch(MeasuresFirst, detectors=[MissingOptimizerStep, NotLearning]).live
    assert bool(live) == bool(warned) and warned <= set(live)


def test_a_very_long_logged_pass_without_gradients_before_training_is_quiet():
    class MeasuresFirst(Loop):
        def prepare(self):
            for x, y in DataLoader(TensorDataset(self.x, self.y), 1):
                with torch.no_grad():
                    loss = self.loss(x, y)
                if self.step % 20 == 0:
                    self.log(self.step, loss=loss.item())
                self.step += 1

    assert not watch(MeasuresFirst, detectors=[NotLearning]).live


@pytest.mark.parametrize("gradients_off", ["for each batch", "throughout", "only at the start"])
def test_a_flat_loss_is_no_fault_in_a_run_that_only_evaluates(gradients_off):
    torch.manual_seed(0)
    with Doctor(probe=True, detectors=[NotLearning]) as doctor:
        doctor.set_auto_print(False)
        model = Net()
        with torch.set_grad_enabled(gradients_off != "throughout"):
            for step, (x, y) in enumerate(DataLoader(TensorDataset(*data(6400)), 32)):
                with torch.no_grad() if gradients_off == "for each batch" else contextlib.nullcontext():
                    doctor.log(step, loss=F.cross_entropy(model(x), y).item())
    assert bool(doctor.report().flagged_rules) == (gradients_off == "only at the start")


def test_an_optimizer_that_updates_seldom_is_quiet_when_its_model_is_gone():
    class Seldom(torch.optim.Optimizer):
        calls = 0

        def step(self):
            self.calls += 1
            for weight in self.param_groups[0]["params"] if self.calls == 20 else ():
                weight.data -= 0.1 * weight.grad

    class UpdatesOnce(Loop):
        epochs = 1

        def make_optimizer(self):
            return Seldom(self.model.parameters(), {"lr": 0.1})

    assert_quiet(UpdatesOnce)


def test_latents_that_are_fitted_through_a_generator_are_quiet():
    def train(log):
        latents, generator, wanted = nn.Embedding(32, 8), Net(), torch.randn(32, 3)
        optimizer = torch.optim.Adam(latents.parameters(), 0.1)
        for step in range(15):
            optimizer.zero_grad()
            loss = F.mse_loss(generator(latents(torch.arange(32))), wanted)
            loss.backward()
            optimizer.step()
            log(step, loss=loss.item())

    assert_quiet(train)


def test_a_policy_that_is_kept_in_eval_mode_is_info():
    class Policy(Loop):
        epochs = 1

        def begin_epoch(self):
            self.model.eval()

        def validate(self):
            pass

        def update(self):
            super().update()
            self.log(self.step, **{"rollout/ep_rew_mean": float(self.step), "train/approx_kl": 0.01})

    watched = watch(Policy, detectors=None)
    assert watched.diagnosis("training-in-eval-mode").severity == "info"
    assert "training-in-eval-mode" not in watched.live


def test_classes_that_are_still_to_come_are_no_split_mismatch():
    class Continual(Loop):
        def batches(self):
            known = self.y < 2 + self.epoch
            return DataLoader(TensorDataset(self.x[known], self.y[known]), 32, shuffle=True)

        @torch.no_grad()
        def validate(self):
            losses = [F.cross_entropy(self.model(x), y) for x, y in DataLoader(TensorDataset(self.x, self.y), 64)]
            self.log(self.step, val_loss=float(sum(losses) / len(losses)))

    watched = watch(Continual, detectors=None)
    assert "split-mismatch" not in watched.flagged | set(watched.live)


def test_early_stopping_after_as_many_steps_as_the_schedule_has_epochs_is_quiet():
    class StopsEarly(Loop):
        epochs = 5

        def prepare(self):
            self.scheduler = torch.optim.lr_scheduler.CosineAnnealingLR(self.optimizer, 100)

        def end_epoch(self):
            self.scheduler.step()

    assert_quiet(StopsEarly)


def test_a_copy_into_a_target_network_or_a_backbone_is_no_resume():
    class LearnsLate(Loop):
        epochs = 1

        def prepare(self):
            self.step = 1000
            self.target = copy.deepcopy(self.model)
            self.target.load_state_dict(self.model.state_dict())
            self.model.body.load_state_dict(self.target.body.state_dict())

    assert_quiet(LearnsLate)


def preference_loss(chosen, earlier):
    return -F.logsigmoid(chosen - earlier).mean()


def clipped_loss(chosen, earlier):
    ratio = (chosen - earlier).exp()
    return -torch.min(ratio, ratio.clamp(0.8, 1.2)).mean()


@pytest.mark.parametrize("compare", [preference_loss, clipped_loss])
def test_a_loss_that_compares_probabilities_may_keep_dropout_off(compare):
    class Compares(Loop):
        epochs = 1

        def prepare(self):
            self.reference = copy.deepcopy(self.model).eval().requires_grad_(False)

        def begin_epoch(self):
            self.model.eval()

        def loss(self, x, y):
            return compare(*(each(x).log_softmax(1).gather(1, y[:, None]) for each in (self.model, self.reference)))

    assert_only_info(Compares, "training-in-eval-mode")


def test_a_second_dataset_that_is_read_with_the_model_out_of_training_mode_is_info():
    class HasASecondSet(Loop):
        def prepare(self):
            self.first, self.second = self.loader(), DataLoader(TensorDataset(self.x + 0.2, self.y), 32)

        def batches(self):
            yield from self.first
            self.model.train(False)
            yield from self.second

    assert_only_info(HasASecondSet, "training-in-eval-mode")


def test_a_run_that_is_reopened_to_evaluate_keeps_what_its_training_showed(client):
    class NeverZeroes(Loop):
        def zero(self):
            pass

    with mlflow.start_run() as run:
        loop = NeverZeroes(lambda step, **metrics: mlflow.log_metrics(metrics, step))
    with mlflow.start_run(run.info.run_id):
        for step, (x, y) in enumerate(loop.batches()):
            with torch.no_grad():
                mlflow.log_metric("loss", loop.loss(x, y).item(), loop.step + step)
    assert "missing-zero-grad" in flagged(stored_json(client, run.info.run_id))
    assert "optimizers" in stored_json(client, run.info.run_id, "evidence.json")["evidence"]["loop"]


@pytest.mark.parametrize(("saves", "severity"), [("its best", "info"), ("each epoch", "warning"), ("never", "warning")])
def test_overfitting_is_info_for_a_script_that_saves_only_its_best(saves, severity):
    validation = [1.0, 0.7, 0.5, 0.6, 0.7, 0.8, 0.9, 1.0, 1.1, 1.2]

    class Overfits(Loop):
        epochs, rate = len(validation), 1e-3

        def validate(self):
            self.log(self.step, val_loss=validation[self.epoch])
            is_best = validation[self.epoch] == min(validation[: self.epoch + 1])
            if saves == "each epoch" or (saves == "its best" and is_best):
                torch.save(self.model.state_dict(), io.BytesIO())

    watched = watch(Overfits, detectors=[Overfitting])
    assert watched.diagnosis("overfitting").severity == severity
    assert bool(watched.live) == (severity == "warning")
