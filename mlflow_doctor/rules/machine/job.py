"""What the snapshot and the params say that the job means to use."""

import re

from mlflow_doctor.core.errors import NotChecked
from mlflow_doctor.core.evidence.loop import LoopCounts
from mlflow_doctor.core.evidence.machine import Accelerate, DiskPlace, Gpu, Machine
from mlflow_doctor.core.run import Run

# What people and Slurm set CUDA_VISIBLE_DEVICES to in order to hide the GPUs.
_HIDING = ("", "-1", "none", "cpu", "nodevfiles", '""', "''")


def variable_number(machine: Machine, name: str) -> int | None:
    """Return the whole number in an environment variable, if it holds one."""
    text = machine.environment.get(name, "").strip()
    if not text.isdecimal():
        return None
    return int(text)


def local_ranks(machine: Machine) -> int:
    """Return the number of the job's processes on this machine."""
    return variable_number(machine, "LOCAL_WORLD_SIZE") or 1


def backend(machine: Machine) -> str | None:
    """Return the backend of `torch.distributed`, once there is a process group."""
    if machine.torch is None:
        return None
    return machine.torch.backend


def hides_gpus(machine: Machine) -> bool:
    """Return whether CUDA_VISIBLE_DEVICES was set in order to hide the GPUs."""
    setting = machine.environment.get("CUDA_VISIBLE_DEVICES")
    return setting is not None and setting.strip().lower() in _HIDING


def visible_gpus(machine: Machine) -> list[Gpu]:
    """Return the GPUs that the job can see."""
    return gpus_named_by(machine, machine.environment.get("CUDA_VISIBLE_DEVICES"))


def gpus_named_by(machine: Machine, setting: str | None) -> list[Gpu]:
    """Return the GPUs that a value of CUDA_VISIBLE_DEVICES leaves visible.

    CUDA reads it up to the first entry that names no GPU, and takes none if one is repeated.
    """
    gpus = machine.nvidia.gpus
    if setting is None:
        return gpus
    if setting.startswith("MIG-"):  # This is a slice of a GPU, which the snapshot cannot place.
        return gpus[:1]
    visible: list[Gpu] = []
    for entry in setting.split(","):
        gpu = _gpu_named(entry.strip(), gpus)
        if gpu is None:
            break
        if gpu in visible:
            return []
        visible.append(gpu)
    return visible


def _gpu_named(entry: str, gpus: list[Gpu]) -> Gpu | None:
    """Return the one GPU that an index, or the beginning of a UUID, names."""
    digits = re.match(r"\+?\d+", entry)
    if digits:
        index = int(digits[0])
        return gpus[index] if index < len(gpus) else None
    if not entry.startswith("GPU-"):
        return None
    named = [gpu for gpu in gpus if gpu.uuid and gpu.uuid.startswith(entry)]
    return named[0] if len(named) == 1 else None


def is_order_known(machine: Machine) -> bool:
    """Return whether the visible GPUs can be told among NVML's.

    NVML counts GPUs in bus order, and CUDA the fastest first, so their numbers may differ among mixed models.
    """
    gpus = machine.nvidia.gpus
    setting = machine.environment.get("CUDA_VISIBLE_DEVICES", "")
    if setting.startswith("MIG-"):
        return len(gpus) == 1
    one_model = len({gpu.name for gpu in gpus if gpu.name}) <= 1
    by_bus = machine.environment.get("CUDA_DEVICE_ORDER") == "PCI_BUS_ID"
    by_uuid = setting.startswith("GPU-")
    return one_model or by_bus or by_uuid or len(visible_gpus(machine)) == len(gpus)


def uses_torch(machine: Machine, run: Run) -> bool:
    """Return whether the job uses torch. In a preflight it is enough that torch is installed."""
    if machine.torch is None:
        return False
    return machine.asked or "torch" in machine.imported or LoopCounts in run.evidence


def imported_other_framework(machine: Machine) -> bool:
    """Return whether the job has imported a framework other than torch that trains on GPUs."""
    return "tensorflow" in machine.imported or "jax" in machine.imported


def trained_on(run: Run) -> list[str]:
    """Return the device types of the trained parameters, if the loop was watched."""
    counts = run.evidence.get(LoopCounts) or LoopCounts()
    return counts.devices


def device_param(run: Run) -> str:
    """Return the param that names the device, in lower case, or "" if there is none."""
    device = run.param("device", "accelerator", "device_type") or ""
    return device.lower()


def chose_cpu(machine: Machine, run: Run) -> bool:
    """Return whether the user asked for the CPU.

    A `device` param of "cpu" does not count: `"cuda" if is_available() else "cpu"` logs that too.
    """
    by_launcher = machine.environment.get("ACCELERATE_USE_CPU", "").lower() in ("true", "1")
    return hides_gpus(machine) or by_launcher or run.flag("use_cpu", "no_cuda", "cpu")


def is_on_gpu(machine: Machine, run: Run) -> bool:
    """Return whether there is proof that this process has reached a GPU."""
    has_started_cuda = machine.torch is not None and machine.torch.cuda_initialised
    return "cuda" in trained_on(run) or has_started_cuda or any(map(is_ours, visible_gpus(machine)))


def is_ours(gpu: Gpu) -> bool:
    """Return whether this process computes on a GPU."""
    return any(process.owner == "self" for process in gpu.processes or ())


def is_gpu_job(machine: Machine, run: Run) -> bool:
    """Return whether the job uses a GPU, or is likely to."""
    if is_on_gpu(machine, run):
        return True
    if not visible_gpus(machine) or chose_cpu(machine, run):
        return False
    if device_param(run) == "cpu" or "cpu" in trained_on(run):
        return False
    has_cuda_build = machine.torch is not None and bool(machine.torch.cuda)
    imported_cuda_torch = has_cuda_build and "torch" in machine.imported
    return machine.asked or imported_cuda_torch or imported_other_framework(machine)


def gpus_to_check(machine: Machine, run: Run) -> list[Gpu]:
    """Return the GPUs that the job may use. Raises NotChecked, with the reason, if none is worth checking."""
    nvidia = machine.nvidia
    if not nvidia.gpus:
        if nvidia.state in ("mismatch", "broken"):
            raise NotChecked(f"NVML did not start: {nvidia.error}")
        raise NotChecked("no NVIDIA GPU was found")
    if not visible_gpus(machine):
        raise NotChecked("CUDA_VISIBLE_DEVICES hides every GPU")
    if not is_gpu_job(machine, run):
        raise NotChecked("the job does not use a GPU")
    if not is_order_known(machine):
        raise NotChecked("CUDA and NVML may number these GPUs differently; set CUDA_DEVICE_ORDER=PCI_BUS_ID")
    return visible_gpus(machine)


def gpu_label(gpu: Gpu) -> str:
    """Return a GPU's number and model, as in "GPU 0 (NVIDIA A100)"."""
    if gpu.name:
        return f"GPU {gpu.index} ({gpu.name})"
    return f"GPU {gpu.index}"


def command_to_select(gpus: list[Gpu]) -> str:
    """Return the shell command that leaves only these GPUs visible.

    CUDA numbers GPUs fastest first and NVML by their bus, so a bare index could select another GPU.
    """
    uuids = [gpu.uuid for gpu in gpus if gpu.uuid]
    if len(uuids) == len(gpus):
        return f"export CUDA_VISIBLE_DEVICES={','.join(uuids)}"
    indices = [str(gpu.index) for gpu in gpus]
    return f"export CUDA_DEVICE_ORDER=PCI_BUS_ID CUDA_VISIBLE_DEVICES={','.join(indices)}"


def has_faults(gpu: Gpu) -> bool:
    """Return whether a GPU was lost, or had memory errors, when the snapshot was taken."""
    return bool(gpu.lost or gpu.uncorrected_errors or gpu.remap_pending or gpu.remap_failed)


def accelerate_config(machine: Machine) -> Accelerate | None:
    """Return the config file, unless a launcher has started this process: its flags may have overruled the file."""
    was_launched = "ACCELERATE_MIXED_PRECISION" in machine.environment or "LOCAL_WORLD_SIZE" in machine.environment
    if was_launched:
        return None
    return machine.accelerate


def loader_workers(run: Run) -> int | None:
    """Return the number of DataLoader workers, if a param tells it."""
    workers = run.number("dataloader_num_workers", "num_workers", "workers", "n_workers")
    if workers is None:
        return None
    return int(workers)


def places_in_use(machine: Machine) -> list[DiskPlace]:
    """Return where the job writes. The Hugging Face cache counts only if there is a sign that the job needs it."""
    has_cache_setting = any(name.startswith("HF_") for name in machine.environment)
    needs_cache = machine.asked or has_cache_setting or "huggingface_hub" in machine.imported
    return [place for place in machine.places if needs_cache or place.kind != "cache"]


def may_use_gpu(run: Run, index: str) -> bool:
    """Return False if the snapshot shows that the GPU of this NVML index is someone else's."""
    machine = run.evidence.get(Machine)
    if not machine or not machine.nvidia.gpus:
        return True
    if not is_gpu_job(machine, run):
        return False
    is_visible = any(str(gpu.index) == index for gpu in visible_gpus(machine))
    return is_visible or not is_order_known(machine)
