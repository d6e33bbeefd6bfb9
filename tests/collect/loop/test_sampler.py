"""The time budget for samples, on a clock of the test's own."""

from types import SimpleNamespace

import pytest

from mlflow_doctor.collect.loop import sampler

SAMPLE = 0.004


def sampled_steps(monkeypatch, seconds_a_step, steps):
    now, sampled = 0.0, []
    monkeypatch.setattr(sampler, "time", SimpleNamespace(perf_counter=lambda: now))
    plan = sampler.Sampler(is_enabled=True)
    for step in range(steps):
        now += seconds_a_step
        if plan.is_sampling:
            sampled.append(step)
            plan.spent += SAMPLE
        plan.advance(step + 1)
    return sampled


@pytest.mark.parametrize("seconds_a_step", [0.02, 0.1, 2.0])
def test_later_samples_keep_within_a_thousandth_of_the_time_and_never_stop(monkeypatch, seconds_a_step):
    sampled = sampled_steps(monkeypatch, seconds_a_step, 10_000)
    assert sampled[:10] == [*range(10)]
    assert (len(sampled) - 10) * SAMPLE <= 10_000 * seconds_a_step / 1000
    assert sampled[-1] > 9500


def test_a_loop_of_quick_steps_is_still_sampled(monkeypatch):
    assert 4 <= len([step for step in sampled_steps(monkeypatch, 0.001, 400) if step > 20]) <= 12
