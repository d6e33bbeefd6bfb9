"""Each tuned number in a rule has a name and a reason."""

import ast
from itertools import pairwise

import pytest

from tests.support import ROOT

SOURCE = ROOT / "mlflow_doctor"
RULES = [path for path in SOURCE.glob("rules/**/*.py") if path.parent.name != "loop"]
FILES = [path for path in [*RULES, *SOURCE.glob("analysis/curves/*.py")] if path.stem != "invariant_violated"]
STRUCTURAL = (0, 1, 2)
"""An index, a neighbour, a half or a square."""


def numbers(tree):
    return [node for node in ast.walk(tree) if isinstance(node, ast.Constant) and type(node.value) in (int, float)]


def is_confidence(target):
    return isinstance(target, ast.Name) and target.id == "confidence"


def unexplained(source):
    """The lines with a number that has no name, or a name that no string follows. A confidence names itself."""
    tree = ast.parse(source)
    explained = [node for node in ast.walk(tree) if isinstance(node, ast.keyword) and node.arg == "confidence"]
    explained += [node for node in ast.walk(tree) if isinstance(node, ast.Assign) and is_confidence(node.targets[0])]
    for owner in (tree, *(node for node in tree.body if isinstance(node, ast.ClassDef))):
        for statement, following in pairwise(owner.body):
            if isinstance(statement, ast.Assign | ast.AnnAssign) and isinstance(following, ast.Expr):
                explained.append(statement)
    allowed = {number for node in explained for number in numbers(node)}
    return sorted({each.lineno for each in numbers(tree) if each not in allowed and each.value not in STRUCTURAL})


def test_the_check_finds_inline_numbers_and_missing_reasons():
    source = 'A = 5\n"""Why."""\nB = 6\ndef f(x):\n    g(x[1], confidence=0.9)\n    return x > 0.35'
    assert unexplained(source) == [3, 6]


@pytest.mark.parametrize("path", FILES, ids=[str(path.relative_to(SOURCE)) for path in FILES])
def test_each_number_has_a_name_and_a_reason(path):
    assert unexplained(path.read_text()) == []
