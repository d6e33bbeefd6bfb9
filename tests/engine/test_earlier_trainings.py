"""Several trainings in one run, each of which counts its steps from the start."""

import numpy as np
import pytest

from mlflow_doctor import Config, Doctor, Report, Series
from mlflow_doctor.core.by_training import last_training
from mlflow_doctor.engine.judge import judge
from mlflow_doctor.engine.ruleset import RuleSet
from mlflow_doctor.engine.stopping import stop_reason
from mlflow_doctor.render.report_view import view_of
from mlflow_doctor.testing import make_run
from tests.curves import changed, every, falling, flat

BROKEN = changed(falling(200), slice(80, None), np.nan)
HEALTHY = falling(200, seed=1)


def run_of(*trainings):
    """A run of trainings that follow each other, with a second to each step. Each is a dict of metrics."""
    points = {}
    for number, metrics in enumerate(trainings):
        for name, values in metrics.items():
            by_step = values if isinstance(values, dict) else dict(enumerate(values))
            points.setdefault(name, []).extend((step, value, 1000.0 * number + step) for step, value in by_step.items())
    columns = {name: map(np.array, zip(*rows, strict=True)) for name, rows in points.items()}
    return make_run({name: Series(name, *each) for name, each in columns.items()})


def judged(*trainings):
    return judge(run_of(*trainings), RuleSet(Config()))


def test_a_broken_training_is_named_after_a_healthy_one_has_logged_its_steps_again():
    report = judged({"loss": HEALTHY}, {"loss": BROKEN}, {"loss": HEALTHY})
    (found,) = report.diagnoses
    assert (found.rule, found.severity, found.step, found.earlier_training) == ("non-finite", "warning", 80, 2)
    assert "in training 2 of this run" in found.problem
    assert "non-finite" not in report.passed
    assert Report.from_dict(report.to_dict()).diagnoses[0] == found


def test_the_last_training_keeps_its_severity_and_alone_can_stop_the_run():
    last = judged({"loss": BROKEN}, {"loss": BROKEN}).diagnoses
    assert [(found.severity, found.earlier_training) for found in last] == [("critical", None)]
    assert stop_reason(last, ["warning"])
    assert not stop_reason(judged({"loss": BROKEN}, {"loss": HEALTHY}).diagnoses, ["warning", "non-finite"])


def test_a_fault_explains_nothing_in_another_training():
    epochs = np.arange(600) / 100
    report = judged({"loss": BROKEN, "epoch": epochs[:200]}, {"loss": flat(2.3, noise=0.01), "epoch": epochs})
    assert {found.rule for found in report.causes} == {"non-finite", "not-learning"}


@pytest.mark.parametrize("steps", [5, 40, 200])
def test_an_attempt_that_was_cut_short_is_no_fault(steps):
    assert not judged({"loss": falling(600)[:steps]}, {"loss": falling(600, seed=1)}).diagnoses


def test_a_metric_stays_with_the_training_that_logged_it():
    run = run_of({"loss": HEALTHY, "val_loss": every(20, falling(10))}, {"loss": HEALTHY})
    assert (len(run.curves.earlier[1].main("eval_loss")), len(run.series("eval_loss"))) == (10, 0)


def test_system_metrics_span_all_trainings():
    memory = "system/system_memory_usage_megabytes"
    run = run_of({"loss": HEALTHY, memory: {0: 1, 1: 2}}, {"loss": HEALTHY, memory: {2: 3, 3: 4}})
    assert len(run.series(memory)) == 4


def test_a_training_that_logs_less_often_is_not_taken_for_a_resume():
    first = {step: value for step, value in enumerate(HEALTHY) if step and step % 2 == 0}
    second = {step: value for step, value in first.items() if step % 10 == 0}
    resumed = {step: value for step, value in first.items() if step > 8}
    assert run_of({"loss": first}, {"loss": second}).series("loss").steps[0] == 10
    assert not run_of({"loss": first}, {"loss": resumed}).curves.earlier


@pytest.mark.parametrize("batches", [10, 30, 100])
@pytest.mark.parametrize("pace", [0.01, 0.15, 2])
def test_a_step_that_counts_the_batches_of_each_epoch_counts_on(batches, pace):
    epochs = falling(600, pace=pace, noise=0.1).reshape(-1, batches)
    run = run_of(*({"loss": epoch} for epoch in epochs))
    assert run.series("loss").steps.tolist() == list(range(600))


def test_the_folds_of_a_quick_learner_are_not_taken_for_epochs():
    run = run_of(*({"loss": falling(pace=0.01, seed=seed)} for seed in range(3)))
    assert list(run.curves.earlier) == [1, 2]


def test_the_note_says_if_some_trainings_were_not_judged():
    (note,) = run_of(*[{"loss": falling(20, noise=0.01)}] * 70).curves.notes()
    assert "70 trainings. Each of the last 61 was judged" in note


def test_the_page_shows_the_training_at_fault():
    (lead,) = view_of(judged({"loss": BROKEN}, {"loss": HEALTHY})).alarms
    assert [(plot.name, bool(plot.gaps), plot.mark[1]) for plot in lead.plots] == [("loss in training 1", True, 80)]


def test_a_rerun_that_was_appended_to_a_file_replaces_the_run_before(tmp_path):
    rows = [f"{step},{value}" for values in (BROKEN, HEALTHY) for step, value in enumerate(values)]
    (tmp_path / "log.csv").write_text("\n".join(["step,loss", *rows]))
    report = Doctor().load(tmp_path / "log.csv").report()
    assert report.status == "healthy"
    assert "2 runs. The last was judged" in report.notes[0]


def test_a_short_training_that_never_learned_is_told_from_an_epoch_by_its_evaluations():
    stuck = {"loss": flat(2.3, 12, noise=0.003), "val_loss": flat(2.3, 12, noise=0.003, seed=1)}
    learning = {"loss": falling(12, start=2.3, noise=0.01), "val_loss": falling(12, start=2.3, noise=0.01, seed=1)}
    (found,) = judged(stuck, learning).causes
    assert (found.rule, found.earlier_training) == ("not-learning", 1)


def test_a_first_epoch_in_which_nothing_is_learned_yet_is_no_training():
    waiting = {"loss": flat(2.3, 200, noise=0.01), "val_loss": {199: 2.3}}
    assert not run_of(waiting, {"loss": falling(200, start=2.3)}).curves.earlier


@pytest.mark.parametrize("seed", range(5))
def test_the_running_mean_of_each_epoch_of_a_stuck_model_counts_on(seed):
    means = flat(2.3, noise=0.02, seed=seed).reshape(12, 50).cumsum(1) / np.arange(1, 51)
    assert [found.rule for found in judged(*({"loss": epoch} for epoch in means)).causes] == ["not-learning"]


def policy(seed, collapses, has_loss):
    returns = 200 - falling(200, start=180, floor=5, noise=0.05, seed=seed)
    if collapses:
        returns[100:] = flat(20, 100, noise=0.1)
    metrics = {"rollout/ep_rew_mean": returns}
    if has_loss:
        metrics["train/loss"] = flat(5, 200, noise=0.3, seed=seed)
    return metrics


@pytest.mark.parametrize("has_loss", [True, False])
@pytest.mark.parametrize("collapsed", [None, 1, 2])
def test_the_seeds_of_a_policy_are_told_apart_by_their_returns(collapsed, has_loss):
    run = run_of(*(policy(seed, seed == collapsed, has_loss) for seed in (1, 2, 3)))
    assert list(run.curves.earlier) == [1, 2]
    found = [(each.rule, each.earlier_training) for each in judge(run, RuleSet(Config())).diagnoses]
    assert found == ([("reward-collapse", collapsed)] if collapsed else [])


def test_what_was_measured_before_a_trainings_first_loss_is_not_laid_to_the_one_before():
    steps = np.tile(np.arange(200), 2)
    whole = Series("loss", steps, np.tile(HEALTHY, 2), steps + np.repeat([0.0, 1000.0], 200))
    norms = Series("grad_norm", np.arange(3), np.array([1.0, 1e9, 2.0]), np.array([100.0, 990.0, 1100.0]), "grad_norm")
    last = last_training([whole], measured=[norms])
    assert [each.main("grad_norm").values.tolist() for each in (last.earlier[1], last)] == [[1.0], [2.0]]


def test_a_slow_learner_that_is_evaluated_within_each_epoch_counts_on():
    losses = falling(1000, start=0.705, floor=0.65, pace=0.6, noise=0.01).reshape(5, 200)
    run = run_of(*({"loss": epoch, "val_loss": every(30, epoch[::30][:6])} for epoch in losses))
    assert not run.curves.earlier


def test_the_rewards_within_each_episode_are_not_the_return():
    episodes = [{"reward": -np.linspace(0.01, 3 / number, 40)} for number in range(1, 31)]
    for number, episode in enumerate(episodes, 1):
        episode["episode_return"] = {39 + number: episode["reward"].sum()}
    report = judged(*episodes)
    assert "reward-collapse" in report.passed


def test_the_folds_of_a_fine_tune_that_gains_little_are_not_taken_for_epochs():
    def fold(seed, level):
        loss = falling(20, start=1, floor=0.93, noise=0.003, seed=seed)
        return {"loss": loss, "val_loss": level * loss}

    assert list(run_of(fold(0, 0.9), fold(1, 1.2), fold(2, 1.4)).curves.earlier) == [1, 2]


def test_returns_that_several_actors_log_out_of_order_are_judged():
    steps = np.arange(200).reshape(-1, 2)[:, ::-1].ravel()
    run = make_run({"episode_return": Series("episode_return", steps, flat(20, 200))})
    assert len(run.series("train_score")) == 200
