"""Rules that judge the use of resources over time, from our own samples or MLflow's system metrics."""

from mlflow_doctor.core.detector import Detector
from mlflow_doctor.rules.usage.disk_filling import DiskFilling
from mlflow_doctor.rules.usage.gpu_idle import GpuIdle
from mlflow_doctor.rules.usage.memory_leak import MemoryLeak

RULES: list[type[Detector]] = [GpuIdle, MemoryLeak, DiskFilling]
