"""`evidence.json`: the store as a file, and the upgrade of its first version."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from typing import Any

from mlflow_doctor.core import storage
from mlflow_doctor.core.errors import InputError, describe
from mlflow_doctor.core.evidence.data import Data
from mlflow_doctor.core.evidence.loop import LoopCounts
from mlflow_doctor.core.evidence.measurement import Missing
from mlflow_doctor.core.evidence.process import Ending
from mlflow_doctor.core.evidence.store import Encoded, EvidenceStore, Gathered, MeasuredSeries
from mlflow_doctor.core.evidence.upgrade_loop import upgrade_loop

SCHEMA_VERSION = 2
_BUILT_IN_ORIGINS = ("ending", "machine", "usage", "data", "importance", "loop")
"""Those of version 1. A plugin could store any value under a name of its own."""


def to_text(evidence: EvidenceStore) -> str:
    return storage.dumps({"schema_version": SCHEMA_VERSION, "evidence": evidence.to_dict()}, indent=None)


def from_text(text: str | bytes, what: str) -> EvidenceStore:
    """Return the evidence in a file of any version. `what` names the file in errors."""
    document = storage.check_version(storage.loads(text, what), SCHEMA_VERSION, what)
    stored = document.get("evidence")
    if not isinstance(stored, dict):
        raise InputError(f"{what} holds no evidence.")
    try:
        if document["schema_version"] == 1:
            return upgrade(stored)
        return EvidenceStore.from_dict(stored)
    except InputError:
        raise
    except (AttributeError, LookupError, TypeError, ValueError) as error:
        raise InputError(f"{what} holds no evidence that can be read ({describe(error)}).") from error


def upgrade(version_1: Mapping[str, Any]) -> EvidenceStore:
    """Return the evidence of version 1, which had one dictionary for each origin."""
    evidence = EvidenceStore()
    for origin, found in version_1.items():
        evidence.put(origin, _upgrade_origin(origin, found))
    return evidence


def _upgrade_origin(origin: str, found: Any) -> Iterator[Gathered]:
    """Yield what one dictionary held. Its name becomes the kind, so a plugin's new class reads its old evidence."""
    if not isinstance(found, Mapping):
        if origin in _BUILT_IN_ORIGINS:
            raise TypeError(f"{origin!r} is not an object")
        yield Encoded(origin, {"value": found})
        return
    if "unavailable" in found:
        yield Missing(origin, found["unavailable"])
        return
    fields = dict(found)
    for name, points in fields.pop("series", {}).items():
        yield Encoded(MeasuredSeries.kind, {"name": name, **points})
    if origin == LoopCounts.kind:
        yield from upgrade_loop(fields)
        return
    if origin == Ending.kind:
        fields["how"] = fields.pop("kind")
        fields["exception"] = fields.pop("type", "")
    if origin == Data.kind:
        reasons = [f"{name} {fields['facts'][name]}" for name in fields.pop("unchecked", ())]
        if reasons:
            yield Missing(Data.kind, "; ".join(reasons))
    if fields:
        yield Encoded(origin, fields)
