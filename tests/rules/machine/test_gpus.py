import numpy as np
import pytest

from mlflow_doctor.core.evidence.loop import LoopCounts
from mlflow_doctor.core.evidence.machine import GIB, Usage
from mlflow_doctor.core.series import Series
from mlflow_doctor.rules import CpuFallback, GpuBusy, GpuCountMismatch, GpuUnhealthy
from mlflow_doctor.rules.machine.job import visible_gpus
from mlflow_doctor.testing import assert_fires, assert_quiet, assert_skipped, diagnose, make_run
from tests.collect.machine.machines import RUNPOD, gpu, machine, nvidia, run_on, torch

BY_HAND = {"by_hand": True, "asked": True, "imported": []}
FOUR = nvidia(*map(gpu, range(4)))
LARGE_MODEL_ON_CPU = {"devices": ["cpu"], "parameter_count": 10**8}


def visible(setting, **more):
    return {"environment": {"CUDA_VISIBLE_DEVICES": setting, **more}}


@pytest.mark.parametrize(
    ("setting", "indices"),
    [
        ("2,0", [2, 0]),
        (" 1, 2", [1, 2]),
        ("0,9,1", [0]),
        ("0,-1,1", [0]),
        ("1,1", []),
        ("all", []),
        ("GPU-3a", [3]),
        ("GPU-", []),
    ],
)
def test_cuda_visible_devices_is_read_as_cuda_reads_it(setting, indices):
    assert [each.index for each in visible_gpus(machine(nvidia=FOUR, **visible(setting)))] == indices


@pytest.mark.parametrize(
    ("changes", "cause", "fix"),
    [
        ({"torch": torch(cuda=None)}, "cpu-build", "--torch-backend=cu126"),
        ({"torch": torch(cuda=None), **BY_HAND}, "cpu-build", "--torch-backend=cu126"),
        ({"nvidia": nvidia(gpu(), cuda="11.8")}, "old-driver", "Update the NVIDIA driver"),
        ({"nvidia": nvidia(gpu(capability=[12, 0]))}, "architecture", "--torch-backend=cu129"),
        ({"nvidia": nvidia(gpu(capability=[6, 1]))}, "architecture", "--torch-backend=cu126"),
        (visible("1"), "visible-devices", "export CUDA_VISIBLE_DEVICES=GPU-0abc"),
        ({"nvidia": nvidia(state="mismatch")}, "mismatch", "sudo reboot"),
        ({"nvidia": nvidia(), "environment": {"RUNPOD_GPU_COUNT": "1"}}, "no-gpu", "nvidia-smi"),
        ({"cuda_test": {"error": "CUDA unknown error", "architectures": None}}, "cuda-test", "nvidia-smi"),
    ],
)
def test_cpu_fallback_names_its_cause(changes, cause, fix):
    found = assert_fires(CpuFallback, run_on(**changes), severity="critical")
    assert found.subject == cause
    assert fix in found.suggestions[0]


def test_a_device_param_of_cpu_does_not_hide_the_fallback_that_set_it():
    assert_fires(CpuFallback, run_on(params={"device": "cpu"}, torch=torch(cuda=None)))


def test_a_model_that_was_never_moved():
    assert 'model.to("cuda")' in assert_fires(CpuFallback, run_on(loop=LARGE_MODEL_ON_CPU)).suggestions[0]


@pytest.mark.parametrize(("asks", "severity"), [(visible("0"), "warning"), ({"params": {"device": "cuda:0"}}, "info")])
def test_no_gpu_is_a_warning_only_if_the_environment_asks_for_one(asks, severity):
    assert_fires(CpuFallback, run_on(nvidia=nvidia(), **asks), severity=severity)
    assert_quiet(CpuFallback, run_on(nvidia=nvidia(), system="Darwin arm64", **asks))


@pytest.mark.parametrize(
    "changes",
    [
        {},
        {"nvidia": nvidia(), "torch": torch(cuda=None), "loop": LARGE_MODEL_ON_CPU},
        {"nvidia": nvidia(), "environment": {"NVIDIA_VISIBLE_DEVICES": "all"}},
        {"nvidia": nvidia(), "torch": torch(cuda_initialised=True), **visible("0")},
        {**visible(""), "torch": torch(cuda=None), "loop": LARGE_MODEL_ON_CPU},
        {**visible("-1")},
        {**visible("MIG-5c89852c")},
        {"params": {"use_cpu": True}, "loop": LARGE_MODEL_ON_CPU},
        {"nvidia": nvidia(gpu(), cuda="12.0")},
        {"nvidia": nvidia(gpu(), cuda="11.4", forward_compatible=True)},
        {"nvidia": nvidia(gpu(capability=[8, 9]))},
        {"nvidia": nvidia(gpu(capability=[12, 0])), "torch": torch(architectures=["sm_90", "compute_90"])},
        {"torch": torch(cuda=None), "imported": ["torch", "jax"]},
        {"loop": {"devices": ["cpu"], "parameter_count": 5000}},
        {"loop": LARGE_MODEL_ON_CPU, "torch": torch(cuda_initialised=True)},
        {"loop": {"devices": ["cpu", "cuda"], "parameter_count": 10**8}},
    ],
)
def test_cpu_fallback_stays_quiet(changes):
    assert_quiet(CpuFallback, run_on(**changes))


def test_a_job_without_torch_is_not_judged_by_the_torch_that_is_installed():
    assert "not imported" in assert_skipped(CpuFallback, run_on(torch=torch(cuda=None), imported=[]))


@pytest.mark.parametrize(
    ("fault", "severity"),
    [
        ({"uncorrected_errors": 1, "remap_pending": True}, "warning"),
        ({"uncorrected_errors": 1, "capability": [7, 0]}, "critical"),
        ({"remap_failed": True}, "critical"),
        ({"lost": True}, "critical"),
        *(({"clock_events": bit}, "warning") for bit in (0x8, 0x20, 0x40, 0x80)),
    ],
)
def test_an_unhealthy_gpu_counts_only_if_the_job_can_see_it(fault, severity):
    two = nvidia(gpu(0), gpu(1, **fault))
    found = assert_fires(GpuUnhealthy, run_on(nvidia=two), severity=severity)
    assert found.suggestions[0].endswith("CUDA_VISIBLE_DEVICES=GPU-0abc")
    assert_quiet(GpuUnhealthy, run_on(nvidia=two, **visible("0")))


def watched(readings, seconds=0, loop=None, params=None, **changes):
    """A run whose usage was sampled, and whose loss was logged over this many seconds."""
    usage = Usage([0, 15, 30], readings)
    loss = Series("loss", np.arange(2), np.ones(2), np.array([0.0, seconds]))
    evidence = [machine(**changes), usage, *([LoopCounts(**loop)] if loop else [])]
    return make_run(loss=loss, params=params, evidence=evidence)


def test_a_gpu_that_fails_during_the_run_is_critical():
    once = nvidia(gpu(uncorrected_errors=1))
    assert_fires(GpuUnhealthy, watched({"gpu_errors:0": [1, 1, 1]}, nvidia=once), severity="warning")
    found = assert_fires(GpuUnhealthy, watched({"gpu_errors:0": [1, 1, 3]}, nvidia=once), severity="critical")
    assert "2 uncorrectable ECC errors during this run" in found.problem
    assert_fires(GpuUnhealthy, watched({"gpu_lost:0": [None, None, 1]}), severity="critical")


def test_without_uuids_the_advice_fixes_the_order_of_the_gpus():
    found = assert_fires(GpuUnhealthy, run_on(nvidia=nvidia(gpu(0, uuid=None), gpu(1, lost=True))))
    assert found.suggestions[0].endswith("CUDA_DEVICE_ORDER=PCI_BUS_ID CUDA_VISIBLE_DEVICES=0")


@pytest.mark.parametrize("cuda_initialised", [False, True])
def test_any_model_on_the_cpu_is_a_warning_after_a_minute_beside_an_idle_gpu(cuda_initialised):
    job = {"loop": {"devices": ["cpu"], "parameter_count": 5000}, "torch": torch(cuda_initialised=cuda_initialised)}
    idle, busy = {"gpu_percent:0": [0, 1, 0]}, {"gpu_percent:0": [80, 90, 85]}
    assert_fires(CpuFallback, watched(idle, 70, **job), severity="warning")
    assert_fires(CpuFallback, watched(idle, 50, **job), severity="info")
    assert_fires(CpuFallback, watched(busy, 70, **job), severity="info")
    assert_fires(CpuFallback, watched(idle, 70, params={"device": "cpu"}, **job), severity="info")


def test_accelerates_gpu_ids_say_which_gpus_are_counted():
    config = {"path": "a.yaml", "distributed_type": "MULTI_GPU", "use_cpu": False, "processes": 2, "gpu_ids": "2,3"}
    assert diagnose(GpuCountMismatch, run_on(nvidia=FOUR, accelerate=config, provider=RUNPOD)) == []
    found = assert_fires(GpuCountMismatch, run_on(nvidia=nvidia(gpu(0), gpu(1), gpu(2)), accelerate=config, **BY_HAND))
    assert "gpu_ids 2,3, but 1 GPU" in found.problem


@pytest.mark.parametrize("events", [0x0, 0x1, 0x4, 0x21])
def test_idling_and_a_power_cap_are_normal(events):
    assert_quiet(GpuUnhealthy, run_on(nvidia=nvidia(gpu(clock_events=events))))


def test_health_that_is_unknown_is_not_a_pass():
    silent = gpu(uncorrected_errors=None, remap_pending=None, remap_failed=None, clock_events=None)
    assert "does not tell" in assert_skipped(GpuUnhealthy, run_on(nvidia=nvidia(silent)))
    assert "does not tell" in assert_skipped(GpuUnhealthy, run_on(nvidia=nvidia(silent, gpu(1))))
    mixed = nvidia(gpu(0, name="T400", lost=True), gpu(1))
    assert "PCI_BUS_ID" in assert_skipped(GpuUnhealthy, run_on(nvidia=mixed, **visible("0")))
    assert "does not use a GPU" in assert_skipped(GpuUnhealthy, run_on(nvidia=nvidia(gpu(lost=True)), imported=[]))


def held(owner, index=0):
    return gpu(index, memory_used=61 * GIB, processes=[{"pid": 77, "memory": 60 * GIB, "owner": owner}])


def test_memory_of_another_job():
    found = assert_fires(GpuBusy, run_on(nvidia=nvidia(held("other"), gpu(1)), **visible("0")), severity="warning")
    assert "60 GiB of 80 GiB" in found.problem
    assert found.suggestions[0].endswith("CUDA_VISIBLE_DEVICES=GPU-1abc")


def test_memory_that_may_be_ours_or_leaves_a_gpu_free():
    for gpus in ([held("self")], [held("family")], [held("other"), gpu(1)], [gpu(memory_used=2 * GIB)]):
        assert_quiet(GpuBusy, run_on(nvidia=nvidia(*gpus)))


def test_in_a_container_only_a_preflight_can_prove_that_memory_is_not_ours():
    assert_skipped(GpuBusy, run_on(nvidia=nvidia(held("unknown"))))
    assert_fires(GpuBusy, run_on(nvidia=nvidia(held("unknown")), **BY_HAND))
    assert_fires(GpuBusy, run_on(nvidia=nvidia(gpu(memory_used=60 * GIB)), **BY_HAND))
    assert_skipped(GpuBusy, run_on(nvidia=nvidia(held("unknown")), torch=torch(cuda_initialised=True), **BY_HAND))


def config(kind="MULTI_GPU", processes=4, use_cpu=False):
    return {"accelerate": {"path": "a.yaml", "distributed_type": kind, "use_cpu": use_cpu, "processes": processes}}


def test_an_accelerate_config_from_another_machine():
    found = assert_fires(GpuCountMismatch, run_on(**config(), **BY_HAND), severity="critical")
    assert "--num_processes 1" in found.suggestions[0]
    assert_fires(GpuCountMismatch, run_on(**config(), nvidia=nvidia()), severity="info")
    assert_skipped(GpuCountMismatch, run_on(**config(), environment={"ACCELERATE_MIXED_PRECISION": "no"}))


def test_spare_gpus_matter_when_they_are_rented():
    assert_fires(GpuCountMismatch, run_on(**config("NO", 1), nvidia=FOUR), severity="info")
    assert_fires(GpuCountMismatch, run_on(**config("NO", 1), nvidia=FOUR, provider=RUNPOD), severity="warning")


def test_more_ranks_than_gpus():
    ranks = visible("0", LOCAL_WORLD_SIZE="4", TORCHELASTIC_MAX_RESTARTS="0")
    assert_fires(GpuCountMismatch, run_on(**ranks, torch=torch(backend="nccl")), severity="critical")
    assert_skipped(GpuCountMismatch, run_on(**ranks, settled=False))


@pytest.mark.parametrize(
    "changes",
    [
        {**config(), "nvidia": FOUR},
        {**config("NO", 1), "nvidia": nvidia()},
        {**config("MULTI_CPU", 8, use_cpu=True), "nvidia": nvidia()},
        {"environment": {"LOCAL_WORLD_SIZE": "4"}, "nvidia": nvidia()},
        {"environment": {"LOCAL_WORLD_SIZE": "4"}, "torch": torch(backend="gloo")},
        {**visible("2", LOCAL_WORLD_SIZE="4"), "nvidia": FOUR, "torch": torch(backend="nccl")},
    ],
)
def test_counts_that_are_right(changes):
    assert diagnose(GpuCountMismatch, run_on(**changes)) == []
