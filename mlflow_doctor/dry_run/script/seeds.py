"""Makes a script that sets no seed draw the same numbers in every run. A seed that it does set is left alone."""

from __future__ import annotations

import functools
import os
import random
import sys
from collections.abc import Callable
from typing import Any

from mlflow_doctor.collect.loop.location import shown_path

ENVIRONMENT = {"PYTHONHASHSEED": "0", "CUBLAS_WORKSPACE_CONFIG": ":4096:8"}
"""What must be set before Python starts, unless the user has set it."""


def seed_everything(after_import: Callable[[str, Callable[[], None]], None]) -> None:
    _seed_python()
    after_import("numpy.random", _seed_numpy)
    after_import("torch", _seed_torch)


def _entropy(library: str) -> random.Random:
    """Return what stands in for the system's randomness. Ranks must still differ, as they do for real."""
    return random.Random(f"{library} {os.environ.get('RANK', os.environ.get('LOCAL_RANK', '0'))}")


def _seed_python() -> None:
    entropy = _entropy("python")
    seed = random.Random.seed

    @functools.wraps(seed)
    def seed_from_our_entropy(generator: random.Random, a: Any = None, version: int = 2) -> None:
        maker = sys._getframe(1).f_back
        # `tempfile` draws its names in this way, and a library that draws or not must not move the script's numbers.
        if a is None and maker is not None and shown_path(maker.f_code.co_filename):
            a = entropy.getrandbits(64)
        seed(generator, a, version)

    random.Random.seed = seed_from_our_entropy  # type: ignore[method-assign, assignment]
    random.seed(entropy.getrandbits(64))


def _seed_numpy() -> None:
    entropy = _entropy("numpy")
    sys.modules["numpy.random.bit_generator"].randbits = entropy.getrandbits  # type: ignore[attr-defined]
    sys.modules["numpy.random"].seed(entropy.getrandbits(32))


def _seed_torch() -> None:
    torch = sys.modules["torch"]
    torch.manual_seed(_entropy("torch").getrandbits(32))
    # The public function would import the compiler, which takes seconds.
    torch._C._set_deterministic_algorithms(True, warn_only=True)
    torch._C._set_deterministic_fill_uninitialized_memory(False)
