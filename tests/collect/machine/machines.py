"""Snapshots for rule tests. Each part is healthy until a test says otherwise."""

from dataclasses import replace

from mlflow_doctor.core.evidence.loop import LoopCounts
from mlflow_doctor.core.evidence.machine import GIB, DiskPlace, Gpu, Limits, Machine, Nvidia, Provider, Torch
from mlflow_doctor.testing import make_run

RUNPOD = Provider(name="RunPod", wiped_when="stopped", volume="/workspace")


def gpu(index=0, **changes):
    healthy = Gpu(
        index=index,
        name="A100",
        uuid=f"GPU-{index}abc",
        capability=[8, 0],
        memory_total=80 * GIB,
        memory_used=GIB // 2,
        lost=False,
        uncorrected_errors=0,
        remap_pending=False,
        remap_failed=False,
        clock_events=0x1,
        temperature=35,
        processes=[],
    )
    return replace(healthy, **changes)


def nvidia(*gpus, **changes):
    state = "ok" if gpus else "absent"
    return replace(
        Nvidia(state=state, error=None, driver="570.1", cuda="12.8", forward_compatible=False, gpus=list(gpus)),
        **changes,
    )


def torch(**changes):
    build = Torch(
        version="2.7.0",
        cuda="12.6",
        hip=None,
        architectures=["sm_75", "sm_80", "sm_90"],
        cuda_initialised=False,
        backend=None,
    )
    return replace(build, **changes)


def place(kind="working", path="/root/project", **changes):
    return replace(
        DiskPlace(kind=kind, path=path, variable=None, mount="/", ephemeral=True, free=90 * GIB, total=200 * GIB),
        **changes,
    )


def limits(**changes):
    return replace(
        Limits(
            cores=32, cpu_limit=None, memory=256 * GIB, memory_limit=None, memory_left=200 * GIB, shared_memory=8 * GIB
        ),
        **changes,
    )


def machine(**changes):
    """A server with one GPU, in a job that has imported torch."""
    server = Machine(
        facts={},
        host="box",
        system="Linux x86_64",
        python="3.11.9",
        packages={},
        environment={},
        by_hand=False,
        asked=False,
        settled=True,
        imported=["torch"],
        nvidia=nvidia(gpu()),
        torch=torch(),
        cuda_test=None,
        accelerate=None,
        provider=None,
        places=[place(), place("cache", "/root/.cache/huggingface/hub")],
        limits=limits(),
        baseline=None,
        already_raised=[],
    )
    return replace(server, **changes)


def run_on(params=None, loop=None, finished=False, **changes):
    evidence = [machine(**changes), *([LoopCounts(**loop)] if loop else [])]
    return make_run(params=params, evidence=evidence, finished=finished)
