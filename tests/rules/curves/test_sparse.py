"""The probe measures ten steps, then pairs that are far apart, and a burst after a change."""

import numpy as np
import pytest

from mlflow_doctor.core.config import Config
from mlflow_doctor.core.evidence.updates import OptimizerSteps
from mlflow_doctor.core.series import Series
from mlflow_doctor.engine.judge import judge
from mlflow_doctor.engine.ruleset import RuleSet
from mlflow_doctor.rules.curves import GradientExplosion, LrAnomaly, LrTooHigh
from mlflow_doctor.testing import assert_fires, assert_quiet, make_run
from tests.curves import changed, falling, flat, noisy

STEPS = np.arange(3000)
LOSS = falling(3000, pace=0.05)
RULES = RuleSet(Config())


def sampled(loss, pairs, finished=True, **curves):
    steps = np.unique([*range(10), 17, 18, *pairs, *(step + 1 for step in pairs)])
    steps = steps[steps < len(loss)]
    series = [Series(f"measured/{role}", steps, values[steps], role=role) for role, values in curves.items()]
    return make_run(loss=loss, evidence=series, finished=finished)


def test_an_explosion_is_dated_to_its_first_bad_point():
    norms = changed(flat(0.4, 420, 0.1), [104, 105], 1.5) * np.where(STEPS[:420] >= 220, 900, 1)
    run = sampled(np.r_[falling(220), falling(200, 300, 20)], [65, 104, *range(220, 240)], grad_norm=norms)
    found = assert_fires(GradientExplosion, run, step=220)
    assert found.last_good_step == 105


def test_an_explosion_between_two_samples_explains_what_the_loss_did_there():
    norms = flat(0.4, 3000, 0.1) * np.where(STEPS >= 1000, 5000, 1)
    run = sampled(LOSS * np.where(STEPS >= 1000, 50, 1), range(300, 3000, 300), grad_norm=norms)
    assert [found.rule for found in judge(run, RULES).causes] == ["gradient-explosion"]


SCHEDULES = {
    "warm-up": np.minimum((STEPS + 1) / 600, 1),
    "warm-up by the epoch": np.minimum((STEPS // 30 + 1) / 25, 1),
    "geometric warm-up": np.minimum(1e-3 * 1.012**STEPS, 1),
    "one-cycle": np.interp(STEPS, [0, 900, 2999], [0.04, 1, 1e-6]),
    "cycles": 0.01 + np.abs((STEPS + 350) % 700 - 350) / 350,
    "restarts": (1 + np.cos(np.pi * (STEPS % 700) / 700)) / 2,
    "decay to zero": np.minimum(STEPS / 300, (2999 - STEPS) / 2700),
}
NORMS = {
    "rising in warm-up": noisy(1 + 19 * SCHEDULES["warm-up"], 0.2),
    "falling with the loss": noisy(np.geomspace(5, 5e-3, 3000), 0.3),
    "erratic": flat(1, 3000, 1.0),
}


@pytest.mark.parametrize("schedule", SCHEDULES)
def test_gaps_between_samples_are_no_jumps(schedule):
    for seed in range(12):
        random = np.random.default_rng(seed)
        pairs = random.integers(100, 700, 30).cumsum()
        burst = range(pairs[seed % 3], pairs[seed % 3] + 10 * (seed % 2))
        norms = list(NORMS.values())[seed % 3]
        for end in (*pairs[:3] + 12, 3000):
            run = sampled(LOSS[:end], [*pairs, *burst], end == 3000, lr=1e-3 * SCHEDULES[schedule], grad_norm=norms)
            assert judge(run, RULES).flagged_rules == [], (seed, end)


def test_a_steady_rate_that_jumps_between_samples_is_caught():
    rate = np.where(STEPS >= 1000, 0.1, 1e-3)
    assert_fires(LrAnomaly, sampled(LOSS, range(300, 3000, 300), lr=rate), step=902)


def test_a_warm_up_that_ended_unseen_is_not_blamed_for_a_later_spike():
    loss = changed(LOSS, slice(800, 810), 30)
    assert_quiet(LrTooHigh, sampled(loss, [800], lr=1e-3 * np.minimum((STEPS + 1) / 100, 1)))


@pytest.mark.parametrize(("rate_set", "check"), [(3e-3, assert_quiet), (1e-5, assert_fires)])
def test_a_leap_to_the_rate_that_the_user_set_is_a_warm_up(rate_set, check):
    run = sampled(changed(LOSS, slice(302, 320), 30), [300], lr=np.where(STEPS >= 100, 3e-3, 1e-5))
    optimizer = OptimizerSteps(
        number=0,
        name="AdamW",
        standard=True,
        steps=3000,
        last_step=2999,
        skipped=0,
        location="",
        rate=3e-3,
        base_rate=rate_set,
        peak_rate=3e-3,
        rate_changed=True,
        rate_rising=False,
        schedulers=[],
    )
    run.evidence.put("loop", [optimizer])
    check(LrAnomaly, run)
