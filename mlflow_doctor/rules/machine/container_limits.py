import math
from collections.abc import Iterator
from dataclasses import dataclass

from mlflow_doctor.core.diagnosis import Diagnosis, Evidence, Severity
from mlflow_doctor.core.evidence.machine import GIB, Machine
from mlflow_doctor.core.run import Run
from mlflow_doctor.core.text import size
from mlflow_doctor.rules.machine import job
from mlflow_doctor.rules.machine.base import MachineRule


@dataclass
class ContainerLimits(MachineRule):
    """The container allows less CPU or memory than the job assumes.

    Inside a container, `os.cpu_count()` and `free` tell the host's figures. Threads and workers that are
    sized by them are throttled, and a job that passes the memory limit is killed with no traceback.

    It warns when a GPU job has over twice as many DataLoader workers as allowed CPUs, and when the memory
    limit is nearly used up as the run begins. Too many compute threads are info.

    Size `num_workers` and OMP_NUM_THREADS by the limit, or raise it with `--cpus` and `--memory`.

    Bad:

        $ python train.py --num_workers 32  # the host's cores, in a container that has 4

    Mended:

        $ OMP_NUM_THREADS=4 python train.py --num_workers 4
    """

    rule = "container-limits"

    oversubscription: float = 2.0
    """How many workers or threads for each allowed CPU pass."""
    min_memory_share: float = 0.05
    """The share of the memory limit that must be left at the start."""

    def inspect(self, machine: Machine, run: Run) -> Iterator[Diagnosis]:
        limits = machine.limits
        if limits.cpu_limit and job.uses_torch(machine, run):
            yield from self._cpus(machine, run, limits.cpu_limit)
        limit = limits.memory_limit
        if limit and limits.memory_left < self.min_memory_share * limit:
            yield self.diagnose(
                Severity.WARNING,
                f"Only {size(limits.memory_left)} is left of the container's {size(limit)} of memory",
                explanation="Past the limit the kernel kills the job, with exit code 137 and no traceback.",
                evidence=[Evidence("cgroup", f"limited to {size(limit)} of the host's {size(limits.memory)}")],
                suggestions=[f"docker run --memory={math.ceil(2 * limit / GIB)}g ...", "Or use fewer workers."],
                subject="memory",
            )

    def _cpus(self, machine: Machine, run: Run, allowed: float) -> Iterator[Diagnosis]:
        ranks = job.local_ranks(machine)
        cpus_per_rank = max(1, int(allowed / ranks))
        workers = (job.loader_workers(run) or 0) * ranks
        threads_per_rank = job.variable_number(machine, "OMP_NUM_THREADS") or machine.limits.cores or 1
        threads = threads_per_rank * ranks
        most = self.oversubscription * max(1.0, allowed)
        if workers > most:
            severity = Severity.WARNING if job.is_gpu_job(machine, run) else Severity.INFO
            crowd = f"{workers} DataLoader workers"
            fix = f"Set num_workers={cpus_per_rank}."
        elif threads > most:
            severity = Severity.INFO
            crowd = f"{threads} compute threads"
            fix = f"export OMP_NUM_THREADS={cpus_per_rank}"
        else:
            return
        yield self.diagnose(
            severity,
            f"{crowd} share a CPU limit of {allowed:g}",
            explanation="The kernel pauses the whole container each time that it has used up its CPU quota.",
            evidence=[Evidence("cgroup", f"a quota of {allowed:g} of the host's {machine.limits.cores} cores")],
            suggestions=[fix, "Or raise the limit: docker run --cpus ..."],
            subject="cpu",
        )
