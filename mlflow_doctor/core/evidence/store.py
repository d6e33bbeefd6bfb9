"""The one store for all the evidence of a run. Its keys are record classes, so what comes out of it is typed."""

from __future__ import annotations

from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple, TypeVar

import numpy as np

from mlflow_doctor.core.errors import Inconclusive, NotChecked, describe
from mlflow_doctor.core.evidence.measurement import Measurement, Missing, class_of, decode, encode
from mlflow_doctor.core.series import Series

M = TypeVar("M", bound=Measurement)

Fields = dict[str, Any]
"""One record as JSON-ready data."""
Records = Mapping[str, list[Fields | Measurement]]
"""What one origin has gathered, by kind. Only a record that is not stored stays an object."""


class Encoded(NamedTuple):
    """A record as plain data: a copy that was made under a lock, or that came from another process."""

    kind: str
    fields: Fields


Gathered = Measurement | Series | Encoded


@dataclass
class MeasuredSeries(Measurement):
    """A curve that a collector measured itself. It fills a role that the logged metrics leave empty."""

    kind = "series"

    name: str
    steps: list[int]
    values: list[float]
    times: list[float] | None = None
    role: str | None = None


class EvidenceStore:
    """Holds records, and gives them back by their class.

        machine = run.evidence[Machine]      # skips the rule, with the reason, if there is none
        usage = run.evidence.get(Usage)      # or None
        facts = run.evidence.all(Fact)       # perhaps empty

    Records are kept as they are stored, so a rule sees the same live as in a later scan, and those of a plugin that is
    not installed pass through untouched. Each belongs to the origin that gathered it, such as a collector. What an
    origin gathers next replaces all that it gathered before, so a stall that is over does not outlive its loop.
    """

    def __init__(self, gathered: Iterable[Gathered] = ()) -> None:
        self._origins: dict[str, Records] = {}
        self._decoded: dict[type[Measurement], list[Any]] = {}
        self._unreadable: dict[str, str] = {}
        self.put("given", gathered)

    def put(self, origin: str, gathered: Iterable[Gathered]) -> None:
        """Replace the records of an origin with copies of these. If there are none, the earlier ones stay."""
        records: dict[str, list[Fields | Measurement]] = {}
        for each in checked(gathered):
            if isinstance(each, Encoded):
                records.setdefault(each.kind, []).append(each.fields)
            else:
                records.setdefault(each.kind, []).append(each)
        if records:
            self._change_to({**self._origins, origin: records})

    def update(self, newer: EvidenceStore) -> None:
        """Take over each origin of another store."""
        self._change_to({**self._origins, **newer._origins})

    def _change_to(self, origins: dict[str, Records]) -> None:
        self._origins = origins
        self._decoded = {}
        self._unreadable = {}

    def copy(self) -> EvidenceStore:
        copied = EvidenceStore()
        copied.update(self)
        return copied

    def __bool__(self) -> bool:
        return bool(self._origins)

    def __contains__(self, record_class: type[Measurement]) -> bool:
        return bool(self.all(record_class))

    def __getitem__(self, record_class: type[M]) -> M:
        """Return the first record of this class, or raise `NotChecked` with the reason why there is none."""
        return self.required(record_class)[0]

    def required(self, record_class: type[M]) -> list[M]:
        """Return each record of this class, or raise `NotChecked` with the reason why there is none."""
        reason = self.lacks(record_class)
        if reason:
            self.require_whole(record_class.kind)
            raise NotChecked(reason)
        return self.all(record_class)

    def require_whole(self, what: str) -> None:
        """Raise `Inconclusive` if something was left out of this kind that could hide a fault."""
        for each in self.all(Missing):
            if each.what == what and each.may_hide_fault:
                raise Inconclusive(each.reason)

    def get(self, record_class: type[M]) -> M | None:
        """Return the first record of this class, or None."""
        return next(iter(self.all(record_class)), None)

    def all(self, record_class: type[M]) -> list[M]:
        """Return each record of this class. Those of the newest origin come first."""
        if record_class not in self._decoded:
            self._decoded[record_class] = self._decode(record_class)
        return list(self._decoded[record_class])

    def _decode(self, record_class: type[M]) -> list[Any]:
        kind = record_class.kind
        found = [each for records in reversed(self._origins.values()) for each in records.get(kind, ())]
        if not record_class.is_stored:
            return found
        try:
            return [decode(record_class, each) for each in found]
        except (AttributeError, TypeError, ValueError) as error:  # The class may have changed since they were stored.
            self._unreadable[kind] = f"the record of kind {kind!r} could not be read: {describe(error)}"
            return []

    def series(self) -> list[Series]:
        """Return the curves that were gathered as `Series`."""
        return [_as_series(each) for each in self.all(MeasuredSeries)]

    def why_missing(self, *names: str) -> str | None:
        """Return the reason that was recorded for the first of these kinds, or finer things, that was left out."""
        reasons = {each.what: each.reason for each in self.all(Missing)} | self._unreadable
        return next((reasons[name] for name in names if name in reasons), None)

    def lacks(self, record_class: type[Measurement]) -> str | None:
        """Return why there is no record of this class, or None if there is one."""
        if record_class in self:
            return None
        kind = record_class.kind
        return self.why_missing(kind) or record_class.when_missing or f"no measurement of kind {kind!r} was made"

    def classes(self) -> list[type[Measurement]]:
        """Return the classes of which there is a record here, or a reason why there is none."""
        kinds = {kind for records in self._origins.values() for kind in records}
        kinds |= {each.what for each in self.all(Missing)}
        return list(filter(None, map(class_of, sorted(kinds))))

    @property
    def shows_training(self) -> bool:
        """Whether any record is of a model being trained."""
        return any(each.shows_training and each in self for each in self.classes())

    def to_dict(self) -> dict[str, dict[str, list[Fields]]]:
        """Return the records that are stored, by origin and then by kind."""
        stored: dict[str, dict[str, list[Fields]]] = {}
        for origin, records in self._origins.items():
            for kind, found in records.items():
                for each in found:
                    if not isinstance(each, Measurement) and not _is_about_unstored(kind, each):
                        stored.setdefault(origin, {}).setdefault(kind, []).append(each)
        return stored

    @classmethod
    def from_dict(cls, stored: Mapping[str, Mapping[str, list[Fields]]]) -> EvidenceStore:
        store = cls()
        for origin, records in stored.items():
            store.put(origin, [Encoded(kind, {**fields}) for kind, found in records.items() for fields in found])
        return store


def checked(gathered: Iterable[Gathered]) -> list[Encoded | Measurement]:
    """Return the records as the store keeps them. Whatever cannot be stored raises TypeError here, at its origin."""
    if isinstance(gathered, Mapping):
        raise TypeError("evidence must be a list of Measurement objects, not a dictionary")
    kept: list[Encoded | Measurement] = []
    for each in gathered:
        if isinstance(each, Measurement) and not each.is_stored:
            kept.append(each)
        else:
            kept.append(encoded(each))
    return kept


def encoded(gathered: Gathered) -> Encoded:
    """Return a record or a curve as plain data."""
    if isinstance(gathered, Encoded):
        return gathered
    if isinstance(gathered, Series):
        return Encoded(MeasuredSeries.kind, encode(_fields_of(gathered)))
    if isinstance(gathered, Measurement):
        return Encoded(gathered.kind, encode(gathered))
    raise TypeError(f"evidence must be Measurement or Series objects, not a {type(gathered).__name__}")


def _fields_of(series: Series) -> Fields:
    return {name: getattr(series, name) for name in ("name", "steps", "values", "times", "role")}


def _as_series(found: MeasuredSeries) -> Series:
    times = None
    if found.times is not None:
        times = np.array(found.times, np.float64)
    return Series(found.name, np.array(found.steps, np.int64), np.array(found.values, np.float64), times, found.role)


def _is_about_unstored(kind: str, fields: Fields) -> bool:
    """Return whether this says why a record is missing that the next verdict will gather afresh."""
    if kind != Missing.kind:
        return False
    record_class = class_of(str(fields.get("what")))
    return record_class is not None and not record_class.is_stored
