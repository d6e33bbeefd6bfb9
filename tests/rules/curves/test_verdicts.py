"""Whether the model learned, and one story a report. `python -m benchmarks.verdicts --record` makes the recordings."""

import json
import re
from dataclasses import replace
from pathlib import Path

import numpy as np
import pandas as pd
import pytest

from mlflow_doctor import Report, Series
from mlflow_doctor.analysis.curves.task import Task, task
from mlflow_doctor.core.config import Config
from mlflow_doctor.core.evidence.data import TopFeature
from mlflow_doctor.core.evidence.measurement import Missing
from mlflow_doctor.core.evidence.store import EvidenceStore
from mlflow_doctor.engine.judge import judge
from mlflow_doctor.engine.preflight import inspect_data
from mlflow_doctor.engine.ruleset import RuleSet
from mlflow_doctor.rules.unseen import plugin_notes
from mlflow_doctor.testing import make_run
from tests.curves import changed, every, falling, flat, follow, noisy

RULES = RuleSet(Config())
RECORDED = sorted(Path(__file__).with_name("recorded").glob("*.json"))
EPOCHS = np.arange(30)


def verdict(metrics, **more):
    report = judge(make_run(metrics, **more), RULES)
    assert [skip for skip in report.skipped if "failed" in skip.reason] == []
    return report


def causes(report):
    return [found.rule for found in report.causes if found.severity != "info"]


def advice(report):
    return " ".join(tip for found in report.diagnoses for tip in found.suggestions)


def rising(first, last, count=30, noise=0.01, seed=0):
    return noisy(last + (first - last) * np.exp(-np.arange(count) / (count / 8)), noise, seed)


@pytest.mark.parametrize("path", RECORDED, ids=[path.stem for path in RECORDED])
def test_recorded_runs_of_real_libraries(path):
    case = json.loads(path.read_text())
    metrics = {
        name: Series(name, np.array(steps), np.array(values)) for name, (steps, values) in case["metrics"].items()
    }
    report = verdict(metrics, params=case["params"], evidence=EvidenceStore.from_dict(case["evidence"]))
    assert len(set(re.findall(r"learning rate from \S+ to \S+", advice(report)))) <= 1
    if case["causes"]:
        assert len(causes(report)) == 1 and causes(report)[0] in case["causes"]
        assert case["says"] in json.dumps(report.to_dict()["diagnoses"])
    else:
        assert report.status == "healthy"
        by_step = {name: dict(zip(*points, strict=True)) for name, points in case["metrics"].items()}
        assert follow(by_step, case["params"])[0] == []


def test_there_are_recordings():
    assert len(RECORDED) > 30


QUIET = {
    "a summed loss far above ln(classes)": ({"loss": falling(600, 9, 3)}, {"num_classes": 2}),
    "a regression head on a language model": ({"loss": falling(600, 90, 30)}, {"vocab_size": 30522}),
    "a regularised loss with a good accuracy": (
        {"loss": rising(2.6, 2.35), "accuracy": rising(0.3, 0.8)},
        {"num_classes": 10},
    ),
    "a smoke test at chance": ({"loss": flat(2.303, 30, 0.003)}, {"num_classes": 10}),
    "a noisy fine-tune at ln(batch size)": (
        {"loss": falling(600, 3, np.log(8), 0.05, 0.08)},
        {"per_device_train_batch_size": 8},
    ),
    "a slow start among many classes": (
        {"loss": every(10, np.linspace(6.95, 6, 60)), "acc1": every(10, np.linspace(0.001, 0.02, 60))},
        {},
    ),
    "a hard task with a modest accuracy": ({"loss": rising(2.0, 1.7), "accuracy": rising(0.3, 0.36)}, {}),
    "a small edge on balanced classes": (
        {"loss": rising(0.72, 0.675), "val_auc": rising(0.55, 0.6)},
        {"num_classes": 2},
    ),
    "a sum of terms that happens to begin at ln(1000)": (
        {"box_loss": rising(3.5, 1, noise=0), "cls_loss": rising(4.6, 1, noise=0), "val_loss": flat(7.5, 30, 0.02)},
        {},
    ),
    "a validation loss that lags a first loss of ln(1000)": (
        {"loss": rising(6.9, 4, noise=0), "val_loss": flat(7.5, 30, 0.02)},
        {},
    ),
    "an AUC alone": ({"valid_0-auc": rising(0.8, 0.9, 100, 0.001)}, {}),
    "a perplexity alone": ({"val_ppl": rising(300, 40)}, {"vocab_size": 10_000}),
    "scores of folds": ({"val_accuracy": noisy(np.full(10, 0.8), 0.05)}, {}),
    "a return that dips and recovers": (
        {"charts/episodic_return": noisy(np.interp(range(600), [0, 300, 330, 380, 599], [20, 400, 60, 400, 450]), 0.3)},
        {},
    ),
    "a return that is only noise": ({"rollout/ep_rew_mean": noisy(np.full(200, -200), 0.3)}, {}),
    "a solved task with little entropy": (
        {"reward": rising(0.1, 0.9), "entropy": rising(0.7, 0.01), "approx_kl": flat(0.02, 30)},
        {},
    ),
}


@pytest.mark.parametrize("name", QUIET)
def test_look_alikes_stay_quiet(name):
    warnings, report = follow(*QUIET[name])
    assert ([str(found) for _, found in warnings], report.status) == ([], "healthy")


@pytest.mark.parametrize(
    ("metrics", "params", "rule"),
    [
        ({"val_ppl": flat(1000, 30, 0.01)}, {"vocab_size": 1000}, "not-learning"),
        ({"val_accuracy": flat(10, 30, 0.05)}, {"num_classes": 10}, "not-learning"),
        ({"val_accuracy": noisy(np.interp(EPOCHS, [0, 8, 29], [0.6, 0.85, 0.75]), 0.004)}, {}, "overfitting"),
        ({"valid_0-binary_error": noisy(np.interp(EPOCHS, [0, 8, 29], [0.4, 0.1, 0.2]), 0.01)}, {}, "overfitting"),
        ({"val_loss": noisy(np.interp(EPOCHS, [0, 8, 12, 29], [2, 1, 40, 45]), 0.02)}, {}, "divergence"),
        (
            {"validation_0-auc": rising(0.7, 0.99, noise=0), "validation_1-auc": flat(0.5, 30, 0.01)},
            {},
            "split-mismatch",
        ),
        ({"reward": noisy(np.interp(EPOCHS, [0, 12, 15], [0.1, 0.8, 0.1]), 0.05)}, {}, "reward-collapse"),
        (
            {"reward": flat(0.1, 30), "losses/entropy": flat(0.005, 30), "losses/approx_kl": flat(2.8, 30)},
            {},
            "policy-collapse",
        ),
    ],
)
def test_a_score_or_a_validation_curve_alone_is_judged(metrics, params, rule):
    assert causes(verdict(metrics, params=params)) == [rule]


def test_the_labels_frequencies_give_the_level_of_a_constant_answer():
    data = inspect_data(pd.DataFrame({"x": range(1000), "label": ["no"] * 900 + ["yes"] * 100}), None, "label", "x")
    run = make_run(loss=falling(600, 0.7, 0.325, 0.02, 0.02), evidence=[data])
    assert causes(judge(run, RuleSet(Config.load({"select": "not-learning"})))) == ["not-learning"]
    assert causes(verdict({"loss": falling(600, 0.7, 0.325, 0.02, 0.02)})) == []


def test_an_easy_task_is_only_info_until_one_feature_holds_the_importance():
    metrics = {"valid_0-binary_logloss": np.geomspace(0.6, 1e-20, 100) + 1e-4}
    for share, severity in ((0.6, "info"), (0.99, "warning")):
        importance = [TopFeature("refund", share, by="gain")]
        [found] = verdict(metrics, evidence=importance).diagnoses
        assert (found.rule, found.severity) == ("target-leak", severity)


def test_no_checkpoint_is_advised_that_is_no_better_than_a_guess():
    late = {"loss": falling(1200, 2.3, 0.01, 0.02), "val_loss": every(200, [2.6, 2.9, 3.2, 3.5, 3.8, 4.1])}
    report = verdict(late, params={"num_classes": 10})
    assert causes(report) == ["overfitting"] and "checkpoint from" not in advice(report)


def test_no_checkpoint_is_advised_from_the_epoch_that_went_nan():
    metrics = {
        "loss": changed(rising(2, 0.5), slice(11, None), np.nan),
        "val_loss": changed(rising(2, 0.6), slice(10, None), np.nan),
    }
    report = verdict(metrics)
    assert report.diagnoses[0].last_good_step == 9 and "before step 9." in advice(report)
    assert "Resume" not in advice(verdict({"loss": [2.3, 40, 1e9, *[np.nan] * 9]}))


def test_a_geometric_blow_up_is_the_rate_and_not_the_sign():
    report = verdict({"loss": 3.0 ** np.arange(40)}, params={"lr": 0.01})
    assert causes(report) == ["lr-too-high"] and "sign" not in advice(report)
    assert len(set(re.findall(r"learning rate from \S+ to \S+", advice(report)))) == 1


@pytest.mark.parametrize("optimizer", ["Adadelta", "LBFGS"])
def test_a_rate_of_one_is_usual_for_some_optimizers(optimizer):
    assert causes(verdict({"loss": flat(2.303, 600, 0.003)}, params={"lr": 1, "optimizer": optimizer})) == [
        "not-learning"
    ]


def test_advice_fits_the_framework():
    loss = {"loss": flat(2.303, 600, 0.003)}
    assert "optimizer.step()" in advice(verdict(loss))
    for params in ({"per_device_train_batch_size": 8}, {"optimizer_learning_rate": 1e-3}):
        assert "optimizer.step()" not in advice(verdict(loss, params=params))


def test_a_flat_training_loss_is_no_plateau_while_validation_falls():
    loss = falling(pace=0.02)
    assert [found.rule for found in verdict({"loss": loss}).diagnoses] == ["plateau"]
    assert not verdict({"loss": loss, "val_loss": every(60, np.linspace(0.6, 0.59, 10))}).diagnoses


def knowing(known, metrics):
    run = make_run(metrics)
    run._derived[task] = known
    return judge(run, RULES)


def test_a_next_token_loss_near_zero_is_a_leak_unless_the_text_may_be_memorised():
    train, held_out = {"loss": falling(600, 4.2, 0.02, 0.05)}, {"val_loss": every(60, [4.2, 0.9, *[0.03] * 8])}
    varied = Task(65, "tokens", predicts_varied_text=True)
    assert causes(knowing(varied, train | held_out)) == ["target-leak"]
    assert causes(knowing(replace(varied, has_fresh_batches=True), train)) == ["target-leak"]
    assert causes(knowing(varied, train)) == causes(knowing(Task(65, "tokens"), train | held_out)) == []


def test_labels_that_only_evaluation_has():
    assert causes(knowing(Task(unseen_label_share=0.9), {"loss": falling()})) == ["split-mismatch"]
    assert causes(knowing(Task(unseen_label_share=0.02), {"loss": falling()})) == []


def test_the_summary_says_what_was_not_seen():
    loss = {"loss": falling()}
    assert verdict(loss).summary.endswith("but the training loop was not observed and no validation was logged")
    failed = verdict(loss | {"val_loss": every(60, rising(2, 0.5, 10))}, evidence=[Missing("loop", "a fault")])
    assert failed.summary.endswith("checks, but the loop could not be checked")
    assert verdict({"valid_0-auc": rising(0.8, 0.9, 100, 0.001)}).summary.endswith("checks")
    assert Report.from_dict(verdict(loss).to_dict()).summary == verdict(loss).summary


def test_the_llm_plugin_is_named_where_it_would_help():
    run = make_run({"loss": flat(0.69), "rewards/margins": flat(0.1), "rewards/chosen": flat(0.1)})
    assert "mlflow-doctor-llm" in plugin_notes(run, ["plateau"])[0]
    assert plugin_notes(run, ["kl-runaway"]) == plugin_notes(make_run(loss=falling()), []) == []


def test_a_validation_accuracy_that_stays_far_below_a_guess():
    train = {"loss": rising(2.2, 0.2, 12), "accuracy": rising(0.2, 0.95, 12)}
    held_out = {"val_loss": rising(2.8, 6, 12), "val_accuracy": [0, *[0.03] * 11]}
    assert causes(verdict(train | held_out)) == ["split-mismatch"]


def test_memorising_a_few_shuffled_labels_is_not_learning():
    train = {"loss": np.linspace(2.38, 2.26, 12), "accuracy": np.linspace(0.1, 0.17, 12)}
    held_out = {"val_loss": flat(2.312, 12, 0.001), "val_accuracy": flat(0.1, 12, 0.05)}
    assert causes(verdict(train | held_out)) == ["not-learning"]


def test_the_loss_settles_how_many_classes_a_rough_accuracy_stands_for():
    metrics = {"loss": [18, *flat(2.38, 14, 0.005)], "val_loss": flat(2.36, 15, 0.01), "val_accuracy": flat(0.085, 15)}
    assert causes(verdict(metrics, params={"lr": 1.3, "optimizer": "Adam"})) == ["lr-too-high"]


def test_a_loss_that_creeps_down_to_the_level_of_a_guess_is_not_improving():
    loss = every(5, [3.05, *np.linspace(2.782, 2.771, 29)])
    assert causes(verdict({"loss": loss}, params={"per_device_train_batch_size": 16})) == ["not-learning"]


def test_validation_of_an_unknown_kind_is_not_called_missing():
    _, report = follow({"loss": falling(100), "val_psnr": np.linspace(20, 30, 100)})
    assert report.summary.endswith("no validation metric has a name that we know")


@pytest.mark.parametrize(("floor", "warned"), [(0.64, []), (np.log(2), ["not-learning"])])
def test_a_running_job_that_creeps_past_a_guess_is_told_from_one_that_levels_off_there(floor, warned):
    pace = 0.05 if warned else 0.8
    levels = falling(2000, 0.71, floor, pace=pace, noise=0)
    held_out = levels[29::30]
    accuracy = 0.5 + 2 * (np.log(2) - held_out)
    metrics = {"loss": noisy(levels, 0.03), "val_loss": every(30, held_out), "val_acc": every(30, accuracy)}
    warnings, _ = follow(metrics)
    assert [found.rule for _, found in warnings] == warned
