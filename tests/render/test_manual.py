"""The examples in a rule's manual."""

import ast
from dataclasses import dataclass

import pytest

from mlflow_doctor import Detector
from mlflow_doctor.render import manual
from mlflow_doctor.rules import FAMILIES


@dataclass
class Example(Detector):
    """A summary.

    Bad:

        for batch in loader:
            step(batch)

        save()

    Mended:

        $ python train.py
    """

    rule = "example"
    needs = ("loss",)


def test_examples_are_indented_in_a_terminal_and_fenced_in_markdown():
    assert "Bad:\n\n    for batch in loader:\n        step(batch)\n\n    save()\n\nMended:" in manual.page(Example())
    assert manual.markdown_page(Example()) == (
        "A summary.\n\nBad:\n\n```py\nfor batch in loader:\n    step(batch)\n\nsave()\n```\n\n"
        "Mended:\n\n```console\n$ python train.py\n```\n\n- Needs: `loss`"
    )


@pytest.mark.parametrize("rule", [rule for family in FAMILIES.values() for rule in family], ids=lambda rule: rule.rule)
def test_examples_come_in_pairs_and_are_valid_python(rule):
    examples = manual.examples(rule())
    assert [label for label, _ in examples] == ["Bad", "Mended"] * rule.__doc__.count("Bad:\n")
    for _, code in examples:
        assert code.startswith("$ ") or ast.parse(code).body
