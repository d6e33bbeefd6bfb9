"""Notices when the script has written a checkpoint, and takes down the state that a resumed run must get back."""

from __future__ import annotations

import contextlib
import functools
import gc
import os
import sys
from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from mlflow_doctor.collect.torch.waking import when_imported
from mlflow_doctor.dry_run.trace.fingerprint import Fingerprint
from mlflow_doctor.dry_run.trace.places import Places
from mlflow_doctor.dry_run.trace.plan import TracePlan
from mlflow_doctor.dry_run.trace.records import Checkpoint, State
from mlflow_doctor.dry_run.trace.stream import TraceWriter
from mlflow_doctor.dry_run.trace.tensors import fingerprint
from mlflow_doctor.dry_run.trace.weights import whole

_BEGINNINGS = (b"PK", b"\x80", b"\x89HDF", b"\x93NUMPY")
"""The first bytes of an archive, a pickle, an HDF5 file and a NumPy array."""
_MOST_COPIES = 64


class CheckpointWatcher:
    """Notes each file that is written, by Python or by the libraries that write natively."""

    def __init__(self) -> None:
        self._written: dict[str, None] = {}

    def install(self) -> None:
        sys.addaudithook(self._audit)
        self._note_path(torch.serialization, "_open_zipfile_writer", position=0)
        when_imported("safetensors.torch", lambda: self._note_path(sys.modules["safetensors.torch"], "save_file", 1))

    def has_written(self, weights: list[Tensor], step: int, plan: TracePlan, writer: TraceWriter) -> bool:
        """Whether a file that can hold the weights was written since the last update. If so, it is written down."""
        paths = list(self._written)
        self._written.clear()
        if not step or step < (plan.steps or 0):
            return False
        ranks = 1
        if torch.distributed.is_initialized():
            ranks = torch.distributed.get_world_size()
        values = sum(each.numel() for each in weights if each.requires_grad) // ranks
        found = [path for path in paths if _can_hold(path, values)]
        if found:
            writer.write(Checkpoint(step, max(found, key=os.path.getsize)))
        return bool(found)

    def _audit(self, event: str, arguments: tuple[Any, ...]) -> None:
        if event == "open" and arguments[2] & os.O_ACCMODE and not arguments[2] & os.O_APPEND:
            self._note(arguments[0])
        elif event == "os.rename":
            self._note(arguments[1])

    def _note(self, path: object) -> None:
        if isinstance(path, str | os.PathLike):
            self._written[os.path.abspath(path)] = None

    def _note_path(self, owner: object, name: str, position: int) -> None:
        write = getattr(owner, name)

        @functools.wraps(write)
        def noted(*args: Any, **kwargs: Any) -> Any:
            if len(args) > position:
                self._note(args[position])
            else:
                self._note(kwargs.get("filename"))
            return write(*args, **kwargs)

        setattr(owner, name, noted)


def _can_hold(path: str, values: int) -> bool:
    """Whether the file, or one in the folder, is of a kind for arrays, and has a byte for each of the values."""
    if os.path.isdir(path):
        return any(_can_hold(entry.path, values) for entry in os.scandir(path))
    with contextlib.suppress(OSError), open(path, "rb") as file:
        head = file.read(9)
        is_safetensors = head[8:] == b"{"
        return (head.startswith(_BEGINNINGS) or is_safetensors) and os.path.getsize(path) >= values
    return False


def state_of(
    numbers: dict[Tensor, int],
    optimizer: Optimizer | None,
    models: Iterable[nn.Module],
    places: Places,
    scaler: torch.amp.GradScaler | None,
) -> State:
    entries = {}
    for weight, number in numbers.items():
        state: dict[str, Any] = optimizer.state.get(weight, {}) if optimizer else {}
        for name, value in state.items():
            if isinstance(value, Tensor | int | float):
                entries[number, name] = fingerprint(whole(torch.as_tensor(value)))

    buffers = {}
    for model in models:
        saved = model.state_dict().keys()
        for name, buffer in model.named_buffers():
            if name in saved:
                buffers[f"{places.name_of(model)}.{name}"] = fingerprint(buffer)
    return State(
        weights={number: fingerprint(whole(weight)) for weight, number in numbers.items()},
        optimizer=entries,
        buffers=buffers,
        loss_scale=scaler.get_scale() if scaler else None,
        copies=_copies_of_largest(numbers),
    )


def _copies_of_largest(numbers: dict[Tensor, int]) -> list[Fingerprint | None]:
    """Return the fingerprint of each tensor that lies near the largest weight, and is not trained itself."""
    largest = max(numbers, key=Tensor.numel).detach()
    if type(largest) is not Tensor:
        return []
    own = {each.data_ptr() for each in numbers}
    found: list[Fingerprint | None] = []
    for each in gc.get_objects():
        is_alike = type(each) in (Tensor, nn.Parameter) and each.shape == largest.shape and each.is_floating_point()
        if is_alike and each.layout == torch.strided and not each.is_meta and each.data_ptr() not in own:
            # Gradients and the optimizer's moments have this shape too, but do not point the way that the weight does.
            values = each.detach().to(largest.device, torch.float32).flatten()
            if torch.cosine_similarity(values, largest.float().flatten(), dim=0) > 0.5 and len(found) < _MOST_COPIES:
                found.append(fingerprint(each))
    return found
