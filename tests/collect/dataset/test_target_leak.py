"""A column that gives the label away, and columns that only look as if they did."""

import numpy as np
import pandas as pd
import pytest
from sklearn.datasets import load_breast_cancer, load_iris

import mlflow_doctor

ROWS = 3000
RANDOM = np.random.default_rng(0)
LABEL = RANDOM.integers(2, size=ROWS)
TABLE = pd.DataFrame(RANDOM.normal(size=(ROWS, 4)), columns=list("abcd")).assign(target=LABEL)


def leaks(data, **options):
    report = mlflow_doctor.preflight(data, **options)
    assert "target-leak" not in [skip.rule for skip in report.skipped]
    return [item.metric for found in report.diagnoses if found.rule == "target-leak" for item in found.evidence]


@pytest.mark.parametrize(
    "column",
    [
        LABEL,
        np.where(LABEL, "closed", RANDOM.choice(["new", "open", "paused"], ROWS)),
        LABEL * RANDOM.uniform(1, 500, ROWS),
        np.where(LABEL, RANDOM.uniform(1, 500, ROWS), np.nan),
    ],
    ids=["a copy", "a status", "an amount", "missing for one class"],
)
def test_the_column_is_named(column):
    assert leaks(TABLE.assign(refund=column)) == ["refund"]


def test_in_a_file_that_is_sorted_by_class(tmp_path):
    table = pd.concat([TABLE.assign(a=TABLE.a + copy, refund=LABEL) for copy in range(4)]).sort_values("target")
    table.to_csv(tmp_path / "a.csv", index=False)
    assert leaks(tmp_path / "a.csv") == ["refund"]


def test_a_measurement_in_other_units():
    assert leaks(TABLE.assign(target=TABLE.a * 100 + 3)) == ["a"]


@pytest.mark.parametrize(
    "table",
    [
        TABLE.assign(a=TABLE.a + 3 * LABEL),
        pd.concat([TABLE[:150]] * 200),
        TABLE.sort_values("target").assign(id=range(ROWS)),
        load_iris(as_frame=True).frame,
        load_breast_cancer(as_frame=True).frame,
    ],
    ids=["a strong feature", "copied rows", "a row id in sorted data", "iris", "breast cancer"],
)
def test_look_alikes(table):
    assert leaks(table) == []


def test_among_many_classes():
    classes = RANDOM.integers(200, size=ROWS)
    assert leaks(TABLE.assign(target=classes, code=RANDOM.permutation(200)[classes])) == ["code"]


def test_a_name_that_begins_with_the_class():
    names = [f"{['cat', 'dog'][label]}/{row}.jpg" for row, label in enumerate(LABEL)]
    assert leaks(TABLE.assign(file=names)) == ["file"]


def test_in_a_wide_table():
    wide = pd.DataFrame(RANDOM.normal(size=(300, 60))).assign(refund=LABEL[:300], target=LABEL[:300])
    assert leaks(wide) == ["refund"]


def test_beside_prose():
    table = pd.DataFrame({"remark": [f"some words about {row}" for row in range(ROWS)], "closed": LABEL})
    assert leaks(table.assign(target=LABEL)) == ["closed"]
