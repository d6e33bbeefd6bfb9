"""Two datasets get the findings that a fit on their rows would."""

from contextlib import closing
from dataclasses import replace
from unittest import mock

import mlflow
import numpy as np
import pandas as pd
import pytest
from sklearn.datasets import load_breast_cancer, load_diabetes, load_digits, load_iris, load_wine

from mlflow_doctor.collect.dataset.columns import Choices
from mlflow_doctor.collect.dataset.inspector import Inspector
from mlflow_doctor.collect.dataset.scanning import Scanner
from mlflow_doctor.collect.dataset.sources import open_file
from mlflow_doctor.core.evidence.rows import Evaluation, Fit
from mlflow_doctor.engine.preflight import inspect_data
from mlflow_doctor.rules import EvaluationDropsRows, PreprocessingLeak, SplitLeakage
from mlflow_doctor.testing import diagnose, make_run
from mlflow_doctor.tracking import datasets
from tests.collect.fits.tables import churn, random, split, walk
from tests.support import eventually, stored_json


def warnings(train, test, label="y"):
    run = make_run(evidence=[inspect_data(train, test, label, ())])
    found = [*diagnose(SplitLeakage, run), *diagnose(PreprocessingLeak, run)]
    return [each.problem for each in found if each.severity != "info"]


def windows():
    return pd.DataFrame(np.lib.stride_tricks.sliding_window_view(walk(), 13), columns=[*"abcdefghijkl", "y"])


def series():
    level = walk()
    days = pd.date_range("2020", periods=800)
    return pd.DataFrame({"day": days, "a": level + random(1).normal(size=800), "y": level})


def customers(count=300):
    names = np.repeat([f"c{number}" for number in range(count)], 5)
    labels = np.repeat(random().choice(["left", "stayed"], count), 5)
    return pd.DataFrame({"customer": names, "spend": random().normal(size=5 * count), "y": labels})


def scans():
    X, y = churn(300)
    cells = np.repeat(X.values, 5, axis=0) + random(1).normal(size=(1500, 6)) * X.values.std(axis=0) / 10
    return pd.DataFrame(cells, columns=X.columns).assign(y=np.repeat(y.values, 5))


@pytest.mark.parametrize(
    ("table", "says"), [(windows, "windows"), (series, "by 'day'"), (customers, "'customer'"), (scans, "near copy")]
)
def test_a_shuffled_split_leaks_and_one_in_order_does_not(tmp_path, table, says):
    train, test = split(table())
    train.to_csv(tmp_path / "train.csv", index=False)
    [problem] = warnings(tmp_path / "train.csv", test)
    assert says in problem
    assert warnings(*split(table(), shuffle=False)) == []


def test_groups_in_a_table_that_is_longer_than_the_sample():
    [problem] = warnings(*split(customers(20_000)))
    assert "'customer'" in problem


def test_a_mean_of_the_label_over_both_sides():
    X, y = churn()
    table = X.assign(y=y, town=y.groupby(random().integers(150, size=1000)).transform("mean"))
    assert any("'town' holds a mean" in problem for problem in warnings(*split(table)))


def test_copies_among_a_few_discrete_features_are_told_from_chance():
    table = pd.DataFrame(random().integers(10, size=(2000, 7)), columns=[*"abcdefg"]).assign(y=[0, 1] * 1000)
    assert warnings(*split(table)) == []
    [problem] = warnings(*split(pd.concat([table, table[:500]])))
    assert "also holds" in problem


@pytest.mark.parametrize("load", [load_iris, load_wine, load_digits, load_breast_cancer, load_diabetes])
def test_the_bundled_datasets_are_quiet_even_with_their_row_numbers(load):
    table = load(as_frame=True).frame.rename_axis("nr").reset_index()
    assert warnings(*split(table), label="target") == []


def test_a_score_on_most_of_a_logged_table_is_info():
    train, test = split(customers())
    data = inspect_data(test, None, "y", ())
    data.datasets[0] = replace(data.datasets[0], held_out=True)

    def found(*sizes):
        scored = [Evaluation(0, "train.py:9", rows, has_labels=True) for rows in sizes]
        run = make_run(evidence=[data, Fit(0, "Ridge", "train.py:8", len(train), 2), *scored])
        return [(each.severity, each.problem) for each in diagnose(EvaluationDropsRows, run)]

    assert found(340) == [("info", "The evaluation leaves out 35 of its 375 rows (9%)")]
    assert found(375) == found(100) == found(275, 100) == []


def test_a_finding_is_at_the_line_that_logged_the_dataset(client, monkeypatch):
    monkeypatch.setattr(datasets, "CLOSING_WAIT", 60)
    train, test = split(customers())
    with mlflow.start_run() as run:
        mlflow.log_input(mlflow.data.from_pandas(pd.concat([train, train[:50]]), targets="y"), "training")
        mlflow.log_input(mlflow.data.from_pandas(test, targets="y"), "validation")
    places = {each["rule"]: each["location"] for each in stored_json(client, run.info.run_id)["diagnoses"]}
    path, line = places["duplicate-rows"].rsplit(":", 1)
    assert path.endswith("test_leaks.py") and places["split-leakage"] == f"{path}:{int(line) + 1}"


def test_a_file_with_no_label_is_sampled_only_once_there_is_a_split_to_compare_it_with(tmp_path):
    table = pd.DataFrame(random().normal(size=(200, 2)), columns=["width", "height"])
    spy = mock.patch.object(Scanner, "draw", autospec=True, side_effect=Scanner.draw)
    with spy as draw, closing(Inspector(asked=False, keep_cells=False)) as inspector:
        for side, rows, readings in (("train", table[:150], 0), ("held_out", table[150:], 2)):
            rows.to_csv(path := tmp_path / f"{side}.csv", index=False)
            inspector.add(side, [open_file(path)], Choices(None, guess_freely=False), side)
            inspector.examine_samples()
            assert draw.call_count == readings
        assert inspector.evidence().overlaps[0].copies.compared == 50


def test_a_run_that_ends_before_the_sample_is_read_is_judged_by_the_counts(client, monkeypatch):
    sampling = []

    def until_cancelled(inspector):
        sampling.append(True)
        eventually(lambda: inspector._cancelled)
        raise InterruptedError

    monkeypatch.setattr(datasets, "CLOSING_WAIT", 0)
    monkeypatch.setattr(Inspector, "examine_samples", until_cancelled)
    with mlflow.start_run() as run:
        mlflow.log_input(mlflow.data.from_pandas(customers(), targets="y"), "training")
        for step in range(30):
            mlflow.log_metric("loss", 0.9**step, step)
        eventually(lambda: sampling)
    report = stored_json(client, run.info.run_id)
    assert report["status"] == "healthy" and "duplicate-rows" in report["passed"]
    assert "target-leak" not in report["passed"]
