"""NVIDIA GPUs through NVML. Consumer cards, MIG and containers refuse many queries, and that means unknown."""

from __future__ import annotations

import os
import time
from functools import cache
from types import ModuleType
from typing import TYPE_CHECKING, Any, Literal

from mlflow_doctor.collect.machine.processes import owner_of
from mlflow_doctor.core.evidence.machine import Gpu, GpuProcess, Nvidia

if TYPE_CHECKING:
    from pynvml import NVMLError

_HARMLESS_CLOCK_EVENTS = 0x1 | 0x2 | 0x4
"""The bits for idling, application clocks and a software power cap."""
_CLOCK_READINGS = 3
"""A slowdown bit also flickers while the clocks change, so it counts only if it is set in each reading."""
_SECONDS_BETWEEN_READINGS = 0.05
_DEAD_GPU_ERRORS = ("GPU_IS_LOST", "UNKNOWN", "RESET_REQUIRED", "IRQ_ISSUE", "INSUFFICIENT_POWER")
"""The answers of a GPU that cannot work, as opposed to one that may not be asked."""


@cache
def _start(nvml: ModuleType) -> NVMLError | None:
    """Start NVML, and return the error if that fails.

    It stays open for the process, because starting can take seconds.
    """
    try:
        nvml.nvmlInit()
    except nvml.NVMLError as error:
        return error.with_traceback(None)
    return None


def _ask(nvml: ModuleType, query: str, *arguments: object) -> Any:
    """Return the answer of one of NVML's functions, or None if it gives none."""
    try:
        answer = getattr(nvml, query)(*arguments)
        if isinstance(answer, bytes):
            return answer.decode()
    # Older bindings lack some functions, and some drivers under WSL give a name that is not UTF-8.
    except (nvml.NVMLError, AttributeError, UnicodeDecodeError):
        return None
    return answer


class _Device:
    """One GPU, to put queries to. One that has no handle answers None to each."""

    def __init__(self, nvml: ModuleType, index: int) -> None:
        self._nvml = nvml
        self._handle: object = None
        self.is_lost = False
        try:
            self._handle = nvml.nvmlDeviceGetHandleByIndex(index)
            nvml.nvmlDeviceGetMemoryInfo(self._handle)
        except nvml.NVMLError as error:
            self.is_lost = any(error.value == getattr(nvml, f"NVML_ERROR_{name}") for name in _DEAD_GPU_ERRORS)

    def ask(self, query: str, *arguments: object) -> Any:
        if self._handle is None:
            return None
        return _ask(self._nvml, f"nvmlDeviceGet{query}", self._handle, *arguments)

    def uncorrected_errors(self) -> int | None:
        return self.ask("TotalEccErrors", self._nvml.NVML_MEMORY_ERROR_TYPE_UNCORRECTED, self._nvml.NVML_VOLATILE_ECC)

    def lasting_clock_events(self) -> int | None:
        events = self._clock_events()
        for _ in range(_CLOCK_READINGS - 1):
            if events and events & ~_HARMLESS_CLOCK_EVENTS:
                time.sleep(_SECONDS_BETWEEN_READINGS)
                events &= self._clock_events() or 0
        return events

    def _clock_events(self) -> int | None:
        events = self.ask("CurrentClocksEventReasons")
        if events is None:
            return self.ask("CurrentClocksThrottleReasons")
        return events

    def remapping(self) -> tuple[bool | None, bool | None]:
        """Return whether a remapping of rows is pending, and whether one has failed."""
        rows = self.ask("RemappedRows")
        if not rows:  # Before Ampere, pages were retired rather than rows remapped.
            return _flag(self.ask("RetiredPagesPendingStatus")), None
        _, _, pending, failed = rows
        return _flag(pending), _flag(failed)

    def processes(self) -> list[GpuProcess] | None:
        running = self.ask("ComputeRunningProcesses")
        if running is None:
            return None
        return [GpuProcess(pid=each.pid, memory=each.usedGpuMemory, owner=owner_of(each.pid)) for each in running]


def _flag(answer: int | None) -> bool | None:
    if answer is None:
        return None
    return bool(answer)


def read_nvidia() -> Nvidia:
    """Return the driver and its GPUs, or why NVML does not start."""
    import pynvml as nvml

    compatible = "/compat" in os.environ.get("LD_LIBRARY_PATH", "")
    found = Nvidia(state="ok", error=None, driver=None, cuda=None, forward_compatible=compatible, gpus=[])
    error = _start(nvml)
    if error is not None:
        found.state = _state_after(error, nvml)
        found.error = str(error)
        return found
    found.driver = _ask(nvml, "nvmlSystemGetDriverVersion")
    cuda = _ask(nvml, "nvmlSystemGetCudaDriverVersion")
    if cuda:
        major, rest = divmod(cuda, 1000)
        found.cuda = f"{major}.{rest // 10}"
    try:
        count = nvml.nvmlDeviceGetCount()
    except nvml.NVMLError as failure:
        found.state = "broken"
        found.error = str(failure)
        return found
    found.gpus = [_read_gpu(nvml, index) for index in range(count)]
    return found


def _state_after(error: NVMLError, nvml: ModuleType) -> Literal["absent", "mismatch", "broken"]:
    if error.value in (nvml.NVML_ERROR_LIBRARY_NOT_FOUND, nvml.NVML_ERROR_DRIVER_NOT_LOADED):
        return "absent"
    if error.value == nvml.NVML_ERROR_LIB_RM_VERSION_MISMATCH:
        return "mismatch"
    return "broken"


def _read_gpu(nvml: ModuleType, index: int) -> Gpu:
    device = _Device(nvml, index)
    clock_events = device.lasting_clock_events()
    memory = device.ask("MemoryInfo")
    capability = device.ask("CudaComputeCapability")
    processes = device.processes()
    remap_pending, remap_failed = device.remapping()
    return Gpu(
        index=index,
        name=device.ask("Name"),
        uuid=device.ask("UUID"),
        capability=list(capability) if capability else None,
        memory_total=memory.total if memory else None,
        memory_used=memory.used if memory else None,
        lost=device.is_lost,
        uncorrected_errors=device.uncorrected_errors(),
        remap_pending=remap_pending,
        remap_failed=remap_failed,
        clock_events=clock_events,
        temperature=device.ask("Temperature", nvml.NVML_TEMPERATURE_GPU),
        processes=processes,
    )


def gpu_readings() -> dict[str, float]:
    """Return how busy, how full and how sound each GPU is now."""
    import pynvml as nvml

    if _start(nvml) is not None:
        return {}
    readings: dict[str, float] = {}
    for index in range(_ask(nvml, "nvmlDeviceGetCount") or 0):
        device = _Device(nvml, index)
        if device.is_lost:
            readings[f"gpu_lost:{index}"] = 1
        errors = device.uncorrected_errors()
        if errors:
            readings[f"gpu_errors:{index}"] = errors
        rates = device.ask("UtilizationRates")
        if rates:
            readings[f"gpu_percent:{index}"] = rates.gpu
        memory = device.ask("MemoryInfo")
        if memory:
            readings[f"gpu_used:{index}"] = memory.used
            readings[f"gpu_left:{index}"] = memory.free
    return readings
