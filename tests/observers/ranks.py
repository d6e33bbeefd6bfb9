"""Run under torchrun by test_ranks.py: each case is one MLflow run on rank 0, and none on the other rank."""

import hashlib
import json
import sys
import time
from pathlib import Path

import mlflow
import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import FullyShardedDataParallel
from torch.distributed.optim import ZeroRedundancyOptimizer
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module
from torch.nn.parallel import DistributedDataParallel
from torch.utils.data import DataLoader, DistributedSampler, TensorDataset

import mlflow_doctor

CASES = (
    "ddp", "ddp_off", "zero", "accumulation", "fsdp", "fsdp_original", "fsdp2", "tensor_parallel", "independent",
    "silent", "bypass", "never_syncs", "rank_0_clips", "drifts_late", "no_sampler", "fsdp2_no_sampler",
    "fsdp2_no_zero_grad", "long", "long_and_drifts",
)  # fmt: skip


def wrap(case, model):
    if case.startswith("fsdp2"):
        mesh = init_device_mesh("cpu", (2,))
        dist.fsdp.fully_shard(model[0], mesh=mesh)
        return dist.fsdp.fully_shard(model, mesh=mesh)
    if case.startswith("fsdp"):
        return FullyShardedDataParallel(model, device_id=torch.device("cpu"), use_orig_params=case == "fsdp_original")
    if case == "tensor_parallel":
        return parallelize_module(
            model, init_device_mesh("cpu", (2,)), {"0": ColwiseParallel(), "2": RowwiseParallel()}
        )
    return model if case == "independent" else DistributedDataParallel(model)


def train(case, rank):
    torch.manual_seed(0)
    x = torch.randn(768, 8)
    dataset = TensorDataset(x, x[:, :4].argmax(1))
    shares_data = case.endswith("no_sampler") or case in ("tensor_parallel", "independent")
    loader = DataLoader(dataset, 16, sampler=range(384) if shares_data else DistributedSampler(dataset))
    torch.manual_seed(rank if case == "independent" else 0)
    plain = nn.Sequential(nn.Linear(8, 16), nn.ReLU(), nn.Linear(16, 4))
    model = wrap(case, plain)
    if case == "zero":
        optimizer = ZeroRedundancyOptimizer(model.parameters(), torch.optim.Adam, lr=0.01)
    else:
        optimizer = torch.optim.Adam(model.parameters(), 0.01)
    for step, (inputs, labels) in enumerate([*loader] * 10 if case.startswith("long") else loader):
        if case == "never_syncs" or (case == "accumulation" and step % 2 == 0):
            with model.no_sync():
                F.cross_entropy(model(inputs), labels).backward()
            if case == "accumulation":
                continue
        else:
            F.cross_entropy((plain if case == "bypass" else model)(inputs), labels).backward()
        if rank == 0 and (case == "rank_0_clips" or step == {"drifts_late": 12, "long_and_drifts": 215}.get(case)):
            nn.utils.clip_grad_norm_(model.parameters(), 0.01)
        optimizer.step()
        if case != "fsdp2_no_zero_grad":
            optimizer.zero_grad()
    return plain.cpu() if case.startswith(("fsdp2", "tensor")) else plain  # which swaps each DTensor


def main():
    torch.set_num_threads(1)
    dist.init_process_group("gloo")
    rank, results = dist.get_rank(), {}
    for case in sys.argv[2:] or CASES:
        if case.startswith("fsdp2") and torch.__version__ < "2.6":
            continue
        is_off = case == "ddp_off" or (case == "silent" and rank == 1)
        mlflow_doctor.disable() if is_off else mlflow_doctor.enable()
        collectives = dist.group.WORLD._get_sequence_number_for_group()
        run = mlflow.start_run(run_name=case) if rank == 0 else None
        model = train(case, rank)
        if run:
            mlflow.end_run()
            results[case] = {"run": run.info.run_id}
            if case.startswith("ddp"):
                state = b"".join(
                    each.numpy().tobytes() for each in (*model.state_dict().values(), torch.get_rng_state())
                )
                results[case]["state"] = hashlib.sha256(state).hexdigest()
                results[case]["collectives"] = dist.group.WORLD._get_sequence_number_for_group() - collectives
        dist.barrier()
    if rank == 0:
        Path(sys.argv[1]).write_text(json.dumps(results))
    time.sleep(1)  # torch aborts if Python exits while a thread of gloo's is still freeing the last collective
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
