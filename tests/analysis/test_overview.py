import random

import pytest
from scipy.stats import fisher_exact

from mlflow_doctor.analysis.concerns import concerns_of
from mlflow_doctor.analysis.overview import MOST_ROWS
from mlflow_doctor.analysis.significance import Split
from mlflow_doctor.core.diagnosis import Diagnosis
from mlflow_doctor.core.report import Report
from tests.overviews import critical, outcome, summed


def overview_of(runs):
    return summed(outcome(str(n), critical(*rules), params) for n, (params, rules) in enumerate(runs))


def test_a_param_that_goes_with_failure_is_named():
    rates = [0.01, 0.02, 0.05, 0.1, 0.1, *[0.001, 0.003, 1e-4] * 4]
    overview = overview_of(
        ({"lr": str(rate), "seed": str(seed % 3), "model": "a"}, ["divergence"] * (rate >= 0.01))
        for seed, rate in enumerate(rates)
    )
    assert list(map(str, overview.patterns())) == ["5 of 5 runs with lr of 0.01 or more had divergence; 0 of 12 below"]
    assert overview.to_dict()["doomed_hours"] == 2.5


def test_a_param_is_never_rounded():
    overview = overview_of(
        ({"seq_len": size}, ["divergence"] * (size == "2048")) for size in ["512", "1024", "2048"] * 5
    )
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
    (broken,), (healthy,) = overview.concerns(), overview.others()
    assert ([row.run.trial.name for row in broken.rows], len(healthy.rows), healthy.count) == (["7"], MOST_ROWS, 5999)


def test_a_common_cause_does_not_crowd_out_a_rare_one():
    overview = overview_of(({}, ["rare" if number == 2500 else "common"]) for number in range(2600))
    assert [(each.rule, each.count) for each in overview.concerns()] == [("common", 2599), ("rare", 1)]


def test_two_causes_do_not_hide_each_other():
    def report(lr, hidden):
        if hidden >= 256:
            return Report(run_status="FAILED")
        return critical(*["non-finite"] * (lr > 6))

    grid = [(lr, hidden) for lr in range(1, 10) for hidden in (32, 64, 256, 512, 1024)]
    overview = summed(outcome(str(each), report(*each), {"lr": each[0], "hidden": each[1]}) for each in grid)
    assert list(map(str, overview.patterns())) == [
        "27 of 27 runs with hidden of 256 or more had the status FAILED; 0 of 18 below",
        "6 of 6 runs with lr of 7 or more had non-finite; 0 of 12 below (not counting 27 runs that failed otherwise)",
    ]


def test_one_param_can_fail_in_two_ways_and_a_symptom_is_not_told_again():
    rules = [["lr-too-low"]] * 7 + [[]] * 12 + [["lr-too-high", "divergence"]] * 5 + [["divergence"]] * 2
    found = overview_of(({"lr": n}, each) for n, each in enumerate(rules)).patterns()
    assert {(str(each.failure), each.condition) for each in found} == {
        ("lr-too-low", "of 6 or less"),
        ("divergence", "of 19 or more"),
    }


def test_chance_rarely_makes_a_pattern_among_many_kinds():
    chance = random.Random(0)

    def sweep():
        params = [{f"p{i}": chance.random() for i in range(3)} for _ in range(30)]
        return [(each, [rule for rule in "abcd" if chance.random() < 0.2]) for each in params]

    assert sum(bool(overview_of(sweep()).patterns()) for _ in range(40)) <= 2


def test_runs_are_listed_under_each_cause_and_never_under_a_symptom():
    def crash(problem):
        return Report(diagnoses=[Diagnosis("crashed", "critical", problem)], run_status="FAILED", ending="crash")

    cause, symptom = Diagnosis("a", "warning", "A"), Diagnosis("b", "warning", "B", explained_by="a")
    reports = {
        "both": Report(diagnoses=[cause, symptom, Diagnosis("low-disk", "warning", "Full")], run_status="FAILED"),
        "one": Report(diagnoses=[cause]),
        "memory": crash("Out of memory"),
        "file": crash("A file is missing"),
    }
    listings = summed(outcome(name, report) for name, report in reports.items()).concerns()
    assert [(each.level, each.rule, [row.run.trial.name for row in each.rows]) for each in listings] == [
        ("critical", "crashed", ["memory"]),
        ("critical", "crashed", ["file"]),
        ("warning", "a", ["both", "one"]),
        ("warning", "low-disk", ["both"]),
        ("failed", "", ["both"]),
    ]


def test_an_accepted_finding_is_listed_with_its_reason_and_is_no_failure():
    report = Report(diagnoses=[Diagnosis("a", "warning", "A", accepted="on purpose", lost_seconds=60)])
    overview = summed(outcome(str(n), report if n < 6 else Report(), {"lr": n}) for n in range(20))
    (listing,) = overview.concerns()
    assert (listing.level, listing.rule, listing.count, listing.rows[0].text) == ("accepted", "a", 6, "on purpose")
    assert overview.conclusions() == []


def test_a_cause_is_listed_as_badly_as_what_it_led_to():
    cause = Diagnosis("lr-anomaly", "warning", "The rate jumped")
    symptom = Diagnosis("divergence", "critical", "The loss rose", explained_by="lr-anomaly")
    (concern,) = concerns_of(Report(diagnoses=[cause, symptom]))
    assert (concern.level, concern.rule) == ("critical", "lr-anomaly")
