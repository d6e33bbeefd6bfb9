from collections.abc import Iterator
from dataclasses import dataclass

from mlflow_doctor.core.diagnosis import Diagnosis, Evidence, Severity
from mlflow_doctor.core.errors import NotChecked
from mlflow_doctor.core.evidence.machine import GIB, Gpu, Machine
from mlflow_doctor.core.run import Run
from mlflow_doctor.core.text import size
from mlflow_doctor.rules.machine import job
from mlflow_doctor.rules.machine.base import MachineRule

_DESKTOP = 2 * GIB
"""A desktop and the driver's own reserve take up to this much."""


@dataclass
class GpuBusy(MachineRule):
    """Another job holds much of a GPU's memory.

    This job gets what is left, and may run out of it at its longest batch, or share the GPU's time.

    Only memory that provably belongs to another job counts. That of this process, its ranks and other trials
    of the same program does not, nor, during a run, that of a process which cannot be identified from inside a
    container. It is only info while enough other GPUs are free.

    Stop the other job if it is a leftover, or pick a free GPU with CUDA_VISIBLE_DEVICES.

    Bad:

        $ python train.py  # takes the first GPU, which another job is using

    Mended:

        $ CUDA_DEVICE_ORDER=PCI_BUS_ID CUDA_VISIBLE_DEVICES=1 python train.py
    """

    rule = "gpu-busy"

    max_share: float = 0.25
    """The share of a GPU's memory that other jobs may hold."""

    def inspect(self, machine: Machine, run: Run) -> Iterator[Diagnosis]:
        gpus = [gpu for gpu in job.gpus_to_check(machine, run) if gpu.memory_total]
        if not gpus:
            raise NotChecked("the driver does not tell how much GPU memory is in use")
        ranks = job.local_ranks(machine)
        # A preflight by hand, before any job has started, holds nothing itself.
        holds_nothing = machine.by_hand and ranks == 1 and not job.is_on_gpu(machine, run)
        owners = ["other"]
        if holds_nothing:
            owners.append("unknown")
        busy = [gpu for gpu in gpus if self._is_much(_held_by(gpu, owners), gpu)]
        if not busy and any(self._is_much(_held_by(gpu, ["unknown"]), gpu) for gpu in gpus):
            raise NotChecked("GPU memory is in use, but from here it cannot be told by whom")

        too_few_are_left = len(gpus) - len(busy) < ranks
        free = [gpu for gpu in machine.nvidia.gpus if self._is_free(gpu)]
        for gpu in busy:
            held = _held_by(gpu, owners)
            yield self.diagnose(
                Severity.WARNING if job.is_ours(gpu) or too_few_are_left else Severity.INFO,
                f"Another job holds {size(held)} of {size(gpu.memory_total or 0)} on {job.gpu_label(gpu)}",
                explanation="This job gets only the memory that is left, and shares the GPU's time.",
                confidence=0.9,
                evidence=_holders(gpu),
                suggestions=_suggestions(gpu, free[:ranks]),
                subject=gpu.uuid or str(gpu.index),
            )

    def _is_much(self, held: int, gpu: Gpu) -> bool:
        return held > max(_DESKTOP, self.max_share * (gpu.memory_total or 0))

    def _is_free(self, gpu: Gpu) -> bool:
        if not gpu.memory_total or job.has_faults(gpu):
            return False
        return not self._is_much(gpu.memory_used or 0, gpu)


def _held_by(gpu: Gpu, owners: list[str]) -> int:
    """Return the memory that these owners hold. What no listed process accounts for has an unknown owner."""
    processes = gpu.processes or []
    if "unknown" not in owners:
        return sum(each.memory or 0 for each in processes if each.owner in owners)
    held_by_the_rest = sum(each.memory or 0 for each in processes if each.owner not in owners)
    return (gpu.memory_used or 0) - held_by_the_rest


def _holders(gpu: Gpu) -> list[Evidence]:
    name = f"GPU {gpu.index}"
    others = [each for each in gpu.processes or () if each.owner == "other"]
    if not others:
        return [Evidence(name, "the memory is in use before this job has touched the GPU")]
    return [Evidence(name, f"process {each.pid} holds {size(each.memory or 0)}") for each in others]


def _suggestions(gpu: Gpu, free: list[Gpu]) -> list[str]:
    suggestions = []
    if free:
        suggestions.append(f"Use a free GPU: {job.command_to_select(free)}")
    suggestions.append(f"See whose it is, and stop it if it is a leftover: nvidia-smi -i {gpu.index}")
    return suggestions
