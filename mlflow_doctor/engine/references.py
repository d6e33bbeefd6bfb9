"""References that are files: an invariants file, or the log of a good run."""

from __future__ import annotations

import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from mlflow_doctor.analysis.compare.profile import BASELINES, RunProfile, profile_of
from mlflow_doctor.analysis.invariants import file
from mlflow_doctor.analysis.invariants.infer import as_facts
from mlflow_doctor.analysis.invariants.references import Reference, as_evidence, from_run
from mlflow_doctor.core.collector import Collector, RunContext
from mlflow_doctor.core.config import Config
from mlflow_doctor.core.curves import Curves
from mlflow_doctor.core.errors import DoctorError, InputError, describe
from mlflow_doctor.core.log import only_run
from mlflow_doctor.core.run import Run
from mlflow_doctor.core.signals import reraise_if_from_signal
from mlflow_doctor.engine.notices import FAILURES
from mlflow_doctor.engine.registry import registry

_RUN_ID = re.compile(r"[0-9a-f]{32}")
_INVARIANTS_KEY = re.compile(rb'"(invariants|learned_from)"\s*:')


@dataclass(frozen=True)
class ProfiledReference(Reference):
    profile: RunProfile | None = None


def reference_from(run: Run, name: str, **about: Any) -> Reference:
    """`about` holds the `diagnoses` and `datasets` of `profile_of`."""
    reference = from_run(name, run.curves, run.params, run.evidence)
    return ProfiledReference(reference.run, reference.observations, profile=profile_of(run, name, **about))


def references_evidence(references: Sequence[Reference]) -> dict[str, Any]:
    profiles = [each.profile for each in references if isinstance(each, ProfiledReference)]
    return as_evidence(references) | ({BASELINES: profiles} if profiles else {})


class FileReferences(Collector):
    """Reads them at once, and raises InputError for one that it cannot."""

    def __init__(self, context: RunContext) -> None:
        for entry in context.config.reference:
            if is_run_id(entry):
                raise InputError(
                    f"The reference {entry} is a run id, and no tracking store is in use here. "
                    f"Make a file of it with `mlflow-doctor learn {entry} -o invariants.json`."
                )
        self._evidence = references_evidence([read_file(entry, context.config) for entry in context.config.reference])

    def collect(self, wait: bool) -> Mapping[str, Any]:
        return self._evidence


def is_run_id(entry: str) -> bool:
    return _RUN_ID.fullmatch(entry) is not None and not Path(entry).exists()


def read_file(entry: str, config: Config, folder: Path = Path()) -> Reference:
    """A relative `entry` is looked for in `folder`."""
    path = folder / Path(entry).expanduser()
    try:
        if not path.exists():
            raise InputError(f"The reference {entry} is neither a file nor a run id.")
        if path.is_file() and _holds_invariants(path):
            invariants = file.from_text(path.read_bytes(), entry)
            return Reference(observations=[as_facts(each) for each in invariants])
        log = only_run(registry().read_log(path), f"The reference {entry}")
    except DoctorError:
        raise
    except FAILURES as error:
        reraise_if_from_signal()
        raise InputError(f"The reference {entry} could not be read: {describe(error)}") from error
    run = Run(entry, curves=Curves(log.series, config.roles), params=log.params)
    reference = reference_from(run, entry, diagnoses=None)
    if reference.run is None or not reference.run["curves"]:
        raise InputError(f"The reference {entry} holds no loss or score. Name it with --role loss=COLUMN.")
    return reference


def _holds_invariants(path: Path) -> bool:
    with path.open("rb") as opened:
        return _INVARIANTS_KEY.search(opened.read(4096)) is not None
