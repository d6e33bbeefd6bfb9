"""The time budget for samples, on a clock of the test's own."""

from itertools import pairwise
from types import SimpleNamespace

import pytest

from mlflow_doctor.collect.loop import sampler

SAMPLE = 0.004


def sampled_steps(monkeypatch, seconds_a_step, steps, seconds_a_sample=SAMPLE):
    now, sampled = 0.0, []
    monkeypatch.setattr(sampler, "time", SimpleNamespace(perf_counter=lambda: now))
    plan = sampler.Sampler(is_enabled=True)
    for step in range(steps):
        now += seconds_a_step
        if plan.is_sampling:
            sampled.append(step)
            plan.spent += seconds_a_sample
        plan.advance(step + 1)
    return sampled


@pytest.mark.parametrize("seconds_a_step", [0.02, 0.1, 2.0])
def test_later_samples_keep_within_a_thousandth_of_the_time_and_never_stop(monkeypatch, seconds_a_step):
    sampled = sampled_steps(monkeypatch, seconds_a_step, 10_000)
    assert sampled[:10] == [*range(10)]
    assert (len(sampled) - 10) * SAMPLE <= 10_000 * seconds_a_step / 1000
    assert sampled[-1] > 9500


@pytest.mark.parametrize("seconds_a_step", [0.001, 0.02, 0.1])
def test_the_latest_third_of_a_run_holds_a_sample_however_dear_they_are(monkeypatch, seconds_a_step):
    sampled = sampled_steps(monkeypatch, seconds_a_step, 10_000, seconds_a_sample=1.0)
    later = [*sampled[10:], 10_000]
    assert later[0] == 17
    assert all(step <= 1.5 * (before + 1) for before, step in pairwise(later))
    assert len(sampled) < 50
