from collections.abc import Iterator
from dataclasses import dataclass

from mlflow_doctor.core.diagnosis import Diagnosis, Severity
from mlflow_doctor.core.errors import NotChecked
from mlflow_doctor.core.evidence.machine import Machine
from mlflow_doctor.core.run import Run
from mlflow_doctor.rules.machine import ephemeral, job
from mlflow_doctor.rules.machine.base import MachineRule

_FOLDERS = {"HF_HOME": "huggingface", "HF_HUB_CACHE": "huggingface/hub", "HF_DATASETS_CACHE": "huggingface/datasets"}


@dataclass
class CacheOnEphemeralDisk(MachineRule):
    """The Hugging Face cache is on a rented machine's ephemeral disk.

    Models and datasets are then downloaded again after each restart, at the GPU's hourly price, and they can
    fill a container disk that is often only a few tens of gigabytes.

    The disk is told from the real mounts, with links followed, so a /workspace that is only a folder does not
    pass. It is a warning where stopping wipes the disk (RunPod), and info where only destroying does.

    Set HF_HOME to a folder on the volume before the job starts.

    Bad:

        $ python train.py

    Mended:

        $ HF_HOME=/workspace/huggingface python train.py
    """

    rule = "cache-on-ephemeral-disk"

    def inspect(self, machine: Machine, run: Run) -> Iterator[Diagnosis]:
        provider = ephemeral.provider_of(machine)
        caches = [place for place in job.places_in_use(machine) if place.kind == "cache"]
        if not caches:
            raise NotChecked("no Hugging Face library was imported")
        lost = [place for place in caches if place.ephemeral]
        if not lost:
            return
        variables = dict.fromkeys(place.variable or "HF_HOME" for place in lost)
        exports = [f"export {name}={ephemeral.on_volume(provider, _FOLDERS[name])}" for name in variables]
        yield self.diagnose(
            Severity.WARNING if provider.wiped_when == "stopped" else Severity.INFO,
            f"The Hugging Face cache is on {ephemeral.disk_of(provider)}",
            explanation="Models and datasets will be downloaded again each time, and may fill that disk.",
            confidence=0.9,
            evidence=[ephemeral.where(place, provider) for place in lost],
            suggestions=[*ephemeral.attach_volume(provider), *exports],
            subject=lost[0].path,
        )
