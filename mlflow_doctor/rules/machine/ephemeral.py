"""What the two rules about a rented machine's disk share."""

import shlex

from mlflow_doctor.core.diagnosis import Evidence
from mlflow_doctor.core.errors import NotChecked
from mlflow_doctor.core.evidence.machine import DiskPlace, Machine, Provider


def provider_of(machine: Machine) -> Provider:
    """Return the company that the machine is rented from. Raises NotChecked if there is none."""
    if machine.provider is None:
        raise NotChecked("this is not a RunPod, Vast.ai or Lambda machine")
    return machine.provider


def disk_of(provider: Provider) -> str:
    """Return the words for a provider's ephemeral disk."""
    return f"a disk that {provider.name} wipes when the instance is {provider.wiped_when}"


def volume_of(provider: Provider) -> str:
    """Return where the lasting disk is mounted, or where one should be."""
    return provider.volume or "/workspace"


def on_volume(provider: Provider, name: str, prefix: str = "") -> str:
    """Return a path on the lasting disk, ready for a shell."""
    return shlex.quote(f"{prefix}{volume_of(provider)}/{name}")


def attach_volume(provider: Provider) -> list[str]:
    """Return the advice to attach a volume, if none is mounted."""
    if provider.volume:
        return []
    return ["No volume is mounted, not even at /workspace. First attach one there."]


def where(place: DiskPlace, provider: Provider) -> Evidence:
    """Return the evidence of which disk a place is on."""
    if provider.volume:
        volume = f"the volume is {provider.volume}"
    else:
        volume = "no volume is mounted"
    return Evidence(place.path, f"on the filesystem mounted at {place.mount}; {volume}")
