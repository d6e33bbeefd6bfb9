"""Harmless edits are equal, and each mistake is found at its step, its stage and its line."""

import json

import pytest

from mlflow_doctor import Diagnosis
from tests.dry_run.diff import cases, forking


@pytest.fixture(scope="module")
def results():
    return forking.results()


@pytest.mark.parametrize("name", [*cases.HARMLESS, "another order in bfloat16", "autocast"])
def test_a_harmless_edit_is_equal(name, results):
    assert results[name]["report"]["diagnoses"] == []
    assert results[name]["report"]["status"] == "healthy"
    assert results[name]["found"]["equal_steps"] >= 12 and results[name]["found"]["evaluations"]


def test_only_the_same_arithmetic_is_called_exact(results):
    assert results["renamed"]["found"]["is_exact"] and not results["in another order"]["found"]["is_exact"]


@pytest.mark.parametrize("name", cases.MISTAKES)
def test_a_mistake_is_found_at_its_line(name, results):
    _, step, stage, text = cases.MISTAKES[name]
    (found,) = results[name]["report"]["diagnoses"]
    line = int(found["location"].removeprefix("train.py:"))
    assert (found["rule"], found["step"], results[name]["found"]["parting"]["stage"]) == ("runs-differ", step, stage)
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
def test_a_finding_says_what_differs(name, words, results):
    assert words in json.dumps(results[name]["report"]["diagnoses"])


def test_a_script_that_does_not_repeat_itself_is_a_finding_of_its_own(results):
    report = results["seeded by the clock"]["report"]
    assert [each["rule"] for each in report["diagnoses"]] == ["run-not-repeatable"]
    assert "initial weights" in report["summary"] and "runs-differ" not in report["passed"]


@pytest.mark.parametrize("name", cases.RESUMES)
def test_a_resume_is_told_what_did_not_come_back(name, results):
    _, words = cases.RESUMES[name]
    found = results[name]["report"]["diagnoses"]
    if words is None:
        assert found == [] and results[name]["found"]["compared_steps"] == 6
    else:
        assert words in str(Diagnosis.from_dict(found[0])) + json.dumps(found)
        assert (found[0]["severity"] == "info") == (words == "[info]")
