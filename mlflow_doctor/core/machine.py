"""What is stored about a machine, and about the use of its resources. Sizes are in bytes; None means unknown."""

from typing import Literal, TypedDict

SCHEMA_VERSION = 1
GIB = 1 << 30


class GpuProcess(TypedDict):
    pid: int
    memory: int | None
    owner: Literal["self", "family", "other", "unknown"]
    """`family` is another rank, a worker or another trial of the same program."""


class Gpu(TypedDict):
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


class Nvidia(TypedDict):
    state: Literal["ok", "absent", "mismatch", "broken"]
    """`mismatch`: the kernel module and the library are of different versions."""
    error: str | None
    driver: str | None
    cuda: str | None
    """The newest CUDA version that the driver supports."""
    forward_compatible: bool
    """NVIDIA's compatibility libraries are on the library path, so a newer CUDA may work too."""
    gpus: list[Gpu]


class Torch(TypedDict):
    version: str
    cuda: str | None
    hip: str | None
    architectures: list[str] | None
    cuda_initialised: bool
    backend: str | None
    """That of `torch.distributed`, once there is a process group."""


class CudaTest(TypedDict):
    error: str | None
    architectures: list[str] | None


class _AccelerateExtras(TypedDict, total=False):
    gpu_ids: str
    """What `accelerate launch` sets CUDA_VISIBLE_DEVICES to. It is absent when the config says "all"."""


class Accelerate(_AccelerateExtras):
    path: str
    distributed_type: str
    use_cpu: bool
    processes: int
    """On each machine."""


class Provider(TypedDict):
    name: str
    wiped_when: Literal["stopped", "destroyed"]
    volume: str | None
    """Where a disk that outlives the instance is mounted."""


class Place(TypedDict):
    kind: Literal["cache", "output", "working", "store", "artifacts"]
    path: str
    variable: str | None
    """The environment variable that moves it."""
    mount: str
    ephemeral: bool
    """On the root filesystem or in memory. That matters only on a provider's machine."""
    free: int | None
    total: int | None


class Limits(TypedDict):
    cores: int | None
    cpu_limit: float | None
    memory: int
    memory_limit: int | None
    memory_left: int
    shared_memory: int | None


class Baseline(TypedDict):
    run_id: str
    changes: dict[str, list[str | None]]
    """The version then and now of each package that differs, and of the driver and Python."""


class Raised(TypedDict):
    rule: str
    subject: str
    run_id: str


class Machine(TypedDict):
    schema_version: int
    facts: dict[str, str]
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
    places: list[Place]
    limits: Limits
    baseline: Baseline | None
    """The experiment's last healthy run."""
    already_raised: list[Raised]
    """The warnings that a recent run of the experiment had on this host."""


class Usage(TypedDict):
    schema_version: int
    times: list[float]
    readings: dict[str, list[float | None]]
    """By `memory_used`, `memory_left`, `disk_left:MOUNT`, `gpu_percent:I`, `gpu_used:I` and `gpu_left:I`.

    `gpu_errors:I` (uncorrectable ECC errors) and `gpu_lost:I` are there only while they are not 0.
    """


def size(count: float) -> str:
    for unit, scale in (("TiB", 1024 * GIB), ("GiB", GIB)):
        if count >= scale:
            return f"{count / scale:.1f}".removesuffix(".0") + f" {unit}"
    return f"{count / (1 << 20):.0f} MiB"
