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
    logged,
    logged_bytes,
    sampled,
    steady_growth,
    system_metrics,
    urgency,
)
from mlflow_doctor.rules.machine import job

_SYSTEM, _GPU = "system_memory_usage", "gpu_*_memory_usage"
_ALL = 100
"""Percent."""


@dataclass
class MemoryLeak(Detector):
    """Memory use grows steadily, and will run out.

    The usual cause is a tensor that is kept with its graph, as in `total += loss`. The job dies hours later,
    and in main memory with no traceback.

    It fires when the floor of main or GPU memory has risen in every part of the run after start-up, and has
    not levelled off as a cache would. It is a warning only if memory runs out before the run is likely to
    end, and it gives the time left.

    Keep `loss.item()` or `x.detach()` rather than the tensor, and validate under `torch.no_grad()`.

    Bad:

        total += loss

    Mended:

        total += loss.item()
    """

    rule = "memory-leak"
    uses = ("usage", "machine", "loss", *system_metrics(f"{_SYSTEM}_*", f"{_GPU}_*"))
    explains = ("crashed",)

    min_minutes: float = 10.0
    """How long memory must have been watched."""
    min_share: float = 0.02
    """The least growth that counts, as a share of the memory that there is."""

    def detect(self, run: Run) -> Iterator[Diagnosis]:
        memories = [each for each in self._memories(run) if each.used.covers(self.min_minutes)]
        if not memories:
            raise NotChecked(f"memory use was not sampled for {self.min_minutes:g} minutes")
        for memory in memories:
            trend = steady_growth(memory.used)
            if trend is None or trend.growth < self.min_share * (memory.used.values[-1] + memory.left):
                continue
            seconds_left = memory.left / trend.rate
            severity = urgency(run, seconds_left, memory.used.minutes * MINUTE)
            if run.number("buffer_size", "replay_buffer_size", "replay_size") and severity is Severity.WARNING:
                severity = Severity.INFO  # a replay buffer grows until it is full
            yield self.diagnose(
                severity,
                f"{memory.name} grows by {memory.amount(trend.rate * HOUR)} an hour, "
                f"and {'would have run' if run.finished else 'will run'} out in about {duration(seconds_left)}",
                explanation="Something keeps hold of memory on each step, and the job dies when none is left.",
                confidence=0.75,
                evidence=[
                    Evidence(
                        memory.name,
                        f"up {memory.amount(trend.growth)} in {duration(trend.seconds)}; "
                        f"{memory.amount(memory.left)} left",
                    )
                ],
                suggestions=[
                    "Keep loss.item() or tensor.detach() in running totals and lists, never the tensor itself.",
                    "Run validation under torch.no_grad(), and reset metric objects after each epoch.",
                    *([] if run.finished else [f"Save a checkpoint within {duration(seconds_left / 2)}."]),
                ],
                subject=memory.name,
            )

    def _memories(self, run: Run) -> Iterator["_Memory"]:
        """From our own samples, which are of this job alone, or else from MLflow's, which are of the machine."""
        for name, ours, theirs in (("Memory", "memory", _SYSTEM), ("GPU {} memory", "gpu", _GPU)):
            left = sampled(run, f"{ours}_left")
            found = {
                device: _Memory(name.format(device.name), used, float(left[device].values[-1]))
                for device, used in sampled(run, f"{ours}_used").items()
                if device in left and used.covers(self.min_minutes)
            }
            in_bytes, in_percent = logged_bytes(run, theirs), logged(run, f"{theirs}_percentage")
            is_one_machine = len({device.node for device in in_percent}) == 1
            for device, percent in in_percent.items():
                if is_one_machine and Device(device.name) in found:
                    continue
                label, share = name.format(device.name) + device.on_node, float(percent.values[-1]) / _ALL
                if device in in_bytes and share > 0:
                    used = in_bytes[device]
                    found[device] = _Memory(label, used, max(0.0, used.values[-1] * (1 / share - 1)))
                else:
                    found[device] = _Memory(label, percent, max(0.0, _ALL * (1 - share)), in_percent=True)
            yield from (each for device, each in found.items() if not device.name or job.may_use_gpu(run, device.name))


@dataclass(frozen=True)
class _Memory:
    name: str
    used: Gauge
    left: float
    in_percent: bool = False

    def amount(self, value: float) -> str:
        return f"{value:.0f}%" if self.in_percent else size(value)
