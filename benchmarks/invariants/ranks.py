"""The errors that need two processes. `observe_all` runs this module under torchrun, on loopback."""

import json
import os
import socket
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import nn

from benchmarks.invariants.harness import FULL, SMALL, Size, Training, observe
from benchmarks.invariants.single import Classifier, batches, fit
from mlflow_doctor.engine.probe import install_probe

TRACE = ["torch.distributed.all_reduce"]


def replicated_weights(size: Size, broken: bool) -> Iterator[float]:
    """Tensor parallelism by hand: the head is sharded, and the rest is replicated with no wrapper to say so."""
    model = Classifier(size)
    model.head.weight.data += dist.get_rank()
    replicated = [*model.stem.parameters(), *model.blocks.parameters()]
    optimizer = torch.optim.SGD(model.parameters(), size.rate)
    for x, y in batches(size):
        optimizer.zero_grad()
        loss = F.cross_entropy(model(x), y)
        loss.backward()
        for parameter in replicated:
            dist.all_reduce(parameter.grad)
        if dist.get_rank() == 0 or not broken:
            nn.utils.clip_grad_norm_(replicated, 0.1)
        optimizer.step()
        yield loss.item()


def lost_data(size: Size, broken: bool) -> Iterator[float]:
    def transfer(state: None, bucket: dist.GradBucket) -> torch.futures.Future[torch.Tensor]:
        is_lossy = broken and dist.get_rank() == 1
        arrival = dist.group.WORLD.allreduce([bucket.buffer().div_(2)]).get_future()
        return arrival.then(lambda done: done.value()[0].mul_(not is_lossy))

    model = nn.parallel.DistributedDataParallel(Classifier(size))
    model.register_comm_hook(None, transfer)
    torch.manual_seed(size.seed + 100 * dist.get_rank())
    return fit(model, size)


def collective_arguments(size: Size, broken: bool) -> Iterator[float]:
    model = nn.parallel.DistributedDataParallel(Classifier(size))
    torch.manual_seed(size.seed + 100 * dist.get_rank())
    for loss in fit(model, size):
        # As many elements on each rank, so nothing fails, but laid out for another number of experts.
        dist.all_reduce(torch.ones((4, size.batch // 2) if broken and dist.get_rank() else (2, size.batch)))
        yield loss


CASES: dict[str, Training] = {
    "replicated weights differ between ranks": replicated_weights,
    "data is lost between devices": lost_data,
    "ranks call a collective with different arguments": collective_arguments,
}


def observe_all() -> dict[str, list[dict[str, Any]]]:
    """For each case: the reference, the healthy twin and the error, as rank 0 saw them."""
    with socket.socket() as listener:
        listener.bind(("127.0.0.1", 0))
        port = listener.getsockname()[1]
    torchrun = [sys.executable, "-m", "torch.distributed.run", "--nproc-per-node=2", "--master-addr=127.0.0.1"]
    with tempfile.TemporaryDirectory() as folder:
        output = Path(folder, "observed.json")
        done = subprocess.run(
            [*torchrun, f"--master-port={port}", "-m", __name__, str(output)],
            cwd=Path(__file__).parents[2],
            env={**os.environ, "GLOO_SOCKET_IFNAME": "lo", "MLFLOW_DOCTOR_TRACE": ",".join(TRACE)},
            capture_output=True,
            text=True,
            timeout=300,
        )
        if done.returncode:
            raise RuntimeError(done.stderr[-4000:])
        return json.loads(output.read_text())


def _main(output: str) -> None:
    install_probe()  # as `import mlflow` does
    torch.set_num_threads(1)
    dist.init_process_group("gloo")
    observed: dict[str, list[dict[str, Any]]] = {name: [] for name in CASES}
    for name, training in CASES.items():
        for size, broken in ((SMALL, False), (FULL, False), (FULL, True)):
            if dist.get_rank() == 0:
                observed[name].append(observe(training, size, broken, TRACE))
            else:
                torch.manual_seed(size.seed)
                list(training(size, broken))
            dist.barrier()
    if dist.get_rank() == 0:
        Path(output).write_text(json.dumps(observed))
    time.sleep(1)  # torch aborts if Python exits while a thread of gloo's is still freeing the last collective
    dist.destroy_process_group()


if __name__ == "__main__":
    _main(sys.argv[1])
