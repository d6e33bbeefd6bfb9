"""Each experiment finds its planted mistakes, and no look-alike is flagged."""

import gc
import json
import math
import weakref
from dataclasses import replace

import pytest
import torch

from mlflow_doctor import Config, Doctor, Report
from mlflow_doctor.core.evidence.experiments import (
    BatchFit,
    FitAttempt,
    FutureInfluence,
    InitialLoss,
    InputEffect,
    Leak,
    PaddingInfluence,
    Place,
    TrainingCost,
)
from mlflow_doctor.dry_run.experiments.nested import replaced, tensors
from mlflow_doctor.engine.judge import judge_measurements
from mlflow_doctor.engine.ruleset import RuleSet
from mlflow_doctor.render.checklist import checklist_section
from mlflow_doctor.rules import FAMILIES
from tests.dry_run import cases, idioms, watched
from tests.dry_run.forking import checked
from tests.support import flagged

RULES = {rule.rule for rule in FAMILIES["experiments"]}
MODULE_OF = {name: module for module in (cases, idioms) for name in [*module.MISTAKES, *module.LOOK_ALIKES]}


@pytest.mark.parametrize("name", [*cases.MISTAKES, *idioms.MISTAKES])
def test_a_mistake_is_named(name):
    report = checked(MODULE_OF[name], name)
    _, rule, words = MODULE_OF[name].MISTAKES[name]
    (found,) = [each for each in report["diagnoses"] if each["rule"] == rule]
    symptoms = {each["rule"] for each in report["diagnoses"] if each["explained_by"] == rule}
    assert flagged(report) & RULES - symptoms == {rule}
    assert words in json.dumps(found)
    assert found["location"].startswith(("tests/dry_run/cases.py:", "tests/dry_run/idioms.py:"))


@pytest.mark.parametrize("name", [*cases.LOOK_ALIKES, *idioms.LOOK_ALIKES])
def test_a_look_alike_is_replayed_and_not_flagged(name):
    report = checked(MODULE_OF[name], name)
    assert not flagged(report)
    assert len(RULES.intersection(report["passed"])) >= 4
    assert "mlflow-doctor" not in json.dumps(report["skipped"])


@pytest.mark.parametrize("name", ["scales its loss", "scales its loss for a fused optimizer"])
def test_the_loss_is_given_without_its_scale(name):
    loss = checked(cases, name)["metrics"]["loss"]
    assert loss["max"] == pytest.approx(math.log(4), rel=0.01)
    assert loss["min"] > loss["max"] / 2


def test_gradients_that_nothing_reads_show_a_forgotten_step_within_the_first_epoch():
    assert "missing-optimizer-step" in flagged(checked(watched, "forgets its step"))


@pytest.mark.parametrize(
    "name", ["Adagrad with a first accumulator", "clips by value", "two losses share an optimizer"]
)
def test_an_optimizer_starts_again_with_its_own_settings(name):
    assert "cannot-fit-one-batch" in checked(idioms, name)["passed"]


@pytest.mark.parametrize(
    ("name", "doubt"),
    [
        ("clips by hand", "shoot up"),
        ("warms up by hand", "may raise it later"),
        ("an optimizer that warms up inside", "a warm-up inside"),
    ],
)
def test_a_rate_that_the_script_may_mend_is_noted_with_the_reason(name, doubt):
    (found,) = [each for each in checked(idioms, name)["diagnoses"] if each["rule"] == "cannot-fit-one-batch"]
    assert found["severity"] == "info"
    assert doubt in json.dumps(found)


def test_a_branch_that_is_switched_off_is_still_noted():
    found = checked(idioms, "a branch that a factor switches off")["diagnoses"]
    assert [each["problem"] for each in found if each["rule"] == "input-ignored"] == ["The model makes no use of extra"]


def test_an_output_that_depends_on_the_amount_of_padding_is_noted():
    found = checked(idioms, "pools over zeros")["diagnoses"]
    assert [each["severity"] for each in found if each["rule"] == "padding-changes-output"] == ["info"]


def test_a_loaded_classifier_at_chance_on_a_new_task_is_noted():
    report = Report.from_dict(checked(cases, "pretrained, and all of the answers are new"))
    assert checklist_section(report, ["initial-loss-off"]).table[1][:2] == ["noted", "initial-loss-off"]


def low_rate(is_warming_up):
    attempts = [FitAttempt(1e-8, 100, 2.0, 2.0), FitAttempt(1e-3, 20, 2.0, 1.0, has_fitted=True)]
    return BatchFit("Adam", attempts, is_warming_up, True, targets=16, trained_values=1000, frozen_values=0)


def unused_input(model, last_use):
    used = InputEffect("x", [4], True, 1.0, changes_output=True, is_mask=False, model=model)
    return [used, replace(used, input="side", difference=0.0, changes_output=False, last_use=last_use)]


@pytest.mark.parametrize(
    ("rule", "measured"),
    [
        ("cannot-fit-one-batch", [low_rate(is_warming_up=True), low_rate(is_warming_up=False)]),
        ("initial-loss-off", [InitialLoss("cross_entropy", 9.0, 4, 32, "head", each) for each in (True, False)]),
        ("input-ignored", [*unused_input("actor", None), *unused_input("critic", Place())]),
        ("future-leak", [FutureInfluence(Leak(1, 1, is_through_final_state=each)) for each in (True, False)]),
        ("padding-changes-output", [PaddingInfluence(0.5, Leak(1, 1, operation=each)) for each in ("conv1d", "mean")]),
    ],
)
def test_a_note_on_one_model_does_not_hide_a_fault_of_the_next(rule, measured):
    cost = TrainingCost(steps=12, seconds_a_step=None, peak_memory=0, device="CPU")
    assert flagged(judge_measurements([cost, *measured], RuleSet(Config()), "train.py").to_dict()) == {rule}


def test_recording_a_step_does_not_blind_the_probe():
    assert "preprocessing-mismatch" in flagged(checked(watched, "validates on raw inputs"))


@pytest.mark.parametrize("name", watched.LOOK_ALIKES)
def test_a_script_that_is_stopped_before_its_first_step_is_not_healthy(name):
    report = checked(watched, name)
    assert (report["status"], flagged(report)) == ("unknown", set())
    assert "has not stepped yet" in json.dumps(report["skipped"])


def test_a_lack_of_memory_under_a_changed_input_leaves_the_run_unknown():
    report = checked(watched, "runs out of memory")
    assert (report["status"], "input-ignored" in report["passed"]) == ("unknown", False)


def test_an_ordinary_run_does_not_list_the_experiments():
    assert not RULES & {skip.rule for skip in Doctor().report().skipped}
    (skip,) = Doctor({"select": "future-leak"}).report().skipped
    assert "mlflow-doctor check" in skip.reason


@pytest.mark.parametrize("walk", [tensors, lambda value: replaced(value, torch.Tensor, id)])
def test_walking_a_steps_values_leaves_no_garbage_that_holds_its_graph(walk):
    outputs = {"logits": [torch.ones(2, requires_grad=True) * 2]}
    logits = weakref.ref(outputs["logits"][0])
    gc.disable()
    try:
        walk(outputs)
        del outputs
        assert logits() is None
    finally:
        gc.enable()
