"""Programs with a hole, into which a rule's own examples are pasted.

A stage is a program and a way to judge it. Each line of the form `<name>` is a hole for the part of that name, which a
case may replace. One of a case's parts holds the hole `<example>`.
"""

import re
import sys
import textwrap
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

import pytest

from mlflow_doctor.render import manual
from mlflow_doctor.rules import FAMILIES
from tests.support import flagged
from tests.warm import ROOT

# The plugin is not installed, so that it takes no part in other tests.
sys.path.append(str(ROOT / "plugins" / "mlflow-doctor-llm"))

from mlflow_doctor_llm import doctor_detectors

LLM_RULES = doctor_detectors()
RULES = {rule.rule: rule for family in (*FAMILIES.values(), LLM_RULES) for rule in family}
EXAMPLE = "<example>"

_HOLE = re.compile(r"^( *)<(\w+)>$", re.MULTILINE)


def examples_of(rule):
    """Return the code of the rule's examples, by label."""
    return dict(manual.examples(RULES[rule]()))


def filled(program, parts):
    def part(hole):
        indent, name = hole.groups()
        return textwrap.indent(filled(parts[name], parts), indent)

    return _HOLE.sub(part, textwrap.dedent(program).strip("\n"))


def execute(source, **names):
    """Run the source as train.py in the working folder, and return its variables."""
    script = Path("train.py").resolve()
    script.write_text(source)
    exec(compile(source, script, "exec"), names)
    return names


@dataclass
class Case:
    rule: str
    program: str
    parts: dict
    judge: Callable
    """Takes the source and pytest's `request`, and returns the report as JSON."""
    is_info: bool
    """Whether the bad example deserves only a note."""
    is_trial: bool

    def report(self, label, request):
        source = filled(self.program, {**self.parts, "example": examples_of(self.rule)[label]})
        return self.judge(source, request)


class Stage:
    def __init__(self, judge, program, **parts):
        self.judge = judge
        self.program = program
        self.parts = parts

    def case(self, rule, is_info=False, is_trial=False, **parts):
        assert parts.keys() <= self.parts.keys()
        return Case(rule, self.program, self.parts | parts, self.judge, is_info, is_trial)


def for_each(cases):
    """Parametrize a test by `case`."""
    params = [pytest.param(case, id=case.rule, marks=[pytest.mark.trial] * case.is_trial) for case in cases]
    return pytest.mark.parametrize("case", params)


def assert_advice_works(case, request):
    bad = case.report("Bad", request)
    if case.is_info:
        assert case.rule in {found["rule"] for found in bad["diagnoses"]}, _told(bad, case.rule)
    else:
        assert case.rule in flagged(bad), _told(bad, case.rule)

    mended = case.report("Mended", request)
    assert case.rule in mended["passed"], _told(mended, case.rule)
    assert not flagged(mended), _told(mended, case.rule)


def _told(report, rule):
    findings = [f"{found['rule']} [{found['severity']}]: {found['problem']}" for found in report["diagnoses"]]
    reasons = [f"skipped: {skip['reason']}" for skip in report["skipped"] if skip["rule"] == rule]
    return "\n".join(findings + reasons) or "nothing was found"
