import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from mlflow_doctor.core.diagnosis import Diagnosis, Evidence, Severity
from mlflow_doctor.core.errors import NotChecked
from mlflow_doctor.core.evidence.loop import LoopCounts
from mlflow_doctor.core.evidence.machine import Gpu, Machine, Torch
from mlflow_doctor.core.run import Run
from mlflow_doctor.core.text import duration
from mlflow_doctor.rules.gauges import Device, sampled
from mlflow_doctor.rules.machine import job
from mlflow_doctor.rules.machine.base import MachineRule

_WHEELS = (((13, 0), (7, 5), (12, 1)), ((12, 6), (5, 0), (9, 0)), ((12, 9), (7, 5), (12, 1)))
"""The CUDA versions for which torch 2.13 has wheels, best first, with the oldest and the newest GPU of each."""
_USUAL_CUDA = 12
"""The major version that is assumed of a driver that does not tell its own."""
_IDLE_PERCENT = 5.0
"""A GPU that only draws a desktop is less busy than this."""


class _Cause(NamedTuple):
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
    touched the GPU, is info until it has trained for a minute while the GPU was idle.

    Each finding gives the command that mends its cause.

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
        if torch is None or not job.uses_torch(machine, run):
            raise NotChecked("PyTorch was not imported" if torch else "PyTorch is not installed")
        if torch.hip:
            raise NotChecked("only NVIDIA GPUs are checked, and this is a ROCm build of PyTorch")
        if job.chose_cpu(machine, run) or set(job.trained_on(run)) - {"cpu"}:
            return
        cause = _setup(machine, torch, run) if machine.nvidia.gpus else _no_gpu(machine, run)
        if cause and {"tensorflow", "jax"}.intersection(machine.imported) and LoopCounts not in run.evidence:
            cause = cause._replace(severity=Severity.INFO)  # torch may be there only to load data
        if cause := cause or self._never_moved(machine, run):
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
        is_meant = job.device_param(run) == "cpu" or bool(machine.torch and machine.torch.backend == "gloo")
        return _Cause(
            "never-moved",
            f"The model is trained on the CPU, though {job.gpu_label(gpus[0])} is available",
            Evidence(
                "parameters", f"all {count:,} are on the CPU" + (f", after {duration(seconds)}" if has_cost else "")
            ),
            ['Call model.to("cuda") before you create the optimizer, and move each batch with .to("cuda").'],
            Severity.WARNING if (is_plain_mistake or has_cost) and not is_meant else Severity.INFO,
        )


def _seconds_trained(run: Run) -> float:
    clocks = (series.times for series in run.curves if series.role and series.times is not None and len(series))
    return max((float(times.max() - times.min()) for times in clocks), default=0.0)


def _is_idle(machine: Machine, run: Run, gpus: list[Gpu]) -> bool:
    """Whether no GPU of the job works, as one does whose optimizer is offloaded to the CPU."""
    percents = sampled(run, "gpu_percent")
    known = [percents[device] for gpu in gpus if (device := Device(str(gpu.index))) in percents]
    if not job.is_on_gpu(machine, run):  # any work on a GPU is another job's, and one idle GPU is enough
        return not known or any(each.values.mean() < _IDLE_PERCENT for each in known)
    return bool(known) and all(each.values.mean() < _IDLE_PERCENT for each in known)


def _no_gpu(machine: Machine, run: Run) -> _Cause | None:
    nvidia, environment, test = machine.nvidia, machine.environment, machine.cuda_test
    if job.is_on_gpu(machine, run) or (test and not test.error):  # Jetson has CUDA and no NVML
        return None
    seen = Evidence("NVML", nvidia.error or "no device")
    if nvidia.state == "mismatch":
        advice = ["Reboot, so that the updated driver is loaded: sudo reboot", "Then check with: nvidia-smi"]
        return _Cause("mismatch", "The NVIDIA driver and its libraries are of different versions", seen, advice)
    advice = [
        "Run nvidia-smi. If it fails, install the NVIDIA driver, or restart the instance.",
        "In Docker, start the container with --gpus all. Under Slurm, ask for --gres=gpu:1.",
    ]
    if count := job.variable_number(machine, "RUNPOD_GPU_COUNT"):
        return _Cause("no-gpu", f"This pod was rented with RUNPOD_GPU_COUNT={count}, but no GPU answers", seen, advice)
    if machine.system.startswith("Darwin"):  # scripts written for Linux set these whatever the machine
        return None
    if "CUDA_VISIBLE_DEVICES" in environment:
        request = f"CUDA_VISIBLE_DEVICES={environment['CUDA_VISIBLE_DEVICES']}"
    elif job.device_param(run).startswith(("cuda", "gpu")):
        request = f"The param device={job.device_param(run)}"
    else:
        return None
    return _Cause("no-gpu", f"{request} asks for a GPU, but none was found", seen, advice, Severity.WARNING)


def _setup(machine: Machine, torch: Torch, run: Run) -> _Cause | None:
    nvidia, test, gpus = machine.nvidia, machine.cuda_test, job.visible_gpus(machine)
    if test and not test.error:
        return None
    works = torch.cuda_initialised
    if not gpus and not works:
        numbers = ",".join(str(gpu.index) for gpu in nvidia.gpus)
        return _Cause(
            "visible-devices",
            f"CUDA_VISIBLE_DEVICES={machine.environment['CUDA_VISIBLE_DEVICES']} leaves no GPU visible",
            Evidence("NVML", f"the GPUs of this machine are {numbers}"),
            [job.command_to_select([gpu for gpu in nvidia.gpus if not job.has_faults(gpu)] or nvidia.gpus)],
        )
    build = Evidence("torch", f"{torch.version}, built for " + (f"CUDA {torch.cuda}" if torch.cuda else "the CPU"))
    reinstall = _install_command(nvidia.cuda, gpus)
    if not torch.cuda:
        problem = f"PyTorch is a CPU build, so it cannot use {job.gpu_label(gpus[0])}"
        return _Cause("cpu-build", problem, build, [reinstall])
    # Within one major version, CUDA runs on any driver.
    needed = _version(torch.cuda)[0]
    if nvidia.cuda and _version(nvidia.cuda)[0] < needed and not works and (test or not nvidia.forward_compatible):
        problem = f"Driver {nvidia.driver} supports CUDA {nvidia.cuda}, and this PyTorch needs CUDA {needed}"
        return _Cause("old-driver", problem, build, [reinstall, f"Or install a driver for CUDA {needed}."])
    architectures = torch.architectures or (test and test.architectures) or []
    if (
        architectures
        and gpus
        and not any(_has_kernels(architectures, gpu) for gpu in gpus)
        and job.is_order_known(machine)
    ):
        major, minor = gpus[0].capability or (0, 0)
        problem = f"This PyTorch has no kernels for {job.gpu_label(gpus[0])}, which is sm_{major}{minor}"
        return _Cause("architecture", problem, Evidence("torch", f"built for {' '.join(architectures)}"), [reinstall])
    if test and "out of memory" not in (test.error or ""):  # that is for gpu-busy to say
        advice = ["Run nvidia-smi. If it fails too, restart the instance, or rent another.", reinstall]
        return _Cause("cuda-test", "A small computation on the GPU failed", Evidence("CUDA", test.error or ""), advice)
    return None


def _version(text: str) -> tuple[int, ...]:
    return tuple(int(part) for part in re.findall(r"\d+", text)) or (0,)


def _has_kernels(architectures: Sequence[str], gpu: Gpu) -> bool:
    """Machine code runs on later GPUs of its own major version, and PTX (`compute_`) on any later GPU."""
    if not gpu.capability:
        return True
    for kind, major, minor in re.findall(r"(sm|compute)_(\d+)(\d)", " ".join(architectures)):
        if [int(major), int(minor)] <= gpu.capability and (kind == "compute" or int(major) == gpu.capability[0]):
            return True
    return False


def _install_command(driver_cuda: str | None, gpus: Sequence[Gpu]) -> str:
    capabilities = [tuple(gpu.capability) for gpu in gpus if gpu.capability]
    newest_major = _version(driver_cuda)[0] if driver_cuda else _USUAL_CUDA
    for (major, minor), oldest, newest in _WHEELS:
        if major <= newest_major and all(oldest <= each <= newest for each in capabilities):
            command = f"python -m uv pip install --reinstall-package torch torch --torch-backend=cu{major}{minor}"
            return f"Install the build for CUDA {major}.{minor}: pip install uv && {command}"
    return "Update the NVIDIA driver, then install the build of PyTorch for this GPU from pytorch.org."
