"""Reads a little of a tensor, without a copy of it, a collective, a random number or a trace in autograd."""

from __future__ import annotations

import math
import zlib
from collections.abc import Sequence
from functools import lru_cache
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from mlflow_doctor.collect.loop.values import WeakTensor, is_a
from mlflow_doctor.collect.torch import compat
from mlflow_doctor.core.series import Floats
from mlflow_doctor.core.signals import reraise_if_from_signal

ELEMENTS = 64
"""How many elements of a parameter are followed: one for each bit of a mask."""
BATCH_ELEMENTS = 512
"""How many elements of a batch's tensor its checksum covers."""
_EAGER_DEVICES = frozenset({"cpu", "cuda", "mps", "xpu"})  # On a lazy device, a read compiles a graph.
_FLOATS = (torch.float32, torch.bfloat16, torch.float16, torch.float64)
_DTYPES = frozenset({*_FLOATS, torch.int64, torch.int32, torch.int16, torch.int8, torch.uint8, torch.bool})
_CPU = torch.device("cpu")
_PLAIN_DISPATCH = Tensor.__torch_dispatch__
_GOLDEN = 0.6180339887498949
_FLOAT16_PIECE = 2**18
_LARGEST_FLOAT16 = 65504
_SMALLEST_NORMAL_FLOAT16 = 6.2e-5


def readable(tensor: Tensor | None) -> Tensor | None:
    """Return the dense tensor in this process that holds the values, or None if there is none that is safe to read.

    It may be given any object.
    """
    if type(tensor) not in (Tensor, torch.nn.Parameter):
        tensor = compat.local_part(tensor)
        if not is_a(tensor, Tensor) or type(tensor).__torch_dispatch__ is not _PLAIN_DISPATCH:
            return None
    assert tensor is not None
    if tensor.dtype not in _DTYPES or tensor.layout is not torch.strided or tensor.is_nested:
        return None
    is_eager = tensor.is_cpu or tensor.device.type in _EAGER_DEVICES
    if is_eager and tensor.numel() and _has_storage(tensor):
        return tensor
    return None


def _has_storage(tensor: Tensor) -> bool:
    try:
        return tensor.untyped_storage().nbytes() > 0  # FSDP frees storage under a live tensor.
    except (RuntimeError, NotImplementedError):  # A functorch wrapper has none.
        reraise_if_from_signal()
        return False


def is_at_hand(tensor: Tensor) -> bool:
    """Return whether the tensor can be read with no wait."""
    return tensor.is_cpu


@lru_cache(maxsize=512)
def _offsets(shape: tuple[int, ...], strides: tuple[int, ...], count: int) -> tuple[Tensor, int]:
    """Return where the sampled elements lie in memory after the tensor's first, and the length that holds them all.

    They are spread over the tensor with no period, so that they do not all fall in one column.
    """
    size = math.prod(shape)
    positions = np.arange(count, dtype=np.int64)
    if size > count:
        shares = positions * _GOLDEN % 1
        positions = np.minimum((shares * size).astype(np.int64), size - 1)
    positions %= size
    offsets = np.zeros(count, np.int64)
    for length, stride in zip(reversed(shape), reversed(strides), strict=True):
        positions, index = np.divmod(positions, length)
        offsets += index * stride
    return torch.from_numpy(offsets), int(offsets.max()) + 1


def _take(tensors: Sequence[Tensor], count: int) -> list[Tensor]:
    """Return the sampled elements of tensors that share a device.

    MPS has no `torch.take`, and `flatten` would copy a tensor that is not contiguous.
    """
    on_device: dict[tuple[tuple[int, ...], tuple[int, ...]], tuple[Tensor, int]] = {}
    taken = []
    for tensor in tensors:
        layout = tensor.shape, tensor.stride()
        if layout not in on_device:
            offsets, span = _offsets(*layout, count)
            on_device[layout] = offsets.to(tensor.device), span
        offsets, span = on_device[layout]
        taken.append(tensor.as_strided((span,), (1,)).index_select(0, offsets))
    return taken


def sample(tensors: Sequence[Tensor], count: int = ELEMENTS) -> Floats:
    """Return a row of the same `count` elements of each readable tensor, with one transfer for each kind."""
    rows = np.empty((len(tensors), count))
    for members in _by_device_and_dtype(tensors).values():
        taken = _take([tensors[member] for member in members], count)
        rows[members] = as_array(torch.cat(taken)).reshape(-1, count)
    return rows


def as_array(copy: Tensor) -> NDArray[Any]:
    """Return the values for NumPy. Never give it a tensor of the user's, whose storage could then not be resized."""
    if copy.dtype is torch.bfloat16:
        copy = copy.float()
    return copy.numpy(force=True)


def norms(tensors: Sequence[Tensor]) -> list[float]:
    """Return the 2-norm of each readable tensor."""
    found = [0.0] * len(tensors)
    for (_, dtype), members in _by_device_and_dtype(tensors).items():
        measured = torch.stack(compat.each_norm([tensors[member] for member in members])).tolist()
        for member, norm in zip(members, measured, strict=True):
            is_out_of_range = dtype is torch.float16 and not _SMALLEST_NORMAL_FLOAT16 < norm < _LARGEST_FLOAT16
            if norm and is_out_of_range:
                norm = _norm_in_pieces(tensors[member])
            found[member] = norm
    return found


def _norm_in_pieces(tensor: Tensor) -> float:
    """Return the norm in float32. Converting the whole tensor would add twice its size to the peak memory."""
    if tensor.numel() <= _FLOAT16_PIECE:
        return float(tensor.float().norm())
    axis = max(range(tensor.dim()), key=tensor.size)
    return math.hypot(*map(_norm_in_pieces, tensor.chunk(8, axis)))


def _by_device_and_dtype(tensors: Sequence[Tensor]) -> dict[tuple[torch.device, torch.dtype], list[int]]:
    """Return the positions of the tensors that share each device and dtype."""
    groups: dict[tuple[torch.device, torch.dtype], list[int]] = {}
    for position, tensor in enumerate(tensors):
        device = _CPU
        if not tensor.is_cpu:  # Asking for the device takes longer.
            device = tensor.device
        groups.setdefault((device, tensor.dtype), []).append(position)
    return groups


def checksum(values: Floats) -> int:
    return zlib.crc32(values.tobytes())


def dtype_name(dtype: torch.dtype) -> str:
    return str(dtype).removeprefix("torch.")


def random_state() -> bytes:
    """Return what changes whenever torch draws from a default generator. Reading it does not wait for a device."""
    state = torch.default_generator.get_state().numpy().tobytes()
    if torch.cuda.is_initialized():
        state += torch.cuda.default_generators[torch.cuda.current_device()].get_state().numpy().tobytes()
    return state


class GradientMark:
    """Tells later whether a gradient is still the same tensor, and untouched, without keeping it alive."""

    __slots__ = ("_tensor", "_version")

    def __init__(self, gradient: Tensor) -> None:
        self._tensor = WeakTensor(gradient)
        self._version = compat.version(gradient)

    @classmethod
    def of(cls, gradient: Tensor | None) -> GradientMark | None:
        if gradient is None:
            return None
        return cls(gradient)

    def is_same(self, gradient: Tensor | None) -> bool:
        return gradient is not None and self._tensor() is gradient

    def is_untouched(self, gradient: Tensor | None) -> bool:
        return self.changes(gradient) == 0

    def changes(self, gradient: Tensor | None) -> float:
        """Return how often it has been written to since, or infinity if it has been replaced."""
        if not self.is_same(gradient):
            return math.inf
        return compat.version(gradient) - self._version
