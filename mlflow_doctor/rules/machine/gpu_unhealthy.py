from collections.abc import Iterator
from dataclasses import dataclass

from mlflow_doctor.core.diagnosis import Diagnosis, Evidence, Severity
from mlflow_doctor.core.errors import NotChecked
from mlflow_doctor.core.machine import Gpu, Machine
from mlflow_doctor.core.run import Run
from mlflow_doctor.core.text import counted, listed
from mlflow_doctor.rules.machine import job
from mlflow_doctor.rules.machine.base import MachineRule

_SOFTWARE_THERMAL = 0x20
_SLOWDOWNS = {
    0x8: "hardware slowdown",
    _SOFTWARE_THERMAL: "thermal slowdown",
    0x40: "hardware thermal slowdown",
    0x80: "power brake",
}
# Laptop drivers set the software thermal bit on a cool, idle GPU.
_COOL = 70


@dataclass
class GpuUnhealthy(MachineRule):
    """A GPU reports memory errors, or is being slowed down to protect itself.

    Uncorrectable ECC errors and a pending or failed row remapping are critical: they crash a job hours in, or
    corrupt its numbers. So is a GPU that has fallen off the bus. A hardware, thermal or power-brake slowdown
    is a warning, because it can halve the speed, and one slow GPU holds back all ranks.

    It stays quiet on a software power cap, on corrected errors, and on GPUs that the job cannot see.

    Reset the GPU, or leave it out with CUDA_VISIBLE_DEVICES. On a rented machine, rent another.
    """

    rule = "gpu-unhealthy"

    def inspect(self, machine: Machine, run: Run) -> Iterator[Diagnosis]:
        gpus = job.gpus_to_check(machine, run)
        health = ("uncorrected_errors", "remap_pending", "clock_events")
        if not any(gpu["lost"] or any(gpu.get(name) is not None for name in health) for gpu in gpus):
            raise NotChecked("the driver does not tell the health of this GPU")
        alone = (job.variable_number(machine, "LOCAL_WORLD_SIZE") or 1) == 1
        sound = [str(gpu["index"]) for gpu in gpus if not _faults(gpu) and not _slowdowns(gpu)]
        leave_out = [f"Leave it out: export CUDA_VISIBLE_DEVICES={','.join(sound)}"] if sound else []
        for gpu in gpus:
            unused = alone and any(map(job.is_ours, gpus)) and not job.is_ours(gpu) and not gpu["lost"]
            label, index = job.gpu_label(gpu), gpu["index"]
            if faults := _faults(gpu):
                reset = [] if gpu["remap_failed"] else [f"With no job on it, reset it: sudo nvidia-smi -r -i {index}"]
                yield self.diagnose(
                    Severity.INFO if unused else Severity.CRITICAL,
                    f"{label} has {listed(faults)}",
                    explanation="Faulty GPU memory crashes a job hours in, or silently corrupts its numbers.",
                    confidence=0.95,
                    evidence=[Evidence(f"GPU {index}", fault) for fault in faults],
                    suggestions=[*leave_out, *reset, "Have the GPU replaced or, if it is rented, rent another."],
                    subject=f"faults {gpu['uuid'] or index}",
                )
            elif slowdowns := _slowdowns(gpu):
                heat = "" if gpu["temperature"] is None else f" at {gpu['temperature']} C"
                yield self.diagnose(
                    Severity.INFO if unused else Severity.WARNING,
                    f"{label} is held back by {listed(slowdowns)}",
                    explanation="The GPU lowers its clocks when it is too hot or short of power.",
                    evidence=[Evidence(f"GPU {index}", f"clock event reasons {gpu['clock_events']:#x}{heat}")],
                    suggestions=[
                        *leave_out,
                        f"Check its cooling and power: nvidia-smi -q -i {index} -d PERFORMANCE,TEMPERATURE,POWER",
                    ],
                    subject=f"slowdown {gpu['uuid'] or index}",
                )


def _faults(gpu: Gpu) -> list[str]:
    signs = {
        "fallen off the bus": gpu["lost"],
        counted(gpu["uncorrected_errors"] or 0, "uncorrectable ECC error"): gpu["uncorrected_errors"],
        "a failed row remapping": gpu["remap_failed"],
        "a pending row remapping": gpu["remap_pending"],
    }
    return [text for text, present in signs.items() if present]


def _slowdowns(gpu: Gpu) -> list[str]:
    events = gpu["clock_events"] or 0
    if gpu["temperature"] is not None and gpu["temperature"] < _COOL and events & 0x1:  # and idle
        events &= ~_SOFTWARE_THERMAL
    return [text for bit, text in _SLOWDOWNS.items() if events & bit]
