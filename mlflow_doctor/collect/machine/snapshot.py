"""The machine as one plain value."""

import copy
import os
import platform
from collections import Counter
from pathlib import Path

from mlflow_doctor.collect.machine import software
from mlflow_doctor.collect.machine.disks import Destinations, find_places, find_provider, mounts
from mlflow_doctor.collect.machine.limits import read_limits
from mlflow_doctor.collect.machine.nvml import read_nvidia
from mlflow_doctor.core.evidence.machine import Machine
from mlflow_doctor.core.secrets import without_secrets
from mlflow_doctor.core.text import size

STORED_VARIABLES = (
    "ACCELERATE_MIXED_PRECISION", "ACCELERATE_USE_CPU", "CUDA_DEVICE_ORDER", "CUDA_VISIBLE_DEVICES",
    "HF_DATASETS_CACHE", "HF_HOME", "HF_HUB_CACHE", "LOCAL_WORLD_SIZE", "NVIDIA_VISIBLE_DEVICES", "OMP_NUM_THREADS",
    "RUNPOD_GPU_COUNT", "TORCHELASTIC_MAX_RESTARTS", "WORLD_SIZE",
)  # fmt: skip
"""No other environment variable is stored."""

_PLACES = {"output": "Output folder", "working": "Working folder", "store": "MLflow store", "cache": "Model cache"}


def take_snapshot(destinations: Destinations, asked: bool, accelerate_config: Path | None = None) -> Machine:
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
    """A copy with what a script may change after it opens its run: imports, variables and the process group. Cheap."""
    now = copy.copy(machine)
    now.environment = {
        name: without_secrets(value) for name in STORED_VARIABLES if (value := os.getenv(name)) is not None
    }
    now.imported = software.imported_frameworks()
    now.torch = software.read_torch()
    if now.torch and machine.torch:  # the group is often destroyed before the run ends
        now.torch.backend = now.torch.backend or machine.torch.backend
    now.facts = _facts(now)
    return now


def _facts(machine: Machine) -> dict[str, str]:
    nvidia, torch, limits, provider = machine.nvidia, machine.torch, machine.limits, machine.provider
    models = Counter(
        f"{gpu.name or 'unknown'}" + (f" ({size(gpu.memory_total)})" if gpu.memory_total else "") for gpu in nvidia.gpus
    )
    facts = {
        "Host": f"{machine.host}, {machine.system}" + (f", on {provider.name}" if provider else ""),
        "GPUs": ", ".join(f"{count} x {model}" for model, count in models.items()) or "no NVIDIA GPU found",
        "Driver": nvidia.driver and f"{nvidia.driver}, up to CUDA {nvidia.cuda}",
        "Python": machine.python,
        "PyTorch": torch and torch.version + (f", built for CUDA {torch.cuda}" if torch.cuda else ""),
        "CPU cores": f"{limits.cores or '?'}" + (f", limited to {limits.cpu_limit:g}" if limits.cpu_limit else ""),
        "Memory": size(limits.memory) + (f", limited to {size(limits.memory_limit)}" if limits.memory_limit else ""),
        "Shared memory": limits.shared_memory and size(limits.shared_memory),
    }
    for place in machine.places:
        if place.kind in _PLACES and place.free is not None:
            facts.setdefault(_PLACES[place.kind], f"{place.path}, {size(place.free)} free")
    return {label: str(text) for label, text in facts.items() if text}


def changes_since(earlier: Machine, now: Machine) -> dict[str, list[str | None]]:
    def versions(machine: Machine) -> dict[str, str | None]:
        return {"NVIDIA driver": machine.nvidia.driver, "Python": machine.python, **machine.packages}

    old, new = versions(earlier), versions(now)
    return {name: [old.get(name), new.get(name)] for name in old | new if old.get(name) != new.get(name)}
