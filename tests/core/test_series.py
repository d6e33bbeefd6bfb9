import math

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from mlflow_doctor.core import text
from mlflow_doctor.core.roles import recognise
from mlflow_doctor.core.series import Series
from mlflow_doctor.core.summary import Summary
from mlflow_doctor.testing import make_run

VALUES = st.lists(st.floats(-1e6, 1e6) | st.sampled_from([math.nan, math.inf]), min_size=1, max_size=60)


def series(steps, values=None, times=None):
    values = np.arange(len(steps), dtype=float) if values is None else np.array(values, float)
    return Series("", np.array(steps), values, None if times is None else np.array(times, float))


@given(VALUES)
def test_statistics_equal_numpys(values):
    values = np.array([0.5, *values])
    finite = values[np.isfinite(values)]
    assert series(range(len(values)), values).median() == pytest.approx(np.median(finite))
    one_by_one, at_once = Summary(), Summary()
    for step, value in enumerate(values):
        one_by_one.add(step, value)
    for part in np.array_split(np.arange(len(values)), 3):
        at_once.extend(part, values[part])
    for summary in (one_by_one, at_once):
        assert (summary.count, summary.non_finite) == (len(values), len(values) - len(finite))
        assert (summary.min, summary.max) == (finite.min(), finite.max())
        assert summary.mean == pytest.approx(finite.mean(), abs=1e-6)


def test_noise_ignores_trend_and_spikes():
    values = np.linspace(0, 50, 5000) + np.random.default_rng(0).normal(0, 2, 5000)
    values[::500] = 1e6
    assert series(range(5000), values).noise() == pytest.approx(2, rel=0.05)


def test_windows():
    points = series([0, 10, 20, 30, 40, 50, 60])
    assert points.between(10, 30).steps.tolist() == [10, 20, 30]
    assert (points.at(25), math.isnan(points.at(-1))) == (2, True)
    assert (points.blocks(3).steps.tolist(), points.blocks(3).values.tolist()) == ([20, 40, 60], [1.5, 3.5, 5.5])


ROLES = {
    "loss": "loss Loss train/loss train_loss_step Loss/train trainLoss train/box_loss training-l2 train-rmse nll errD",
    "eval_loss": "eval_loss val_loss va_loss validation_loss Loss/test valid/loss val/box_loss "
    "validation_0-logloss valid_1-l2",
    "grad_norm": "grad_norm train/grad_norm gradient_norm gradNorm grad_2.0_norm_total gnorm total_norm",
    "lr": "lr learning_rate train/learning_rate lr-AdamW lr/pg0 train_lr charts/learning_rate LR",
    "step_time": "step_time time/step iter_time batch_time sec_per_step s/it step_time_ms time",
    "train_score": "accuracy train/acc1 mean_token_accuracy train-auc f1_macro ppl rollout/ep_rew_mean reward",
    "eval_score": "val_accuracy valid_0-auc validation_1-merror eval_perplexity eval/mean_reward val/mAP50 test_wer",
    None: "score acc_class_3 best_val_acc reward_std rewards/chosen error_count loss_scale best_val_loss "
    "lr-SGD-momentum max_grad_norm data_time eval_runtime it/s glossary "
    "train_steps_per_second grad_2.0_norm/layer.0.weight system/cpu_utilization_percentage weight_norm l2_penalty",
}


@pytest.mark.parametrize(("role", "name"), [(role, name) for role, names in ROLES.items() for name in names.split()])
def test_roles_are_recognised(role, name):
    assert recognise(name, {}).role == role


def test_roles_can_be_set():
    assigned = {"loss": ["objective"], "none": ["aux_*"]}
    assert [recognise(name, assigned).role for name in ("Objective", "aux_loss", "loss")] == ["loss", None, "loss"]


@pytest.mark.parametrize(
    ("role", "lengths", "main"),
    [
        ("loss", {"train_loss": 1, "loss": 9}, "loss"),
        ("loss", {"train_loss_epoch": 3, "train_loss_step": 9}, "train_loss_step"),
        ("eval_loss", {"val_loss_step": 9, "val_loss_epoch": 3}, "val_loss_epoch"),
        ("eval_loss", {"test_loss": 9, "val_loss": 9}, "val_loss"),
        ("eval_loss", {"validation_0-logloss": 9, "validation_1-logloss": 9}, "validation_1-logloss"),
        ("loss", {"kl_loss": 9, "total_loss": 9, "recon_loss": 9}, "total_loss"),
        ("loss", {"box_loss": 9, "cls_loss": 9}, "box_loss + cls_loss"),
        ("loss", {"d_loss": 9, "g_loss": 9}, "d_loss"),
    ],
)
def test_the_main_series_of_a_role(role, lengths, main):
    run = make_run({name: np.ones(length) for name, length in lengths.items()})
    assert run.series(role).name == main
    assert len(run.all_series(role)) == len(lengths)
    assert run.series(role).values[0] == 1 + main.count("+")


@pytest.mark.parametrize(
    ("steps", "kept"),
    [
        pytest.param([0, 0, 0, 0], [0, 1, 2, 3], id="no steps"),
        pytest.param([1, 1, 2, 2], [0, 1, 2, 3], id="repeated steps"),
        pytest.param([1, 3, 2, 5, 4], [0, 2, 1, 4, 3], id="threads"),
        pytest.param([1, 2, 3, 4, 5, 3, 4, 5, 6], [0, 1, 5, 6, 7, 8], id="a restart from a checkpoint"),
        pytest.param([0, 1, 2, 3, 4, 0], [0, 1, 2, 3, 4], id="a closing point without a step"),
        pytest.param([0, 1, 2, 3, 0, 4, 5, 6], [0, 1, 2, 3, 5, 6, 7], id="a stray in the middle"),
    ],
)
def test_points_are_put_in_order(steps, kept):
    ordered = make_run(score=series(steps)).series("score")
    assert ordered.values.tolist() == kept
    assert (np.diff(ordered.steps) >= 0).all()


def test_a_series_without_steps_takes_those_of_the_loss_by_the_clock():
    run = make_run(loss=series([10, 20, 30, 40], times=[1, 2, 3, 4]), val_loss=series([0, 0], times=[1.9, 4.5]))
    assert run.series("eval_loss").steps.tolist() == [20, 40]


def test_wording():
    assert text.number(-0.0) == "0"
    assert [text.number(x) for x in (0.000123456, 1e-6, 12345.6, 3.4e7)] == ["0.000123", "1e-6", "12,346", "3.4e7"]
    assert text.listed(list("abcde")) == "a, b, c and 2 more"
    assert text.printable("a\x1b[2Jb\n") == "a\\x1b[2Jb\\n"
