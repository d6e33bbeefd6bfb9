import math

import numpy as np
import pytest
from mlflow_doctor_llm import (
    CompletionsTruncated,
    DpoRewardsFalling,
    DpoStuck,
    EntropyCollapse,
    KlRunaway,
    NoRewardVariance,
    doctor_detectors,
)

from mlflow_doctor import Doctor
from mlflow_doctor.testing import assert_fires, assert_quiet, assert_skipped, diagnose, make_run

STEPS = 400
LN2 = math.log(2)


def curve(*levels, noise=0.0, seed=0):
    """Straight lines through evenly spaced levels."""
    line = np.interp(np.linspace(0, len(levels) - 1, STEPS), range(len(levels)), levels)
    return line + noise * np.random.default_rng(seed).standard_normal(STEPS)


FLAT_REWARD, RISING_REWARD = curve(0.3, 0.3, noise=0.1), curve(0.2, 0.9, noise=0.1)


def dpo(margins, lr=None, **more):
    metrics = {"loss": np.logaddexp(0, -margins), "rewards/margins": margins}
    return make_run({**metrics, "learning_rate": curve(1e-6, 0) if lr is None else lr}, **more)


def test_a_loss_at_ln_2_is_stuck():
    assert_fires(DpoStuck, dpo(curve(0, 0, noise=0.01)), severity="warning")


def test_a_margin_of_exactly_zero_is_critical_and_blames_beta():
    found = assert_fires(DpoStuck, dpo(curve(0, 0), params={"beta": 0.0}), severity="critical")
    assert "beta" in found.suggestions[0]


@pytest.mark.parametrize("margins", [curve(0, 1.5, noise=0.2), curve(0, 0.008, noise=0.005), curve(0, 1, 0, 0, 0)])
def test_dpo_that_learns_or_once_did_is_not_stuck(margins):
    assert_quiet(DpoStuck, dpo(margins))


def test_ln_2_during_warm_up_is_not_judged():
    assert "warming up" in assert_skipped(DpoStuck, dpo(curve(0, 0), lr=curve(0, 1e-6)))
    without_rate = {"loss": curve(LN2, LN2), "rewards/margins": curve(0, 0)}
    assert_skipped(DpoStuck, make_run(without_rate, params={"warmup_steps": 0.1, "max_steps": 5000}))


def pairs(chosen, rejected, logps=(-200, -230)):
    rewards = {"rewards/chosen": curve(*chosen, noise=0.1), "rewards/rejected": curve(*rejected, noise=0.1, seed=1)}
    return make_run({**rewards, "logps/chosen": curve(*logps)})


def test_both_rewards_falling_for_no_margin():
    found = assert_fires(DpoRewardsFalling, pairs((0, -4), (0, -4.1)))
    assert 90 <= found.step <= 120


def test_a_wide_margin_does_not_excuse_ruined_answers():
    assert_fires(DpoRewardsFalling, pairs((0, -90), (0, -140), logps=(-100, -1000)))


def test_both_rewards_falling_with_a_margin_is_info():
    assert_fires(DpoRewardsFalling, pairs((0, -3), (0, -4.5)), severity="info")
    assert not diagnose(DpoRewardsFalling, pairs((0, 0.5), (0, -3)))


def test_rewards_without_a_reference_model_are_not_judged():
    assert "reference" in assert_skipped(DpoRewardsFalling, pairs((-5, -7), (-5, -7.2)))


@pytest.mark.parametrize("ties", [{"frac_reward_zero_std": curve(1, 1)}, {"train/reward_std": curve(0, 0)}])
def test_rewards_that_never_differ(ties):
    assert_fires(NoRewardVariance, make_run(ties, reward=curve(0, 0)), severity="critical", step=0)


def test_groups_tie_although_prompts_differ():
    tied = np.arange(STEPS) >= 300
    run = make_run(frac_reward_zero_std=tied, reward_std=curve(0.5, 0.5), reward=FLAT_REWARD * ~tied)
    assert_fires(NoRewardVariance, run, severity="warning", step=300)


def test_a_solved_task_is_info():
    run = make_run(frac_reward_zero_std=curve(0, 1, 1), reward=curve(0.2, 1, 1))
    assert_fires(NoRewardVariance, run, severity="info")


def test_a_short_run_is_judged_only_once_it_has_ended():
    points = {"reward": [0] * 20, "reward_std": [0] * 20}
    assert_skipped(NoRewardVariance, make_run(points, finished=False))
    assert_fires(NoRewardVariance, make_run(points), severity="warning")


def test_a_long_tie_is_usual_where_rewards_are_sparse():
    differs = np.arange(STEPS) % 110 == 0
    assert_quiet(NoRewardVariance, make_run(reward_std=differs * 0.4, reward=differs * 0.2))


@pytest.mark.parametrize(("entropy", "reward"), [("entropy", "reward"), ("policy/entropy_avg", "objective/scores")])
def test_entropy_collapse_is_a_warning_only_without_a_gain(entropy, reward):
    collapse = {entropy: curve(1.2, 0.01, 0.01)}
    assert 180 <= assert_fires(EntropyCollapse, make_run({**collapse, reward: FLAT_REWARD})).step <= 210
    assert_fires(EntropyCollapse, make_run({**collapse, reward: RISING_REWARD}), severity="info")


@pytest.mark.parametrize("entropy", [curve(3, 0.2), curve(0.04, 0.03)], ids=["still exploring", "low from the start"])
def test_entropy_that_has_not_collapsed(entropy):
    assert not diagnose(EntropyCollapse, make_run(entropy=entropy, reward=FLAT_REWARD))


def test_supervised_entropy_and_the_kl_of_kto_are_not_judged():
    run = make_run(loss=curve(2, 0.01), entropy=curve(2, 0.01, 0.01), kl=curve(0, 30))
    assert "reward" in assert_skipped(EntropyCollapse, run)
    assert "reward" in assert_skipped(KlRunaway, run)


def test_runaway_kl():
    found = assert_fires(KlRunaway, make_run(kl=curve(0, 0.1, 4), reward=FLAT_REWARD, params={"beta": 0.04}))
    assert "from 0.04 to 0.16" in found.suggestions[-1]
    assert_fires(KlRunaway, make_run(kl=curve(0, 0.1, 4), reward=RISING_REWARD), severity="info")
    assert_fires(KlRunaway, make_run(kl=curve(0, 0.1, 400), reward=RISING_REWARD), severity="warning")


def test_kl_over_a_whole_completion_has_its_own_limit():
    assert_quiet(KlRunaway, make_run({"objective/kl": curve(0, 30), "objective/scores": FLAT_REWARD}))
    assert_fires(KlRunaway, make_run({"objective/kl": curve(0, 300), "objective/scores": FLAT_REWARD}))


def test_spikes_of_kl_are_not_a_runaway():
    spiky = np.where(np.arange(STEPS) % 7 == 0, 1e6, curve(0, 0.2))
    assert_quiet(KlRunaway, make_run(kl=spiky, reward=FLAT_REWARD))


@pytest.mark.parametrize(
    "cut",
    [
        {"completions/clipped_ratio": curve(0.1, 0.1, 0.1, 1, 1)},
        {"val/contain_eos_token": curve(0.9, 0.9, 0.9, 0, 0)},
        {"completion_length": curve(90, 90, 90, 256, 256)},
    ],
)
def test_truncation_that_costs_reward(cut):
    run = make_run(cut, reward=curve(0.6, 0.6, 0.6, 0, 0, noise=0.1), params={"max_completion_length": 256})
    assert "from 256 to 512" in assert_fires(CompletionsTruncated, run).suggestions[0]


def test_truncation_needs_a_second_sign():
    cut = {"completions/clipped_ratio": curve(1, 1), "reward": FLAT_REWARD}
    assert_fires(CompletionsTruncated, make_run(cut, frac_reward_zero_std=curve(0, 0)), severity="info")
    assert_fires(CompletionsTruncated, make_run(cut, frac_reward_zero_std=curve(0.9, 0.9)), severity="warning")
    assert_fires(CompletionsTruncated, make_run(cut, params={"mask_truncated_completions": True}), severity="critical")


def test_a_model_that_is_learning_to_stop_passes():
    run = make_run({"completions/clipped_ratio": curve(1, 0.85)}, params={"mask_truncated_completions": True})
    assert_quiet(CompletionsTruncated, run)


@pytest.mark.parametrize("values", [[], [1.0], [math.nan] * 200, [math.inf, 0.0] * 100, [0.5] * 150 + [math.nan] * 50])
def test_odd_curves_break_no_rule(values):
    names = {name for rule in doctor_detectors() for name in (*rule.needs, *rule.uses)}
    doctor = Doctor(detectors=doctor_detectors())
    for step, value in enumerate(values):
        doctor.log(step, dict.fromkeys(names, value))
    assert not [skip for skip in doctor.report().skipped if "failed" in skip.reason]


@pytest.mark.parametrize(("name", "tied"), [("frac_zero_std_groups", 1), ("reward_group_std", 0)])
def test_ties_under_the_names_of_async_grpo(name, tied):
    assert_fires(NoRewardVariance, make_run({"reward": curve(0, 0), name: curve(tied, tied)}))
    assert_quiet(NoRewardVariance, make_run({"reward": FLAT_REWARD, name: curve(0.4, 0.4)}))
