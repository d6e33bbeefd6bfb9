"""The rule recompiling."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass

from mlflow_doctor.core.diagnosis import Diagnosis, Evidence, Severity
from mlflow_doctor.core.evidence.time import Recompilations
from mlflow_doctor.core.run import Run
from mlflow_doctor.rules.time.budget import TimeRule, any_budget, part_of


@dataclass
class Recompiling(TimeRule):
    """`torch.compile` compiles the same function again and again.

    Compiled code is tied to the shapes and Python values that it saw, and each new one costs a compilation. At its
    limit, 8 by default, torch gives up and runs the function uncompiled. The first compilation does not count, nor do
    the few that evaluation and a short last batch cause.

    Bad:

        model = torch.compile(model, dynamic=False)  # and each batch has a length of its own

    Mended:

        model = torch.compile(model, dynamic=True)
    """

    rule = "recompiling"
    explains = ("gpu-idle",)

    times: int = 5
    """How often one function must have been recompiled."""

    def detect(self, run: Run) -> Iterator[Diagnosis]:
        budget = any_budget(run)
        repeated = [each for each in run.evidence.all(Recompilations) if each.count >= self.times]
        lost = sum(each.seconds for each in repeated)
        total = max(lost, budget.whole.total)
        if not self.matters(lost, total):
            return
        worst = max(repeated, key=lambda each: each.seconds)
        if "size mismatch" in worst.reason or "stride mismatch" in worst.reason:
            cure = "Pad batches to a few fixed shapes, or compile with dynamic=True."
        else:
            cure = "Pass the value that changes as a tensor, or keep it out of the compiled function."
        yield self.diagnose(
            Severity.WARNING,
            f"torch.compile has recompiled {worst.function} {worst.count:,} times",
            explanation=f"Compiling once would save {part_of(lost, total)}.",
            confidence=0.9,
            evidence=[Evidence(worst.location, f"torch's latest reason: {worst.reason}")],
            suggestions=[cure, "Run with TORCH_LOGS=recompiles to see every reason."],
            lost_seconds=lost,
            location=worst.location,
        )
