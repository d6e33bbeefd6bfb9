"""The advice of the rules about the machine. A command is not run: it sets up the stand-in machine as it would."""

import argparse
import functools
import os
import shlex
from unittest import mock

import torch

from mlflow_doctor import Config, Doctor
from mlflow_doctor.collect.machine import disks
from mlflow_doctor.core.evidence.loop import LoopCounts
from mlflow_doctor.core.evidence.machine import GIB, GpuProcess
from mlflow_doctor.engine.judge import judge
from mlflow_doctor.engine.ruleset import RuleSet
from mlflow_doctor.rules import FAMILIES
from mlflow_doctor.testing import make_run
from tests.advice.cases import Stage, assert_advice_works, execute, for_each
from tests.advice.stages import script
from tests.collect.machine.machines import RUNPOD, gpu, limits, machine, nvidia

MOUNTS = {"/": "overlay", "/tmp": "ext4", "/data": "xfs", "/workspace": "xfs"}
DOCKERS_SHARED_MEMORY = GIB // 16


def judged(snapshot, *evidence, params=None):
    run = make_run(params=params, evidence=[snapshot, *evidence])
    return judge(run, RuleSet(Config(), FAMILIES["machine"])).to_dict()


def parsed(command):
    """Return the variables that a command sets, and those of its options that the machine depends on."""
    words = shlex.split(command.removeprefix("$ "), comments=True)
    variables = {}
    while "=" in words[0]:
        name, value = words.pop(0).split("=")
        variables[name] = value
    parser = argparse.ArgumentParser(allow_abbrev=False)
    parser.add_argument("--output_dir", default="/workspace/outputs")
    parser.add_argument("--num_workers", default="2")
    parser.add_argument("--nproc_per_node")
    parser.add_argument("--shm-size")
    options, _ = parser.parse_known_args(words)
    options.in_docker = words[0] == "docker"
    return variables, options


def gpus(count, environment, busy):
    """Return the GPUs. This job is on the first that it can see, and another job is on the `busy` one."""
    ours = int(environment.get("CUDA_VISIBLE_DEVICES", "0").split(",")[0])
    found = []
    for index in range(count):
        processes = []
        if index == ours:
            processes.append(GpuProcess(pid=1, memory=GIB, owner="self"))
        if index == busy:
            processes.append(GpuProcess(pid=2, memory=60 * GIB, owner="other"))
        found.append(gpu(index, processes=processes, memory_used=sum(each.memory for each in processes)))
    return found


def places(output, environment, full):
    def free_space(path):
        is_full = full is not None and path.is_relative_to(full)
        return disks.Space(free=GIB if is_full else 100 * GIB, total=200 * GIB)

    with (
        mock.patch.dict(os.environ, {"HOME": "/root", **environment}, clear=True),
        mock.patch.object(disks, "free_space", free_space),
    ):
        return disks.find_places(disks.Destinations(output), MOUNTS)


def launched(command, request, gpu_count=1, busy=None, full=None, cpu_limit=None, **changes):
    environment, options = parsed(command)
    if options.nproc_per_node:
        environment["LOCAL_WORLD_SIZE"] = options.nproc_per_node
    allowed = limits(cpu_limit=cpu_limit)
    if options.shm_size:
        allowed.shared_memory = int(options.shm_size.removesuffix("g")) * GIB
    elif options.in_docker:
        allowed.shared_memory = DOCKERS_SHARED_MEMORY
    snapshot = machine(
        environment=environment,
        nvidia=nvidia(*gpus(gpu_count, environment, busy)),
        places=places(options.output_dir, environment, full),
        limits=allowed,
        **changes,
    )
    return judged(snapshot, params={"num_workers": options.num_workers})


def on_machine(**settings):
    return Stage(functools.partial(launched, **settings), "<example>")


class Net(torch.nn.Linear):
    """It is large enough for a GPU, for which the device `meta` stands in."""

    def __init__(self):
        super().__init__(1000, 1000)

    def to(self, device):
        return super().to({"cuda": "meta"}.get(device, device))


def beside_a_gpu(source, request):
    with Doctor(probe=True, detectors=FAMILIES["loop"]) as doctor:
        execute(source, Net=Net)
    return judged(machine(), doctor.report().run.evidence[LoopCounts])


TRAINS = """
<example>
for _ in range(3):
    optimizer.zero_grad()
    model(torch.ones(4, 1000, device=model.weight.device)).sum().backward()
    optimizer.step()
"""

CASES = [
    on_machine(provider=RUNPOD, imported=["torch", "huggingface_hub"]).case("cache-on-ephemeral-disk"),
    on_machine(cpu_limit=4).case("container-limits"),
    script(beside_a_gpu, TRAINS).case("cpu-fallback"),
    on_machine(gpu_count=2, busy=0).case("gpu-busy"),
    on_machine(gpu_count=4).case("gpu-count-mismatch"),
    on_machine(full="/tmp").case("low-disk"),
    on_machine(provider=RUNPOD).case("output-on-ephemeral-disk"),
    on_machine().case("small-shared-memory"),
]


@for_each(CASES)
def test_the_mended_example_ends_the_finding(case, request):
    assert_advice_works(case, request)
