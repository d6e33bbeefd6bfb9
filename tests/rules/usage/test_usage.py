import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from mlflow_doctor.core.config import Config
from mlflow_doctor.core.evidence.machine import GIB, Usage
from mlflow_doctor.core.series import Series
from mlflow_doctor.engine.ruleset import RuleSet
from mlflow_doctor.rules import DiskFilling, GpuIdle, MemoryLeak
from mlflow_doctor.testing import assert_fires, assert_quiet, assert_skipped, diagnose, make_run
from tests.collect.machine.machines import machine

HOURS = np.linspace(0, 1, 200)
TIMES = 1.7e9 + 3600 * HOURS


def series(values, times=TIMES):
    return Series("", np.arange(len(times)), np.broadcast_to(values, times.shape).astype(float), times)


def sampled(readings, loss=TIMES, evidence=(), **more):
    readings = {name: np.broadcast_to(values, TIMES.shape) for name, values in readings.items()}
    usage = Usage(TIMES, readings)
    metrics = {} if loss is None else {"loss": series(1.0, loss)}
    return make_run(metrics, evidence=[usage, *evidence], **{"finished": False, **more})


def memory(used, total=32, **more):
    return sampled({"memory_used": used * GIB, "memory_left": (total - used) * GIB}, **more)


def test_a_leak_gives_its_rate_and_the_time_left():
    found = assert_fires(MemoryLeak, memory(8 + 12 * HOURS), severity="warning")
    assert found.problem == "Memory grows by 12 GiB an hour, and will run out in about 60 min"
    assert_fires(MemoryLeak, memory(8 + 22 * HOURS), severity="critical")


def test_a_leak_that_the_run_outlives_is_info():
    assert_fires(MemoryLeak, memory(8 + 12 * HOURS, params={"max_steps": 220}), severity="info")
    assert_fires(MemoryLeak, memory(8 + HOURS), severity="info")
    assert_fires(MemoryLeak, memory(8 + 8 * HOURS, finished=True), severity="info")


@pytest.mark.parametrize(
    "used",
    [8 + 20 * np.minimum(HOURS, 0.6), 30 - 22 * np.exp(-3 * HOURS), 8 + 20 * (HOURS * 8 % 1), 8 + 20 * (HOURS > 0.7)],
    ids=["a cache that fills", "growth that levels off", "freed each epoch", "one jump"],
)
def test_memory_that_does_not_leak(used):
    assert diagnose(MemoryLeak, memory(used)) == []


@given(st.integers(0, 10**6))
def test_noise_is_no_leak_and_hides_none(seed):
    noise = np.random.default_rng(seed).exponential(0.5, len(HOURS))
    assert_quiet(MemoryLeak, memory(24 + noise))
    assert_fires(MemoryLeak, memory(6 + 14 * HOURS + noise))


def test_a_leak_in_mlflows_system_metrics():
    megabytes = 10_000 + 25_000 * HOURS
    metrics = {
        "system/gpu_1_memory_usage_megabytes": series(megabytes),
        "system/gpu_1_memory_usage_percentage": series(megabytes / 400),
        "system/system_memory_usage_percentage": series(20 + 70 * HOURS),
    }
    found = diagnose(MemoryLeak, make_run(metrics))
    assert [(each.subject, each.severity) for each in found] == [("Memory", "warning"), ("GPU 1 memory", "warning")]
    assert "12 min" in found[1].problem


def test_checkpoints_that_are_never_deleted():
    free = (100 - 4 * np.floor(HOURS * 12.5)) * GIB
    found = assert_fires(DiskFilling, sampled({"disk_left:/workspace": free}), severity="warning")
    assert "/workspace will be full in about 6" in found.problem
    assert_fires(
        DiskFilling,
        make_run({"loss": series(1), "system/disk_available_megabytes": series(free / 1e6)}, finished=False),
    )
    assert_quiet(DiskFilling, sampled({"disk_left:/": free}, loss=None))


@pytest.mark.parametrize(
    "free",
    [30 - 10 * (HOURS * 10 % 1 > 0.8), 100 - 300 * np.minimum(HOURS, 0.3), 30 - HOURS / 100],
    ids=["rotated checkpoints", "a download", "logs"],
)
def test_a_disk_that_is_not_filling(free):
    assert diagnose(DiskFilling, sampled({"disk_left:/": free * GIB})) == []


def gpus(*percents, **more):
    readings = {f"gpu_percent:{index}": percent for index, percent in enumerate(percents)}
    return sampled(readings | {f"gpu_used:{index}": 9 * GIB for index in range(len(percents))}, **more)


def test_an_idle_gpu():
    assert "only 6%" in assert_fires(GpuIdle, gpus(6, params={"num_workers": 4})).problem
    assert_fires(GpuIdle, make_run({"loss": series(1), "system/gpu_0_utilization_percentage": series(3)}))
    assert_fires(GpuIdle, gpus(0, loss=None), severity="info")


def test_a_policy_may_wait_for_its_environment():
    metrics = {"loss": series(1), "system/gpu_0_utilization_percentage": series(3)}
    assert_fires(GpuIdle, make_run(metrics, episode_reward=series(20)), severity="info")


def test_gpus_that_are_not_idle():
    assert_quiet(GpuIdle, gpus(0, 90))
    assert_quiet(GpuIdle, gpus(100 * (HOURS * 20 % 1 < 0.4)))
    assert_quiet(GpuIdle, gpus(60 * (HOURS < 0.2), loss=TIMES[HOURS < 0.2]))
    assert_quiet(GpuIdle, gpus(70 * (HOURS > 0.85)))


def test_a_gpu_that_is_not_this_jobs_is_not_judged():
    assert_skipped(GpuIdle, sampled({"gpu_percent:0": 0, "gpu_used:0": GIB / 4}))
    assert_skipped(GpuIdle, gpus(0, evidence=[machine(imported=[])]))


@pytest.mark.parametrize("rule", [GpuIdle, MemoryLeak, DiskFilling])
def test_a_short_run_is_not_checked(rule):
    assert "10 minutes" in assert_skipped(rule, make_run(loss=[3, 2, 1]))


@pytest.mark.parametrize("node", ["", "node-0/", "rack/gpu_7/"])
def test_system_metrics_with_a_node_id_and_in_gigabytes(node):
    readings = {
        "gpu_0_memory_usage_gigabytes": 10 + 25 * HOURS,
        "gpu_0_memory_usage_percentage": 25 + 62.5 * HOURS,
        "gpu_0_utilization_percentage": 3,
        "gpu_1_memory_usage_gigabytes": 0.1,
        "gpu_1_utilization_percentage": 9,
        "disk_available_megabytes": 50_000 - 45_000 * HOURS,
    }
    metrics = {f"system/{node}{name}": series(values) for name, values in readings.items()}
    run, where = make_run(metrics, loss=series(1.0), finished=False), f" on {node[:-1]}" if node else ""
    assert assert_fires(MemoryLeak, run).problem.startswith(f"GPU 0 memory{where} grows by 23.3 GiB an hour")
    assert assert_fires(GpuIdle, run).problem == f"GPU 0{where} was busy only 3% of the time"
    assert assert_fires(DiskFilling, run).subject == f"/{where}"
    assert all(RuleSet(Config()).wants(name, None) for name in metrics)
