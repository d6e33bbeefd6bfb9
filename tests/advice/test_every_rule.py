"""No rule gives a mended example that is not tried."""

import importlib
from pathlib import Path

from tests.advice import test_commands
from tests.advice.cases import RULES, examples_of


def test_each_rule_with_a_mended_example_has_one_case():
    others = {path.stem for path in Path(__file__).parent.glob("test_*.py")} - {"test_every_rule", "test_commands"}
    tried = [case.rule for name in others for case in importlib.import_module(f"tests.advice.{name}").CASES]
    advising = [rule for rule in RULES if "Mended" in examples_of(rule)]
    assert sorted([*tried, *test_commands.RULES]) == sorted(advising)
