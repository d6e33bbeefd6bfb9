from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np

from mlflow_doctor.core.detector import Detector
from mlflow_doctor.core.diagnosis import Diagnosis, Evidence, Severity
from mlflow_doctor.core.errors import NotChecked
from mlflow_doctor.core.evidence.process import Activity
from mlflow_doctor.core.run import Run
from mlflow_doctor.core.series import Floats
from mlflow_doctor.core.text import duration

_FEWEST_POINTS = 4
"""Fewer points do not show how long the run's pauses usually are."""
_UNKNOWN_RHYTHM_SECONDS = 86400.0
"""Such a run may be in a long first epoch, so it gets a day."""
_ALIVE_SHARE = 1 / 10
"""The process is alive if system metrics arrived within this last share of the silence."""


@dataclass
class Stalled(Detector):
    """The run says RUNNING, but has been silent far longer than its own rhythm.

    A job that is killed, pre-empted or deadlocked stays RUNNING for ever, and a deadlocked one still pays for
    its GPUs. The silence is compared with the longest pause that the run has made before, so slow evaluations and
    checkpoints do not count. A run that logged almost nothing gets a day. `scan` and `watch` apply this rule,
    and never change a run's status.

    Bad:

        if rank == 0:  # the other ranks never join this call
            dist.all_reduce(total)

    Mended:

        dist.all_reduce(total)
    """

    rule = "stalled"
    needs = (Activity,)
    ratio: float = 10.0
    """The silence must be this many times the longest earlier pause."""
    min_seconds: float = 1800.0
    """And at least this long."""

    def detect(self, run: Run) -> Iterator[Diagnosis]:
        activity = run.evidence[Activity]
        if activity.status != "RUNNING":
            return
        if run.observed_at is None:
            raise NotChecked("the time of the observation is not known")
        times = _logging_times(run)
        silence = run.observed_at - max(activity.last_logged_at, times.max(initial=0))
        if len(times) >= _FEWEST_POINTS:
            pause = float(np.diff(times).max())
            allowed = self.ratio * pause
            rhythm = f"its longest pause before was {duration(pause)}"
            confidence = 0.9
        else:
            allowed = _UNKNOWN_RHYTHM_SECONDS
            rhythm = "it logged almost nothing before"
            confidence = 0.6
        if silence < max(self.min_seconds, allowed):
            return

        since_heartbeat = run.observed_at - (activity.last_system_metric_at or 0)
        if since_heartbeat < silence * _ALIVE_SHARE:
            explanation = "System metrics still arrive, so the process lives and training hangs."
        else:
            explanation = "The job was killed or pre-empted, hangs, or ended without closing its run."
        severity = Severity.WARNING
        if not run.has_training:  # With no curve this may be a sweep's parent or a forgotten notebook.
            severity = Severity.INFO
        loss = run.series("loss")
        yield self.diagnose(
            severity,
            f"The run says RUNNING but has logged nothing for {duration(silence)}",
            step=loss.steps[-1] if loss else None,
            confidence=confidence,
            explanation=explanation,
            evidence=[Evidence("timestamps", f"silent for {duration(silence)}; {rhythm}")],
            suggestions=[
                "Check that the job is alive. If it is, `py-spy dump --pid PID` shows where it hangs.",
                "If it is gone, resume from its last checkpoint, and mark this run KILLED.",
            ],
        )


def _logging_times(run: Run) -> Floats:
    """Return each moment at which the run logged a metric that has a role, in order."""
    times = []
    for series in run.curves:
        if series.times is not None and series.name in run.metrics and series.role:
            times.append(series.times)
    if not times:
        return np.empty(0)
    return np.unique(np.concatenate(times))
