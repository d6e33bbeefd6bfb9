"""The probe must do without what a Mac's GPU, or an older torch, lacks."""

from datetime import timedelta
from pathlib import Path

import pytest
import torch
import torch.distributed as dist
import torchgen
import yaml
from torch.utils._python_dispatch import TorchDispatchMode

from mlflow_doctor.collect.torch import compat
from mlflow_doctor.collect.torch.tensors import norms, sample


def kernels():
    """The backends of each operator, from the list that torch is built from."""
    path = Path(torchgen.__file__).parent / "packaged/ATen/native/native_functions.yaml"
    entries = yaml.load(path.read_text(), getattr(yaml, "CSafeLoader", yaml.SafeLoader))
    by_name = {entry["func"].partition("(")[0]: entry for entry in entries}
    found = {}
    for name, entry in by_name.items():
        owner = by_name[entry.get("structured_delegate", name)]
        found[name] = {key for keys in owner.get("dispatch", ["Composite"]) for key in keys.split(", ")}
    return found


def test_reading_tensors_takes_only_operators_that_mps_has_and_no_float64():
    class Recording(TorchDispatchMode):
        def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
            result = operator(*args, **(kwargs or {}))
            used.add(str(operator).removeprefix("aten.").removesuffix(".default"))
            assert getattr(result, "dtype", None) is not torch.float64
            return result

    used = set()
    tensors = [torch.ones(9, 9), torch.ones(9, 20).T, torch.ones(3).half() * 6e4, torch.ones(3).bfloat16()]
    with Recording():
        sample(tensors)
        norms(tensors)
    backends = kernels()
    lacking = {name for name in used if not any(key.startswith(("MPS", "Composite")) for key in backends[name])}
    assert "cat" in used and not lacking


def test_ranks_of_a_job_share_a_store_without_clone_and_two_jobs_on_one_server_do_not(monkeypatch):
    def own_store_in(job):
        monkeypatch.setattr(dist.distributed_c10d, "_get_default_store", lambda: dist.PrefixStore(job, server))
        return compat.own_store("ours")

    if hasattr(dist.Store, "clone"):
        monkeypatch.setattr(dist.Store, "clone", lambda _: pytest.fail("torch 2.4 cannot clone"))
    server = dist.TCPStore("127.0.0.1", 0, is_master=True, timeout=timedelta(seconds=20))
    own_store_in("first").set("rank 0", "a checksum")
    assert own_store_in("first").get("rank 0") == b"a checksum"
    assert not own_store_in("second").check(["rank 0"])
