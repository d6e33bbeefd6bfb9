import random

import pytest
from scipy.stats import fisher_exact

from mlflow_doctor.analysis.overview import MOST_ROWS, Outcome, Overview
from mlflow_doctor.analysis.significance import Split
from mlflow_doctor.analysis.sweep import Trial


def overview_of(runs):
    overview = Overview()
    for number, (params, rules) in enumerate(runs):
        status = "critical" if rules else "healthy"
        trial = Trial(str(number), "", "finished", params, {})
        overview.add(Outcome(trial, "1", status, status, 0.5 if rules else 1, "", rules, 1800 * len(rules)))
    return overview


def test_a_param_that_goes_with_failure_is_named():
    rates = [0.01, 0.02, 0.05, 0.1, 0.1, *[0.001, 0.003, 1e-4] * 4]
    overview = overview_of(
        ({"lr": str(rate), "seed": str(seed % 3), "model": "a"}, ["divergence"] * (rate >= 0.01))
        for seed, rate in enumerate(rates)
    )
    assert list(map(str, overview.patterns())) == ["5 of 5 runs with lr of 0.01 or more had divergence; 0 of 12 below"]
    assert overview.to_dict()["doomed_hours"] == 2.5


def test_a_param_is_never_rounded():
    overview = overview_of(({"seq_len": size}, ["crashed"] * (size == "2048")) for size in ["512", "1024", "2048"] * 5)
    assert "seq_len of 2048 or more" in str(overview.patterns()[0])


def test_a_choice_that_goes_with_failure_is_named():
    overview = overview_of(({"precision": kind}, ["non-finite"] * (kind == "fp16")) for kind in ["fp16", "bf16"] * 5)
    assert str(overview.patterns()[0]).startswith("5 of 5 runs with precision = fp16 had non-finite; 0 of 5 with")


def test_few_runs_support_nothing():
    assert (
        overview_of(({"lr": str(rate)}, ["divergence"] * (rate > 1)) for rate in (0.1, 0.2, 0.3, 2, 3)).patterns() == []
    )


def test_chance_rarely_makes_a_pattern():
    chance = random.Random(0)

    def sweep():
        return [
            ({f"p{i}": str(chance.random()) for i in range(10)}, ["x"] * (chance.random() < 0.3)) for _ in range(25)
        ]

    assert sum(bool(overview_of(sweep()).patterns()) for _ in range(100)) <= 5


@pytest.mark.parametrize("counts", [(5, 5, 0, 12), (7, 10, 3, 20), (400, 900, 300, 1100)])
def test_the_p_value_is_fishers(counts):
    failed, runs, others_failed, others = counts
    table = [[failed, runs - failed], [others_failed, others - others_failed]]
    assert Split(*counts).p_value == pytest.approx(fisher_exact(table, alternative="greater").pvalue)


def test_only_the_worst_rows_are_kept_and_all_are_counted():
    overview = overview_of(({}, ["x"] * (number == 7)) for number in range(6000))
    rows = overview.rows()
    assert (len(rows), rows[0].run.trial.run_id, overview.statuses.total()) == (MOST_ROWS, "7", 6000)
