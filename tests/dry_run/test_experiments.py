"""Each experiment finds its planted mistakes, and no look-alike is flagged."""

import json

import pytest

from mlflow_doctor import Doctor
from mlflow_doctor.rules import FAMILIES
from tests.dry_run import cases
from tests.dry_run.forking import reports_of
from tests.support import flagged

RULES = {rule.rule for rule in FAMILIES["experiments"]}


@pytest.fixture(scope="module")
def reports():
    return reports_of(cases.__name__)


@pytest.mark.parametrize("name", cases.MISTAKES)
def test_a_mistake_is_named(name, reports):
    _, rule, words = cases.MISTAKES[name]
    (found,) = [each for each in reports[name]["diagnoses"] if each["rule"] == rule]
    symptoms = {each["rule"] for each in reports[name]["diagnoses"] if each["explained_by"] == rule}
    assert flagged(reports[name]) & RULES - symptoms == {rule}
    assert words in json.dumps(found)
    assert found["location"].startswith("tests/dry_run/cases.py:")


@pytest.mark.parametrize("name", cases.LOOK_ALIKES)
def test_a_look_alike_is_replayed_and_not_flagged(name, reports):
    assert not flagged(reports[name])
    assert len(RULES.intersection(reports[name]["passed"])) >= 4
    assert "mlflow-doctor" not in json.dumps(reports[name]["skipped"])


def test_an_ordinary_run_does_not_list_the_experiments():
    assert not RULES & {skip.rule for skip in Doctor().report().skipped}
    (skip,) = Doctor({"select": "future-leak"}).report().skipped
    assert "mlflow-doctor check" in skip.reason
