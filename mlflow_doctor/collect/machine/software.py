"""Installed packages, the build of torch, and Accelerate's launch settings."""

import json
import os
import re
import subprocess
import sys
from functools import cache
from importlib.machinery import PathFinder
from pathlib import Path
from typing import Any

from mlflow_doctor.core.evidence.machine import Accelerate, CudaTest, Torch
from mlflow_doctor.core.signals import reraise_if_from_signal

_FRAMEWORKS = ("torch", "tensorflow", "jax", "huggingface_hub", "deepspeed")
_DISTRIBUTION = re.compile(r"(.+?)-(\d[^-]*?)(-py[\d.]+)?\.(dist|egg)-info")
_CUDA_TEST_SECONDS = 120
_CUDA_TEST = """
import sys
sys.path[:] = sys.argv[1:]
import json
result = {"error": None, "architectures": None}
try:
    import torch
    torch.cuda.init()
    result["architectures"] = torch.cuda.get_arch_list()
    for index in range(torch.cuda.device_count()):
        ones = torch.ones(8, 8, device=f"cuda:{index}")
        (ones @ ones).sum().item()
except Exception as error:
    result["error"] = f"{type(error).__name__}: {error}".splitlines()[0][:300]
print("\\n" + json.dumps(result))
"""


@cache
def packages() -> dict[str, str]:
    """From the names of the metadata folders. `importlib.metadata` would open and parse a file for each."""
    found: dict[str, str] = {}
    for folder in filter(os.path.isdir, sys.path):
        try:
            entries = os.listdir(folder)
        except OSError:
            reraise_if_from_signal()
            continue
        for match in filter(None, map(_DISTRIBUTION.fullmatch, entries)):
            found.setdefault(re.sub(r"[_.]+", "-", match[1].lower()), match[2])
    return dict(sorted(found.items()))


def imported_frameworks() -> list[str]:
    return [name for name in _FRAMEWORKS if sys.modules.get(name) is not None]


def read_torch() -> Torch | None:
    """Another thread may be halfway through importing torch, so each part is looked up with care."""
    version = sys.modules.get("torch.version")
    build = vars(version) if hasattr(version, "hip") else _installed_build()
    if not build.get("__version__"):
        return None
    flags = _call("torch._C", "_cuda_getArchFlags")  # compiled in, and read without CUDA
    in_group = _call("torch.distributed", "is_initialized")
    return Torch(
        version=str(build["__version__"]),
        cuda=build.get("cuda"),
        hip=build.get("hip"),
        architectures=flags.split() if flags else None,
        cuda_initialised=bool(_call("torch.cuda", "is_initialized")),
        backend=str(_call("torch.distributed", "get_backend")) if in_group else None,
    )


def _call(module: str, function: str) -> Any:
    try:
        return getattr(sys.modules[module], function)()
    except (KeyError, AttributeError, NameError, RuntimeError, ValueError):
        reraise_if_from_signal()
        return None


@cache
def _installed_build() -> dict[str, str]:
    """Read from the text of torch/version.py, which costs no import."""
    spec = PathFinder.find_spec("torch")
    try:
        text = Path(spec.origin).with_name("version.py").read_text("utf-8") if spec and spec.origin else ""
    except OSError:
        reraise_if_from_signal()
        return {}
    return dict(re.findall(r"""^(__version__|cuda|hip)\b[^=\n]*= *['"]([^'"]+)""", text, re.MULTILINE))


def try_cuda() -> CudaTest | None:
    """Runs a kernel on each visible GPU, in a child process so that this one stays free of CUDA."""
    command = [sys.executable, "-c", _CUDA_TEST, *sys.path]
    try:
        done = subprocess.run(command, capture_output=True, stdin=subprocess.DEVNULL, timeout=_CUDA_TEST_SECONDS)
    except subprocess.TimeoutExpired:
        return CudaTest(error=f"no answer in {_CUDA_TEST_SECONDS} s", architectures=None)
    except OSError:
        reraise_if_from_signal()
        return None
    try:
        return CudaTest(**json.loads(done.stdout.splitlines()[-1]))
    except (ValueError, IndexError, TypeError):
        return CudaTest(error=f"the test process died with exit code {done.returncode}", architectures=None)


def hugging_face_home() -> Path:
    default = os.path.join(os.environ.get("XDG_CACHE_HOME") or "~/.cache", "huggingface")
    return Path(os.path.expandvars(os.path.expanduser(os.environ.get("HF_HOME") or default)))


def read_accelerate(path: Path | None = None) -> Accelerate | None:
    """The config that `accelerate launch` would use, or None if there is none that it could read."""
    import yaml

    path = path or hugging_face_home() / "accelerate" / "default_config.yaml"
    try:
        config = yaml.safe_load(path.read_bytes()) if path.is_file() else None
        if not isinstance(config, dict):
            return None
        found = Accelerate(
            path=str(path),
            distributed_type=str(config.get("distributed_type") or "NO").upper(),
            use_cpu=config.get("use_cpu") is True,
            processes=max(1, int(config.get("num_processes") or 1) // int(config.get("num_machines") or 1)),
        )
        ids = config.get("gpu_ids")
        if ids is not None and str(ids).strip().lower() not in ("", "all"):
            found.gpu_ids = ",".join(map(str, ids)) if isinstance(ids, list) else str(ids).strip("[]")
        return found
    except (OSError, yaml.YAMLError, TypeError, ValueError, ZeroDivisionError, RecursionError):
        reraise_if_from_signal()
        return None
