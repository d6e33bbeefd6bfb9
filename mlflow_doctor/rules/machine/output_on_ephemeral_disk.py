from collections.abc import Iterator
from dataclasses import dataclass

from mlflow_doctor.core.diagnosis import Diagnosis, Severity
from mlflow_doctor.core.evidence.machine import Machine, Provider
from mlflow_doctor.core.run import Run
from mlflow_doctor.rules.machine import ephemeral
from mlflow_doctor.rules.machine.base import MachineRule

_NAMES = {
    "output": "The output folder",
    "working": "The working folder",
    "store": "The MLflow store",
    "artifacts": "MLflow's artifact folder",
}


@dataclass
class OutputOnEphemeralDisk(MachineRule):
    """Checkpoints, or the MLflow store itself, are on a rented machine's ephemeral disk.

    When the instance stops, is pre-empted or runs out of credit, the results of the whole job go with it.

    It looks at the `output_dir` param (or else the working folder), a local tracking store and a local
    artifact folder, and tells their disks from the real mounts. It is only info on a machine that has no
    volume and keeps its disk until it is destroyed.

    Move them to the volume, or log to a tracking server.

    RunPod and Vast.ai are known by the variables and files that they leave, and Lambda by a filesystem under
    `/lambda/nfs`. Params such as `save_dir` and `checkpoint_dir` count as the output folder too.

    Bad:

        $ python train.py --output_dir /root/outputs

    Mended:

        $ python train.py --output_dir /workspace/outputs
    """

    rule = "output-on-ephemeral-disk"

    def inspect(self, machine: Machine, run: Run) -> Iterator[Diagnosis]:
        provider = ephemeral.provider_of(machine)
        matters = provider.volume or provider.wiped_when == "stopped"
        lost = {place.kind: place for place in machine.places if place.ephemeral and place.kind in _NAMES}
        if not (machine.settled or run.finished):  # A param may yet say that outputs go elsewhere.
            lost.pop("working", None)
        for kinds in (("output", "working"), ("store", "artifacts")):
            places = [lost[kind] for kind in kinds if kind in lost]
            if not places:
                continue
            fixes = [_fix(place.kind, provider) for place in places]
            yield self.diagnose(
                Severity.WARNING if matters else Severity.INFO,
                f"{_NAMES[places[0].kind]} is on {ephemeral.disk_of(provider)}",
                explanation="Whatever the job saves there is lost with the instance.",
                confidence=0.9,
                evidence=[ephemeral.where(place, provider) for place in places],
                suggestions=[*ephemeral.attach_volume(provider), *fixes],
                subject=kinds[0],  # The path would not do, since it differs from trial to trial.
            )


def _fix(kind: str, provider: Provider) -> str:
    if kind == "store":
        uri = ephemeral.on_volume(provider, "mlflow.db", prefix="sqlite:///")
        return f"export MLFLOW_TRACKING_URI={uri}"
    if kind == "artifacts":
        location = f"{ephemeral.volume_of(provider)}/mlruns"
        return f"Log to a new experiment: mlflow.create_experiment(name, artifact_location={location!r})"
    folder = ephemeral.on_volume(provider, "outputs")
    return f"Save to the volume, as with --output_dir {folder}, or start the job there."
