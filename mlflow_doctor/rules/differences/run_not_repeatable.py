"""The rule run-not-repeatable."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass

from mlflow_doctor.core.detector import Detector
from mlflow_doctor.core.diagnosis import Diagnosis, Severity
from mlflow_doctor.core.evidence.differences import RunComparison
from mlflow_doctor.core.run import Run
from mlflow_doctor.rules.differences import partings


@dataclass
class RunNotRepeatable(Detector):
    """Two runs of one command differ, although Python, NumPy and torch were seeded alike.

    `mlflow-doctor diff` can compare only the steps before that. A kernel that is merely not deterministic is quiet,
    since it differs no more than rounding does.

    Bad:

        torch.manual_seed(int(time.time()))

    Mended:

        torch.manual_seed(args.seed)
    """

    rule = "run-not-repeatable"
    needs = (RunComparison,)

    def detect(self, run: Run) -> Iterator[Diagnosis]:
        found = run.evidence[RunComparison]
        if found.from_itself is not None:
            yield self.diagnose(
                Severity.WARNING,
                f"The baseline does not repeat itself: two runs of it part {partings.where(found.from_itself)}",
                step=found.from_itself.step,
                location=partings.location(found.from_itself),
                explanation="No later step can be compared, and no result of this script can be made again.",
                confidence=0.95,
                evidence=partings.evidence(found.from_itself, "its second run", "its first run"),
                suggestions=["Look for a seed from the clock or the process id, and for data in the order of arrival."],
            )
