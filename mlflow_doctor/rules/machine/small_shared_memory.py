from collections.abc import Iterator
from dataclasses import dataclass

from mlflow_doctor.core.diagnosis import Diagnosis, Evidence, Severity
from mlflow_doctor.core.errors import NotChecked
from mlflow_doctor.core.evidence.machine import GIB, Machine
from mlflow_doctor.core.run import Run
from mlflow_doctor.core.text import size
from mlflow_doctor.rules.machine import job
from mlflow_doctor.rules.machine.base import MachineRule


@dataclass
class SmallSharedMemory(MachineRule):
    """/dev/shm is too small for DataLoader workers or NCCL.

    Workers hand over batches through shared memory, and Docker gives a container 64 MiB of it. When it runs
    out, a worker dies with "bus error", or NCCL fails to connect its ranks.

    It is a warning for a GPU job with workers or several ranks, and in a preflight on a GPU machine. For a CPU
    job it is at most info, and with no sign of workers nothing.

    Start the container with `--shm-size`.

    Bad:

        $ docker run --gpus all trainer

    Mended:

        $ docker run --gpus all --shm-size=8g trainer
    """

    rule = "small-shared-memory"

    min_gb: float = 0.5
    """The least shared memory, in GiB, that passes."""

    def inspect(self, machine: Machine, run: Run) -> Iterator[Diagnosis]:
        shared = machine.limits.shared_memory
        if shared is None:
            raise NotChecked("this system has no /dev/shm")
        if shared >= self.min_gb * GIB:
            return
        if not job.uses_torch(machine, run):
            raise NotChecked("PyTorch was not imported")
        workers = job.loader_workers(run)
        is_needed = bool(workers) or job.local_ranks(machine) > 1 or machine.by_hand
        on_gpu = job.is_gpu_job(machine, run)
        may_have_workers = on_gpu and workers is None
        if not is_needed and not may_have_workers:
            return
        seen = size(shared)
        if workers:
            seen += f", for {workers} workers"
        yield self.diagnose(
            Severity.WARNING if is_needed and on_gpu else Severity.INFO,
            f"Shared memory is only {size(shared)}",
            explanation='Loader workers and NCCL pass data through it, and die with "bus error" if it fills.',
            evidence=[Evidence("/dev/shm", seen)],
            suggestions=[
                "docker run --shm-size=8g ...",
                "On Kubernetes, mount an emptyDir with medium: Memory at /dev/shm.",
                "If the container cannot be changed, set num_workers=0.",
            ],
        )
