"""Run under torchrun by test_ranks.py, on four ranks. Only rank 0 is checked, and it writes down what was found."""

import json
import sys
import time
from pathlib import Path

import torch
import torch.distributed as dist
from torch import nn
from torch.utils.data import DataLoader

from mlflow_doctor import Doctor
from mlflow_doctor.collect.loop import activity, watchdog
from mlflow_doctor.core.threads import start_thread
from mlflow_doctor.engine.probe import install_probe
from mlflow_doctor.rules import FAMILIES

SETTINGS = {"straggler": {"min_seconds": 0.5}, "hung": {"minutes": 0.005}, "ranks-out-of-step": {"minutes": 0.005}}
watchdog.TICK = 0.05
activity._counters = dict  # At that pace the watchdog's own work would pass for progress.


def train(read, batches=20):
    model = nn.parallel.DistributedDataParallel(nn.Linear(8, 1))
    optimizer = torch.optim.SGD(model.parameters(), 0.01)
    for batch in DataLoader(range(batches), collate_fn=lambda rows: read(rows[0]) or torch.randn(4, 8)):
        optimizer.zero_grad()
        model(batch).square().mean().backward()
        optimizer.step()
    return model


def straggler(rank, released):
    train(lambda _: time.sleep(0.1 * (rank == 2)))


def stuck(rank, released):
    def read(batch):
        while rank == 2 and batch == 12 and not released.exists():
            time.sleep(0.2)

    train(read)


def uneven(rank, released):
    model = train(lambda _: None, 12 if rank == 1 else 13)
    if rank == 1:
        while not released.exists():
            time.sleep(0.2)
        model(torch.randn(4, 8)).sum().backward()


def observe(case):
    released, found = Path(case.__name__), {}

    def check():
        doctor.check()
        return [each.to_dict() for each in doctor.diagnoses]

    def release():
        deadline = time.monotonic() + 60
        while time.monotonic() < deadline and not any(each["rule"] == "ranks-out-of-step" for each in check()):
            time.sleep(0.1)
        found["during"] = check()
        released.touch()

    with Doctor({"rules": SETTINGS}, probe=True, detectors=FAMILIES["time"]) as doctor:
        if case is not straggler:
            start_thread(release, "release")
        case(0, released)
        dist.barrier()
        return found | {"after": check()}


def main():
    install_probe()  # as `import mlflow` does
    dist.init_process_group("gloo")
    rank, results = dist.get_rank(), {}
    for case in (straggler, stuck, uneven):
        if rank:
            case(rank, Path(case.__name__))
            dist.barrier()
        else:
            results[case.__name__] = observe(case)
    if not rank:
        Path(sys.argv[1]).write_text(json.dumps(results))
    time.sleep(0.5)  # torch aborts if Python exits while a thread of gloo's is still freeing the last collective
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
