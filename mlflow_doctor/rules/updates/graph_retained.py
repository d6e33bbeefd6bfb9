"""The rule graph-retained."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass

from mlflow_doctor.core.detector import Detector
from mlflow_doctor.core.diagnosis import Diagnosis, Evidence, Severity
from mlflow_doctor.core.errors import NotChecked
from mlflow_doctor.core.evidence.loop import LoopCounts
from mlflow_doctor.core.evidence.state import RetainedGraphs
from mlflow_doctor.core.run import Run
from mlflow_doctor.core.text import size
from mlflow_doctor.rules.loop import reading

_FEWEST_GRAPHS = 5
"""A loop may keep its first or its best loss for good."""
_BYTES_AN_OPERATION = 750
"""Backward frees the activations. What stays measured 650 to 1,000 bytes for each operation of the graph."""
_COSTLY = 256 << 20
"""This many bytes are worth a warning, whatever holds them."""


@dataclass
class GraphRetained(Detector):
    """Every step's autograd graph is kept alive.

    A sum or a list of losses or outputs holds each graph, so memory grows until the epoch ends or the process dies.

    Fires when the graphs of several sampled steps in a row are all still alive many steps later. Truncated
    backpropagation, meta-learning and a short window of losses are quiet. Backward has freed the activations, so a
    graph is small. A longer window, or a list that is emptied after each epoch, is therefore only info until its graphs
    take an estimated 256 MiB. A sum is a warning once it has lasted to the end of its epoch or of the run, and a list
    if the run ends and it has never been emptied.

    Bad:

        total += loss

    Mended:

        total += loss.detach()
    """

    rule = "graph-retained"
    needs = ("loop",)
    explains = ("memory-leak",)

    steps: int = 36
    """For how many steps a graph must live."""

    def detect(self, run: Run) -> Iterator[Diagnosis]:
        kept = run.evidence.get(RetainedGraphs)
        if kept is None:
            reading.skip(run, "no optimizer step was observed", RetainedGraphs.kind)
        if run.evidence[LoopCounts].steps < self.steps:
            raise NotChecked(f"it takes {self.steps} steps to tell")
        if kept.graphs < _FEWEST_GRAPHS or kept.age < self.steps:
            return
        cost = kept.age * kept.operations * _BYTES_AN_OPERATION
        if cost >= _COSTLY:
            severity = Severity.WARNING
            problem = f"The autograd graphs of {kept.age:,} or more steps are kept alive"
            explanation = f"Something holds on to each loss or output, which takes an estimated {size(cost)} or more."
        elif _may_be_bounded(run, kept):
            severity = Severity.INFO
            problem = f"The autograd graphs of {kept.age:,} or more steps are kept alive"
            explanation = "Something holds on to the latest losses or outputs, which costs memory."
        else:
            severity = Severity.WARNING
            problem = "The autograd graph of every step is kept alive"
            explanation = "Something holds on to each loss or output, so memory grows with every step."
        seen = f"those of {kept.graphs} sampled steps were all alive, the oldest after {kept.age:,} steps"
        yield self.diagnose(
            severity,
            problem,
            explanation=explanation,
            confidence=0.9,
            step=kept.step,
            location=kept.location,
            evidence=[Evidence("graphs", seen)],
            suggestions=["Call .detach() or .item() on a loss or an output before adding it to a total or a list."],
        )


def _may_be_bounded(run: Run, kept: RetainedGraphs) -> bool:
    """Return whether the graphs are those of a window or of a list that gets emptied, or may yet turn out to be."""
    if kept.is_listed and (kept.release or kept.is_in_its_epoch):
        return True
    if kept.release == "epoch":
        return False
    return kept.release == "window" or kept.age <= kept.window or not run.finished
