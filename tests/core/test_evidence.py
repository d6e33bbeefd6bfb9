"""The store, on records that only this file knows."""

import math
from dataclasses import dataclass, field

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from mlflow_doctor import Measurement, Missing, NotChecked, Series
from mlflow_doctor.core.evidence import file
from mlflow_doctor.core.evidence.store import Encoded, EvidenceStore


@dataclass
class Rainfall(Measurement):
    kind = "rainfall"
    when_missing = "no gauge was read"

    millimetres: float
    by_hour: dict[int, float | None] = field(default_factory=dict)


@dataclass
class Wind(Measurement):
    kind = "wind"

    speed: float


@dataclass
class Forecast(Measurement):
    kind = "forecast"
    is_stored = False

    model: object


def reopened(evidence):
    return file.from_text(file.to_text(evidence), "the file")


@given(st.floats(), st.dictionaries(st.integers(), st.none() | st.floats(allow_nan=False)))
def test_a_record_comes_back_from_the_file_with_its_types(millimetres, by_hour):
    found = reopened(EvidenceStore([Rainfall(millimetres, by_hour)]))[Rainfall]
    assert found.by_hour == by_hour
    assert found.millimetres == millimetres or (math.isnan(found.millimetres) and math.isnan(millimetres))


def test_a_record_is_copied_as_it_is_put():
    record = Rainfall(1.0)
    evidence = EvidenceStore([record])
    record.by_hour[3] = 2.0
    assert evidence.all(Rainfall) == [Rainfall(1.0)]


@pytest.mark.parametrize(
    ("gathered", "record_class", "reason"),
    [
        ([], Rainfall, "no gauge was read"),
        ([], Wind, "no measurement of kind 'wind' was made"),
        ([Missing("rainfall", "the gauge froze")], Rainfall, "the gauge froze"),
        ([Encoded("wind", {"knots": 3})], Wind, "the record of kind 'wind' could not be read"),
    ],
)
def test_what_is_missing_says_why(gathered, record_class, reason):
    evidence = reopened(EvidenceStore(gathered))
    assert record_class not in evidence and evidence.get(record_class) is None
    with pytest.raises(NotChecked, match=reason):
        evidence[record_class]


def test_an_origin_replaces_all_that_it_gathered_and_nothing_else():
    evidence = EvidenceStore()
    evidence.put("roof", [Rainfall(1.0), Wind(9.0)])
    evidence.put("garden", [Rainfall(2.0)])
    before = evidence.copy()
    evidence.put("roof", [Rainfall(3.0)])
    evidence.put("garden", [])
    assert Wind not in evidence and evidence.all(Rainfall) == [Rainfall(2.0), Rainfall(3.0)]
    assert before[Wind] == Wind(9.0)


def test_what_is_gathered_afresh_is_never_stored():
    forecast = Forecast(object())
    evidence = EvidenceStore([forecast, Missing("forecast", "it came late")])
    assert evidence[Forecast] is forecast and not reopened(evidence)


def test_a_series_keeps_its_role_its_times_and_its_gaps():
    series = Series("level", np.array([0, 5]), np.array([1.0, np.inf]), np.array([10.0, 11.0]), role="loss")
    (found,) = reopened(EvidenceStore([series])).series()
    assert (found.name, found.role) == ("level", "loss")
    assert np.array_equal([found.steps, found.values, found.times], [series.steps, series.values, series.times])


@pytest.mark.parametrize("gathered", [{"wind": {"speed": 3}}, [{"speed": 3}], [Wind(object())]])
def test_what_cannot_be_stored_is_refused_at_once(gathered):
    with pytest.raises(TypeError, match=r"[Mm]easurement"):
        EvidenceStore(gathered)
