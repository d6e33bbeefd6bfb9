"""Runs to test with."""

from tests.curves import changed, falling

HEALTHY = falling(40, noise=0.02).tolist()
BROKEN = changed(HEALTHY, slice(30, None), float("nan")).tolist()


def log_curve(client, run_id, values, name="loss", first=0, start_ms=1_700_000_000_000, every_ms=1000):
    from mlflow.entities import Metric

    metrics = [Metric(name, value, start_ms + step * every_ms, step) for step, value in enumerate(values, first)]
    client.log_batch(run_id, metrics=metrics)


def stored_run(client, values, experiment_id="0", status="FINISHED", params=None, **options):
    run_id = client.create_run(experiment_id, **options).info.run_id
    log_curve(client, run_id, values)
    for key, value in (params or {}).items():
        client.log_param(run_id, key, value)
    if status != "RUNNING":
        client.set_terminated(run_id, status)
    return run_id


def tags_of(client, run_id):
    return client.get_run(run_id).data.tags
