import shlex
from collections.abc import Iterator
from dataclasses import dataclass

from mlflow_doctor.core.diagnosis import Diagnosis, Evidence, Severity
from mlflow_doctor.core.errors import NotChecked
from mlflow_doctor.core.evidence.loop import LoopCounts
from mlflow_doctor.core.evidence.machine import GIB, DiskPlace, Machine
from mlflow_doctor.core.run import Run
from mlflow_doctor.core.text import size
from mlflow_doctor.rules.machine import job
from mlflow_doctor.rules.machine.base import MachineRule

_USES = {
    "output": "the output folder",
    "working": "the working folder",
    "store": "the MLflow store",
    "artifacts": "MLflow's artifacts",
    "cache": "the Hugging Face cache",
}
_BYTES_PER_WEIGHT = 2
"""The least that a saved model takes: half precision, and no optimizer state."""
_LEAST_FREE = 2 * GIB
"""One checkpoint or download often takes this much."""
_LEAST_FREE_SHARE = 1 / 10
"""A small disk needs only this share of its size."""
_FULL_SHARE = 1 / 20
"""Below this share of that limit, even logs will soon fill the disk."""


@dataclass
class LowDisk(MachineRule):
    """A disk that the job writes to is nearly full.

    A full disk ends the run at its first checkpoint, and can leave that checkpoint and the MLflow store broken.

    It warns below 2 GiB (on a small disk, below a tenth of it), or when the output folder has no room for one
    copy of the model's weights. Below a twentieth of that limit it is critical.

    Delete old checkpoints and cached models, or write to a larger disk.

    Bad:

        $ python train.py --output_dir /tmp/out

    Mended:

        $ python train.py --output_dir /data/out --save_total_limit 2
    """

    rule = "low-disk"
    uses = ("loop",)

    min_free_gb: float | None = None
    """A plain limit in GiB, in place of the default one."""

    def inspect(self, machine: Machine, run: Run) -> Iterator[Diagnosis]:
        by_mount: dict[str, list[DiskPlace]] = {}
        for place in job.places_in_use(machine):
            if place.free is not None:
                by_mount.setdefault(place.mount, []).append(place)
        if not by_mount:
            raise NotChecked("the disks do not tell their free space")
        counts = run.evidence.get(LoopCounts) or LoopCounts()
        weights = _BYTES_PER_WEIGHT * counts.parameter_count
        for mount, places in by_mount.items():
            yield from self._disk(mount, places, weights)

    def _disk(self, mount: str, places: list[DiskPlace], weights: int) -> Iterator[Diagnosis]:
        """Judge one disk. `weights` is the least that a copy of the model takes, in bytes."""
        free = places[0].free or 0
        total = places[0].total or 0
        limit = self._limit(total)
        by_kind = {place.kind: place for place in places}
        if "output" in by_kind and free < weights:
            explanation = f"The model's weights alone take at least {size(weights)}."
        elif free < limit:
            explanation = "The next checkpoint or download may fill it, and end the run."
        else:
            return
        uses = [Evidence(place.path, _USES[kind]) for kind, place in by_kind.items()]
        yield self.diagnose(
            Severity.CRITICAL if free < limit * _FULL_SHARE else Severity.WARNING,
            f"Only {size(free)} is free on the disk that holds {_USES[places[0].kind]}",
            explanation=explanation,
            confidence=0.9,
            evidence=[Evidence(mount, f"{size(free)} free of {size(total)}"), *uses],
            suggestions=[
                "Keep fewer checkpoints (save_total_limit=2), or write to a larger disk.",
                f"See what takes the space: du -xh -d 2 {shlex.quote(mount)} | sort -h | tail",
            ],
            subject=mount,
        )

    def _limit(self, total: int) -> float:
        if self.min_free_gb is not None:
            return self.min_free_gb * GIB
        return min(_LEAST_FREE, total * _LEAST_FREE_SHARE)
