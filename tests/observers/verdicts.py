"""Lists of loops with a bug and of healthy ones, and what must be said of each."""

import pytest

from tests.observers.loops import watch


class Bugs:
    """A decorator that collects the cases for `assert_found`."""

    def __init__(self):
        self.cases = []

    def __call__(self, rule, by=20, names=""):
        """`by` is the step by which the live run must have warned; None if only its end can tell."""

        def register(loop):
            self.cases.append(pytest.param(loop, rule, by, names, id=loop.__name__))
            return loop

        return register


class LookAlikes:
    """A decorator that collects the cases for `assert_quiet`."""

    def __init__(self):
        self.cases = []

    def __call__(self, loop):
        self.cases.append(pytest.param(loop, id=loop.__name__))
        return loop


def assert_found(loop, rule, by, names):
    watched = watch(loop)
    symptoms = {each.rule for each in watched.report.diagnoses if each.explained_by == rule}
    assert watched.flagged - symptoms == {rule}
    assert set(watched.live) - symptoms <= {rule}
    if by is not None:
        assert watched.live[rule] <= by
    found = watched.diagnosis(rule)
    assert names in f"{found.problem} {found.explanation} {found.evidence}"
    assert any(".py:" in each.metric for each in found.evidence) or rule == "dead-units"
    assert found.suggestions


def assert_quiet(loop):
    watched = watch(loop)
    assert not watched.flagged, watched.report.diagnoses
    assert not watched.live
