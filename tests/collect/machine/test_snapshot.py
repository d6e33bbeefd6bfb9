import json
import os
import subprocess
import sys
from dataclasses import asdict
from pathlib import Path

import psutil
import pynvml
import pytest

from mlflow_doctor import preflight
from mlflow_doctor.collect.machine import disks, limits, processes, software, usage
from mlflow_doctor.collect.machine.nvml import gpu_readings, read_nvidia
from mlflow_doctor.core import storage
from mlflow_doctor.core.config import Config
from mlflow_doctor.core.evidence.file import upgrade
from mlflow_doctor.core.evidence.machine import Machine
from mlflow_doctor.engine.judge import judge
from mlflow_doctor.engine.ruleset import RuleSet
from mlflow_doctor.testing import make_run
from tests.collect.logs.reading import save
from tests.collect.machine.nvml import GIB, device
from tests.support import run_script


def test_a_gpu_is_read_in_nvmls_units(gpus):
    def errors(kind, counter):
        return 5 * ((kind, counter) == (pynvml.NVML_MEMORY_ERROR_TYPE_UNCORRECTED, pynvml.NVML_VOLATILE_ECC))

    own = pynvml.c_nvmlProcessInfo_v3_t(pid=os.getpid(), usedGpuMemory=GIB)
    gpus(device(TotalEccErrors=errors, RemappedRows=(0, 1, 1, 0), ComputeRunningProcesses=[own]))
    found = read_nvidia()
    assert (found.driver, found.cuda) == ("570.86.15", "12.8")
    assert asdict(found)["gpus"] == [
        {
            "index": 0, "name": "NVIDIA A100", "uuid": "GPU-0a", "capability": [8, 0], "memory_total": 80 * GIB,
            "memory_used": GIB, "lost": False, "uncorrected_errors": 5, "remap_pending": True, "remap_failed": False,
            "clock_events": 1, "temperature": 41, "processes": [{"pid": os.getpid(), "memory": GIB, "owner": "self"}],
        }
    ]  # fmt: skip
    assert gpu_readings() == {"gpu_percent:0": 42, "gpu_used:0": GIB, "gpu_left:0": 79 * GIB, "gpu_errors:0": 5}


def test_a_refused_query_is_unknown_and_a_lost_gpu_is_told(gpus):
    gpus(
        {"Name": b"GeForce", "CurrentClocksThrottleReasons": 4},
        {"MemoryInfo": pynvml.NVMLError(pynvml.NVML_ERROR_GPU_IS_LOST)},
    )
    consumer, lost = read_nvidia().gpus
    assert {name: value for name, value in asdict(consumer).items() if value} == {"name": "GeForce", "clock_events": 4}
    assert lost.lost


@pytest.mark.parametrize("reason", ["HwSlowdown", "SwThermalSlowdown", "HwThermalSlowdown", "HwPowerBrakeSlowdown"])
def test_a_slowdown_counts_only_if_it_lasts(gpus, reason):
    bit = getattr(pynvml, f"nvmlClocksEventReason{reason}")
    gpus(device(CurrentClocksEventReasons=bit))
    assert "gpu-unhealthy" in preflight().flagged_rules
    gpus(device(CurrentClocksEventReasons=iter([bit, 0, bit]).__next__))
    assert "gpu-unhealthy" in preflight().passed


@pytest.mark.parametrize(
    ("error", "state"),
    [
        ("LIBRARY_NOT_FOUND", "absent"),
        ("DRIVER_NOT_LOADED", "absent"),
        ("LIB_RM_VERSION_MISMATCH", "mismatch"),
        ("NO_PERMISSION", "broken"),
    ],
)
def test_a_driver_that_does_not_start(gpus, error, state):
    gpus(init_error=getattr(pynvml, f"NVML_ERROR_{error}"))
    assert (read_nvidia().state, gpu_readings()) == (state, {})


def test_whose_a_process_is(monkeypatch):
    monkeypatch.setattr(processes, "sees_host_pids", lambda: True)
    # The shell ends at once, so `sleep` is no relative of this process.
    stranger = psutil.Process(int(subprocess.check_output(["sh", "-c", "sleep 60 >/dev/null 2>&1 & echo $!"])))
    try:
        with subprocess.Popen(["cat"], stdin=subprocess.PIPE) as child:
            assert (processes.owner_of(child.pid), processes.owner_of(stranger.pid)) == ("family", "other")
        assert processes.owner_of(child.pid) == "unknown"
        monkeypatch.setattr(processes, "sees_host_pids", lambda: False)
        assert processes.owner_of(stranger.pid) == "unknown"
    finally:
        stranger.kill()


def test_disks_are_told_by_mounts_and_through_links(pod, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    assert set(preflight().flagged_rules) == {"cache-on-ephemeral-disk", "output-on-ephemeral-disk"}
    (tmp_path / "cache").symlink_to(pod)
    assert preflight(output_dir=pod / "not" / "yet", tracking_uri=f"sqlite:///{pod}/mlflow.db").status == "healthy"
    assert preflight(output_dir=f"{pod}2", tracking_uri="databricks").flagged_rules == ["output-on-ephemeral-disk"]


def test_providers(monkeypatch):
    assert disks.find_provider({"/": "ext4", "/home": "ext4"}) is None
    assert disks.find_provider({"/": "ext4", "/lambda/nfs/data": "virtiofs"}).volume == "/lambda/nfs/data"
    monkeypatch.setenv("VAST_CONTAINERLABEL", "C.1")
    assert disks.find_provider({"/": "overlay", "/etc/hosts": "xfs", "/workspace": "tmpfs"}).volume is None


@pytest.mark.parametrize(
    ("uri", "path"),
    [
        ("sqlite:////a/m.db?timeout=5", "/a/m.db"),
        ("file:///a%20b", "/a b"),
        ("./mlruns", "./mlruns"),
        ("postgresql://me:secret@db/mlflow", None),
        ("mlflow-artifacts:/1", None),
        ("s3://bucket", None),
    ],
)
def test_local_paths(uri, path):
    assert disks.local_path(uri) == path


@pytest.mark.parametrize(
    "files",
    [
        {
            "own": "0::/pod/job\n", "pod/job/cpu.max": "max 100000", "pod/cpu.max": "250000 100000",
            "pod/job/memory.max": "max", "pod/memory.max": "1000000", "pod/memory.stat": "anon 300000\nfile 600000\n",
        },
        {
            "own": "4:memory:/docker/abc\n2:cpu,cpuacct:/docker/abc\n", "cpu/cpu.cfs_quota_us": "250000",
            "cpu/cpu.cfs_period_us": "100000", "memory/memory.limit_in_bytes": "1000000",
            "memory/memory.stat": "total_rss 300000\ntotal_cache 600000\n",
        },
    ],
    ids=["version 2", "version 1"],
)  # fmt: skip
def test_container_limits(tmp_path, monkeypatch, files):
    for name, text in files.items():
        save(tmp_path / name, text)
    monkeypatch.setattr(limits, "CGROUP_ROOT", tmp_path)
    monkeypatch.setattr(limits, "OWN_CGROUPS", tmp_path / "own")
    found = limits.read_limits()
    assert (found.cpu_limit, found.memory_limit, found.memory_left) == (2.5, 1_000_000, 700_000)


def test_the_config_that_accelerate_writes(tmp_path):
    config_args = pytest.importorskip("accelerate.commands.config.config_args")
    path = save(tmp_path / "cache" / "huggingface" / "accelerate" / "default_config.yaml", "")
    settings = {"mixed_precision": "no", "use_cpu": False, "debug": False, "num_processes": 8, "num_machines": 2}
    config_args.ClusterConfig("LOCAL_MACHINE", "MULTI_GPU", **settings).to_yaml_file(path)
    [found] = preflight().diagnoses
    assert found.problem == "Accelerate's config starts 4 GPU processes, but no GPU is visible"
    path.write_text("num_processes: [")
    assert preflight().status == "healthy"


def test_a_gpu_that_the_script_itself_picks_is_not_asked_for(monkeypatch):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "0")
    report = preflight()
    assert "CUDA_VISIBLE_DEVICES" in report.run.evidence[Machine].set_by_script
    assert not [each for each in report.diagnoses if "asks for a GPU" in each.problem]


def test_no_secret_is_stored(monkeypatch):
    monkeypatch.setenv("HF_TOKEN", "hunter2")
    monkeypatch.setenv("RUNPOD_API_KEY", "hunter2")
    monkeypatch.setenv("MLFLOW_TRACKING_URI", "postgresql://me:hunter2@localhost/mlflow")
    monkeypatch.setenv("OMP_NUM_THREADS", "3")
    report = preflight()
    assert report.run.evidence[Machine].environment == {"OMP_NUM_THREADS": "3"}
    assert "hunter2" not in storage.dumps([report.run.evidence.to_dict(), report.to_dict()])


def test_torch_and_the_packages_are_read_without_an_import(tmp_path):
    torch = pytest.importorskip("torch")
    script = """
        import json, sys, mlflow_doctor
        from mlflow_doctor.core.evidence.machine import Machine
        machine = mlflow_doctor.preflight().run.evidence[Machine]
        stayed_light = {"torch", "mlflow", "duckdb"}.isdisjoint(sys.modules)
        print(json.dumps([vars(machine.torch), machine.packages["psutil"], stayed_light]))
    """
    build, version, stayed_light = json.loads(run_script(script, tmp_path).stdout)
    assert (build["version"], build["cuda"], version, stayed_light) == (
        torch.__version__,
        torch.version.cuda,
        psutil.__version__,
        True,
    )
    assert software.read_torch().version == build["version"]


@pytest.mark.parametrize(
    ("torch", "error"),
    [
        ("raise OSError('libcudnn.so.9 is missing')", "OSError: libcudnn.so.9 is missing"),
        ("import os; os._exit(9)", "the test process died with exit code 9"),
    ],
)
def test_the_cuda_test_runs_in_a_child(tmp_path, monkeypatch, torch, error):
    monkeypatch.setattr(sys, "path", [str(save(tmp_path / "torch.py", torch).parent), *sys.path])
    assert software.try_cuda().error == error


def test_samples_stay_bounded_and_cover_the_whole_run():
    samples = usage.Samples()
    for second in range(10_000):
        samples.add(
            second, {"memory_used": 2 * second} | ({"gpu_percent:0": 100 * (second % 2)} if second > 99 else {})
        )
    found = samples.evidence()
    assert usage.MOST_SAMPLES / 2 <= len(found.times) < usage.MOST_SAMPLES
    assert found.times[0] < 100 < 9_900 < found.times[-1]
    assert found.readings["memory_used"] == pytest.approx([2 * time for time in found.times], abs=1)
    assert (found.readings["gpu_percent:0"][0], found.readings["gpu_percent:0"][-1]) == (None, 50)


def test_evidence_of_schema_version_1_is_still_judged():
    evidence = json.loads(Path(__file__).with_name("evidence_v1.json").read_text())
    report = judge(make_run(evidence=upgrade(evidence), finished=False), RuleSet(Config()))
    assert set(report.flagged_rules) == {"gpu-unhealthy", "output-on-ephemeral-disk", "duplicate-rows", "memory-leak"}
    assert not [skip for skip in report.skipped if "failed" in skip.reason]


def test_an_unknown_error_is_a_lost_gpu_and_a_garbled_name_is_unknown(gpus):
    garbled = UnicodeDecodeError("utf-8", b"\xf8", 0, 1, "invalid start byte")
    errors = (pynvml.NVML_ERROR_UNKNOWN, pynvml.NVML_ERROR_RESET_REQUIRED, pynvml.NVML_ERROR_NO_PERMISSION)
    gpus(device(Name=garbled, TotalEccErrors=2), device(Name=b"\xf8"), *map(pynvml.NVMLError, errors))
    found = read_nvidia().gpus
    assert [(gpu.name, gpu.lost) for gpu in found] == [(None, lost) for lost in (False, False, True, True, False)]
    health = {name: value for name, value in gpu_readings().items() if name.startswith(("gpu_errors", "gpu_lost"))}
    assert health == {"gpu_errors:0": 2, "gpu_lost:2": 1, "gpu_lost:3": 1}


@pytest.mark.parametrize(("written", "ids"), [("all", None), ("0", "0"), ("2,3", "2,3"), ("[2, 3]", "2,3")])
def test_accelerates_gpu_ids(tmp_path, written, ids):
    (tmp_path / "config.yaml").write_text(f"gpu_ids: {written}")
    assert software.read_accelerate(tmp_path / "config.yaml").gpu_ids == ids
