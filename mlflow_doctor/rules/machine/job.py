"""What the snapshot and the params say that the job means to use."""

import re

from mlflow_doctor.core.errors import NotChecked
from mlflow_doctor.core.evidence.loop import LoopCounts
from mlflow_doctor.core.evidence.machine import Accelerate, DiskPlace, Gpu, Machine
from mlflow_doctor.core.run import Run

# What people and Slurm set CUDA_VISIBLE_DEVICES to in order to hide the GPUs.
_HIDING = ("", "-1", "none", "cpu", "nodevfiles", '""', "''")


def variable_number(machine: Machine, name: str) -> int | None:
    text = machine.environment.get(name, "").strip()
    return int(text) if text.isdecimal() else None


def hides_gpus(machine: Machine) -> bool:
    return machine.environment.get("CUDA_VISIBLE_DEVICES", "unset").strip().lower() in _HIDING


def visible_gpus(machine: Machine) -> list[Gpu]:
    return gpus_named_by(machine, machine.environment.get("CUDA_VISIBLE_DEVICES"))


def gpus_named_by(machine: Machine, setting: str | None) -> list[Gpu]:
    """As CUDA reads CUDA_VISIBLE_DEVICES: up to the first entry that names no GPU, and none if one is repeated."""
    gpus = machine.nvidia.gpus
    if setting is None:
        return gpus
    if setting.startswith("MIG-"):  # a slice of a GPU, which the snapshot cannot place
        return gpus[:1]
    visible: list[Gpu] = []
    for entry in map(str.strip, setting.split(",")):
        if index := re.match(r"\+?\d+", entry):
            named = gpus[int(index[0]) :][:1]
        else:
            named = [gpu for gpu in gpus if entry.startswith("GPU-") and (gpu.uuid or "").startswith(entry)]
        if len(named) != 1:
            break
        if named[0] in visible:
            return []
        visible += named
    return visible


def is_order_known(machine: Machine) -> bool:
    """NVML counts GPUs in bus order, and CUDA the fastest first, so their numbers may differ among mixed models."""
    gpus, environment = machine.nvidia.gpus, machine.environment
    setting = environment.get("CUDA_VISIBLE_DEVICES", "")
    if setting.startswith("MIG-"):
        return len(gpus) == 1
    one_model = len({gpu.name for gpu in gpus if gpu.name}) <= 1
    by_bus = environment.get("CUDA_DEVICE_ORDER") == "PCI_BUS_ID"
    return one_model or by_bus or setting.startswith("GPU-") or len(visible_gpus(machine)) == len(gpus)


def uses_torch(machine: Machine, run: Run) -> bool:
    return machine.torch is not None and (machine.asked or "torch" in machine.imported or LoopCounts in run.evidence)


def trained_on(run: Run) -> list[str]:
    """The device types of the trained parameters, if the loop was watched."""
    return (run.evidence.get(LoopCounts) or LoopCounts()).devices


def device_param(run: Run) -> str:
    return (run.param("device", "accelerator", "device_type") or "").lower()


def chose_cpu(machine: Machine, run: Run) -> bool:
    """A `device` param of "cpu" does not count: `"cuda" if is_available() else "cpu"` logs that too."""
    by_launcher = machine.environment.get("ACCELERATE_USE_CPU", "").lower() in ("true", "1")
    return hides_gpus(machine) or by_launcher or run.flag("use_cpu", "no_cuda", "cpu")


def is_on_gpu(machine: Machine, run: Run) -> bool:
    """There is proof that this process has reached a GPU."""
    torch = machine.torch
    return (
        "cuda" in trained_on(run) or bool(torch and torch.cuda_initialised) or any(map(is_ours, visible_gpus(machine)))
    )


def is_ours(gpu: Gpu) -> bool:
    return any(process.owner == "self" for process in gpu.processes or ())


def is_gpu_job(machine: Machine, run: Run) -> bool:
    if is_on_gpu(machine, run):
        return True
    if not visible_gpus(machine) or chose_cpu(machine, run) or "cpu" in (device_param(run), *trained_on(run)):
        return False
    torch = machine.torch
    has_cuda_torch = "torch" in machine.imported and bool(torch and torch.cuda)
    return machine.asked or has_cuda_torch or bool({"tensorflow", "jax"}.intersection(machine.imported))


def gpus_to_check(machine: Machine, run: Run) -> list[Gpu]:
    """The GPUs that the job may use, or the reason why none is worth checking."""
    nvidia = machine.nvidia
    if not nvidia.gpus:
        failed = nvidia.state in ("mismatch", "broken")
        raise NotChecked(f"NVML did not start: {nvidia.error}" if failed else "no NVIDIA GPU was found")
    if not visible_gpus(machine):
        raise NotChecked("CUDA_VISIBLE_DEVICES hides every GPU")
    if not is_gpu_job(machine, run):
        raise NotChecked("the job does not use a GPU")
    if not is_order_known(machine):
        raise NotChecked("CUDA and NVML may number these GPUs differently; set CUDA_DEVICE_ORDER=PCI_BUS_ID")
    return visible_gpus(machine)


def gpu_label(gpu: Gpu) -> str:
    return f"GPU {gpu.index}" + (f" ({gpu.name})" if gpu.name else "")


def command_to_select(gpus: list[Gpu]) -> str:
    """CUDA numbers GPUs fastest first and NVML by their bus, so a bare index could select another GPU."""
    if all(gpu.uuid for gpu in gpus):
        return f"export CUDA_VISIBLE_DEVICES={','.join(gpu.uuid or '' for gpu in gpus)}"
    return f"export CUDA_DEVICE_ORDER=PCI_BUS_ID CUDA_VISIBLE_DEVICES={','.join(str(gpu.index) for gpu in gpus)}"


def has_faults(gpu: Gpu) -> bool:
    return bool(gpu.lost or gpu.uncorrected_errors or gpu.remap_pending or gpu.remap_failed)


def accelerate_config(machine: Machine) -> Accelerate | None:
    """The config file, unless a launcher has already started this process: its flags may have overruled the file."""
    launched = {"ACCELERATE_MIXED_PRECISION", "LOCAL_WORLD_SIZE"}.intersection(machine.environment)
    return None if launched else machine.accelerate


def loader_workers(run: Run) -> int | None:
    workers = run.number("dataloader_num_workers", "num_workers", "workers", "n_workers")
    return None if workers is None else int(workers)


def places_in_use(machine: Machine) -> list[DiskPlace]:
    """Without the Hugging Face cache, unless there is a sign that the job needs it."""
    named = any(name.startswith("HF_") for name in machine.environment)
    needs_cache = machine.asked or named or "huggingface_hub" in machine.imported
    return [place for place in machine.places if needs_cache or place.kind != "cache"]


def may_use_gpu(run: Run, index: str) -> bool:
    """False if the snapshot shows that the GPU of this NVML index is someone else's."""
    machine = run.evidence.get(Machine)
    if not machine or not machine.nvidia.gpus:
        return True
    visible = [str(gpu.index) for gpu in visible_gpus(machine)]
    return is_gpu_job(machine, run) and (index in visible or not is_order_known(machine))
