from collections.abc import Iterator
from dataclasses import dataclass

from mlflow_doctor.core.diagnosis import Diagnosis, Evidence, Severity
from mlflow_doctor.core.errors import NotChecked
from mlflow_doctor.core.evidence.machine import Gpu, Machine
from mlflow_doctor.core.run import Run
from mlflow_doctor.core.text import counted, listed
from mlflow_doctor.rules.gauges import Device, sampled
from mlflow_doctor.rules.machine import job
from mlflow_doctor.rules.machine.base import MachineRule

_IDLE, _SOFTWARE_THERMAL = 0x1, 0x20
"""Bits of NVML's clock event reasons."""
_SLOWDOWNS = {
    0x8: "hardware slowdown",
    _SOFTWARE_THERMAL: "thermal slowdown",
    0x40: "hardware thermal slowdown",
    0x80: "power brake",
}
"""The bits that mean trouble. Idling and a software power cap are normal."""
_COOL = 70
"""Degrees Celsius. Laptop drivers set the software thermal bit on an idle GPU that is cooler than this."""
_CONTAINS_ERRORS = [8, 0]
"""From this compute capability on (the A100), a memory error ends only the job that met it, and its row is retired."""


@dataclass
class GpuUnhealthy(MachineRule):
    """A GPU reports memory errors, does not answer, or is being slowed down to protect itself.

    It is critical when the GPU has fallen off the bus, when a row remapping has failed, or when uncorrectable ECC
    errors occur during the run. Such errors from before the run, and the remapping that they leave pending, are a
    warning, because an A100 or later contains them. On an older GPU they are critical. A hardware, thermal or
    power-brake slowdown is a warning, because it can halve the speed, and one slow GPU holds back all ranks.

    It stays quiet on a software power cap, on corrected errors, and on GPUs that the job cannot see.

    Reset the GPU, or leave it out with CUDA_VISIBLE_DEVICES. On a rented machine, rent another.
    """

    rule = "gpu-unhealthy"
    uses = ("usage",)

    def inspect(self, machine: Machine, run: Run) -> Iterator[Diagnosis]:
        gpus = job.gpus_to_check(machine, run)
        faults = {gpu.index: _faults(gpu, run) for gpu in gpus}
        unsound = [gpu for gpu in gpus if faults[gpu.index] or _slowdowns(gpu)]
        silent = [gpu for gpu in gpus if not _tells_its_health(gpu)]
        if silent and not unsound:
            raise NotChecked(f"the driver does not tell the health of {job.gpu_label(silent[0])}")
        alone = (job.variable_number(machine, "LOCAL_WORLD_SIZE") or 1) == 1
        sound = [gpu for gpu in gpus if gpu not in unsound]
        leave_out = [f"Leave it out: {job.command_to_select(sound)}"] if sound else []
        for gpu in unsound:
            unused = alone and any(map(job.is_ours, gpus)) and not job.is_ours(gpu) and not gpu.lost
            label, index = job.gpu_label(gpu), gpu.index
            if found := faults[index]:
                severity = max(found.values())
                reset = [] if gpu.remap_failed else [f"With no job on it, reset it: sudo nvidia-smi -r -i {index}"]
                yield self.diagnose(
                    Severity.INFO if unused else severity,
                    f"{label} has {listed(list(found))}",
                    explanation="A faulty GPU crashes a job hours in, or silently corrupts its numbers."
                    if severity is Severity.CRITICAL
                    else "The GPU has contained the error, which was before this run. More of them would end the run.",
                    confidence=0.95,
                    evidence=[Evidence(f"GPU {index}", fault) for fault in found],
                    suggestions=[*leave_out, *reset, "If it recurs, have the GPU replaced, or rent another."],
                    subject=f"faults {gpu.uuid or index}",
                )
            else:
                heat = "" if gpu.temperature is None else f" at {gpu.temperature} C"
                yield self.diagnose(
                    Severity.INFO if unused else Severity.WARNING,
                    f"{label} is held back by {listed(_slowdowns(gpu))}",
                    explanation="The GPU lowers its clocks when it is too hot or short of power.",
                    evidence=[Evidence(f"GPU {index}", f"clock event reasons {gpu.clock_events:#x}{heat}")],
                    suggestions=[
                        *leave_out,
                        f"Check its cooling and power: nvidia-smi -q -i {index} -d PERFORMANCE,TEMPERATURE,POWER",
                    ],
                    subject=f"slowdown {gpu.uuid or index}",
                )


def _tells_its_health(gpu: Gpu) -> bool:
    return any(answer is not None for answer in (gpu.uncorrected_errors, gpu.remap_pending, gpu.clock_events))


def _faults(gpu: Gpu, run: Run) -> dict[str, Severity]:
    """Each fault in words, with its severity."""
    device, before = Device(str(gpu.index)), gpu.uncorrected_errors or 0
    errors = sampled(run, "gpu_errors").get(device)
    new = round(errors.values.max()) - before if errors and gpu.uncorrected_errors is not None else 0
    old = Severity.WARNING if (gpu.capability or _CONTAINS_ERRORS) >= _CONTAINS_ERRORS else Severity.CRITICAL
    signs = (
        (gpu.lost or device in sampled(run, "gpu_lost"), "fallen off the bus", Severity.CRITICAL),
        (new > 0, f"had {counted(new, 'uncorrectable ECC error')} during this run", Severity.CRITICAL),
        (before, counted(before, "uncorrectable ECC error"), old),
        (gpu.remap_failed, "a failed row remapping", Severity.CRITICAL),
        (gpu.remap_pending, "a pending row remapping", old),
    )
    return {text: severity for present, text, severity in signs if present}


def _slowdowns(gpu: Gpu) -> list[str]:
    events = gpu.clock_events or 0
    if gpu.temperature is not None and gpu.temperature < _COOL and events & _IDLE:
        events &= ~_SOFTWARE_THERMAL
    return [text for bit, text in _SLOWDOWNS.items() if events & bit]
