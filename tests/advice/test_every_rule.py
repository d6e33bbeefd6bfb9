"""No rule gives a mended example that is not tried."""

import importlib
from pathlib import Path

from tests.advice.cases import RULES, examples_of

NOT_TRIED = {
    "environment-changed": "the lock file holds the earlier versions by definition, so a case could not fail",
    "suspected-mistake": "the finding is a language model's opinion, and a stand-in would only say what it was told",
}


def test_each_rule_with_a_mended_example_has_one_case_or_a_reason():
    others = [path.stem for path in Path(__file__).parent.glob("test_*.py") if path != Path(__file__)]
    tried = [case.rule for name in others for case in importlib.import_module(f"tests.advice.{name}").CASES]
    advising = [rule for rule in RULES if "Mended" in examples_of(rule)]
    assert sorted([*tried, *NOT_TRIED]) == sorted(advising)
