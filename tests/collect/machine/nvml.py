"""A stand-in for the NVIDIA driver. Its constants, errors and structures are those of the real bindings."""

import inspect
import types

import pynvml

GIB = 1 << 30


def device(**changes):
    """The answers of one GPU, by query. A query that is not here is not supported, and an exception is raised."""
    return {
        "Name": "NVIDIA A100",
        "UUID": "GPU-0a",
        "CudaComputeCapability": (8, 0),
        "MemoryInfo": pynvml.c_nvmlMemory_t(total=80 * GIB, free=79 * GIB, used=GIB),
        "UtilizationRates": pynvml.c_nvmlUtilization_t(gpu=42, memory=7),
        "TotalEccErrors": 0,
        "RemappedRows": (3, 0, 0, 0),
        "CurrentClocksEventReasons": pynvml.nvmlClocksEventReasonGpuIdle,
        "Temperature": 41,
        "ComputeRunningProcesses": [],
    } | changes


def stand_in(*devices, init_error=None):
    answers = {
        "nvmlInit": init_error and pynvml.NVMLError(init_error),
        "nvmlSystemGetDriverVersion": "570.86.15",
        "nvmlSystemGetCudaDriverVersion": 12080,
        "nvmlDeviceGetCount": len(devices),
    }

    def attribute(name):
        real = getattr(pynvml, name)
        if not inspect.isfunction(real):
            return real

        def call(*arguments):
            inspect.signature(real).bind(*arguments)
            if name == "nvmlDeviceGetHandleByIndex":
                if isinstance(devices[arguments[0]], Exception):
                    raise devices[arguments[0]]
                return devices[arguments[0]]
            refusal = pynvml.NVMLError(pynvml.NVML_ERROR_NOT_SUPPORTED)
            answer = answers[name] if name in answers else arguments[0].get(name.removeprefix("nvmlDeviceGet"), refusal)
            answer = answer(*arguments[1:]) if callable(answer) else answer
            if isinstance(answer, Exception):
                raise answer
            return answer

        return call

    module = types.ModuleType("pynvml")
    module.__getattr__ = attribute
    return module
