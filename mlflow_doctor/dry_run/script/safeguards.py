"""Holds back what the isolation of files cannot: writes over the network, and the copying of a mapped dataset."""

from __future__ import annotations

import functools
import os
import sys
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

from mlflow_doctor.dry_run.isolation.layout import REAL_ROOT

_LARGEST_COPIED_ARRAY = 256 << 20


def by_module(plan: Mapping[str, Any]) -> dict[str, Callable[[], None]]:
    """Return what to do when each library has been imported."""
    safeguards: dict[str, Callable[[], None]] = {}
    if plan["is_isolated"]:
        safeguards["numpy"] = functools.partial(_map_large_arrays_privately, plan["began"])
    if not plan["log"]:
        safeguards["mlflow"] = functools.partial(_hold_back_mlflow, Path(plan["store"]))
        safeguards["wandb"] = _disable_wandb
    elif plan["is_isolated"]:
        safeguards["mlflow"] = _let_mlflow_write
    return safeguards


def _hold_back_mlflow(folder: Path) -> None:
    from mlflow_doctor.tracking.scratch import hold_back_writes

    hold_back_writes(folder)


def _let_mlflow_write() -> None:
    from mlflow_doctor.tracking.scratch import write_for_real

    write_for_real(Path(REAL_ROOT))


def _disable_wandb() -> None:
    """Make `wandb.init` start only disabled runs. An argument of the script's would overrule WANDB_MODE."""
    wandb: Any = sys.modules["wandb"]
    if not hasattr(wandb, "init"):  # This is the folder that W&B leaves in a project.
        return
    init = wandb.init

    @functools.wraps(init)
    def disabled(*args: Any, **kwargs: Any) -> Any:
        return init(*args, **{**kwargs, "mode": "disabled"})

    wandb.init = disabled
    wandb.login = lambda *args, **kwargs: True


def _map_large_arrays_privately(began: float) -> None:
    """Make `numpy.memmap` of a large old file copy only the pages that are changed.

    Its default mode asks to change the file, and the isolation would then copy the whole dataset first.
    """
    memmap = sys.modules["numpy"].memmap
    new = memmap.__new__

    def is_large_and_old(filename: object) -> bool:
        if not isinstance(filename, str | os.PathLike) or not os.path.isfile(filename):
            return False
        status = os.stat(filename)
        return status.st_size > _LARGEST_COPIED_ARRAY and status.st_mtime < began

    @functools.wraps(new)
    def new_memmap(cls: type, filename: Any, dtype: Any = "uint8", mode: str = "r+", *args: Any, **kwargs: Any) -> Any:
        if mode in ("r+", "readwrite") and is_large_and_old(filename):
            mode = "c"
        return new(cls, filename, dtype, mode, *args, **kwargs)

    memmap.__new__ = staticmethod(new_memmap)
