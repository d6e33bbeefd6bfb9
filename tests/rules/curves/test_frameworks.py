"""The names and habits of frameworks, none of which may hide a fault or raise an alarm."""

import numpy as np
import pytest

import mlflow_doctor as md
from mlflow_doctor.analysis.curves.setup import setup
from mlflow_doctor.core.roles import recognise
from mlflow_doctor.testing import assert_fires, assert_quiet, assert_skipped, make_run
from tests.curves import changed, falling, flat, follow

STEPS = np.arange(600)
AFTER = slice(400, None)
DIVERGING = falling() + np.maximum(0, STEPS - 300) / 60


@pytest.mark.parametrize(
    "name", ["mean_reward", "reward", "policy", "augment_policy", "advantage", "rollout_length", "rejected_rows"]
)
def test_one_word_in_a_name_does_not_switch_the_loss_rules_off(name):
    assert_fires(md.Divergence, make_run({"loss": DIVERGING, name: flat()}))
    assert_fires(md.NotLearning, make_run({"loss": flat(0.4), name: flat()}))


def test_imitation_learning_has_an_ordinary_loss():
    assert_fires(md.Divergence, make_run({"loss": DIVERGING, "eval/episode_return": flat()}))
    assert_fires(md.Divergence, make_run({"policy_loss": DIVERGING, "val_policy_loss": DIVERGING}))


@pytest.mark.parametrize(
    "names",
    [
        ("train/loss", "rollout/ep_rew_mean"),
        ("train/loss", "train/approx_kl", "train/clip_fraction", "train/explained_variance"),
        ("losses/td_loss", "charts/SPS"),
        ("loss", "reward", "epsilon"),
        ("loss", "episode_reward"),
    ],
)
def test_two_signs_of_reinforcement_learning_do(names):
    run = make_run({names[0]: DIVERGING} | {name: flat() for name in names[1:]})
    assert "says nothing of progress" in assert_skipped(md.Divergence, run)


@pytest.mark.parametrize("stand_in", [-1, 1, 2**0.5, 1.7321, 2])
def test_deepspeeds_stand_in_for_a_nan_norm(stand_in):
    _, report = follow({"loss": changed(falling(), AFTER, 0), "grad_norm": changed(flat(), AFTER, stand_in)})
    assert [(found.rule, found.severity, found.step) for found in report.causes] == [("non-finite", "critical", 400)]
    assert "DeepSpeed" in str(report.causes[0].evidence)


def test_a_stand_in_or_a_stale_norm_is_no_live_gradient():
    assert_fires(md.NonFinite, make_run(loss=falling(pace=0.03), grad_norm=changed(flat(), AFTER, 2**0.5)))
    assert_fires(md.LossCollapse, make_run(loss=changed(falling(), AFTER, 0), grad_norm=changed(flat(), AFTER, 0.83)))


def test_a_norm_that_is_logged_after_clipping_is_live():
    assert_quiet(md.NonFinite, make_run(loss=falling(), grad_norm=np.minimum(flat(3), 1)))


@pytest.mark.parametrize("name", ["train/time", "train|time", "step_time_ms", "train/step_time"])
def test_elapsed_time_is_no_step_time(name):
    seconds = flat(500 if name.endswith("ms") else 0.5)
    assert_quiet(md.SlowSteps, make_run({name: np.cumsum(seconds)}))
    assert_quiet(md.SlowSteps, make_run({name: np.r_[np.cumsum(seconds[:20]), np.cumsum(seconds[20:])]}))
    assert_fires(md.SlowSteps, make_run({name: np.cumsum(seconds * np.where(STEPS < 400, 1, 4))}), step=400)


def test_a_step_time_that_creeps_up_is_no_clock():
    assert_fires(md.SlowSteps, make_run(step_time=np.linspace(0.2, 5, 600)))


@pytest.mark.parametrize(
    ("name", "role"),
    [
        ("lr-AdamW/no_decay", "lr"),
        ("lr-AdamW-1/norm weights", "lr"),
        ("lr-AdamW/pg1-momentum", None),
        ("lr-AdamW/head-weight_decay", None),
        ("train/val_loss", "eval_loss"),
        ("Train and test loss/train", "loss"),
        ("valid_0-huber", "eval_loss"),
        ("eval-poisson-nloglik", "eval_loss"),
        ("system/node-0/gpu_0_utilization_percentage", None),
    ],
)
def test_roles(name, role):
    assert recognise(name, {}).role == role


def test_kerass_validation_loss_without_steps_gives_way_to_the_one_by_epoch():
    without_steps = md.Series("", np.zeros(4, np.int64), np.array([3.0, 2, 1, 9]))
    assert make_run(val_loss=[3, 2, 1], validation_loss=without_steps).series("eval_loss").name == "val_loss"


def test_a_trainer_that_counts_epochs_still_has_a_planned_length():
    params = {"max_steps": -1, "num_train_epochs": 4, "warmup_steps": 0.25}
    known = setup(make_run(loss=flat(), epoch=STEPS / 1000, params=params))
    assert (known.planned_steps, known.warm_until) == (4000, 1000)


@pytest.mark.parametrize("params", [{"group_by_length": True}, {"train_sampling_strategy": "group_by_length"}])
def test_batches_sorted_by_length_may_ramp_the_loss_up(params):
    ramp = falling(600, 1.4, 1, 0.05, 0.01) * np.interp(STEPS, [400, 599], [1, 1.8])
    assert_fires(md.Divergence, make_run(loss=ramp))
    assert_quiet(md.Divergence, make_run(loss=ramp, params=params))
