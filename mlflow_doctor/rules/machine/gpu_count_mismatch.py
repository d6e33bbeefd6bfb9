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


@dataclass
class GpuCountMismatch(MachineRule):
    """The launcher starts a different number of processes than there are GPUs.

    A config that was written on another machine fails with "invalid device ordinal" or "duplicate GPU" once
    the model has loaded. One with too few processes leaves rented GPUs idle.

    It compares LOCAL_WORLD_SIZE, or else Accelerate's config, with the GPUs that are visible. It stays quiet
    for a CPU job on gloo, and where a scheduler gives each rank one GPU of its own. Spare GPUs are only info,
    unless the machine is rented.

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
        if processes := job.variable_number(machine, "LOCAL_WORLD_SIZE"):
            yield from self._launched(machine, run, processes)
        elif config := job.accelerate_config(machine):
            yield from self._configured(machine, run, config)
        else:
            raise NotChecked("there is no LOCAL_WORLD_SIZE, and no Accelerate config is in force")

    def _launched(self, machine: Machine, run: Run, processes: int) -> Iterator[Diagnosis]:
        gpus, environment = len(job.visible_gpus(machine)), machine.environment
        backend = machine.torch.backend if machine.torch else None
        # Slurm and Ray show each rank only its own GPU. torchrun never does.
        one_each = (
            gpus == 1 and "TORCHELASTIC_MAX_RESTARTS" not in environment and "CUDA_VISIBLE_DEVICES" in environment
        )
        if not gpus or gpus == processes or backend == "gloo" or one_each or not job.is_gpu_job(machine, run):
            return
        if backend is None and not (machine.settled or run.finished):
            raise NotChecked("the job has not chosen its distributed backend yet")
        yield self._mismatch(
            machine,
            f"LOCAL_WORLD_SIZE is {processes}",
            processes,
            gpus,
            Severity.CRITICAL if backend == "nccl" else Severity.WARNING,
            [f"torchrun --nproc_per_node {gpus} ...", f"accelerate launch --num_processes {gpus} ..."],
        )

    def _configured(self, machine: Machine, run: Run, config: Accelerate) -> Iterator[Diagnosis]:
        ids, kind = config.gpu_ids, config.distributed_type
        gpus = len(job.gpus_named_by(machine, ids) if ids else job.visible_gpus(machine))
        if job.chose_cpu(machine, run) and not machine.asked:
            return
        path = config.path
        if config.use_cpu or kind == "MULTI_CPU":
            if gpus:
                yield self.diagnose(
                    Severity.WARNING if machine.by_hand and machine.provider else Severity.INFO,
                    f"Accelerate is set to use the CPU, on a machine with {counted(gpus, 'GPU')}",
                    explanation="A job that is started with `accelerate launch` will leave the GPUs idle.",
                    evidence=[Evidence(path, f"use_cpu: {config.use_cpu}, distributed_type: {kind}")],
                    suggestions=["Write the config again for this machine: accelerate config"],
                    subject="cpu",
                )
            return
        # YAML reads a bare NO as false.
        wanted = config.processes if kind in _ON_GPUS else min(gpus, 1) if kind in ("NO", "FALSE") else gpus
        if wanted != gpus:
            fix = [f"accelerate launch --num_processes {gpus} ...", f"Or set num_processes: {gpus} in {path}"]
            yield self._mismatch(
                machine,
                f"Accelerate's config starts {wanted} GPU {'process' if wanted == 1 else 'processes'}"
                + (f" with gpu_ids {ids}" if ids else ""),
                wanted,
                gpus,
                # During a run that it did not launch, the config is only a trap for the next one.
                Severity.CRITICAL if machine.asked else Severity.WARNING,
                fix
                if gpus
                else ["accelerate launch --cpu --num_processes 1 ...", f"Or rewrite {path}: accelerate config"],
            )

    def _mismatch(
        self, machine: Machine, claim: str, processes: int, gpus: int, too_many: Severity, fix: list[str]
    ) -> Diagnosis:
        spare = Severity.WARNING if machine.provider else Severity.INFO
        setting = machine.environment.get("CUDA_VISIBLE_DEVICES")
        seen = f"{counted(len(machine.nvidia.gpus), 'GPU')} found"
        return self.diagnose(
            too_many if processes > gpus else spare,
            f"{claim}, but {counted(gpus, 'GPU') if gpus else 'no GPU'} {'are' if gpus > 1 else 'is'} visible",
            explanation="Each process needs a GPU of its own. Those without one fail after the model has loaded."
            if processes > gpus
            else "The GPUs that have no process stay idle.",
            confidence=0.9,
            evidence=[Evidence("NVML", seen if setting is None else f"{seen}, CUDA_VISIBLE_DEVICES={setting}")],
            suggestions=fix,
            subject=f"{processes} on {gpus}",
        )
