import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from mlflow_doctor import Config, Doctor
from mlflow_doctor.analysis.compare.answer import compare
from mlflow_doctor.analysis.compare.profile import profile_of
from mlflow_doctor.core.errors import InputError
from mlflow_doctor.core.text import number
from mlflow_doctor.engine.judge import judge
from mlflow_doctor.engine.references import as_evidence, reference_from
from mlflow_doctor.engine.ruleset import RuleSet
from mlflow_doctor.rules.reference import WorseThanReference
from mlflow_doctor.testing import assert_fires, assert_quiet, assert_skipped, diagnose, make_run
from tests.collect.machine.machines import machine
from tests.support import cli, cli_json

RULE = WorseThanReference()


def curve(floor, seed=0, points=200, pace=20.0, noise=0.03):
    return (floor + (3 - floor) * np.exp(-np.arange(points) / pace)) * np.random.default_rng(seed).lognormal(
        0, noise, points
    )


def against(loss, *goods, params=None, good_params=None, packages=({}, {}), name="loss", **options):
    runs = [make_run({name: good}, params=good_params, evidence=[machine(packages=packages[0])]) for good in goods]
    references = as_evidence([reference_from(run, f"run {at}") for at, run in enumerate(runs)])
    evidence = [*references, machine(packages=packages[1])]
    return make_run({name: loss}, params=params, evidence=evidence, **options)


def test_a_run_that_learns_but_ends_far_worse_is_told_with_what_differs():
    run = against(
        curve(1.5), curve(0.5), params={"lr": "1e-3", "seed": 2, "output_dir": "b"},
        good_params={"lr": "0.001", "seed": "1", "output_dir": "a"}, packages=({"torch": "2.4"}, {"torch": "2.5"}),
    )  # fmt: skip
    found = assert_fires(RULE, run, severity="warning")
    assert {each.metric for each in found.evidence} == {"loss", "seed", "torch"}


@pytest.mark.parametrize(
    ("name", "then", "now", "is_listed", "is_blamed"),
    [
        ("config", "/tmp/a1/config.yaml", "/tmp/b2/config.yaml", False, False),
        ("stamp", "2025-01-01 10:00", "2025-01-02 11:00", False, False),
        ("local_rank", "-1", "0", False, False),
        ("logging_steps", "10", "50", True, False),
        ("train_file", "/data/v1.csv", "/data/v2.csv", True, True),
        ("model_checkpoint", "bert-base", "bert-tiny", True, True),
        ("lr", "0.001", "0.0020150103123", True, True),
        ("time_steps", "1000", "10", True, True),
        ("update_freq", "8", "1", True, True),
        ("rank", "8", "1", True, True),
    ],
)
def test_what_always_differs_is_left_out_and_only_what_bears_on_learning_is_blamed(
    name, then, now, is_listed, is_blamed
):
    found = assert_fires(RULE, against(curve(1.5), curve(0.5), params={name: now}, good_params={name: then}))
    assert (name in {each.metric for each in found.evidence}, name in found.explanation) == (is_listed, is_blamed)


def test_the_validation_loss_counts_too():
    assert_fires(RULE, against(curve(1.5, points=8, pace=1), curve(0.5, points=8, pace=1), name="val_loss"))


@pytest.mark.parametrize(
    ("tags", "severity"), [({}, "warning"), ({"mlflow.parentRunId": "a"}, "info"), ({"trial_number": "3"}, "info")]
)
def test_a_differing_param_is_named_and_excuses_only_a_trial_of_a_sweep(tags, severity):
    run = against(curve(1.5), curve(0.5), params={"lr": 0.1}, good_params={"lr": "0.001"}, tags=tags)
    assert "lr differs" in assert_fires(RULE, run, severity=severity).explanation


def test_a_validation_loss_that_is_behind_too_is_no_excuse():
    good = reference_from(make_run(loss=curve(0.2), val_loss=curve(0.8), params={"lr": "0.005"}), "good")
    run = make_run(loss=curve(0.6), val_loss=curve(1.05), params={"lr": 0.09}, evidence=as_evidence([good]))
    assert_fires(RULE, run, severity="warning")


def test_more_regularisation_may_leave_only_training_worse():
    good = reference_from(make_run(loss=curve(0.2), val_loss=curve(0.8), params={"dropout": "0"}), "good")
    run = make_run(loss=curve(0.6), val_loss=curve(0.7), params={"dropout": 0.5}, evidence=as_evidence([good]))
    assert "Validation is no worse" in assert_fires(RULE, run, severity="info").explanation


@pytest.mark.parametrize(("name", "scale"), [("val_accuracy", 1), ("val_f1", 100)])
def test_scores_are_compared_in_their_own_direction_and_units(name, scale):
    def score(best, points=20):
        return scale * best * (1 - np.exp(-np.arange(1, points + 1) / 2))

    found = assert_fires(RULE, against(score(0.73), score(0.89), name=name))
    assert found.problem == f"{name} is {0.73 * scale:g}, where run 0 had {0.89 * scale:g} (mean of the last tenth)"
    for ours in (0.88, 0.99):
        assert not diagnose(RULE, against(score(ours), score(0.89), name=name))
    assert_fires(RULE, against([0.73 * scale], [0.89 * scale], name=name))
    assert not diagnose(RULE, against([0.85 * scale], [0.89 * scale], name=name))


def test_a_perplexity_is_better_when_lower():
    assert_fires(RULE, against(np.exp(curve(2.5)), np.exp(curve(1.5)), name="val_ppl"))
    assert not diagnose(RULE, against(np.exp(curve(1.5)), np.exp(curve(2.5)), name="val_ppl"))


def test_a_run_that_is_only_slower_is_quiet():
    assert_quiet(RULE, against(curve(0.5, pace=90), curve(0.5, pace=30)))


def test_it_must_be_worse_than_every_reference():
    assert not diagnose(RULE, against(curve(1.5), curve(0.5), curve(1.5, seed=1)))
    narrowly = against(curve(1.5), curve(0.5), curve(1.3, seed=1))
    assert "where run 1 had" in assert_fires(RULE, narrowly, severity="info").problem


def test_curves_are_compared_at_equal_steps():
    assert_quiet(RULE, against(curve(0.5, points=40, pace=60), curve(0.5, points=600, pace=60)))
    sparse = dict(list(enumerate(curve(1.5)))[::10])
    assert_fires(RULE, against(sparse, curve(0.5)))


def test_a_tiny_gap_at_convergence_is_nothing_whatever_its_ratio():
    assert not diagnose(RULE, against(curve(1e-3, pace=10), curve(1e-4, pace=10)))


def test_negative_losses():
    assert_fires(RULE, against(curve(2.0) - 5, curve(0.5) - 5))
    assert not diagnose(RULE, against(curve(0.6) - 5, curve(0.5) - 5))


def test_a_live_run_is_given_time_and_a_short_reference_is_a_skip():
    assert_skipped(RULE, against(curve(1.5, points=60), curve(0.5), finished=False))
    assert_fires(RULE, against(curve(1.5, points=120), curve(0.5), finished=False))
    assert "enough points" in assert_skipped(RULE, against(curve(1.5), curve(0.5, points=10)))


@given(st.integers(0, 10_000), st.floats(0, 0.6), st.integers(20, 400), st.floats(1e-6, 1e6))
def test_another_seed_is_never_a_warning(seed, noise, points, scale):
    ours, theirs = (scale * curve(0.5, each, points, noise=noise) for each in (seed, seed + 1))
    assert_quiet(RULE, against(ours, theirs))


@given(
    seed=st.integers(0, 10_000),
    floors=st.tuples(*[st.sampled_from([0.05, 0.1, 0.5, 0.55, 0.65, 0.8, 1.5])] * 2),
    points=st.tuples(*[st.sampled_from([20, 150, 200])] * 2),
    noise=st.floats(0, 0.3),
)
def test_the_rule_the_report_and_compare_agree(seed, floors, points, noise):
    ours, theirs = (curve(floors[at], seed + at, points[at], noise=noise) for at in (0, 1))
    run = against(ours, theirs)
    asked = compare(profile_of(run, "This run"), profile_of(make_run(loss=theirs), "run 0"))
    report = judge(run, RuleSet(Config(select=[RULE.rule])))
    assert bool(report.diagnoses) == bool(report.comparison) == (asked.verdict == "worse")
    for found in report.diagnoses:
        (loss,) = asked.measures
        assert report.comparison.measures == asked.measures
        assert f"is {number(loss.value)}, where run 0 had {number(loss.baseline)}" in found.problem


def test_a_narrow_gap_is_info_and_a_running_job_is_spared_it():
    assert_fires(RULE, against(curve(0.62), curve(0.5)), severity="info")
    assert not diagnose(RULE, against(curve(0.62), curve(0.5), finished=False))


def test_a_score_is_found_under_another_name_but_not_in_another_unit():
    rising = 1 - np.exp(-np.arange(1, 21) / 2)

    def run(scale):
        good = reference_from(make_run(eval_accuracy=scale * 0.9 * rising), "good")
        return make_run(val_acc=0.7 * rising, evidence=as_evidence([good]))

    assert_fires(RULE, run(scale=1), severity="warning")
    assert_skipped(RULE, run(scale=100))


@pytest.fixture
def logs(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for name, floor in (("good", 0.5), ("bad", 1.5)):
        rows = "".join(f"{step},{value}\n" for step, value in enumerate(curve(floor)))
        (tmp_path / f"{name}.csv").write_text(f"step,loss\n{rows}")


def test_analyze_compares_files(logs):
    (report,) = cli_json("analyze", "bad.csv", "--reference", "good.csv")["runs"]
    (found,) = [each for each in report["diagnoses"] if each["rule"] == "worse-than-reference"]
    assert found["severity"] == "warning" and "where good.csv had 0.49" in found["problem"]
    assert cli("analyze", "good.csv", "--reference", "bad.csv", "--fail-on", "warning").exit_code == 0


@pytest.mark.parametrize(
    ("entry", "message"), [("nowhere.csv", "neither a file nor a run id"), ("0" * 32, "mlflow-doctor learn")]
)
def test_an_unusable_reference_is_a_clear_error(logs, entry, message):
    result = cli("analyze", "bad.csv", "--reference", entry)
    assert result.exit_code == 2 and message in result.stderr
    with pytest.raises(InputError, match=message):
        Doctor({"reference": entry})
