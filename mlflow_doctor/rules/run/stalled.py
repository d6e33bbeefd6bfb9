from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np

from mlflow_doctor.core.detector import Detector
from mlflow_doctor.core.diagnosis import Diagnosis, Evidence, Severity
from mlflow_doctor.core.errors import Inconclusive, NotChecked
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
_OVERDUE_RATIO = 3.0
"""A run is overdue after this many times its usual pause."""
_OVERDUE_SECONDS = 120.0
"""And never sooner than this, which allows for loggers that send in batches, and for clocks that differ."""
_LONE_PAUSE_SECONDS = 900.0
"""A pause that came only once may have been the wait before a resume, so it excuses no more silence than this."""


@dataclass
class Stalled(Detector):
    """The run says RUNNING, but has been silent far longer than its own rhythm.

    A job that is killed, pre-empted or deadlocked stays RUNNING for ever, and a deadlocked one still pays for
    its GPUs. The silence is compared with the longest pause that the run has made before, so slow evaluations and
    checkpoints do not count. A run that logged almost nothing gets a day. `scan` and `watch` apply this rule,
    and never change a run's status.

    Long before that, nobody can tell a dead job from a busy one. So a run that has been silent for 2 minutes, and for
    3 times its usual pause, is `unknown` and no longer healthy, unless its system metrics still arrive.
    That is no warning.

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
        since_heartbeat = run.observed_at - (activity.last_system_metric_at or 0)
        if silence < max(self.min_seconds, allowed):
            if run.has_training and min(silence, since_heartbeat) > _overdue_after(run, times):
                raise Inconclusive(
                    f"the run has logged nothing for {duration(silence)}, and may be busy or dead; {rhythm}"
                )
            return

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


def _overdue_after(run: Run, times: Floats) -> float:
    """Return the seconds of silence after which a run can no longer be taken to be alive."""
    pauses = np.sort(np.diff(times))
    longest = _OVERDUE_RATIO * float(pauses.max(initial=0))
    points = max((len(series) for series in run.curves if series.role and series.name in run.metrics), default=0)
    if min(points, len(times)) < _FEWEST_POINTS:
        return max(_LONE_PAUSE_SECONDS, longest)
    return max(_OVERDUE_SECONDS, _OVERDUE_RATIO * float(pauses[-2]), min(longest, _LONE_PAUSE_SECONDS))


def _logging_times(run: Run) -> Floats:
    """Return each moment at which the run logged a metric that has a role, in order."""
    times = []
    for series in run.curves:
        if series.times is not None and series.name in run.metrics and series.role:
            times.append(series.times)
    if not times:
        return np.empty(0)
    return np.unique(np.concatenate(times))
