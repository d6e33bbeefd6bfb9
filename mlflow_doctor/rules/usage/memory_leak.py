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
    Trend,
    logged,
    logged_bytes,
    sampled,
    steady_growth,
    system_metrics,
    urgency,
)
from mlflow_doctor.rules.machine import job

_SYSTEM = "system_memory_usage"
_GPU = "gpu_*_memory_usage"
_ALL = 100
"""Percent."""


@dataclass(frozen=True)
class _Memory:
    """Main memory or that of one GPU: how much was used over time, and how much is left."""

    name: str
    used: Gauge
    left: float
    in_percent: bool = False

    def amount(self, value: float) -> str:
        if self.in_percent:
            return f"{value:.0f}%"
        return size(value)


@dataclass
class MemoryLeak(Detector):
    """Memory use grows steadily, and will run out.

    The usual cause is a tensor that is kept with its graph, as in `total += loss`. The job dies hours later,
    and in main memory with no traceback.

    It fires when the floor of main or GPU memory has risen in every part of the run after start-up, and has
    not levelled off as a cache would. It is a warning only if memory runs out before the run is likely to
    end, and it gives the time left.

    Keep `loss.item()` or `x.detach()` rather than the tensor, and validate under `torch.no_grad()`.

    Without `max_steps`, a run is expected to last three times its age, but from 2 to 24 hours. Under 15 minutes left is
    critical.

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
        candidates = [
            *self._memories(run, label="Memory", our_kind="memory", mlflow_metric=_SYSTEM),
            *self._memories(run, label="GPU {} memory", our_kind="gpu", mlflow_metric=_GPU),
        ]
        memories = [memory for memory in candidates if memory.used.covers(self.min_minutes)]
        if not memories:
            raise NotChecked(f"memory use was not sampled for {self.min_minutes:g} minutes")
        for memory in memories:
            trend = steady_growth(memory.used)
            capacity = memory.used.values[-1] + memory.left
            if trend is None or trend.growth < self.min_share * capacity:
                continue
            yield self._finding(run, memory, trend)

    def _finding(self, run: Run, memory: _Memory, trend: Trend) -> Diagnosis:
        seconds_left = memory.left / trend.rate
        severity = urgency(run, seconds_left, elapsed=memory.used.minutes * MINUTE)
        has_replay_buffer = run.number("buffer_size", "replay_buffer_size", "replay_size")
        if has_replay_buffer and severity is Severity.WARNING:
            severity = Severity.INFO  # A replay buffer grows until it is full.
        suggestions = [
            "Keep loss.item() or tensor.detach() in running totals and lists, never the tensor itself.",
            "Run validation under torch.no_grad(), and reset metric objects after each epoch.",
        ]
        if run.finished:
            will_run = "would have run"
        else:
            will_run = "will run"
            suggestions.append(f"Save a checkpoint within {duration(seconds_left / 2)}.")
        hourly = memory.amount(trend.rate * HOUR)
        seen = f"its floor rose by {memory.amount(trend.growth)} in {duration(trend.seconds)}"
        seen += f"; {memory.amount(memory.left)} left"
        return self.diagnose(
            severity,
            f"{memory.name} grows by {hourly} an hour, and {will_run} out in about {duration(seconds_left)}",
            explanation="Something keeps hold of memory on each step, and the job dies when none is left.",
            confidence=0.75,
            evidence=[Evidence(memory.name, seen)],
            suggestions=suggestions,
            subject=memory.name,
        )

    def _memories(self, run: Run, label: str, our_kind: str, mlflow_metric: str) -> list[_Memory]:
        """Return the memories of one kind that the job may use. `label` has a place for a GPU's index.

        They come from our own samples, which are of this job alone, or else from MLflow's, which are of the machine.
        """
        found: dict[Device, _Memory] = {}
        left = sampled(run, f"{our_kind}_left")
        for device, used in sampled(run, f"{our_kind}_used").items():
            if device in left and used.covers(self.min_minutes):
                found[device] = _Memory(label.format(device.name), used, left=float(left[device].values[-1]))

        in_bytes = logged_bytes(run, mlflow_metric)
        in_percent = logged(run, f"{mlflow_metric}_percentage")
        is_one_machine = len({device.node for device in in_percent}) == 1
        for device, percent in in_percent.items():
            if is_one_machine and Device(device.name) in found:
                continue
            name = label.format(device.name) + device.on_node
            found[device] = _from_system_metrics(name, percent, in_bytes.get(device))
        return [memory for device, memory in found.items() if not device.name or job.may_use_gpu(run, device.name)]


def _from_system_metrics(name: str, percent: Gauge, used_bytes: Gauge | None) -> _Memory:
    """Return a memory in bytes if its size follows from the two metrics, and otherwise in percent."""
    share = float(percent.values[-1]) / _ALL
    if used_bytes is not None and share > 0:
        return _Memory(name, used_bytes, left=max(0.0, used_bytes.values[-1] * (1 / share - 1)))
    return _Memory(name, percent, left=max(0.0, _ALL * (1 - share)), in_percent=True)
