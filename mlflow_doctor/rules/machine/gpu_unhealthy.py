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

_IDLE = 0x1
_SOFTWARE_THERMAL = 0x20
"""These two and the following are bits of NVML's clock event reasons."""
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
        sound = [gpu for gpu in gpus if gpu not in unsound]
        advice: list[str] = []
        if sound:
            advice.append(f"Leave it out: {job.command_to_select(sound)}")
        has_chosen_gpus = job.local_ranks(machine) == 1 and any(map(job.is_ours, gpus))
        for gpu in unsound:
            is_unused = has_chosen_gpus and not job.is_ours(gpu) and not gpu.lost
            if faults[gpu.index]:
                yield self._faulty(gpu, faults[gpu.index], is_unused, advice)
            else:
                yield self._slowed(gpu, is_unused, advice)

    def _faulty(self, gpu: Gpu, faults: dict[str, Severity], is_unused: bool, advice: list[str]) -> Diagnosis:
        severity = max(faults.values())
        if severity is Severity.CRITICAL:
            explanation = "A faulty GPU crashes a job hours in, or silently corrupts its numbers."
        else:
            explanation = "The GPU has contained the error, which was before this run. More of them would end the run."
        suggestions = list(advice)
        if not gpu.remap_failed:
            suggestions.append(f"With no job on it, reset it: sudo nvidia-smi -r -i {gpu.index}")
        suggestions.append("If it recurs, have the GPU replaced, or rent another.")
        return self.diagnose(
            Severity.INFO if is_unused else severity,
            f"{job.gpu_label(gpu)} has {listed(list(faults))}",
            explanation=explanation,
            confidence=0.95,
            evidence=[Evidence(f"GPU {gpu.index}", fault) for fault in faults],
            suggestions=suggestions,
            subject=f"faults {gpu.uuid or gpu.index}",
        )

    def _slowed(self, gpu: Gpu, is_unused: bool, advice: list[str]) -> Diagnosis:
        seen = f"clock event reasons {gpu.clock_events:#x}"
        if gpu.temperature is not None:
            seen += f" at {gpu.temperature} C"
        return self.diagnose(
            Severity.INFO if is_unused else Severity.WARNING,
            f"{job.gpu_label(gpu)} is held back by {listed(_slowdowns(gpu))}",
            explanation="The GPU lowers its clocks when it is too hot or short of power.",
            evidence=[Evidence(f"GPU {gpu.index}", seen)],
            suggestions=[
                *advice,
                f"Check its cooling and power: nvidia-smi -q -i {gpu.index} -d PERFORMANCE,TEMPERATURE,POWER",
            ],
            subject=f"slowdown {gpu.uuid or gpu.index}",
        )


def _tells_its_health(gpu: Gpu) -> bool:
    return any(answer is not None for answer in (gpu.uncorrected_errors, gpu.remap_pending, gpu.clock_events))


def _faults(gpu: Gpu, run: Run) -> dict[str, Severity]:
    """Return each fault in words, with its severity."""
    device = Device(str(gpu.index))
    contains_errors = not gpu.capability or gpu.capability >= _CONTAINS_ERRORS
    of_old_error = Severity.WARNING if contains_errors else Severity.CRITICAL
    new_errors = _new_errors(gpu, device, run)
    faults: dict[str, Severity] = {}
    if gpu.lost or device in sampled(run, "gpu_lost"):
        faults["fallen off the bus"] = Severity.CRITICAL
    if new_errors > 0:
        faults[f"had {counted(new_errors, 'uncorrectable ECC error')} during this run"] = Severity.CRITICAL
    if gpu.uncorrected_errors:
        faults[counted(gpu.uncorrected_errors, "uncorrectable ECC error")] = of_old_error
    if gpu.remap_failed:
        faults["a failed row remapping"] = Severity.CRITICAL
    if gpu.remap_pending:
        faults["a pending row remapping"] = of_old_error
    return faults


def _new_errors(gpu: Gpu, device: Device, run: Run) -> int:
    """Return the number of uncorrectable ECC errors since the snapshot was taken."""
    errors = sampled(run, "gpu_errors").get(device)
    if not errors or gpu.uncorrected_errors is None:
        return 0
    return round(errors.values.max()) - gpu.uncorrected_errors


def _slowdowns(gpu: Gpu) -> list[str]:
    events = gpu.clock_events or 0
    is_cool = gpu.temperature is not None and gpu.temperature < _COOL
    if is_cool and events & _IDLE:
        events &= ~_SOFTWARE_THERMAL
    return [text for bit, text in _SLOWDOWNS.items() if events & bit]
