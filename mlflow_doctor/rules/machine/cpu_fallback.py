import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from mlflow_doctor.core.diagnosis import Diagnosis, Evidence, Severity
from mlflow_doctor.core.errors import NotChecked
from mlflow_doctor.core.evidence.loop import LoopCounts
from mlflow_doctor.core.evidence.machine import Gpu, Machine, Nvidia, Torch
from mlflow_doctor.core.run import Run
from mlflow_doctor.core.text import duration
from mlflow_doctor.rules.gauges import Device, sampled
from mlflow_doctor.rules.machine import job
from mlflow_doctor.rules.machine.base import MachineRule


class _Wheel(NamedTuple):
    """A build of torch: its CUDA version, and the compute capabilities of the GPUs that it runs on."""

    cuda: tuple[int, int]
    oldest_gpu: tuple[int, int]
    newest_gpu: tuple[int, int]


_WHEELS = (
    _Wheel(cuda=(13, 0), oldest_gpu=(7, 5), newest_gpu=(12, 1)),
    _Wheel(cuda=(12, 6), oldest_gpu=(5, 0), newest_gpu=(9, 0)),
    _Wheel(cuda=(12, 9), oldest_gpu=(7, 5), newest_gpu=(12, 1)),
)
"""The wheels that torch 2.13 has, best first."""
_USUAL_CUDA = 12
"""The major version that is assumed of a driver that does not tell its own."""
_IDLE_PERCENT = 5.0
"""A GPU that only draws a desktop is less busy than this."""


class _Cause(NamedTuple):
    """One reason why the job does not use the GPU, with its remedy."""

    subject: str
    problem: str
    evidence: Evidence
    suggestions: Sequence[str]
    severity: Severity = Severity.CRITICAL


@dataclass
class CpuFallback(MachineRule):
    """The job cannot use the GPU, or does not.

    Most scripts pick `"cuda" if torch.cuda.is_available() else "cpu"`, so a broken setup trains many times
    slower and reports no error. The cause is named: a CPU build of torch, a driver older than the build needs,
    a GPU that the build has no kernels for, a CUDA_VISIBLE_DEVICES that names no GPU, a driver that does not
    start or, once the loop is watched, a model that was never moved.

    It stays quiet on a machine with no GPU unless the settings ask for one, and when the CPU was chosen with
    CUDA_VISIBLE_DEVICES="", `use_cpu` or `no_cuda`. A small model on the CPU, or one beside a job that has
    touched the GPU, is info until it has trained for a minute while the GPU was idle. So is a param
    `device=cuda` on a machine with no GPU, since that is many a script's default.

    Each finding gives the command that mends its cause.

    During a run only what the job has imported counts, so a scikit-learn job hears nothing about torch. In a preflight
    and under `strict`, what is installed counts.

    Bad:

        model = Net()
        optimizer = torch.optim.AdamW(model.parameters())

    Mended:

        model = Net().to("cuda")
        optimizer = torch.optim.AdamW(model.parameters())
    """

    rule = "cpu-fallback"
    uses = ("loop", "usage", "loss")
    explains = ("gpu-idle",)

    min_parameters: int = 1_000_000
    """A model with fewer parameters may well be quicker on the CPU."""
    min_seconds: float = 60.0
    """Any model is worth moving once it has trained for this long beside an idle GPU."""

    def inspect(self, machine: Machine, run: Run) -> Iterator[Diagnosis]:
        torch = machine.torch
        if torch is None:
            raise NotChecked("PyTorch is not installed")
        if not job.uses_torch(machine, run):
            raise NotChecked("PyTorch was not imported")
        if torch.hip:
            raise NotChecked("only NVIDIA GPUs are checked, and this is a ROCm build of PyTorch")
        trained_elsewhere = any(device != "cpu" for device in job.trained_on(run))
        if job.chose_cpu(machine, run) or trained_elsewhere:
            return
        cause = _cause_in_machine(machine, torch, run) or self._never_moved(machine, run)
        if cause is None:
            return
        yield self.diagnose(
            cause.severity,
            cause.problem,
            explanation="Training on the CPU is many times slower, while a GPU that is paid for sits idle.",
            confidence=0.95 if cause.severity is Severity.CRITICAL else 0.8,
            evidence=[cause.evidence],
            suggestions=[*cause.suggestions, 'If the CPU is what you want, say so: export CUDA_VISIBLE_DEVICES=""'],
            subject=cause.subject,
        )

    def _never_moved(self, machine: Machine, run: Run) -> _Cause | None:
        gpus = job.visible_gpus(machine)
        if not gpus or job.trained_on(run) != ["cpu"]:
            return None
        count = run.evidence[LoopCounts].parameter_count
        # With CUDA in use, parameters on the CPU are usually offloaded on purpose.
        is_plain_mistake = count >= self.min_parameters and not job.is_on_gpu(machine, run)
        seconds = _seconds_trained(run)
        has_cost = seconds >= self.min_seconds and _is_idle(machine, run, gpus)
        is_meant = job.device_param(run) == "cpu" or job.backend(machine) == "gloo"
        matters = (is_plain_mistake or has_cost) and not is_meant
        seen = f"all {count:,} are on the CPU"
        if has_cost:
            seen += f", after {duration(seconds)}"
        return _Cause(
            subject="never-moved",
            problem=f"The model is trained on the CPU, though {job.gpu_label(gpus[0])} is available",
            evidence=Evidence("parameters", seen),
            suggestions=[
                'Call model.to("cuda") before you create the optimizer, and move each batch with .to("cuda").',
            ],
            severity=Severity.WARNING if matters else Severity.INFO,
        )


def _seconds_trained(run: Run) -> float:
    clocks = (series.times for series in run.curves if series.role and series.times is not None and len(series))
    return max((float(times.max() - times.min()) for times in clocks), default=0.0)


def _is_idle(machine: Machine, run: Run, gpus: list[Gpu]) -> bool:
    """Return whether no GPU of the job works, as one does whose optimizer is offloaded to the CPU."""
    percents = sampled(run, "gpu_percent")
    devices = [Device(str(gpu.index)) for gpu in gpus]
    idle = [percents[device].values.mean() < _IDLE_PERCENT for device in devices if device in percents]
    if job.is_on_gpu(machine, run):
        return bool(idle) and all(idle)
    # Any work on a GPU is another job's, and one idle GPU is enough.
    return not idle or any(idle)


def _cause_in_machine(machine: Machine, torch: Torch, run: Run) -> _Cause | None:
    """Return why torch cannot use a GPU on this machine, if it cannot."""
    if machine.cuda_test and not machine.cuda_test.error:
        return None
    if machine.nvidia.gpus:
        cause = _broken_setup(machine, torch)
    else:
        cause = _no_gpu(machine, run)
    if cause and job.imported_other_framework(machine) and LoopCounts not in run.evidence:
        return cause._replace(severity=Severity.INFO)  # torch may be there only to load data.
    return cause


def _no_gpu(machine: Machine, run: Run) -> _Cause | None:
    """Return the cause on a machine where NVML finds no GPU, if there should be one."""
    if job.is_on_gpu(machine, run):  # Jetson has CUDA and no NVML.
        return None
    seen = Evidence("NVML", machine.nvidia.error or "no device")
    if machine.nvidia.state == "mismatch":
        return _Cause(
            subject="mismatch",
            problem="The NVIDIA driver and its libraries are of different versions",
            evidence=seen,
            suggestions=["Reboot, so that the updated driver is loaded: sudo reboot", "Then check with: nvidia-smi"],
        )
    advice = [
        "Run nvidia-smi. If it fails, install the NVIDIA driver, or restart the instance.",
        "In Docker, start the container with --gpus all. Under Slurm, ask for --gres=gpu:1.",
    ]
    rented = job.variable_number(machine, "RUNPOD_GPU_COUNT")
    if rented:
        problem = f"This pod was rented with RUNPOD_GPU_COUNT={rented}, but no GPU answers"
        return _Cause(subject="no-gpu", problem=problem, evidence=seen, suggestions=advice)
    request = _request_for_gpu(machine, run)
    if request is None:
        return None
    setting, severity = request
    problem = f"{setting} asks for a GPU, but none was found"
    return _Cause(subject="no-gpu", problem=problem, evidence=seen, suggestions=advice, severity=severity)


def _request_for_gpu(machine: Machine, run: Run) -> tuple[str, Severity] | None:
    """Return the setting that asks for a GPU, in words, and how much it matters that there is none."""
    if machine.system.startswith("Darwin"):  # Scripts written for Linux set these whatever the machine.
        return None
    # A script that picks its GPU by this variable sets it on a laptop too.
    if "CUDA_VISIBLE_DEVICES" in machine.environment and "CUDA_VISIBLE_DEVICES" not in machine.set_by_script:
        return f"CUDA_VISIBLE_DEVICES={machine.environment['CUDA_VISIBLE_DEVICES']}", Severity.WARNING
    device = job.device_param(run)
    if device.startswith(("cuda", "gpu")):
        # Many scripts log a default of "cuda", and fall back on the CPU by design.
        return f"The param device={device}", Severity.INFO
    return None


def _broken_setup(machine: Machine, torch: Torch) -> _Cause | None:
    """Return the cause on a machine that has a GPU."""
    gpus = job.visible_gpus(machine)
    if not gpus and not torch.cuda_initialised:
        return _none_visible(machine)
    reinstall = _install_command(machine.nvidia, gpus)
    if not torch.cuda:
        return _Cause(
            subject="cpu-build",
            problem=f"PyTorch is a CPU build, so it cannot use {job.gpu_label(gpus[0])}",
            evidence=Evidence("torch", f"{torch.version}, built for the CPU"),
            suggestions=[reinstall],
        )
    return (
        _old_driver(machine, torch, reinstall)
        or _no_kernels(machine, torch, reinstall)
        or _failed_test(machine, reinstall)
    )


def _none_visible(machine: Machine) -> _Cause:
    gpus = machine.nvidia.gpus
    numbers = ",".join(str(gpu.index) for gpu in gpus)
    sound = [gpu for gpu in gpus if not job.has_faults(gpu)]
    return _Cause(
        subject="visible-devices",
        problem=f"CUDA_VISIBLE_DEVICES={machine.environment['CUDA_VISIBLE_DEVICES']} leaves no GPU visible",
        evidence=Evidence("NVML", f"the GPUs of this machine are {numbers}"),
        suggestions=[job.command_to_select(sound or gpus)],
    )


def _old_driver(machine: Machine, torch: Torch, reinstall: str) -> _Cause | None:
    nvidia = machine.nvidia
    if not nvidia.cuda or not torch.cuda or torch.cuda_initialised:
        return None
    # Within one major version, CUDA runs on any driver.
    needed = _major(torch.cuda)
    may_work_anyway = nvidia.forward_compatible and machine.cuda_test is None
    if _major(nvidia.cuda) >= needed or may_work_anyway:
        return None
    return _Cause(
        subject="old-driver",
        problem=f"Driver {nvidia.driver} supports CUDA {nvidia.cuda}, and this PyTorch needs CUDA {needed}",
        evidence=Evidence("torch", f"{torch.version}, built for CUDA {torch.cuda}"),
        suggestions=[reinstall, f"Or install a driver for CUDA {needed}."],
    )


def _no_kernels(machine: Machine, torch: Torch, reinstall: str) -> _Cause | None:
    architectures = torch.architectures
    if not architectures and machine.cuda_test:
        architectures = machine.cuda_test.architectures
    gpus = job.visible_gpus(machine)
    if not architectures or not gpus or not job.is_order_known(machine):
        return None
    if any(_has_kernels(architectures, gpu) for gpu in gpus):
        return None
    major, minor = gpus[0].capability or (0, 0)
    return _Cause(
        subject="architecture",
        problem=f"This PyTorch has no kernels for {job.gpu_label(gpus[0])}, which is sm_{major}{minor}",
        evidence=Evidence("torch", f"built for {' '.join(architectures)}"),
        suggestions=[reinstall],
    )


def _failed_test(machine: Machine, reinstall: str) -> _Cause | None:
    test = machine.cuda_test
    if test is None or not test.error:
        return None
    if "out of memory" in test.error:  # That is for gpu-busy to say.
        return None
    return _Cause(
        subject="cuda-test",
        problem="A small computation on the GPU failed",
        evidence=Evidence("CUDA", test.error),
        suggestions=["Run nvidia-smi. If it fails too, restart the instance, or rent another.", reinstall],
    )


def _major(version: str) -> int:
    digits = re.search(r"\d+", version)
    if digits is None:
        return 0
    return int(digits[0])


def _has_kernels(architectures: Sequence[str], gpu: Gpu) -> bool:
    """Return whether a build runs on a GPU.

    Machine code runs on later GPUs of its own major version, and PTX (`compute_`) on any later GPU.
    """
    if not gpu.capability:
        return True
    for kind, major, minor in re.findall(r"(sm|compute)_(\d+)(\d)", " ".join(architectures)):
        is_new_enough = gpu.capability >= [int(major), int(minor)]
        if is_new_enough and (kind == "compute" or int(major) == gpu.capability[0]):
            return True
    return False


def _install_command(nvidia: Nvidia, gpus: Sequence[Gpu]) -> str:
    """Return the advice that installs a build of torch for this driver and these GPUs."""
    capabilities = [tuple(gpu.capability) for gpu in gpus if gpu.capability]
    newest_major = _major(nvidia.cuda) if nvidia.cuda else _USUAL_CUDA
    for wheel in _WHEELS:
        major, minor = wheel.cuda
        suits_gpus = all(wheel.oldest_gpu <= each <= wheel.newest_gpu for each in capabilities)
        if major <= newest_major and suits_gpus:
            command = f"python -m uv pip install --reinstall-package torch torch --torch-backend=cu{major}{minor}"
            return f"Install the build for CUDA {major}.{minor}: pip install uv && {command}"
    return "Update the NVIDIA driver, then install the build of PyTorch for this GPU from pytorch.org."
