"""The machine as one plain value.

It holds the host's name, package versions, local paths, and the ids and memory of GPU processes. Of the environment it
holds only `STORED_VARIABLES`, and of a URI only a local path.
"""

import copy
import os
import platform
from collections import Counter
from pathlib import Path

import psutil

from mlflow_doctor.collect.machine import software
from mlflow_doctor.collect.machine.disks import Destinations, find_places, find_provider, mounts
from mlflow_doctor.collect.machine.limits import read_limits
from mlflow_doctor.collect.machine.nvml import read_nvidia
from mlflow_doctor.core.evidence.machine import Gpu, Limits, Machine, Torch
from mlflow_doctor.core.secrets import without_secrets
from mlflow_doctor.core.signals import ignoring
from mlflow_doctor.core.text import size

STORED_VARIABLES = (
    "ACCELERATE_MIXED_PRECISION",
    "ACCELERATE_USE_CPU",
    "CUDA_DEVICE_ORDER",
    "CUDA_VISIBLE_DEVICES",
    "HF_DATASETS_CACHE",
    "HF_HOME",
    "HF_HUB_CACHE",
    "LOCAL_WORLD_SIZE",
    "NVIDIA_VISIBLE_DEVICES",
    "OMP_NUM_THREADS",
    "RUNPOD_GPU_COUNT",
    "TORCHELASTIC_MAX_RESTARTS",
    "WORLD_SIZE",
)
"""No other environment variable is stored."""

_PLACES = {"output": "Output folder", "working": "Working folder", "store": "MLflow store", "cache": "Model cache"}


def take_snapshot(destinations: Destinations, asked: bool, accelerate_config: Path | None = None) -> Machine:
    """Return the machine as it is now. `asked` is true in a preflight by hand, and under `strict`."""
    mounted = mounts()
    machine = Machine(
        facts={},
        host=platform.node(),
        system=f"{platform.system()} {platform.machine()}",
        python=platform.python_version(),
        packages=software.packages(),
        environment={},
        by_hand=False,
        asked=asked,
        settled=False,
        imported=[],
        nvidia=read_nvidia(),
        torch=None,
        cuda_test=None,
        accelerate=software.read_accelerate(accelerate_config),
        provider=find_provider(mounted),
        places=find_places(destinations, mounted),
        limits=read_limits(),
        baseline=None,
        already_raised=[],
    )
    return with_job_now(machine)


def with_job_now(machine: Machine) -> Machine:
    """Return a copy with what a script may change after it opens its run: imports, variables and the process group.

    This is cheap, unlike a new snapshot.
    """
    now = copy.copy(machine)
    now.environment = _environment()
    now.set_by_script = _set_since_start(now.environment)
    now.imported = software.imported_frameworks()
    now.torch = software.read_torch()
    if now.torch and machine.torch:  # The group is often destroyed before the run ends.
        now.torch.backend = now.torch.backend or machine.torch.backend
    now.facts = _facts(now)
    return now


def _set_since_start(environment: dict[str, str]) -> list[str]:
    with ignoring(OSError, psutil.Error):
        at_start = psutil.Process().environ()
        return [name for name in environment if name not in at_start]
    return []


def _environment() -> dict[str, str]:
    environment = {}
    for name in STORED_VARIABLES:
        value = os.getenv(name)
        if value is not None:
            environment[name] = without_secrets(value)
    return environment


def _facts(machine: Machine) -> dict[str, str]:
    """Return the main points of a machine in words, by label."""
    nvidia = machine.nvidia
    limits = machine.limits
    facts = {"Host": _host(machine), "GPUs": _gpus(nvidia.gpus)}
    if nvidia.driver:
        facts["Driver"] = f"{nvidia.driver}, up to CUDA {nvidia.cuda}"
    facts["Python"] = machine.python
    if machine.torch:
        facts["PyTorch"] = _build(machine.torch)
    facts["CPU cores"] = _cores(limits)
    facts["Memory"] = _memory(limits)
    if limits.shared_memory:
        facts["Shared memory"] = size(limits.shared_memory)
    for place in machine.places:
        if place.kind in _PLACES and place.free is not None:
            facts.setdefault(_PLACES[place.kind], f"{place.path}, {size(place.free)} free")
    return facts


def _host(machine: Machine) -> str:
    text = f"{machine.host}, {machine.system}"
    if machine.provider:
        text += f", on {machine.provider.name}"
    return text


def _gpus(gpus: list[Gpu]) -> str:
    if not gpus:
        return "no NVIDIA GPU found"
    models = Counter(map(_model, gpus))
    return ", ".join(f"{count} x {model}" for model, count in models.items())


def _model(gpu: Gpu) -> str:
    text = gpu.name or "unknown"
    if gpu.memory_total:
        text += f" ({size(gpu.memory_total)})"
    return text


def _build(torch: Torch) -> str:
    if torch.cuda:
        return f"{torch.version}, built for CUDA {torch.cuda}"
    return torch.version


def _cores(limits: Limits) -> str:
    text = str(limits.cores or "?")
    if limits.cpu_limit:
        text += f", limited to {limits.cpu_limit:g}"
    return text


def _memory(limits: Limits) -> str:
    text = size(limits.memory)
    if limits.memory_limit:
        text += f", limited to {size(limits.memory_limit)}"
    return text


def changes_since(earlier: Machine, now: Machine) -> dict[str, list[str | None]]:
    """Return the version then and now of each package that differs, and of the driver and Python."""
    old = _versions(earlier)
    new = _versions(now)
    return {name: [old.get(name), new.get(name)] for name in old | new if old.get(name) != new.get(name)}


def _versions(machine: Machine) -> dict[str, str | None]:
    return {"NVIDIA driver": machine.nvidia.driver, "Python": machine.python, **machine.packages}
