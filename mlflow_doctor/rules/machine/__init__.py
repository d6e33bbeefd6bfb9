"""Rules that judge the snapshot of the machine."""

from mlflow_doctor.core.detector import Detector
from mlflow_doctor.rules.machine.cache_on_ephemeral_disk import CacheOnEphemeralDisk
from mlflow_doctor.rules.machine.container_limits import ContainerLimits
from mlflow_doctor.rules.machine.cpu_fallback import CpuFallback
from mlflow_doctor.rules.machine.environment_changed import EnvironmentChanged
from mlflow_doctor.rules.machine.gpu_busy import GpuBusy
from mlflow_doctor.rules.machine.gpu_count_mismatch import GpuCountMismatch
from mlflow_doctor.rules.machine.gpu_unhealthy import GpuUnhealthy
from mlflow_doctor.rules.machine.low_disk import LowDisk
from mlflow_doctor.rules.machine.output_on_ephemeral_disk import OutputOnEphemeralDisk
from mlflow_doctor.rules.machine.small_shared_memory import SmallSharedMemory

RULES: list[type[Detector]] = [
    CpuFallback,
    GpuUnhealthy,
    GpuBusy,
    GpuCountMismatch,
    CacheOnEphemeralDisk,
    OutputOnEphemeralDisk,
    LowDisk,
    SmallSharedMemory,
    ContainerLimits,
    EnvironmentChanged,
]
