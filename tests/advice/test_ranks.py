"""The advice of the rules about several ranks."""

import functools
import os
import time
from pathlib import Path
from unittest import mock

from tests.advice import ranks
from tests.advice.cases import EXAMPLE, assert_advice_works, for_each
from tests.advice.stages import CLASSES, MACHINE_RULES, loop
from tests.support import cli_json, eventually, flagged, free_port, stored_json
from tests.warm import WarmPython

WARM = WarmPython(ranks.__name__, "torch._dynamo", "mlflow.store.tracking.sqlalchemy_store")
SETTINGS = {
    "GLOO_SOCKET_IFNAME": "lo",
    "MLFLOW_DOCTOR_IGNORE": MACHINE_RULES,
    "MLFLOW_DOCTOR_RULES": "hung.minutes=0.05,ranks-out-of-step.minutes=0.05",
}
TWO_DAYS = 2 * 86_400


def run_until_stuck(source, request):
    """Run the job until it ends or is said to be stuck, and return its run's id. A stuck job is killed."""
    client = request.getfixturevalue("client")
    Path("train.py").write_text(source)
    earlier = len(client.search_runs(["0"]))
    output = Path("output.txt").resolve()

    def newest_run():
        return client.search_runs(["0"])[0].info.run_id

    def is_stuck():
        report = len(client.search_runs(["0"])) > earlier and stored_json(client, newest_run())
        return report and flagged(report) & {"hung", "ranks-out-of-step"}

    action = functools.partial(ranks.main, free_port())
    with WARM.fork(action, Path.cwd(), output, output, SETTINGS | dict(os.environ)) as job:
        eventually(lambda: job.has_ended(timeout=0.2) or is_stuck())
        assert not job.returncode, output.read_text()
    return newest_run()


def as_stored(source, request):
    run_id = run_until_stuck(source, request)
    return stored_json(request.getfixturevalue("client"), run_id)


def with_little_patience(source, request):
    request.getfixturevalue("monkeypatch").setenv("MLFLOW_DOCTOR_RULES", "straggler.min_seconds=0.5")
    return as_stored(source, request)


def scanned_later(source, request):
    run_id = run_until_stuck(source, request)
    with mock.patch("time.time", return_value=time.time() + TWO_DAYS):
        (report,) = cli_json("scan", "--run", run_id)["runs"]
    return report


PARALLEL = CLASSES | {
    "data": "dataset = TensorDataset(*rows(2 * 8 * 32 + 1))",
    "loader": "loader = DataLoader(dataset, batch_size=16, sampler=DistributedSampler(dataset))",
    "model": "model = ddp_model = nn.parallel.DistributedDataParallel(nn.Linear(8, 3))",
    "training": "train_one_epoch()",
}
job = loop(as_stored, PARALLEL)

CASES = [
    job.case("ranks-share-data", is_trial=True, training=EXAMPLE),
    job.case("replicas-diverged", is_trial=True, loss=EXAMPLE),
    job.case("ranks-out-of-step", is_trial=True, training=EXAMPLE),
    loop(with_little_patience, PARALLEL).case(
        "straggler",
        is_trial=True,
        data="samples = [torch.randn(length, 8) for length in range(1, 41)]",
        loader="""
            def read(sample):
                time.sleep(0.004 * len(sample))
                return sample, sample[:, :3].argmax(1)


            size = len(samples) // world_size
            <example>
            loader = DataLoader(shard, batch_size=None, collate_fn=read)
        """,
    ),
    loop(scanned_later, PARALLEL).case(
        "stalled",
        is_trial=True,
        training="""
            train_one_epoch()
            total = torch.tensor(step)
            <example>
        """,
    ),
]


@for_each(CASES)
def test_the_mended_example_ends_the_finding(case, request):
    assert_advice_works(case, request)
