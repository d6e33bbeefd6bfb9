"""What the code assumes of MLflow, so that a release that changes it is noticed."""

import inspect
import math
import sys

import pytest
from mlflow.entities import Metric
from mlflow.tracking._tracking_service.client import TrackingServiceClient

from mlflow_doctor.tracking import reading

pytestmark = pytest.mark.usefixtures("switched_off")


@pytest.mark.parametrize(
    ("method", "leading"),
    [
        ("log_metric", "run_id key value timestamp step"),
        ("log_batch", "run_id metrics params tags"),
        ("log_param", "run_id key value"),
        ("set_tag", "run_id key value"),
        ("set_terminated", "run_id status"),
    ],
)
def test_the_wrapped_methods_take_these_arguments(method, leading):
    wrapped = getattr(TrackingServiceClient, method)
    assert list(inspect.signature(wrapped).parameters)[1:][: len(leading.split())] == leading.split()
    assert wrapped._doctor_observes


def test_a_sql_store_keeps_nan_and_clips_infinity(client):
    run_id = client.create_run("0").info.run_id
    client.log_batch(run_id, [Metric("x", value, 1 + step, step) for step, value in enumerate([math.nan, math.inf])])
    nan, infinity = (metric.value for metric in client.get_metric_history(run_id, "x"))
    assert (math.isnan(nan), infinity) == (True, sys.float_info.max)


def test_the_latest_point_is_that_of_the_highest_step_and_no_step_is_step_0(client):
    run_id = client.create_run("0").info.run_id
    client.log_metric(run_id, "x", 1.0, timestamp=10, step=5)
    client.log_metric(run_id, "x", 2.0, timestamp=20)
    assert reading.latest_metrics(client.get_run(run_id)) == {"x": (10, 5, 1.0)}
    assert reading.read_series(client, run_id, "x").steps.tolist() == [5, 0]
