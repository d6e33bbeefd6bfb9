"""Lists of loops with a bug and of healthy ones, and what must be said of each."""

import linecache
import re
from pathlib import Path

import pytest

from tests.observers.loops import watch

ROOT = Path(__file__).parents[2]
STEP, BACKWARD = r"(optimizer|other|scaler)\.step\(", r"\.backward\(\)"
OPTIMIZER, LOADER = r"torch\.optim\.\w+\(", r"DataLoader\("
MODEL, LOSS = r"self\.model[.(]|\bmodel\.", r"F\.\w+(_loss|_div|entropy|_logits)\(|self\.model\(.*\.loss"
LINES = {
    "missing-zero-grad": STEP,
    "missing-optimizer-step": BACKWARD,
    "parameters-not-updated": STEP,
    "parameters-not-in-optimizer": OPTIMIZER,
    "training-in-eval-mode": r"\.eval\(\)",
    "evaluating-in-train-mode": r"no_grad|inference_mode|in (self\.)?held_out",
    "double-softmax": LOSS,
    "loss-shape-mismatch": LOSS,
    "labels-all-ignored": LOSS,
    "repeated-batch": r"next\(|in self\.batches\(\)",
    "scheduler-not-stepped": STEP,
    "unnormalized-inputs": MODEL,
    "dead-units": OPTIMIZER,
    "labels-misaligned": LOSS,
    "padding-in-loss": LOSS,
    "end-token-not-learned": LOSS,
    "labels-mostly-ignored": LOSS,
    "missing-attention-mask": MODEL,
    "data-not-shuffled": LOADER,
    "preprocessing-mismatch": r"self\.model\(",
    "training-on-validation": STEP,
    "non-finite-input": LOADER,
    "weights-not-loaded": r"load_state_dict\(",
    "softmax-wrong-dimension": LOSS,
    "clipping-misplaced": r"clip_grad_norm_\(",
    "precision-overflow": MODEL,
    "graph-retained": BACKWARD,
}
"""What the line that each rule points at must hold. A loop's own `line` takes its place."""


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
    assert re.search(getattr(loop, "line", LINES[rule]), source_at(found)), source_at(found)
    assert_short(found)


def source_at(found):
    path, line = re.fullmatch(r"(.+\.py):(\d+)", found.location).groups()
    return linecache.getline(str(ROOT / path), int(line))


def assert_short(found):
    assert ".py:" not in f"{found.problem} {found.explanation} {found.evidence}"
    assert len(found.problem) <= 100
    assert len(found.explanation) <= 140 and found.explanation.count(". ") <= 1
    assert found.suggestions


def assert_quiet(loop):
    watched = watch(loop)
    assert not watched.flagged, watched.report.diagnoses
    assert not watched.live
    return watched


def assert_only_info(loop, rule):
    """The loop may be healthy, so the rule notes it and never warns."""
    found = assert_quiet(loop).diagnosis(rule)
    assert found.severity == "info" and source_at(found)
    assert_short(found)
