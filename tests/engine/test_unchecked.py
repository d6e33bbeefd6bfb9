"""Unchecked is not healthy: the summary names the evidence that nothing could be made of."""

import json

import pytest

from mlflow_doctor import Config, Detector
from mlflow_doctor.core.evidence.file import upgrade
from mlflow_doctor.engine.judge import judge
from mlflow_doctor.engine.ruleset import RuleSet
from mlflow_doctor.testing import make_run
from tests.curves import falling
from tests.support import ROOT

LOOP = json.loads((ROOT / "tests/rules/loop/loop-v1.json").read_text())


class Passes(Detector):
    """Finds nothing."""

    rule, needs = "passes", ("loop",)

    def detect(self, run):
        return []


class Fails(Passes):
    """Raises."""

    rule = "fails"

    def detect(self, run):
        raise RuntimeError("no")


@pytest.mark.parametrize(
    ("loop", "detectors", "is_unchecked"),
    [
        (LOOP, [Passes, Fails], False),
        (LOOP, [Fails], True),
        (LOOP | {"blind": {"probe": "backward failed"}}, [Passes], True),
        ({"unavailable": "the hooks failed"}, [Passes], True),
        (None, [Passes], False),
    ],
)
def test_a_loop_that_could_not_be_checked_is_named(loop, detectors, is_unchecked):
    report = judge(
        make_run(loss=falling(), evidence=upgrade({"loop": loop} if loop else {})), RuleSet(Config(), detectors)
    )
    assert ("but the loop could not be checked" in report.summary) == is_unchecked
