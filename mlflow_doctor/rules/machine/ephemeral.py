"""What the two rules about a rented machine's disk share."""

import shlex

from mlflow_doctor.core.diagnosis import Evidence
from mlflow_doctor.core.errors import NotChecked
from mlflow_doctor.core.evidence.machine import DiskPlace, Machine, Provider


def provider_of(machine: Machine) -> Provider:
    if machine.provider is None:
        raise NotChecked("this is not a RunPod, Vast.ai or Lambda machine")
    return machine.provider


def disk_of(provider: Provider) -> str:
    return f"a disk that {provider.name} wipes when the instance is {provider.wiped_when}"


def on_volume(provider: Provider, name: str, prefix: str = "") -> str:
    """A path on the lasting disk, ready for a shell."""
    return shlex.quote(f"{prefix}{provider.volume or '/workspace'}/{name}")


def attach_volume(provider: Provider) -> list[str]:
    return [] if provider.volume else ["No volume is mounted, not even at /workspace. First attach one there."]


def where(place: DiskPlace, provider: Provider) -> Evidence:
    volume = f"the volume is {provider.volume}" if provider.volume else "no volume is mounted"
    return Evidence(place.path, f"on the filesystem mounted at {place.mount}; {volume}")
