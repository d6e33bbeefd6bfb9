"""The loop rules on stored observations, without torch. tests/observers holds them to real training."""

import contextlib
import json
from pathlib import Path

import pytest

from mlflow_doctor.core.errors import NewerFormat, NotChecked
from mlflow_doctor.core.evidence.file import from_text, upgrade
from mlflow_doctor.core.evidence.loop import LoopCounts
from mlflow_doctor.rules import batches, reference, updates
from mlflow_doctor.rules import loop as rules
from mlflow_doctor.testing import assert_fires, assert_quiet, assert_skipped, diagnose, make_run


@pytest.fixture
def loop():
    """Three epochs, with a scheduler that is never stepped and no zero_grad."""
    return json.loads(Path(__file__).with_name("loop-v1.json").read_text())


def test_observations_of_the_first_version_are_still_judged(loop):
    found = set()
    for rule in rules.RULES:
        try:
            found |= {each.rule for each in diagnose(rule, make_run(evidence=upgrade({"loop": loop})))}
        except NotChecked as reason:
            assert str(reason) == "the run has one process"
    assert found == {"missing-zero-grad", "scheduler-not-stepped"}


def test_observations_of_a_later_version_are_refused(loop):
    with pytest.raises(NewerFormat, match="Upgrade"):
        upgrade({"loop": loop | {"schema_version": 99}})


@pytest.mark.parametrize("rule", [*rules.RULES, *reference.RULES])
def test_each_rule_has_a_manual_and_explains_only_rules_that_exist(rule):
    from mlflow_doctor.engine.registry import registry

    assert rule.__doc__.count("\n\n") >= 3
    assert set(rule.explains) <= registry().rules.keys()


def test_a_threshold_can_be_set(loop):
    run = make_run(evidence=upgrade({"loop": loop}))
    assert_fires(rules.MissingZeroGrad(), run, severity="critical", step=1)
    assert_quiet(rules.MissingZeroGrad(steps=1000), run)


@pytest.mark.parametrize(("ending", "severity"), [("ended", "info"), ("crash", None), ("pruned", None)])
def test_a_run_that_was_cut_short_may_not_have_reached_its_scheduler(loop, ending, severity):
    run = make_run(evidence=upgrade({"loop": loop, "ending": {"kind": ending}}))
    if severity is None:
        assert_skipped(rules.SchedulerNotStepped(), run)
    else:
        assert_fires(rules.SchedulerNotStepped(), run, severity=severity)


def test_a_scheduler_is_given_some_epochs_while_the_run_goes_on(loop):
    assert "epoch" in assert_skipped(
        rules.SchedulerNotStepped(), make_run(evidence=upgrade({"loop": loop | {"epochs": 1}}), finished=False)
    )


@pytest.mark.parametrize(("silent", "severities"), [(10, []), (20, ["info"]), (31, ["warning"])])
def test_some_dead_units_are_usual(loop, silent, severities):
    loop["units"][0].update(units=32, silent=silent)
    assert [
        each.severity for each in diagnose(rules.DeadUnits(), make_run(evidence=upgrade({"loop": loop})))
    ] == severities


@pytest.mark.parametrize(
    "path", sorted(Path(__file__).with_name("recorded").glob("*.json")), ids=lambda path: path.stem
)
def test_what_was_recorded_of_healthy_training_with_other_libraries_draws_no_warning(path):
    """`make test-healthy-loops` trains them again."""
    run, judged = make_run(evidence=from_text(path.read_text(), path.name)), 0
    for rule in (*rules.RULES, *batches.RULES, *updates.RULES):
        with contextlib.suppress(NotChecked):
            assert all(each.severity == "info" for each in diagnose(rule, run))
            judged += 1
    assert judged >= 12 and run.evidence[LoopCounts].backwards > 0
