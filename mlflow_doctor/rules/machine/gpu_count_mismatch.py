from collections.abc import Iterator
from dataclasses import dataclass

from mlflow_doctor.core.diagnosis import Diagnosis, Evidence, Severity
from mlflow_doctor.core.errors import NotChecked
from mlflow_doctor.core.evidence.machine import Accelerate, Machine
from mlflow_doctor.core.run import Run
from mlflow_doctor.core.text import counted
from mlflow_doctor.rules.machine import job
from mlflow_doctor.rules.machine.base import MachineRule

_ON_GPUS = ("MULTI_GPU", "FSDP", "DEEPSPEED", "MEGATRON_LM")
_NOT_DISTRIBUTED = ("NO", "FALSE")
"""YAML reads a bare NO as false."""


@dataclass
class GpuCountMismatch(MachineRule):
    """The launcher starts a different number of processes than there are GPUs.

    A config that was written on another machine fails with "invalid device ordinal" or "duplicate GPU" once
    the model has loaded. One with too few processes leaves rented GPUs idle.

    It compares LOCAL_WORLD_SIZE, or else Accelerate's config, with the GPUs that are visible. It stays quiet
    for a CPU job on gloo, and where a scheduler gives each rank one GPU of its own. Spare GPUs are only info,
    unless the machine is rented. So is a config with too many processes, in a run that Accelerate did not launch.

    Set `--num_processes` or `--nproc_per_node` to the number of GPUs.

    Bad:

        $ CUDA_VISIBLE_DEVICES=0,1 torchrun --nproc_per_node 4 train.py

    Mended:

        $ CUDA_VISIBLE_DEVICES=0,1 torchrun --nproc_per_node 2 train.py
    """

    rule = "gpu-count-mismatch"

    def inspect(self, machine: Machine, run: Run) -> Iterator[Diagnosis]:
        torch = machine.torch
        if torch and torch.hip:
            raise NotChecked("only NVIDIA GPUs are counted, and this is a ROCm build of PyTorch")
        if machine.environment.get("CUDA_VISIBLE_DEVICES", "").startswith("MIG-"):
            raise NotChecked("slices of a GPU (MIG) are not counted")
        processes = job.variable_number(machine, "LOCAL_WORLD_SIZE")
        config = job.accelerate_config(machine)
        if processes:
            yield from self._launched(machine, run, processes)
        elif config:
            yield from self._configured(machine, run, config)
        else:
            raise NotChecked("there is no LOCAL_WORLD_SIZE, and no Accelerate config is in force")

    def _launched(self, machine: Machine, run: Run, processes: int) -> Iterator[Diagnosis]:
        """Judge a job that a launcher has started."""
        gpus = len(job.visible_gpus(machine))
        if not gpus or gpus == processes or (gpus == 1 and _is_placed_by_scheduler(machine)):
            return
        backend = job.backend(machine)
        if backend == "gloo" or not job.is_gpu_job(machine, run):
            return
        if backend is None and not (machine.settled or run.finished):
            raise NotChecked("the job has not chosen its distributed backend yet")
        yield self._mismatch(
            machine,
            claim=f"LOCAL_WORLD_SIZE is {processes}",
            processes=processes,
            gpus=gpus,
            too_many=Severity.CRITICAL if backend == "nccl" else Severity.WARNING,
            fix=[f"torchrun --nproc_per_node {gpus} ...", f"accelerate launch --num_processes {gpus} ..."],
        )

    def _configured(self, machine: Machine, run: Run, config: Accelerate) -> Iterator[Diagnosis]:
        """Judge the config that `accelerate launch` would use."""
        if job.chose_cpu(machine, run) and not machine.asked:
            return
        if config.gpu_ids:
            gpus = len(job.gpus_named_by(machine, config.gpu_ids))
        else:
            gpus = len(job.visible_gpus(machine))
        if config.use_cpu or config.distributed_type == "MULTI_CPU":
            if gpus:
                yield self._set_to_cpu(machine, config, gpus)
            return
        processes = _processes_on_gpus(config, gpus)
        if processes != gpus:
            yield self._mismatch(
                machine,
                claim=_claim_of(config, processes),
                processes=processes,
                gpus=gpus,
                # During a run that it did not launch, the config is only a trap for the next one.
                too_many=Severity.CRITICAL if machine.asked else Severity.INFO,
                fix=_fix_of(config, gpus),
            )

    def _set_to_cpu(self, machine: Machine, config: Accelerate, gpus: int) -> Diagnosis:
        return self.diagnose(
            Severity.WARNING if machine.by_hand and machine.provider else Severity.INFO,
            f"Accelerate is set to use the CPU, on a machine with {counted(gpus, 'GPU')}",
            explanation="A job that is started with `accelerate launch` will leave the GPUs idle.",
            evidence=[Evidence(config.path, f"use_cpu: {config.use_cpu}, distributed_type: {config.distributed_type}")],
            suggestions=["Write the config again for this machine: accelerate config"],
            subject="cpu",
        )

    def _mismatch(
        self, machine: Machine, claim: str, processes: int, gpus: int, too_many: Severity, fix: list[str]
    ) -> Diagnosis:
        """Return the finding. `too_many` is its severity if there are more processes than GPUs."""
        if processes > gpus:
            severity = too_many
            explanation = "Each process needs a GPU of its own. Those without one fail after the model has loaded."
        else:
            severity = Severity.WARNING if machine.provider else Severity.INFO
            explanation = "The GPUs that have no process stay idle."
        seen = f"{counted(len(machine.nvidia.gpus), 'GPU')} found"
        setting = machine.environment.get("CUDA_VISIBLE_DEVICES")
        if setting is not None:
            seen += f", CUDA_VISIBLE_DEVICES={setting}"
        return self.diagnose(
            severity,
            f"{claim}, but {_are_visible(gpus)}",
            explanation=explanation,
            confidence=0.9,
            evidence=[Evidence("NVML", seen)],
            suggestions=fix,
            subject=f"{processes} on {gpus}",
        )


def _is_placed_by_scheduler(machine: Machine) -> bool:
    """Return whether the rank may be shown only its own GPU, as Slurm and Ray do. torchrun never does."""
    by_torchrun = "TORCHELASTIC_MAX_RESTARTS" in machine.environment
    return "CUDA_VISIBLE_DEVICES" in machine.environment and not by_torchrun


def _processes_on_gpus(config: Accelerate, gpus: int) -> int:
    """Return how many GPU processes a config starts. One of an unknown type is taken to fit."""
    if config.distributed_type in _ON_GPUS:
        return config.processes
    if config.distributed_type in _NOT_DISTRIBUTED:
        return min(gpus, 1)
    return gpus


def _claim_of(config: Accelerate, processes: int) -> str:
    noun = "process" if processes == 1 else "processes"
    claim = f"Accelerate's config starts {processes} GPU {noun}"
    if config.gpu_ids:
        claim += f" with gpu_ids {config.gpu_ids}"
    return claim


def _fix_of(config: Accelerate, gpus: int) -> list[str]:
    if not gpus:
        return ["accelerate launch --cpu --num_processes 1 ...", f"Or rewrite {config.path}: accelerate config"]
    return [f"accelerate launch --num_processes {gpus} ...", f"Or set num_processes: {gpus} in {config.path}"]


def _are_visible(gpus: int) -> str:
    if not gpus:
        return "no GPU is visible"
    verb = "are" if gpus > 1 else "is"
    return f"{counted(gpus, 'GPU')} {verb} visible"
