import shlex
from collections.abc import Iterator
from dataclasses import dataclass

from mlflow_doctor.core.detector import Detector
from mlflow_doctor.core.diagnosis import Diagnosis, Evidence, Severity
from mlflow_doctor.core.errors import NotChecked
from mlflow_doctor.core.run import Run
from mlflow_doctor.core.text import duration, size
from mlflow_doctor.rules.gauges import (
    HOUR,
    MINUTE,
    Device,
    Gauge,
    logged_bytes,
    sampled,
    steady_growth,
    system_metrics,
    urgency,
)

_LEAST_SHARE = 1 / 50
"""Logs alone take less than this share of the free space, and are not worth a remark."""


@dataclass
class DiskFilling(Detector):
    """A disk is filling up, and will be full before the run ends.

    Checkpoints that are never deleted are the usual cause. The write that fails ends the run, and may leave
    the newest checkpoint broken.

    It fires when free space has fallen in every part of the run after start-up, and gives the time left. A
    download at the start and checkpoints that are rotated do not count. Before training has begun, it is only
    info unless the disk is minutes from full.

    Keep fewer checkpoints (`save_total_limit`, `save_top_k`), or write to a larger disk.

    Bad:

        TrainingArguments(save_steps=100)

    Mended:

        TrainingArguments(save_steps=100, save_total_limit=2)
    """

    rule = "disk-filling"
    uses = ("usage", "loss", *system_metrics("disk_available_megabytes"))
    explains = ("crashed",)

    min_minutes: float = 10.0
    """How long the disk must have been watched."""

    def detect(self, run: Run) -> Iterator[Diagnosis]:
        disks = self._watched(run)
        if not disks:
            raise NotChecked(f"free disk space was not sampled for {self.min_minutes:g} minutes")
        for disk, free in disks.items():
            mount = disk.name + disk.on_node
            left = max(0.0, float(free.values[-1]))
            trend = steady_growth(Gauge(free.times, -free.values))
            if trend is None or trend.growth < left * _LEAST_SHARE:
                continue
            seconds_left = left / trend.rate
            severity = urgency(run, seconds_left, elapsed=free.minutes * MINUTE)
            if severity is Severity.WARNING and not run.has_training:  # It may still be fetching its data.
                severity = Severity.INFO
            will_be = "would have been" if run.finished else "will be"
            yield self.diagnose(
                severity,
                f"The disk at {mount} {will_be} full in about {duration(seconds_left)}",
                explanation="The write that finds it full ends the run, and may leave the newest checkpoint broken.",
                evidence=[Evidence(mount, f"{size(left)} left, on a trend of {size(trend.rate * HOUR)} an hour")],
                suggestions=[
                    "Keep fewer checkpoints: save_total_limit=2 for the Trainer, save_top_k=2 for Lightning.",
                    f"See what takes the space: du -xh -d 2 {shlex.quote(disk.name)} | sort -h | tail",
                ],
                subject=mount,
            )

    def _watched(self, run: Run) -> dict[Device, Gauge]:
        """Return the free space of each disk that was watched for long enough, by us or else by MLflow."""
        ours = {disk: free for disk, free in sampled(run, "disk_left").items() if free.covers(self.min_minutes)}
        if ours:
            return ours
        roots = logged_bytes(run, "disk_available")  # MLflow watches only the root filesystem.
        return {Device("/", disk.node): free for disk, free in roots.items() if free.covers(self.min_minutes)}
