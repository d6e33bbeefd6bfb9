"""Turns references into evidence, and reads those that are files: an invariants file, or the log of a good run."""

from __future__ import annotations

import re
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from mlflow_doctor.analysis.compare.profile import COMPARED_ROLES, profile_of
from mlflow_doctor.analysis.invariants import file
from mlflow_doctor.analysis.invariants.infer import ReferenceFacts, as_facts, infer
from mlflow_doctor.core.collector import Collector, RunContext
from mlflow_doctor.core.config import Config
from mlflow_doctor.core.curves import Curves
from mlflow_doctor.core.diagnosis import Diagnosis
from mlflow_doctor.core.errors import DoctorError, InputError, describe
from mlflow_doctor.core.evidence.facts import Fact
from mlflow_doctor.core.evidence.loop import LoopCounts
from mlflow_doctor.core.evidence.measurement import Measurement, Missing
from mlflow_doctor.core.evidence.references import References, RunProfile
from mlflow_doctor.core.log import only_run
from mlflow_doctor.core.run import Run
from mlflow_doctor.core.signals import reraise_if_from_signal
from mlflow_doctor.engine.notices import FAILURES
from mlflow_doctor.engine.registry import registry
from mlflow_doctor.engine.run_ids import is_link, is_run_id, run_id_in

_INVARIANTS_KEY = re.compile(rb'"(invariants|learned_from)"\s*:')
_HEAD_BYTES = 4096


@dataclass(frozen=True)
class Reference:
    """One reference that has been read, or could not be."""

    profile: RunProfile | None = None
    """None for an invariants file."""
    observations: Sequence[ReferenceFacts] = ()
    problem: str | None = None


def reference_from(run: Run, name: str, diagnoses: Sequence[Diagnosis] | None = None) -> Reference:
    """Return a good run as a reference. `diagnoses` is None if it was never judged."""
    profile = profile_of(run, name, diagnoses)
    if LoopCounts not in run.evidence:
        return Reference(profile)
    return Reference(profile, [ReferenceFacts([name], run.evidence.all(Fact))])


def as_evidence(references: Sequence[Reference]) -> list[Measurement]:
    """Return the one record of all the references, or the reason why none could be read."""
    if not references:
        return []
    problems = [each.problem for each in references if each.problem]
    if len(problems) == len(references):
        return [Missing(References.kind, "; ".join(problems))]
    together = References(
        invariants=infer(source for each in references for source in each.observations),
        runs=[each.profile for each in references if each.profile],
        unread=problems,
        unobserved=[each.profile.name for each in references if each.profile and not each.observations],
    )
    return [together]


class FileReferences(Collector):
    """Reads the files of the `reference` setting at once, and raises InputError for one that it cannot."""

    name = References.kind

    def __init__(self, context: RunContext) -> None:
        for entry in context.config.reference:
            if is_link(entry):
                entry = run_id_in(entry)
            if is_run_id(entry):
                raise InputError(
                    f"The reference {entry} is a run id, and no tracking store is in use here. "
                    f"Make a file of it with `mlflow-doctor learn {entry} -o invariants.json`."
                )
        self._evidence = as_evidence([read_file(entry, context.config) for entry in context.config.reference])

    def collect(self, wait: bool) -> list[Measurement]:
        return self._evidence


def read_file(entry: str, config: Config, folder: Path = Path()) -> Reference:
    """Return the reference in a file. A relative `entry` is looked for in `folder`."""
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
    if not any(run.series(role) for role in COMPARED_ROLES):
        raise InputError(f"The reference {entry} holds no loss or score. Name it with --role loss=COLUMN.")
    return reference_from(run, entry)


def _holds_invariants(path: Path) -> bool:
    with path.open("rb") as opened:
        return _INVARIANTS_KEY.search(opened.read(_HEAD_BYTES)) is not None
