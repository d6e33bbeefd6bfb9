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
from mlflow_doctor.rules.loop import reading

_FEWEST_GRAPHS = 5
"""A loop may keep its first or its best loss for good."""
_LONGEST_WINDOW = 1000
"""No window for a running mean holds more steps than this."""


@dataclass
class GraphRetained(Detector):
    """Every step's autograd graph is kept alive.

    A sum or a list of losses or outputs holds each graph, so memory grows until the epoch ends or the process dies.

    Fires when the graphs of several sampled steps in a row are all still alive many steps later. Truncated
    backpropagation, meta-learning and a short window of losses are quiet. A longer window is bounded too, so it is
    only info until the graphs have lasted to the end of their epoch or of the run, or for 1,000 steps. It stays info
    while a `deque` that holds them has not yet reached its `maxlen`.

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
        if _may_be_bounded(run, kept):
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
    """Return whether the graphs are those of a window of steps, or may yet turn out to be."""
    if kept.age > _LONGEST_WINDOW or kept.release == "epoch":
        return False
    return kept.release == "window" or kept.age <= kept.window or not run.finished
