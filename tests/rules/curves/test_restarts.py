"""Several trainings in one run, whose steps count on, and the real faults that look like them."""

from dataclasses import replace

import numpy as np
import pytest

from mlflow_doctor.analysis.curves.restarts import restarts
from mlflow_doctor.core.evidence.loop import LoopCounts
from mlflow_doctor.core.evidence.stages import ObjectiveChange, RisingWeights
from mlflow_doctor.core.evidence.updates import OptimizerSteps
from mlflow_doctor.rules.curves import Divergence, LossSpike, Overfitting
from mlflow_doctor.testing import assert_fires, assert_quiet, diagnose, make_run
from tests.curves import changed, every, falling, flat, follow, noisy


def folds(*lengths, **shape):
    return np.concatenate([falling(count, seed=seed, **shape) for seed, count in enumerate(lengths)])


FOLDS = folds(300, 300, 300)
TWO = FOLDS[:600]
STAGES = np.r_[falling(300), falling(300, 25, 9)]
SEVERAL = {
    "folds": {"loss": FOLDS, "val_loss": every(30, folds(10, 10, 10, noise=0.01))},
    "noisy folds": {"loss": folds(300, 300, 300, noise=0.25)},
    "folds that stop early": {"loss": folds(300, 180, 400)},
    "folds logged by the epoch": {"loss": folds(12, 12, 12, noise=0.01), "val_loss": folds(12, 12, 12, noise=0.02)},
    "means that straddle two folds": {"loss": every(40, folds(420, 420, 400).reshape(-1, 40).mean(1))},
    "a schedule for each fold": {"loss": FOLDS, "lr": np.tile(np.linspace(1e-3, 1e-5, 300), 3)},
    "a negative loss": {"loss": FOLDS - 2},
    "a stage that is declared": {"loss": STAGES, "stage": np.repeat([1, 2], 300)},
    "a stage whose epochs begin again": {"loss": STAGES, "epoch": np.arange(600) % 300 // 30},
    "a stage at a lower rate": {"loss": STAGES, "lr": np.repeat([1e-3, 1e-4], 300)},
    "a stage at a far higher rate": {
        "loss": STAGES,
        "lr": np.repeat([1e-5, 1e-3], 300),
        "stage": np.repeat([1, 2], 300),
    },
    "a stage with a new term": {"loss": STAGES, "kl_loss": dict(enumerate(falling(300, 22, 8), 300))},
}


@pytest.mark.parametrize("name", SEVERAL)
def test_a_new_training_is_no_fault(name):
    warnings, report = follow(SEVERAL[name])
    assert [str(found) for _, found in warnings] == []
    assert report.status == "healthy", report.summary
    assert not [skip for skip in report.skipped if "failed" in skip.reason]


LOOK_ALIKES = {
    "the gradient blew up": {"loss": TWO, "grad_norm": changed(flat(1, 600, 0.1), 299, 30)},
    "the rate leapt": {"loss": TWO, "lr": changed(np.full(600, 1e-3), 299, 0.1)},
    "a decaying rate goes on": {"loss": TWO, "lr": np.geomspace(1e-3, 1e-5, 600)},
    "it overshoots the first loss": {"loss": np.r_[falling(300), falling(300, 7)]},
    "it builds up": {"loss": np.r_[falling(300), np.geomspace(0.55, 2.3, 8), falling(300)]},
    "it heals at once": {"loss": np.r_[falling(300), falling(300, pace=0.01)]},
    "one bad batch in a log by the epoch": {"loss": changed(falling(40, 1, 0.05, 0.03), 20, 1.2)},
    "one bad batch as the rate is cut": {"loss": changed(falling(600), 300, 9), "lr": np.repeat([1e-3, 1e-4], 300)},
    "it never learns again": {"loss": np.r_[falling(300), flat(2.5, 300)]},
    "it stops far short": {"loss": np.r_[falling(300), falling(400, floor=1.7, pace=0.04)]},
    "the rounds are too short to be trainings": {"loss": STAGES, "round": np.arange(600) // 2},
}


@pytest.mark.parametrize("name", LOOK_ALIKES)
def test_a_fault_that_looks_like_one_is_still_caught(name):
    warnings, report = follow(LOOK_ALIKES[name])
    assert {found.rule for _, found in warnings} & {"divergence", "loss-spike"}
    assert {*report.flagged_rules} & {"divergence", "loss-spike"}


def test_an_inferred_restart_is_info_and_a_declared_one_is_nothing():
    assert assert_fires(LossSpike, make_run(loss=FOLDS), severity="info", step=300).count == 2
    assert diagnose(LossSpike, make_run(loss=FOLDS, fold=np.repeat([0, 1, 2], 300))) == []


def test_a_plain_limit_makes_no_exception():
    assert_fires(LossSpike(ratio=3), make_run(loss=FOLDS), step=300)


def test_a_run_that_ends_before_it_learns_again_has_a_fault():
    assert_quiet(LossSpike, make_run(loss=FOLDS[:305], finished=False))
    assert_fires(LossSpike, make_run(loss=FOLDS[:305]), step=300)


@pytest.mark.parametrize("step", [200, 500, 800])
def test_a_fault_within_any_training_is_found(step):
    assert_fires(LossSpike, make_run(loss=changed(FOLDS, step, 40)), step=step)


@pytest.mark.parametrize("interval", [10, 1], ids=["by the step", "by the epoch"])
def test_overfitting_is_judged_within_each_training(interval):
    good, turning = falling(30, noise=0.01), noisy(np.interp(range(30), [0, 10, 29], [2.5, 1, 1.6]), 0.01)
    assert_quiet(Overfitting, make_run(loss=TWO, val_loss=every(interval, np.r_[good, good + 0.3])))
    assert_fires(Overfitting, make_run(loss=TWO, val_loss=every(interval, np.r_[turning, good])))


def test_a_new_optimizer_begins_a_stage_unless_the_old_one_goes_on():
    def run(*optimizers):
        adam = OptimizerSteps(0, "Adam", True, 0, 0, 0, "", 0.1, 0.1, 0.1, False, False, [])
        stepped = [replace(adam, steps=steps, last_step=last) for steps, last in optimizers]
        return make_run(loss=STAGES, evidence=[LoopCounts(steps=1200), *stepped])

    assert_quiet(Divergence, run((600, 599), (600, 1199)))
    assert_fires(Divergence, run((1200, 1199), (600, 1199)))
    assert_fires(Divergence, run((200, 199), (1000, 1199)))


def test_a_gradient_that_has_grown_and_stays_large_is_no_new_model_s():
    def inferred(norms):
        return [each.step for each in restarts(make_run(loss=TWO, grad_norm=noisy(norms)))]

    assert inferred(np.linspace(1, 20, 600)) == []
    assert inferred(np.tile(np.linspace(1, 10, 300), 2)) == [300]


def watched_with_change(loss, after_step, step, steps=600):
    change = ObjectiveChange(after_step, step, ["data", "loss"], "train.py:12")
    return make_run(loss=loss, evidence=[LoopCounts(steps=steps), change])


@pytest.mark.parametrize("seen", [(299, 300), (150, 420)], ids=["at once", "between two samples"])
def test_a_rise_where_the_loop_changed_its_objective_is_a_stage(seen):
    run = watched_with_change(STAGES, *seen)
    assert_quiet(Divergence, run)
    (found,) = diagnose(LossSpike, run)
    assert (found.severity, found.step) == ("info", 300)
    assert found.evidence[-1].observation == "the loop changed its dataset and the terms of its loss there"


def test_a_first_stage_may_be_a_few_points_long():
    loss = every(5, [1.7, 0.3, 0.15, 0.1, *falling(60, 1.6, 1.3)])
    assert_fires(Divergence, make_run(loss=loss))
    assert_quiet(Divergence, watched_with_change(loss, 18, 20, steps=320))


def test_a_change_of_the_objective_excuses_nothing_elsewhere():
    assert_fires(Divergence, watched_with_change(STAGES, 99, 100))
    assert diagnose(LossSpike, watched_with_change(falling(), 299, 300)) == []
    assert_fires(LossSpike, watched_with_change(changed(falling(), 300, 40), 299, 300), step=300)
    assert_fires(LossSpike, watched_with_change(changed(STAGES, 500, 400), 299, 300), step=500)


def with_new_data_at(steps, loss, **metrics):
    changes = [ObjectiveChange(step - 1, step, ["data"], "train.py:12") for step in steps]
    return make_run(loss=loss, **metrics, evidence=[LoopCounts(steps=len(loss)), *changes])


def test_a_new_shard_each_epoch_makes_no_stage():
    assert_quiet(Divergence, with_new_data_at([300], STAGES))
    assert_fires(Divergence, with_new_data_at(range(100, 600, 100), STAGES))


def test_many_tasks_that_each_raise_the_loss_are_stages():
    loss = np.concatenate([falling(100) * 2**task for task in range(5)])
    run = with_new_data_at(range(100, 500, 100), loss)
    assert [each.step for each in restarts(run) if each.change] == [100, 200, 300, 400]


@pytest.mark.parametrize("name", ["lr", "grad_norm"])
def test_new_data_does_not_excuse_a_rise_where_the_rate_or_the_gradient_leaps(name):
    assert_quiet(Divergence, with_new_data_at([300], STAGES, **{name: np.full(600, 0.01)}))
    assert_fires(Divergence, with_new_data_at([300], STAGES, **{name: np.repeat([0.01, 1], 300)}))


@pytest.mark.parametrize(("harm", "status"), [(1, "healthy"), (3, "critical")])
def test_a_lasting_rise_is_a_stage_if_validation_is_no_worse_for_it(harm, status):
    validation = falling(20, noise=0.005) * np.repeat([1, harm], 10)
    _, report = follow({"loss": STAGES, "val_loss": dict(zip(range(29, 600, 30), validation, strict=True))})
    assert report.status == status, report.summary


@pytest.mark.parametrize(("level", "status"), [(1.1, "healthy"), (2.3, "warning")])
def test_a_calm_step_up_is_a_harder_task_unless_all_progress_is_lost(level, status):
    _, report = follow({"loss": np.r_[falling(300), flat(level, 300)]})
    assert report.status == status, report.summary


@pytest.mark.parametrize(("opening", "is_quiet"), [([1.4, 1.9, 1.8, 1.2, 1.1], True), ([4.0, 2.5], False)])
def test_a_moderate_jump_is_not_judged_by_the_noise_of_its_first_points(opening, is_quiet):
    run = make_run(loss=np.r_[falling(300), opening], finished=False)
    assert all(found.severity == "info" for found in diagnose(LossSpike, run)) == is_quiet


def test_harm_that_averaged_weights_show_only_slowly_is_no_stage():
    validation = np.r_[falling(10, noise=0.005), 0.5 * 1.2 ** np.arange(10)]
    _, report = follow({"loss": STAGES, "val_loss": dict(zip(range(29, 600, 30), validation, strict=True))})
    assert "divergence" in report.flagged_rules


def test_overfitting_in_a_stage_is_info_once_the_same_model_has_done_better():
    turning = noisy(np.interp(range(30), [0, 10, 29], [2.5, 1, 1.6]), 0.01)
    adam = OptimizerSteps(0, "Adam", True, 0, 0, 0, "", 0.1, 0.1, 0.1, False, False, [])
    evidence = [LoopCounts(steps=600), replace(adam, steps=600, last_step=599)]
    run = make_run(loss=TWO, val_loss=every(10, np.r_[turning, falling(30, noise=0.01)]), evidence=evidence)
    assert_fires(Overfitting, run, severity="info")


def of_one_model(**metrics):
    adam = OptimizerSteps(0, "Adam", True, 0, 0, 0, "", 0.1, 0.1, 0.1, False, False, [])
    return make_run(**metrics, evidence=[LoopCounts(steps=600), replace(adam, steps=600, last_step=599)])


def test_an_outdone_stage_does_not_hide_overfitting_in_the_last():
    twice = noisy(np.interp(range(60), [0, 10, 29, 30, 40, 59], [2.5, 1, 1.6, 2.5, 0.5, 0.8]), 0.01)
    assert assert_fires(Overfitting, of_one_model(loss=TWO, val_loss=every(10, twice)), severity="warning").step > 300


def with_validation(first_stage, second_stage):
    validation = noisy(np.r_[np.interp(range(15), [0, 5], first_stage), second_stage], 0.005)
    return of_one_model(loss=STAGES, stage=np.repeat([1, 2], 300), val_loss=every(20, validation))


@pytest.mark.parametrize(("first_stage", "severity"), [((2, 0.05), "info"), ((9, 2), "warning")])
def test_a_rise_is_set_against_earlier_gains_only_if_validation_goes_on_from_them(first_stage, severity):
    assert_fires(Overfitting, with_validation(first_stage, np.linspace(0.05, 0.07, 15)), severity=severity)


@pytest.mark.parametrize(("third", "last", "severity"), [(0.6, 0.6, "info"), (0.6, 0.9, "warning"), (2, 2, "warning")])
def test_a_harder_stage_excuses_only_a_moderate_move_of_validation_at_its_start(third, last, severity):
    run = with_validation((2, 0.3), np.interp(range(15), [0, 2, 14], [0.35, third, last]))
    assert_fires(Overfitting, run, severity=severity)


@pytest.mark.parametrize(("harm", "is_sound"), [(0.55, True), (0.85, False)])
def test_a_step_up_is_a_harder_task_if_validation_rises_far_less(harm, is_sound):
    validation = every(30, np.r_[np.interp(range(10), [0, 4], [2.3, 0.5]), np.full(10, 0.5 + harm)])
    loss = np.r_[falling(300, start=2.8), flat(1.9, 300)]
    run = make_run(loss=loss, val_loss=validation, grad_norm=np.repeat([0.5, 2], 300))
    assert (diagnose(Divergence, run) == []) == is_sound


def test_a_slow_climb_that_begins_with_a_jump_is_no_step():
    loss = np.r_[falling(300), noisy(np.interp(range(60), [0, 8, 59], [0.8, 0.8, 1.8]))]
    assert restarts(make_run(loss=loss)) == []


@pytest.mark.parametrize(("growth", "is_stage"), [(100, True), (None, True), (2, False)])
def test_new_weights_excuse_no_larger_a_jump_than_their_own(growth, is_stage):
    change = ObjectiveChange(299, 300, ["weights"], "train.py:12", growth)
    run = make_run(loss=STAGES, evidence=[LoopCounts(steps=600), change])
    assert (diagnose(Divergence, run) == []) == is_stage


@pytest.mark.parametrize(
    ("rising", "end", "is_excused"),
    [
        (RisingWeights(200, 400), 8, True),
        (RisingWeights(200, 300, is_over=False), 8, True),
        (RisingWeights(200, 400), 14, False),
        (RisingWeights(200, 300, is_over=False), 40, False),
        (RisingWeights(200, 400, growth=1.3), 8, False),
        (RisingWeights(0, 100), 8, False),
    ],
    ids=["annealed", "not seen to end", "climbs on", "above the start", "more than the weight", "in an earlier stage"],
)
def test_rising_weights_excuse_only_their_own_part_of_a_climb(rising, end, is_excused):
    second_stage = noisy(np.interp(range(400), [0, 200, 260, 340], [3, 8, 8, end]))
    metrics = {"loss": np.r_[falling(200, 20, 1.5), second_stage], "stage": np.repeat([1, 2], [200, 400])}
    (found,) = diagnose(Divergence, make_run(**metrics, evidence=[LoopCounts(steps=600), rising]))
    assert (found.severity == "info") == is_excused


def test_a_warm_restart_excuses_a_climb_only_until_the_rate_has_come_down():
    rate = np.tile(np.linspace(1e-3, 1e-5, 200), 3)
    loss = np.r_[falling(200), noisy(np.interp(range(400), [0, 30], [0.5, 2.2]))]
    assert_quiet(Divergence, make_run(loss=loss[:300], lr=rate[:300]))
    assert_fires(Divergence, make_run(loss=loss[:450], lr=rate[:450]))


@pytest.mark.parametrize(("height", "severity"), [(1.3, "info"), (2, "warning")])
def test_a_loss_that_has_not_fallen_yet_must_double(height, severity):
    loss = flat(0.75, 80, noise=0.01) * changed(np.ones(80), slice(20, 40), height / 0.75)
    assert_fires(LossSpike, make_run(loss=loss), severity=severity)
