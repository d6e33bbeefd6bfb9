"""NVIDIA GPUs through NVML. Consumer cards, MIG and containers refuse many queries, and that means unknown."""

import os
import time
from functools import cache
from types import ModuleType
from typing import Any

from mlflow_doctor.collect.machine.processes import owner_of
from mlflow_doctor.core.evidence.machine import Gpu, GpuProcess, Nvidia

_HARMLESS_CLOCK_EVENTS = 0x1 | 0x2 | 0x4  # idle, application clocks, software power cap
_CLOCK_READINGS, _SECONDS_BETWEEN_READINGS = 3, 0.05
"""A slowdown bit also flickers while the clocks change, so it counts only if it is set in each reading."""
_DEAD_GPU_ERRORS = ("GPU_IS_LOST", "UNKNOWN", "RESET_REQUIRED", "IRQ_ISSUE", "INSUFFICIENT_POWER")
"""The answers of a GPU that cannot work, as opposed to one that may not be asked."""


@cache
def _start(nvml: ModuleType) -> Any:
    """The error, if NVML does not start. It stays open for the process, because starting can take seconds."""
    try:
        nvml.nvmlInit()
    except nvml.NVMLError as error:
        return error.with_traceback(None)
    return None


def _ask(nvml: ModuleType, query: str, *arguments: Any) -> Any:
    try:
        answer = getattr(nvml, query)(*arguments)
        return answer.decode() if isinstance(answer, bytes) else answer
    # Older bindings lack some functions, and some drivers under WSL give a name that is not UTF-8.
    except (nvml.NVMLError, AttributeError, UnicodeDecodeError):
        return None


def _reach(nvml: ModuleType, index: int) -> tuple[Any, bool]:
    """The handle of a GPU, if it has one, and whether the GPU is lost."""
    handle = None
    try:
        handle = nvml.nvmlDeviceGetHandleByIndex(index)
        nvml.nvmlDeviceGetMemoryInfo(handle)
    except nvml.NVMLError as error:
        return handle, any(error.value == getattr(nvml, f"NVML_ERROR_{name}") for name in _DEAD_GPU_ERRORS)
    return handle, False


def _uncorrected_errors(nvml: ModuleType, handle: Any) -> int | None:
    kind = (nvml.NVML_MEMORY_ERROR_TYPE_UNCORRECTED, nvml.NVML_VOLATILE_ECC)
    return None if handle is None else _ask(nvml, "nvmlDeviceGetTotalEccErrors", handle, *kind)


def read_nvidia() -> Nvidia:
    import pynvml as nvml

    compatible = "/compat" in os.environ.get("LD_LIBRARY_PATH", "")
    found = Nvidia(state="ok", error=None, driver=None, cuda=None, forward_compatible=compatible, gpus=[])
    if (error := _start(nvml)) is not None:
        if error.value in (nvml.NVML_ERROR_LIBRARY_NOT_FOUND, nvml.NVML_ERROR_DRIVER_NOT_LOADED):
            found.state = "absent"
        else:
            found.state = "mismatch" if error.value == nvml.NVML_ERROR_LIB_RM_VERSION_MISMATCH else "broken"
        found.error = str(error)
        return found
    found.driver = _ask(nvml, "nvmlSystemGetDriverVersion")
    if cuda := _ask(nvml, "nvmlSystemGetCudaDriverVersion"):
        found.cuda = f"{cuda // 1000}.{cuda % 1000 // 10}"
    try:
        count = nvml.nvmlDeviceGetCount()
    except nvml.NVMLError as failure:
        found.state, found.error, count = "broken", str(failure), 0
    found.gpus = [_read_gpu(nvml, index) for index in range(count)]
    return found


def _read_gpu(nvml: ModuleType, index: int) -> Gpu:
    handle, lost = _reach(nvml, index)

    def ask(query: str, *arguments: Any) -> Any:
        return None if handle is None else _ask(nvml, f"nvmlDeviceGet{query}", handle, *arguments)

    def clock_events() -> int | None:
        events = ask("CurrentClocksEventReasons")
        return ask("CurrentClocksThrottleReasons") if events is None else events

    events = clock_events()
    for _ in range(_CLOCK_READINGS - 1):
        if events and events & ~_HARMLESS_CLOCK_EVENTS:
            time.sleep(_SECONDS_BETWEEN_READINGS)
            events &= clock_events() or 0
    memory, capability, processes = ask("MemoryInfo"), ask("CudaComputeCapability"), ask("ComputeRunningProcesses")
    # Before Ampere, pages were retired rather than rows remapped.
    _, _, pending, failed = ask("RemappedRows") or (None, None, ask("RetiredPagesPendingStatus"), None)
    return Gpu(
        index=index,
        name=ask("Name"),
        uuid=ask("UUID"),
        capability=list(capability) if capability else None,
        memory_total=memory.total if memory else None,
        memory_used=memory.used if memory else None,
        lost=lost,
        uncorrected_errors=_uncorrected_errors(nvml, handle),
        remap_pending=None if pending is None else bool(pending),
        remap_failed=None if failed is None else bool(failed),
        clock_events=events,
        temperature=ask("Temperature", nvml.NVML_TEMPERATURE_GPU),
        processes=None if processes is None else [_process(each) for each in processes],
    )


def _process(process: Any) -> GpuProcess:
    return GpuProcess(pid=process.pid, memory=process.usedGpuMemory, owner=owner_of(process.pid))


def gpu_readings() -> dict[str, float]:
    """How busy, how full and how sound each GPU is now."""
    import pynvml as nvml

    readings: dict[str, float] = {}
    for index in range(0 if _start(nvml) is not None else _ask(nvml, "nvmlDeviceGetCount") or 0):
        handle, lost = _reach(nvml, index)
        if lost:
            readings[f"gpu_lost:{index}"] = 1
        if handle is None:
            continue
        if errors := _uncorrected_errors(nvml, handle):
            readings[f"gpu_errors:{index}"] = errors
        if rates := _ask(nvml, "nvmlDeviceGetUtilizationRates", handle):
            readings[f"gpu_percent:{index}"] = rates.gpu
        if memory := _ask(nvml, "nvmlDeviceGetMemoryInfo", handle):
            readings[f"gpu_used:{index}"], readings[f"gpu_left:{index}"] = memory.used, memory.free
    return readings
