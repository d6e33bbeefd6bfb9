"""Frames of other libraries than pandas are read as those of pandas are."""

import numpy as np
import pandas as pd
import pyarrow as pa
import pytest

from mlflow_doctor.collect.rows import reading
from tests.collect.fits.tables import churn, split
from tests.collect.fits.test_verdicts import fit_and_score


@pytest.fixture(params=["polars", "pyarrow"])
def convert(request):
    if request.param == "polars":
        return pytest.importorskip("polars").from_pandas
    return lambda data: pa.table(data.reset_index(drop=True)) if data.ndim == 2 else pa.chunked_array([data])


def test_the_sample_is_that_of_the_same_pandas_frame(convert):
    X, y = churn(50_000)
    X = X.assign(
        town=np.where(y, "north", None),
        kind=pd.Categorical(np.where(X.a > 40, "new", "old")),
        day=pd.date_range("2020", periods=len(X), freq="h", tz="Europe/Paris"),
        count=pd.array(np.where(X.b > 2000, 1, None), "Int64"),
    )
    expected, found = reading.read(X, y), reading.read(convert(X), convert(y))
    assert (found.rows, found.names, found.texts) == (expected.rows, expected.names, expected.texts)
    assert list(found.times) == ["'day'"]
    np.testing.assert_array_equal(found.cells, expected.cells)
    np.testing.assert_array_equal(found.labels, expected.labels)


def test_a_fit_is_judged(verdict, convert):
    def script(X, y):
        return fit_and_score(*map(convert, split(X, y)))

    X, y = churn()
    assert verdict(script, X, y).is_healthy
    assert "'refund'" in verdict(script, X.assign(refund=y * 25.0), y).summary
    assert verdict(script, pd.concat([X, X[:500]]), pd.concat([y, y[:500]])).flagged_rules == ["split-leakage"]


def test_a_stream_is_not_used_up():
    stream = pa.table(churn()[0]).to_reader()
    assert reading.read(stream) is None
    assert len(stream.read_all()) == 1000
