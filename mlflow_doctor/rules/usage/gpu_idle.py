from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np

from mlflow_doctor.analysis.curves.setup import setup
from mlflow_doctor.core.detector import Detector
from mlflow_doctor.core.diagnosis import Diagnosis, Evidence, Severity
from mlflow_doctor.core.errors import NotChecked
from mlflow_doctor.core.evidence.machine import GIB
from mlflow_doctor.core.run import Run
from mlflow_doctor.core.text import duration
from mlflow_doctor.rules.gauges import MINUTE, Device, Gauge, logged, logged_bytes, sampled, system_metrics
from mlflow_doctor.rules.machine import job
from mlflow_doctor.rules.phases import largest_phase, phase_that_grew

_PERCENT = "gpu_*_utilization_percentage"
_MEMORY = "gpu_*_memory_usage"
_UNUSED_BELOW = 0.75 * GIB
"""The driver reserves some memory on a GPU that no job uses."""
_PARTS = 4
"""The present pace is that of the last of this many parts of the time."""
_RECOVERED_FACTOR = 2
"""A job has found its pace if that is this many times the utilisation of an idle GPU."""
_LEAST_WORKERS = 4
"""This many loader workers keep most GPUs supplied."""


@dataclass
class GpuIdle(Detector):
    """The GPU is mostly waiting while the job trains.

    The time goes to loading data, or to many small operations, so a cheaper machine would be as fast.

    It fires when even the busiest of the job's GPUs averaged under 15% from the first logged loss to the last,
    over at least ten minutes. Start-up, pauses for evaluation, and GPUs that hold no model do not count. With
    no training loss to show that the job was training, it is only info. So it is in reinforcement learning, where
    a small policy waits for its environment by design.

    Load data in more workers, use larger batches, and avoid `.item()` and `.cpu()` on every step.

    Bad:

        loader = DataLoader(images, batch_size=64)

    Mended:

        loader = DataLoader(images, batch_size=64, num_workers=8, pin_memory=True)
    """

    rule = "gpu-idle"
    uses = ("usage", "machine", "loss", *system_metrics(_PERCENT, f"{_MEMORY}_*bytes"))

    min_percent: float = 15.0
    """The mean utilisation below which a GPU counts as idle."""
    min_minutes: float = 10.0
    """How long training must have been watched."""

    def detect(self, run: Run) -> Iterator[Diagnosis]:
        gpus = self._watched(run, sampled(run, "gpu_percent"), sampled(run, "gpu_used"))
        if not gpus:
            gpus = self._watched(run, logged(run, _PERCENT), logged_bytes(run, _MEMORY))
        if not gpus:
            raise NotChecked(f"no GPU of this job was sampled over {self.min_minutes:g} minutes of training")
        gpu, busiest = max(gpus.items(), key=lambda each: each[1].values.mean())
        index = gpu.name + gpu.on_node
        mean = float(busiest.values.mean())
        present = float(np.array_split(busiest.values, _PARTS)[-1].mean())
        # A job that has found its pace since is no longer worth an interruption.
        has_recovered = present >= _RECOVERED_FACTOR * self.min_percent
        if mean >= self.min_percent or has_recovered:
            return
        severity = Severity.INFO
        if len(run.series("loss")) > 1 and not run.derive(setup).is_policy:
            severity = Severity.WARNING
        problem = f"GPU {index} was busy only {mean:.0f}% of the time"
        if len(gpus) > 1:
            problem += ", and the others less"
        workers = max(_LEAST_WORKERS, 2 * (job.loader_workers(run) or 0))
        yield self.diagnose(
            severity,
            problem,
            explanation="The GPU waits for the rest of the job, most often for its data.",
            evidence=[
                Evidence(f"GPU {index}", f"mean utilisation {mean:.1f}% over {duration(busiest.minutes * MINUTE)}"),
                *(phase_that_grew(run) or largest_phase(run)),
            ],
            suggestions=[
                f"Load data in parallel: DataLoader(num_workers={workers}, pin_memory=True).",
                "Use larger batches, and keep .item() and .cpu() out of the inner loop.",
            ],
        )

    def _watched(self, run: Run, percents: dict[Device, Gauge], memories: dict[Device, Gauge]) -> dict[Device, Gauge]:
        """Return the utilisation, while the job trained, of the GPUs that it may be using."""
        times = run.series("loss").times
        watched = {}
        for gpu, percent in percents.items():
            holds_model = gpu not in memories or np.median(memories[gpu].values) >= _UNUSED_BELOW
            if times is not None and len(times) > 1:
                percent = percent.between(times.min(), times.max())
            if holds_model and percent.covers(self.min_minutes) and job.may_use_gpu(run, gpu.name):
                watched[gpu] = percent
        return watched
