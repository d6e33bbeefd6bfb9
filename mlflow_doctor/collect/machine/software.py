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
    """Return the version of each installed package.

    It is read from the names of the metadata folders. `importlib.metadata` would open and parse a file for each.
    """
    found: dict[str, str] = {}
    for folder in filter(os.path.isdir, sys.path):
        try:
            entries = os.listdir(folder)
        except OSError:
            reraise_if_from_signal()
            continue
        for match in filter(None, map(_DISTRIBUTION.fullmatch, entries)):
            name = re.sub(r"[_.]+", "-", match[1].lower())
            found.setdefault(name, match[2])
    return dict(sorted(found.items()))


def imported_frameworks() -> list[str]:
    """Return the names of the frameworks that this process has imported so far."""
    return [name for name in _FRAMEWORKS if sys.modules.get(name) is not None]


def read_torch() -> Torch | None:
    """Return the build of torch that is installed, without importing it.

    Another thread may be halfway through importing torch, so each part is looked up with care.
    """
    version = sys.modules.get("torch.version")
    build: dict[str, Any]
    if hasattr(version, "hip"):
        build = vars(version)
    else:
        build = _installed_build()
    if not build.get("__version__"):
        return None
    flags = _call("torch._C", "_cuda_getArchFlags")  # These are compiled in, and read without CUDA.
    backend = None
    if _call("torch.distributed", "is_initialized"):
        backend = str(_call("torch.distributed", "get_backend"))
    return Torch(
        version=str(build["__version__"]),
        cuda=build.get("cuda"),
        hip=build.get("hip"),
        architectures=flags.split() if flags else None,
        cuda_initialised=bool(_call("torch.cuda", "is_initialized")),
        backend=backend,
    )


def _call(module: str, function: str) -> Any:
    """Return the result of a function of a module that is already imported, or None if there is none to be had."""
    try:
        return getattr(sys.modules[module], function)()
    except (KeyError, AttributeError, NameError, RuntimeError, ValueError):
        reraise_if_from_signal()
        return None


@cache
def _installed_build() -> dict[str, str]:
    """Return the versions in the text of torch/version.py, which costs no import."""
    spec = PathFinder.find_spec("torch")
    if spec is None or not spec.origin:
        return {}
    try:
        text = Path(spec.origin).with_name("version.py").read_text("utf-8")
    except OSError:
        reraise_if_from_signal()
        return {}
    return dict(re.findall(r"""^(__version__|cuda|hip)\b[^=\n]*= *['"]([^'"]+)""", text, re.MULTILINE))


def try_cuda() -> CudaTest | None:
    """Run a kernel on each visible GPU, in a child process so that this one stays free of CUDA."""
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
    """Return the folder in which Hugging Face's libraries keep their caches and settings."""
    caches = os.environ.get("XDG_CACHE_HOME") or "~/.cache"
    home = os.environ.get("HF_HOME") or os.path.join(caches, "huggingface")
    return Path(os.path.expandvars(os.path.expanduser(home)))


def read_accelerate(path: Path | None = None) -> Accelerate | None:
    """Return the config that `accelerate launch` would use, or None if there is none that it could read."""
    import yaml

    if path is None:
        path = hugging_face_home() / "accelerate" / "default_config.yaml"
    try:
        if not path.is_file():
            return None
        config = yaml.safe_load(path.read_bytes())
        if not isinstance(config, dict):
            return None
        processes = int(config.get("num_processes") or 1)
        machines = int(config.get("num_machines") or 1)
        return Accelerate(
            path=str(path),
            distributed_type=str(config.get("distributed_type") or "NO").upper(),
            use_cpu=config.get("use_cpu") is True,
            processes=max(1, processes // machines),
            gpu_ids=_gpu_ids(config.get("gpu_ids")),
        )
    except (OSError, yaml.YAMLError, TypeError, ValueError, ZeroDivisionError, RecursionError):
        reraise_if_from_signal()
        return None


def _gpu_ids(setting: object) -> str | None:
    """Return a config's `gpu_ids` as CUDA_VISIBLE_DEVICES would have them, or None for all GPUs."""
    if setting is None or str(setting).strip().lower() in ("", "all"):
        return None
    if isinstance(setting, list):
        return ",".join(map(str, setting))
    return str(setting).strip("[]")
