"""MLflow 3 tells splits apart by `log_metric(..., dataset=)`, and a SQL store forgets which point had which."""

import mlflow
import numpy as np
import pandas as pd
import pytest

from mlflow_doctor import Series
from mlflow_doctor.core.by_dataset import split_by_dataset
from mlflow_doctor.core.evidence.data import DatasetPoints
from mlflow_doctor.core.evidence.store import EvidenceStore
from tests.support import cli_json, stored_json

needs_mlflow_3 = pytest.mark.skipif(mlflow.__version__.startswith("2."), reason="Metrics have no dataset before 3.0.")


def dataset(seed, **options):
    frame = pd.DataFrame(np.random.default_rng(seed).normal(size=(60, 3)), columns=list("abc"))
    return mlflow.data.from_pandas(frame, **options)


@needs_mlflow_3
@pytest.mark.parametrize("told_by", ["name", "context"])
def test_each_dataset_has_its_own_curve_live_and_in_a_scan_and_none_leaks_into_itself(client, told_by):
    train, held_out = dataset(0, name="train"), dataset(1, name="validation")
    with mlflow.start_run() as run:
        if told_by == "context":
            train, held_out = dataset(0), dataset(1)
            mlflow.log_input(train, "training")
            mlflow.log_input(held_out, "eval")
        for epoch in range(14):
            loss = 0.05 + 2 * 0.6**epoch
            mlflow.log_metrics({"loss": loss + 0.1 + 0.1 * max(0, epoch - 5)}, epoch, dataset=held_out)
            mlflow.log_metric("loss", loss, epoch, dataset=train)
    (scanned,) = cli_json("scan", "--all", "--force", "--dry-run")["runs"]
    for report in (stored_json(client, run.info.run_id), scanned):
        (found,) = [each for each in report["diagnoses"] if each["severity"] != "info"]
        assert (found["rule"], found["evidence"][0]["metric"]) == ("overfitting", "val/loss")


def parts(steps, values, *records):
    series = Series("loss", np.array(steps), np.array(values, float))
    found = split_by_dataset([series], EvidenceStore(DatasetPoints("loss", *each) for each in records))
    return {each.name: str(each.values.tolist()) for each in found if each}


def test_equal_points_and_nan_go_one_to_each_curve():
    found = parts([0, 0, 1, 1], [2, 2, np.nan, np.nan], ("test", "b", [0, 1], [2, np.nan]))
    assert found == {"test/loss": "[2.0, nan]", "loss": "[2.0, nan]"}


def test_datasets_of_no_known_split_are_parted_only_if_they_share_steps():
    chunks = [("web", "a", [0, 1], [4, 3]), ("web", "b", [2, 3], [2, 1])]
    assert list(parts([0, 1, 2, 3], [4, 3, 2, 1], *chunks)) == ["loss"]
    sources = [("web", "a", [0, 1], [4, 2]), ("books", "b", [0, 1], [3, 1])]
    assert parts([0, 0, 1, 1], [4, 3, 2, 1], *sources) == {"loss": "[4.0, 2.0]", "loss on books": "[3.0, 1.0]"}
