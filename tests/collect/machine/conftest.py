import sys

import pytest

from mlflow_doctor.collect.machine import disks
from mlflow_doctor.collect.machine.snapshot import STORED_VARIABLES
from tests.collect.machine.nvml import stand_in


@pytest.fixture(autouse=True)
def plain_machine(tmp_path, monkeypatch):
    """No GPU, launcher or provider, wherever the tests run."""
    for name in (*STORED_VARIABLES, "RUNPOD_POD_ID", "VAST_CONTAINERLABEL"):
        monkeypatch.delenv(name, raising=False)
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
    monkeypatch.setitem(sys.modules, "pynvml", stand_in(init_error=12))


@pytest.fixture
def gpus(monkeypatch):
    return lambda *devices, **more: monkeypatch.setitem(sys.modules, "pynvml", stand_in(*devices, **more))


@pytest.fixture
def pod(tmp_path, monkeypatch):
    """A RunPod pod. Returns the folder at which its volume is mounted."""
    volume = tmp_path.resolve() / "workspace"
    volume.mkdir()
    table = [
        ("overlay", "/", "overlay", "rw"),
        ("/dev/sda", "/etc/hosts", "xfs", "rw"),
        ("/dev/md0", str(volume), "xfs", "rw"),
    ]
    partitions = [type(disks.psutil.disk_partitions(all=True)[0])(*row) for row in table]
    monkeypatch.setattr(disks.psutil, "disk_partitions", lambda all: partitions)
    monkeypatch.setattr(disks, "_USUAL_VOLUMES", (str(volume),))
    monkeypatch.setenv("RUNPOD_POD_ID", "abc")
    return volume
