"""What is known of a machine, and of the use of its resources. Sizes are in bytes, and None means unknown."""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import Literal

from mlflow_doctor.core.evidence.measurement import Measurement

GIB = 1 << 30


@dataclass
class GpuProcess:
    """A process that computes on a GPU."""

    pid: int
    memory: int | None
    owner: Literal["self", "family", "other", "unknown"]
    """`family` is another rank, a worker or another trial of the same program."""


@dataclass
class Gpu:
    """One GPU, as NVML tells of it."""

    index: int
    name: str | None
    uuid: str | None
    capability: list[int] | None
    memory_total: int | None
    memory_used: int | None
    lost: bool
    uncorrected_errors: int | None
    """ECC errors since the driver was loaded."""
    remap_pending: bool | None
    remap_failed: bool | None
    clock_events: int | None
    """The bits of NVML's clock event reasons that were set in each of several readings."""
    temperature: int | None
    processes: list[GpuProcess] | None


@dataclass
class Nvidia:
    """The NVIDIA driver and its GPUs."""

    state: Literal["ok", "absent", "mismatch", "broken"]
    """`mismatch`: the kernel module and the library are of different versions."""
    error: str | None
    driver: str | None
    cuda: str | None
    """The newest CUDA version that the driver supports."""
    forward_compatible: bool
    """NVIDIA's compatibility libraries are on the library path, so a newer CUDA may work too."""
    gpus: list[Gpu]


@dataclass
class Torch:
    """The build of torch that is installed, and what the job has done with it."""

    version: str
    cuda: str | None
    hip: str | None
    architectures: list[str] | None
    cuda_initialised: bool
    backend: str | None
    """That of `torch.distributed`, once there is a process group."""


@dataclass
class CudaTest:
    """The outcome of a small computation on each GPU, in a child process."""

    error: str | None
    architectures: list[str] | None


@dataclass
class Accelerate:
    """The config that `accelerate launch` would use."""

    path: str
    distributed_type: str
    use_cpu: bool
    processes: int
    """On each machine."""
    gpu_ids: str | None = None
    """What `accelerate launch` sets CUDA_VISIBLE_DEVICES to. None when the config says "all"."""


@dataclass
class Provider:
    """The company that the machine is rented from."""

    name: str
    wiped_when: Literal["stopped", "destroyed"]
    volume: str | None
    """Where a disk that outlives the instance is mounted."""


@dataclass
class DiskPlace:
    """A path that the job writes to, and the disk that holds it."""

    kind: Literal["cache", "output", "working", "store", "artifacts"]
    path: str
    variable: str | None
    """The environment variable that moves it."""
    mount: str
    ephemeral: bool
    """On the root filesystem or in memory. That matters only on a provider's machine."""
    free: int | None
    total: int | None


@dataclass
class Limits:
    """The processors and the memory of the host, and how much of them a container allows."""

    cores: int | None
    cpu_limit: float | None
    memory: int
    memory_limit: int | None
    memory_left: int
    shared_memory: int | None


@dataclass
class Baseline:
    """How the software differs from that of the experiment's last healthy run."""

    run_id: str
    changes: dict[str, list[str | None]]
    """The version then and now of each package that differs, and of the driver and Python."""


@dataclass
class Raised:
    """A warning that a recent run of the experiment had on this host."""

    rule: str
    subject: str
    run_id: str


@dataclass
class Machine(Measurement):
    """A snapshot of the machine, its software, and what the job means to use of it."""

    kind = "machine"
    when_missing = "the machine was not observed"
    name_in_summary = "the machine"

    facts: dict[str, str]
    """The main points in words, for the report."""
    host: str
    system: str
    python: str
    packages: dict[str, str]
    environment: dict[str, str]
    by_hand: bool
    """A preflight outside any run."""
    asked: bool
    """By hand, or under `strict`. What is installed then counts, whether or not it has been imported yet."""
    settled: bool
    """The job has had time to log its params and to join its process group."""
    imported: list[str]
    nvidia: Nvidia
    torch: Torch | None
    cuda_test: CudaTest | None
    accelerate: Accelerate | None
    provider: Provider | None
    places: list[DiskPlace]
    limits: Limits
    baseline: Baseline | None = None
    already_raised: list[Raised] = field(default_factory=list)
    set_by_script: list[str] = field(default_factory=list)
    """Those of the variables that the process did not start with."""


@dataclass
class Usage(Measurement):
    """Readings of memory, disks and GPUs over the time of a run."""

    kind = "usage"
    when_missing = "resource use was not sampled"

    times: list[float]
    readings: dict[str, list[float | None]]
    """By `memory_used`, `memory_left`, `disk_left:MOUNT`, `gpu_percent:I`, `gpu_used:I` and `gpu_left:I`.

    `gpu_errors:I` (uncorrectable ECC errors) and `gpu_lost:I` are there only while they are not 0.
    """
