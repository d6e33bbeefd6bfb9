"""How the rules about token ids read their evidence."""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterator
from dataclasses import replace
from typing import TypeVar

from mlflow_doctor.core.diagnosis import Diagnosis, worst
from mlflow_doctor.core.errors import NotChecked
from mlflow_doctor.core.evidence.batches import TokenBatches
from mlflow_doctor.core.run import Run
from mlflow_doctor.rules.loop import reading

Rule = TypeVar("Rule")
Detect = Callable[[Rule, Run], Iterator[Diagnosis]]

FEWEST_BATCHES = 3
"""One batch may be unusual."""
_FEWEST_ROWS = 8
"""With one row to a batch, the first sampled steps give about this many."""


def for_each_stage(detect: Detect[Rule]) -> Detect[Rule]:
    """Make a rule's `detect` judge each model and dataset by itself. The first of the worst findings is reported."""

    @functools.wraps(detect)
    def detect_in_each(rule: Rule, run: Run) -> Iterator[Diagnosis]:
        records = run.evidence.all(TokenBatches)
        if len(records) < 2:
            yield from detect(rule, run)
            return
        reasons = []
        found: list[Diagnosis] = []
        for record in reversed(records):
            evidence = run.evidence.copy()
            evidence.put("one stage", [record])  # The newest origin's records come first.
            try:
                found += detect(rule, replace(run, evidence=evidence))
            except NotChecked as reason:
                reasons.append(reason)
        if len(reasons) == len(records):
            raise reasons[0]
        yield from worst(found)

    return detect_in_each


def batches(run: Run) -> TokenBatches:
    """Return what was seen of the token ids, and skip the rule if that is too few batches."""
    found = run.evidence.get(TokenBatches)
    if found is None:
        reading.skip(run, "no token ids were seen to enter a model", TokenBatches.kind)
    if found.batches < FEWEST_BATCHES:
        raise NotChecked("too few batches of token ids were seen")
    return found


def rows(run: Run) -> TokenBatches:
    """Return what was seen of the token ids, and skip the rule if too few rows had their next tokens as labels."""
    found = batches(run)
    if found.rows < _FEWEST_ROWS:
        raise NotChecked("too few rows were seen whose labels are their next tokens")
    return found
