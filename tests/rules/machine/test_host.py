from dataclasses import replace

import pytest

from mlflow_doctor.core.config import Config
from mlflow_doctor.core.evidence.machine import GIB
from mlflow_doctor.engine.preflight import rules_for_preflight, verdict
from mlflow_doctor.rules import (
    CacheOnEphemeralDisk,
    ContainerLimits,
    CpuFallback,
    EnvironmentChanged,
    LowDisk,
    OutputOnEphemeralDisk,
    SmallSharedMemory,
)
from mlflow_doctor.testing import assert_fires, assert_quiet, assert_skipped, diagnose
from tests.collect.machine.machines import RUNPOD, limits, machine, nvidia, place, run_on, torch

DOCKER_SHM = limits(shared_memory=64 << 20)
ON_VOLUME = {"mount": "/workspace", "ephemeral": False}


@pytest.mark.parametrize("by_hand", [False, True])
@pytest.mark.parametrize(
    "changes",
    [
        {"system": "Darwin arm64", "limits": limits(shared_memory=None)},
        {"limits": limits(shared_memory=64 << 20, cpu_limit=2.0, memory_limit=4 * GIB, memory_left=3 * GIB)},
        {"places": [place(free=5 * GIB, total=500 * GIB), place("store", mount="/tmp", free=GIB // 2, total=GIB)]},
    ],
    ids=["laptop", "ci container", "a well-used disk"],
)
def test_an_ordinary_machine_with_no_gpu_is_healthy(changes, by_hand):
    plain = machine(nvidia=nvidia(), torch=torch(cuda=None), by_hand=by_hand, asked=by_hand, **changes)
    report = verdict(plain, None, rules_for_preflight(Config()))
    assert report.status == "healthy"
    assert not any("failed" in skip.reason for skip in report.skipped)


def test_the_cache_on_a_pods_container_disk():
    found = assert_fires(CacheOnEphemeralDisk, run_on(provider=RUNPOD, imported=["huggingface_hub"]))
    assert found.suggestions == ("export HF_HOME=/workspace/huggingface",)
    assert_quiet(CacheOnEphemeralDisk, run_on(provider=RUNPOD, asked=True, places=[place("cache", **ON_VOLUME)]))
    assert_skipped(CacheOnEphemeralDisk, run_on(provider=RUNPOD))
    assert_skipped(CacheOnEphemeralDisk, run_on(asked=True))


def test_the_store_on_a_pods_container_disk():
    odd_volume = replace(RUNPOD, volume="/my disk")
    run = run_on(provider=odd_volume, places=[place("output", **ON_VOLUME), place("store", "/root/mlflow.db")])
    [found] = diagnose(OutputOnEphemeralDisk, run)
    assert found.suggestions == ("export MLFLOW_TRACKING_URI='sqlite:////my disk/mlflow.db'",)


def test_the_working_folder_waits_for_a_param_that_names_the_output_folder():
    assert_quiet(OutputOnEphemeralDisk, run_on(provider=RUNPOD, settled=False))
    assert_fires(OutputOnEphemeralDisk, run_on(provider=RUNPOD, settled=True))


def test_a_disk_that_survives_a_stop_is_info_when_there_is_no_better_one():
    vast = {"name": "Vast.ai", "wiped_when": "destroyed", "volume": None}
    assert_fires(OutputOnEphemeralDisk, run_on(provider=vast), severity="info")
    assert_fires(OutputOnEphemeralDisk, run_on(provider=vast | {"volume": "/data"}), severity="warning")


def test_low_disk():
    assert_fires(LowDisk, run_on(places=[place(free=GIB)]), severity="warning")
    assert_fires(LowDisk, run_on(places=[place(free=0)]), severity="critical")
    assert_fires(LowDisk(min_free_gb=100), run_on())
    assert_fires(LowDisk, run_on(places=[place("output", free=10 * GIB)], loop={"parameter_count": 7e9}))
    assert_quiet(LowDisk, run_on(places=[place(), place("cache", mount="/home", free=0)]))
    assert_skipped(LowDisk, run_on(places=[place(free=None)]))


def test_small_shared_memory_needs_a_gpu_job_with_workers():
    workers = {"dataloader_num_workers": 8}
    assert "--shm-size" in assert_fires(SmallSharedMemory, run_on(workers, limits=DOCKER_SHM)).suggestions[0]
    assert_quiet(SmallSharedMemory, run_on(workers, limits=DOCKER_SHM, nvidia=nvidia()))
    assert diagnose(SmallSharedMemory, run_on({"num_workers": 0}, limits=DOCKER_SHM)) == []


def test_container_limits():
    found = assert_fires(ContainerLimits, run_on({"num_workers": 32}, limits=limits(cpu_limit=4.0)))
    assert found.suggestions[0] == "Set num_workers=4."
    found = assert_fires(ContainerLimits, run_on(limits=limits(cpu_limit=4.0)), severity="info")
    assert found.suggestions[0] == "export OMP_NUM_THREADS=4"
    assert diagnose(ContainerLimits, run_on(limits=limits(cpu_limit=4.0), environment={"OMP_NUM_THREADS": "4"})) == []
    assert_fires(ContainerLimits, run_on(limits=limits(memory_limit=8 * GIB, memory_left=GIB // 8)))


def test_environment_changed():
    changes = {"attrs": ["1", None], "torch": ["2.6.0", "2.7.0"], "NVIDIA driver": ["550", "570"], "new": [None, "1"]}
    found = assert_fires(EnvironmentChanged, run_on(baseline={"run_id": "abc", "changes": changes}), severity="info")
    assert found.problem.startswith("NVIDIA driver, torch and attrs changed")
    assert found.suggestions[0].endswith("pip install torch==2.6.0 attrs==1")
    assert diagnose(EnvironmentChanged, run_on(baseline={"run_id": "abc", "changes": {"new": [None, "1"]}})) == []


def test_in_a_sweep_a_known_warning_is_info_and_a_critical_finding_stays():
    raised = [
        {"rule": rule, "subject": subject, "run_id": "abc"}
        for rule, subject in [("low-disk", "/"), ("cpu-fallback", "cpu-build")]
    ]
    found = assert_fires(LowDisk, run_on(places=[place(free=GIB)], already_raised=raised), severity="info")
    assert "abc" in found.evidence[-1].observation
    assert_fires(LowDisk, run_on(places=[place(free=GIB, mount="/data")], already_raised=raised), severity="warning")
    assert_fires(CpuFallback, run_on(torch=torch(cuda=None), already_raised=raised), severity="critical")
