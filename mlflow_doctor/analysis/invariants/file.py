"""The invariants file: JSON with one invariant a line, so that it reads and diffs well in git.

It has a `schema_version`, and the references' ids in `learned_from`. An invariant's `kind`, `subject`, `when` and
`value` are checked, while `says`, `observed` and `references` are for the reader. Deleting its line drops it.
"""

from __future__ import annotations

import json
from collections.abc import Sequence

from mlflow_doctor.analysis.invariants.kinds import KINDS
from mlflow_doctor.core import storage
from mlflow_doctor.core.errors import InputError, did_you_mean
from mlflow_doctor.core.evidence.measurement import decode, encode
from mlflow_doctor.core.evidence.references import Invariant

SCHEMA_VERSION = 1
_FIELDS = {"says": str, "kind": str, "subject": str, "when": str, "value": str, "observed": int, "references": list}
_TYPE_NAMES = {str: "a str", int: "a whole number", list: "a list"}


def to_text(invariants: Sequence[Invariant], run_ids: Sequence[str]) -> str:
    lines = ",\n".join(f"    {json.dumps(encode(each), ensure_ascii=False, allow_nan=False)}" for each in invariants)
    head = f'  "schema_version": {SCHEMA_VERSION},\n  "learned_from": {json.dumps(list(run_ids))},\n'
    return f'{{\n{head}  "invariants": [\n{lines}\n  ]\n}}\n'


def from_text(text: str | bytes, what: str) -> list[Invariant]:
    entries = storage.check_version(storage.loads(text, what), SCHEMA_VERSION, what).get("invariants")
    if not isinstance(entries, list):
        raise InputError(f"{what} has no list of invariants. `mlflow-doctor learn` writes one.")
    return [_checked(entry, f"Invariant {position} of {what}") for position, entry in enumerate(entries, 1)]


def _checked(entry: object, what: str) -> Invariant:
    if not isinstance(entry, dict):
        raise InputError(f"{what} is not an object.")
    for name, kind in _FIELDS.items():
        if not isinstance(entry.get(name), kind):
            raise InputError(f"{what} needs {name!r}, as {_TYPE_NAMES[kind]}.")
    if not all(isinstance(name, str) for name in entry["references"]):
        raise InputError(f"{what} needs names in 'references'.")
    if entry["kind"] not in KINDS:
        hint = did_you_mean(entry["kind"], KINDS) or " A newer release may have written it."
        raise InputError(f"{what} is of the unknown kind {entry['kind']!r}.{hint}")
    is_range = "low" in entry or KINDS[entry["kind"]].slack
    if is_range and not all(isinstance(entry.get(end), int | float) for end in ("low", "high")):
        raise InputError(f"{what} needs the numbers 'low' and 'high'.")
    return decode(Invariant, entry)
