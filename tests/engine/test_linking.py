"""Which findings are folded under which."""

from mlflow_doctor import Diagnosis
from mlflow_doctor.analysis.invariants.kinds import KINDS
from mlflow_doctor.core.config import Config
from mlflow_doctor.engine.judge import link
from mlflow_doctor.engine.ruleset import RuleSet
from mlflow_doctor.rules.reference.invariant_violated import _BROKEN_BY

DETECTORS = RuleSet(Config()).detectors


def test_each_broken_invariant_is_folded_only_under_a_fault_that_can_break_it():
    found = [Diagnosis(rule, "critical", "") for rule in ("missing-zero-grad", "training-in-eval-mode")]
    found += [Diagnosis("invariant-violated", "warning", "", subject=each) for each in ("precision", "mode", "zeroing")]
    causes = {each.subject: each.explained_by for each in link(found, DETECTORS) if each.subject}
    assert causes == {"precision": None, "mode": "training-in-eval-mode", "zeroing": "missing-zero-grad"}


def test_every_rule_that_explains_invariants_says_which():
    assert {each.rule for each in DETECTORS if "invariant-violated" in each.explains} <= set(_BROKEN_BY)
    assert set().union(*_BROKEN_BY.values()) <= {kind.cause for kind in KINDS.values()}


def test_a_memory_leak_is_folded_under_the_retained_graphs_that_cause_it():
    found = [Diagnosis("memory-leak", "warning", ""), Diagnosis("graph-retained", "warning", "", step=50)]
    causes = {each.rule: each.explained_by for each in link(found, DETECTORS)}
    assert causes == {"memory-leak": "graph-retained", "graph-retained": None}


def test_an_info_keeps_only_what_it_saw_beside_a_fault_that_can_cause_it():
    plateau = Diagnosis("plateau", "info", "Flat", "This looks like convergence.", step=60, suggestions=["Stop."])

    def beside(rule, severity, step):
        linked = link([plateau, Diagnosis(rule, severity, "", step=step)], DETECTORS)
        (found,) = [each for each in linked if each.rule == "plateau"]
        return found.problem, found.explanation, found.suggestions

    assert beside("missing-zero-grad", "critical", 1) == beside("non-finite", "critical", 900) == ("Flat", "", ())
    whole = ("Flat", "This looks like convergence.", ("Stop.",))
    assert beside("low-disk", "critical", None) == beside("non-finite", "info", 1) == whole
