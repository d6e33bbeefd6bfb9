"""Harmless edits are equal, and each mistake is found at its step, its stage and its line."""

import json
import pickle
from functools import cache, partial
from pathlib import Path

import pytest

from mlflow_doctor import Config, Diagnosis
from mlflow_doctor.core.evidence.measurement import encode
from mlflow_doctor.dry_run.diff.comparison import compare_runs
from mlflow_doctor.dry_run.diff.resume import RESUMED_PLAN, compare_resume
from mlflow_doctor.dry_run.trace.plan import TracePlan
from mlflow_doctor.engine.judge import judge_measurements
from mlflow_doctor.engine.ruleset import RuleSet
from tests.dry_run.diff import cases
from tests.dry_run.forking import traced

BASELINES = {}


@pytest.fixture(scope="module", autouse=True)
def one_folder(tmp_path_factory):
    """The tests share traces, which hold the path of their script."""
    with pytest.MonkeyPatch.context() as patch:
        patch.chdir(tmp_path_factory.mktemp("pairs"))
        yield


def shared_trace(source, plan):
    """Most pairs have one baseline, which is traced once for each plan."""
    key = source, repr(plan)
    if key not in BASELINES:
        BASELINES[key] = pickle.dumps(traced(source, plan))
    return pickle.loads(BASELINES[key])


def judged(found, name):
    return {"found": encode(found), "report": judge_measurements([found], RuleSet(Config()), name).to_dict()}


@cache
def compared(name):
    baseline, run = cases.PAIRS[name]
    return judged(compare_runs(partial(shared_trace, baseline), partial(traced, run)), name)


@cache
def resumed(name):
    def afresh(plan):
        Path("last.pt").unlink(missing_ok=True)
        return traced(source, plan)

    source, _ = cases.RESUMES[name]
    broken = afresh(TracePlan(detailed_steps=[], stops_at_checkpoint=True))
    return judged(compare_resume(broken, traced(source, RESUMED_PLAN), afresh), name)


@pytest.mark.parametrize("name", [*cases.HARMLESS, "another order in bfloat16", "autocast"])
def test_a_harmless_edit_is_equal(name):
    assert compared(name)["report"]["diagnoses"] == []
    assert compared(name)["report"]["status"] == "healthy"
    assert compared(name)["found"]["equal_steps"] >= 12 and compared(name)["found"]["evaluations"]


def test_the_losses_to_draw_are_those_of_whole_steps_of_one_optimizer():
    in_parts = compared("accumulation")["found"]["losses"]
    assert in_parts["is_in_parts"] and in_parts["run"]["values"] == pytest.approx(in_parts["baseline"]["values"], 1e-3)
    with_two = resumed("whole resume with a second optimizer")["found"]["losses"]
    assert (with_two["run"]["steps"], with_two["baseline"]["steps"]) == (list(range(5, 11)), list(range(11)))
    assert with_two["run"]["values"] == with_two["baseline"]["values"][5:]


def test_only_the_same_arithmetic_is_called_exact():
    assert compared("renamed")["found"]["is_exact"] and not compared("in another order")["found"]["is_exact"]


@pytest.mark.parametrize("name", cases.MISTAKES)
def test_a_mistake_is_found_at_its_line(name):
    _, step, stage, text = cases.MISTAKES[name]
    (found,) = compared(name)["report"]["diagnoses"]
    line = int(found["location"].removeprefix("train.py:"))
    assert (found["rule"], found["step"], compared(name)["found"]["parting"]["stage"]) == ("runs-differ", step, stage)
    assert text in cases.PAIRS[name][1].splitlines()[line - 1]


@pytest.mark.parametrize(
    ("name", "words"),
    [
        ("heads by view", "reshape at train.py:22"),
        ("heads by view", "attention (Attention)"),
        ("scale", "0.354 times"),
        ("detached", "detach at train.py:35"),
        ("schedule", "lr is 0.004 and not 0.005"),
        ("accumulation not divided", "about 75%"),
        ("another rate by hand", "in the update"),
    ],
)
def test_a_finding_says_what_differs(name, words):
    assert words in json.dumps(compared(name)["report"]["diagnoses"])


def test_a_script_that_does_not_repeat_itself_is_a_finding_of_its_own():
    report = compared("seeded by the clock")["report"]
    assert [each["rule"] for each in report["diagnoses"]] == ["run-not-repeatable"]
    assert "initial weights" in report["summary"] and "runs-differ" not in report["passed"]


@pytest.mark.parametrize("name", cases.RESUMES)
def test_a_resume_is_told_what_did_not_come_back(name):
    _, words = cases.RESUMES[name]
    found = resumed(name)["report"]["diagnoses"]
    if words is None:
        assert found == [] and resumed(name)["found"]["compared_steps"] == 6
    else:
        assert words in str(Diagnosis.from_dict(found[0])) + json.dumps(found)
        assert (found[0]["severity"] == "info") == (words == "[info]")
