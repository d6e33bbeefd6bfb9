"""The silent errors of the TrainCheck table, and healthy runs of other sizes, against ten-step references."""

import random

import pytest

from benchmarks.invariants import healthy, ranks, single
from benchmarks.invariants.harness import FULL, SMALL, observe, verdict

CAUSES = {
    single.compiled_optimizer: "parameters",
    single.stale_optimizer: "parameters",
    single.frozen_set: "parameters",
    single.no_zero_grad: "zeroing",
    single.worker_seeds: "workers",
    single.autocast_dtype: "precision",
    single.dropout_in_eval: "evaluation",
    single.processor_batch: "benchmarks.invariants.single.Processor.__call__",
    single.generation_length: "benchmarks.invariants.single.Writer.generate",
    single.repeated_initialisation: "benchmarks.invariants.single.Initialised.init_weights",
    ranks.replicated_weights: "replicas",
    ranks.lost_data: "replicas",
    ranks.collective_arguments: "torch.distributed.all_reduce",
}


def assert_told_apart(training, reference, twin, error):
    report = verdict(twin, [reference])
    assert not report.flagged_rules, report.diagnoses
    assert "invariant-violated" in report.passed
    found = [each for each in verdict(error, [reference]).diagnoses if each.rule == "invariant-violated"]
    assert [(each.subject, each.severity) for each in found] == [(CAUSES[training], "warning")]


@pytest.mark.parametrize("training", single.CASES.values())
def test_an_error_in_one_process(training):
    runs = ((SMALL, False), (FULL, False), (FULL, True))
    assert_told_apart(training, *(observe(training, size, broken, single.TRACE) for size, broken in runs))


@pytest.mark.trial
def test_the_errors_between_ranks():
    for name, observed in ranks.observe_all().items():
        assert_told_apart(ranks.CASES[name], *observed)


@pytest.mark.parametrize("training", healthy.PIPELINES)
def test_invariants_carry_over_to_other_sizes(training):
    reference, chance = observe(training, SMALL), random.Random(1)
    for _ in range(2):
        report = verdict(observe(training, healthy.varied_size(chance)), [reference])
        assert "invariant-violated" in report.passed, report.diagnoses
