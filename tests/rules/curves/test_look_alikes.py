"""Healthy runs that look wrong. None may draw a warning, at any moment or at the end."""

from dataclasses import replace

import numpy as np
import pytest

from mlflow_doctor.rules.curves import GradientVanishing, LossCollapse, LossSpike, NotLearning, TargetLeak
from mlflow_doctor.testing import assert_fires, assert_quiet, make_run
from tests.curves import changed, every, falling, flat, follow, noisy

STEPS = np.arange(1000)
RANDOM = np.random.default_rng(1)
WARM_UP = np.minimum(STEPS / 500, 1) * 1e-3
RESTARTS = 1e-3 * (1 + np.cos(np.pi * (STEPS % 250) / 250)) / 2
LOSS = falling(1000)

LOOK_ALIKES = {
    "a flat tail over most of a converged run": {"loss": falling(1000, pace=0.02)},
    "a flat start during warm-up": {"loss": np.r_[flat(2.5, 480, 0.01), falling(520)], "lr": WARM_UP},
    "an epoch staircase": {"loss": noisy(np.repeat([1.0, 0.4, 0.1], 300))},
    "a slow wander from unshuffled data": {"loss": falling(1000, 2, 1, 0.05) * (1 + 0.2 * np.sin(STEPS / 50))},
    "a sawtooth": {"loss": LOSS * (1 + 0.25 * (STEPS % 50) / 50)},
    "a bump at each warm restart": {
        "loss": falling(1000, pace=0.04, noise=0.02) * (1 + 900 * RESTARTS * (STEPS >= 250)),
        "lr": RESTARTS,
    },
    "per-batch loss over three decades": {"loss": falling(1000, 2, 0.02, noise=1.2)},
    "bursts near zero": {"loss": changed(falling(1000, 0.7, 1e-3, 0.04, 0.4), slice(400, None, 70), 0.08)},
    "a fine-tune that gains a little": {"loss": falling(1000, 0.52, 0.49, noise=0.02)},
    "a fine-tune that creeps down at its usual rate": {
        "loss": noisy(np.linspace(0.52, 0.5, 380), 0.003),
        "lr": np.full(380, 2e-5),
    },
    "a fine-tune that gains two percent at once": {"loss": falling(380, 0.51, 0.5, 0.1, 0.002)},
    "a fine-tune whose validation loss inches down": {
        "loss": flat(0.5, 1000, 0.15),
        "val_loss": every(100, np.linspace(0.5, 0.49, 10)),
    },
    "a run resumed at its floor": {"loss": dict(zip(STEPS + 50_000, flat(0.4, 1000), strict=True))},
    "a regression with an accuracy on the side that it does not train": {
        "nll_train": 100 + 2000 / (np.arange(15) + 0.1),
        "nll_val": 4 + 100 / (np.arange(15) + 1),
        "acc_train": flat(0.5, 15, 0.005),
        "acc_val": flat(0.525, 15, 0.005),
    },
    "a GAN whose gradient grows as the critic leaves its tiny first weights": {
        "d_loss": flat(1.3, 1000, 0.15),
        "g_loss": flat(0.9, 1000, 0.15),
        "grad_norm": noisy(0.04 * 250 ** (1 / (1 + np.exp((300 - STEPS) / 50)))),
    },
    "a negative loss": {"loss": LOSS - 4},
    "outliers of a likelihood": {"loss": changed(LOSS - 2, [400, 700], 1.0)},
    "all the learning in the first two points": {"loss": every(20, np.r_[0.68, 0.53, flat(0.38, 48, 0.17)])},
    "a loss that crosses zero": {"loss": LOSS - 1},
    "a GAN": {"d_loss": flat(1.3, 1000, 0.15), "g_loss": noisy(np.linspace(0.7, 2.5, 1000), 0.2)},
    "a diffusion model": {"loss": flat(0.1, 1000, 0.7)},
    "GRPO around zero": {"loss": np.r_[np.zeros(12), RANDOM.normal(0, 0.02, 500)], "reward": flat(0.5, 512)},
    "GRPO with no other metric": {"loss": RANDOM.normal(0, 0.02, 600)},
    "GRPO at exactly zero with a live gradient": {"loss": np.zeros(200), "grad_norm": flat(0.3, 200, 0.3)},
    "DPO at ln 2 during warm-up": {
        "loss": np.r_[flat(0.6931, 450, 0.001), falling(550, 0.69, 0.3)],
        "rewards/chosen": flat(0.1, 1000),
        "lr": WARM_UP,
    },
    "DPO that leaves ln 2 slowly": {"loss": flat(0.692, 600, 0.002), "rewards/chosen": np.linspace(0, 0.003, 600)},
    "YOLO's step in its last ten epochs": {
        "train/box_loss": falling(60, 1.7, 1.0, noise=0.01) * np.r_[np.ones(50), np.full(10, 1.2)],
        "train/cls_loss": falling(60, 3.4, 1.0, noise=0.01),
    },
    "a rare infinite CTC loss": {"loss": changed(LOSS, [200, 640], np.inf)},
    "a batch with every label masked": {"loss": changed(LOSS, [300, 301, 700], 0)},
    "validation far below training": {"loss": LOSS, "val_loss": every(50, falling(20) / 5)},
    "a last point above a lucky minimum": {
        "loss": LOSS,
        "val_loss": every(100, [1.5, 1.0, 0.8, 0.7, 0.66, 0.65, 0.66, 0.65, 0.55, 0.66]),
    },
    "validation bursts during warm-up": {
        "loss": LOSS,
        "lr": WARM_UP,
        "val_loss": every(50, changed(falling(20), [3, 4, 5, 6], [9, 14, 11, 8])),
    },
    "a closing test pass under the same name": {"loss": LOSS, "val_loss": every(100, [*falling(9, noise=0.01), 1.1])},
    "NaN precision for a class never predicted": {"loss": LOSS, "precision": every(100, [np.nan] * 10)},
    "gradients rising in warm-up": {"loss": LOSS, "lr": WARM_UP, "grad_norm": noisy(1 + 19_000 * WARM_UP, 0.2)},
    "gradients falling with the loss": {
        "loss": noisy(np.geomspace(2, 2e-3, 1000)),
        "grad_norm": noisy(np.geomspace(5, 5e-3, 1000), 0.3),
    },
    "gradients steady in the hundreds": {"loss": LOSS, "grad_norm": flat(400, 1000, 0.2)},
    "erratic gradients while the loss falls": {"loss": LOSS, "grad_norm": flat(1, 1000, 1.3)},
    "overflows under loss scaling": {"loss": LOSS, "grad_norm": changed(flat(1, 1000), [*range(8), 500], np.inf)},
    "full-batch training at its minimum": {"loss": 1 + np.exp(-STEPS / 20), "grad_norm": np.exp(-STEPS / 40)},
    "step decay": {"loss": LOSS, "lr": 1e-2 * 0.1 ** (STEPS // 250)},
    "decay to zero at the end": {"loss": LOSS, "lr": np.maximum(0, 1e-3 * (1 - STEPS / 995))},
    "one-cycle": {"loss": LOSS, "lr": np.interp(STEPS, [0, 300, 999], [4e-5, 1e-3, 4e-9])},
    "a warm-up that is one jump": {"loss": np.r_[flat(2.5, 50, 0.01), LOSS], "lr": np.r_[[1e-6] * 50, [1e-3] * 1000]},
    "a frozen group at a rate of zero": {"loss": LOSS, "lr/pg0": np.zeros(1000), "lr/pg1": np.full(1000, 1e-3)},
    "slow first steps": {"loss": LOSS, "step_time": changed(flat(0.2, 1000), slice(5), 20)},
    "evaluations and checkpoints": {"loss": LOSS, "step_time": changed(flat(0.2, 1000), slice(99, None, 100), 60)},
    "the best iteration logged again after early stopping": {
        "loss": np.r_[(FAST := falling(60, floor=0.01, noise=0.01)), FAST[8]],
        "stopped_iteration": {60: 59},
    },
    "a ten-step trial": {"loss": flat(2.303, 10, 0.003)},
}


@pytest.mark.parametrize("name", LOOK_ALIKES)
def test_stays_quiet(name):
    warnings, report = follow(LOOK_ALIKES[name])
    assert [str(found) for _, found in warnings] == []
    assert report.status == "healthy", report.summary
    assert not [skip for skip in report.skipped if "failed" in skip.reason]


@pytest.mark.parametrize("params", [{"_name_or_path": "gpt2"}, {"num_train_timesteps": 1000}, {"lora_r": 8}])
def test_a_flat_loss_is_only_info_where_the_params_say_it_may_start_at_its_floor(params):
    assert follow({"loss": flat(0.4)})[1].flagged_rules == ["not-learning"]
    assert follow({"loss": flat(0.4)}, params)[1].flagged_rules == []


@pytest.mark.parametrize(
    ("trained", "untrained"),
    [
        ({"epoch": 40 + np.arange(600) // 100}, {"epoch": 1 + np.arange(600) // 100}),
        ({"val_acc": [0.86, 0.87, 0.86]}, {"val_acc": [0.86, 0.86, 0.86]}),
        ({"accuracy": [86, 87, 86]}, {"accuracy": [26, 27, 26]}),
        ({"params": {"vocab_size": 32_000}}, {"params": {"num_classes": 2}}),
    ],
)
def test_other_signs_that_a_flat_run_began_trained(trained, untrained):
    assert_fires(NotLearning, make_run(loss=flat(0.4), **trained), severity="info")
    assert_fires(NotLearning, make_run(loss=flat(0.4), **untrained))


def test_a_name_may_say_so_but_frozen_weights_overrule_it():
    def run(name, **more):
        return replace(make_run(loss=flat(0.4), **more), name=name)

    assert_fires(NotLearning, run("bert-fine_tune-3"), severity="info")
    assert_fires(NotLearning, run("exploratory-flora-3"))
    assert_fires(NotLearning, run("bert-fine_tune-3", val_loss=every(100, [0.4] * 6)))


def mean_of_the_epoch_so_far(batches, first_of_the_last):
    losses = falling(8 * batches, floor=1.2, noise=0.25).reshape(8, batches)
    losses[-1, 0] = first_of_the_last
    return (losses.cumsum(1) / np.arange(1, batches + 1)).ravel()


@pytest.mark.parametrize("batches", [20, 150, 700])
def test_a_running_mean_is_as_noisy_as_one_batch_when_its_epoch_begins(batches):
    assert_quiet(LossSpike, make_run(loss=mean_of_the_epoch_so_far(batches, first_of_the_last=3.2)))
    assert_fires(LossSpike, make_run(loss=mean_of_the_epoch_so_far(batches, first_of_the_last=40)), step=7 * batches)


HINGE = np.r_[np.linspace(4, 0.1, 42), np.zeros(15), 0.02, np.zeros(12), np.linspace(0.05, 1, 30)]


@pytest.mark.parametrize("name", ["loss/discriminator", "loss"])
def test_a_hinge_loss_may_rest_at_zero_for_a_while(name):
    assert_quiet(LossCollapse, make_run({name: HINGE[:57]}, finished=False))


def test_a_sampled_norm_of_zero_is_set_beside_the_loss_of_its_own_steps():
    norms = {step: float(HINGE[step] > 0) for step in [*range(10), *range(42, 56)]}
    assert_quiet(GradientVanishing, make_run(loss=HINGE, grad_norm=norms, finished=False))


def test_a_loss_that_converged_between_two_points_has_neither_vanished_nor_lost_its_labels():
    run = make_run(loss=np.r_[0.05, np.zeros(29)], grad_norm=np.r_[flat(1.0, 10), flat(1e-9, 20, 0.3)])
    assert not list(GradientVanishing().detect(run))
    assert [found.severity for found in LossCollapse().detect(run)] == ["warning"]


def test_validation_on_an_easier_task_is_not_almost_perfect():
    epochs = np.arange(15)
    run = make_run(loss=100 + 2000 / (epochs + 0.1), val_loss=4 + 100 / (epochs + 1))
    assert not list(TargetLeak().detect(run))
