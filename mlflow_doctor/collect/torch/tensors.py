"""Reads a little of a tensor, without a copy of it, a collective, a random number or a trace in autograd."""

from __future__ import annotations

import math
import zlib
from collections.abc import Sequence
from functools import lru_cache
from typing import Any

import numpy as np
import torch

from mlflow_doctor.collect.loop.values import WeakTensor, is_a
from mlflow_doctor.collect.torch import compat
from mlflow_doctor.core.series import Floats
from mlflow_doctor.core.signals import reraise_if_from_signal

ELEMENTS = 64
"""How many elements of a parameter are followed: one for each bit of a mask."""
_EAGER_DEVICES = frozenset({"cpu", "cuda", "mps", "xpu"})  # On a lazy device, a read compiles a graph.
_FLOATS = (torch.float32, torch.bfloat16, torch.float16, torch.float64)
_DTYPES = frozenset({*_FLOATS, torch.int64, torch.int32, torch.int16, torch.int8, torch.uint8, torch.bool})
_CPU = torch.device("cpu")
_GOLDEN = 0.6180339887498949
_FLOAT16_PIECE = 2**18
_LARGEST_FLOAT16, _SMALLEST_NORMAL_FLOAT16 = 65504, 6.2e-5


def readable(tensor: Any) -> Any:
    """The dense tensor in this process that holds the values, or None if there is none that is safe to read."""
    if type(tensor) not in (torch.Tensor, torch.nn.Parameter):
        tensor = compat.local_part(tensor)
        if not is_a(tensor, torch.Tensor) or type(tensor).__torch_dispatch__ is not _PLAIN_DISPATCH:
            return None
    if tensor.dtype not in _DTYPES or tensor.layout is not torch.strided or tensor.is_nested:
        return None
    if not (tensor.is_cpu or tensor.device.type in _EAGER_DEVICES) or not tensor.numel():
        return None
    try:
        return tensor if tensor.untyped_storage().nbytes() else None  # FSDP frees storage under a live tensor.
    except (RuntimeError, NotImplementedError):  # A functorch wrapper has none.
        reraise_if_from_signal()
        return None


_PLAIN_DISPATCH = torch.Tensor.__torch_dispatch__


@lru_cache(maxsize=512)
def _offsets(shape: tuple[int, ...], strides: tuple[int, ...], count: int) -> tuple[torch.Tensor, int]:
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


def _take(tensors: Sequence[torch.Tensor], count: int) -> list[torch.Tensor]:
    """Return the sampled elements of tensors that share a device.

    MPS has no `torch.take`, and `flatten` would copy a tensor that is not contiguous.
    """
    on_device: dict[tuple[tuple[int, ...], tuple[int, ...]], tuple[torch.Tensor, int]] = {}
    taken = []
    for tensor in tensors:
        layout = tensor.shape, tensor.stride()
        if layout not in on_device:
            offsets, span = _offsets(*layout, count)
            on_device[layout] = offsets.to(tensor.device), span
        offsets, span = on_device[layout]
        taken.append(tensor.as_strided((span,), (1,)).index_select(0, offsets))
    return taken


def sample(tensors: Sequence[Any], count: int = ELEMENTS) -> Floats:
    """A row of the same `count` elements of each readable tensor, with one transfer for each device and dtype."""
    rows = np.empty((len(tensors), count))
    for members in _by_device_and_dtype(tensors).values():
        taken = _take([tensors[member] for member in members], count)
        rows[members] = as_array(torch.cat(taken) if len(taken) > 1 else taken[0]).reshape(-1, count)
    return rows


def as_array(copy: Any) -> Any:
    """Never give it a tensor of the user's, whose storage could then no longer be resized."""
    return (copy.float() if copy.dtype is torch.bfloat16 else copy).numpy(force=True)


def norms(tensors: Sequence[Any]) -> list[float]:
    """The 2-norm of each readable tensor."""
    found = [0.0] * len(tensors)
    for (_, dtype), members in _by_device_and_dtype(tensors).items():
        group = [tensors[member] for member in members]
        for member, value in zip(members, torch.stack(compat.each_norm(group)).tolist(), strict=True):
            is_out_of_range = dtype is torch.float16 and not _SMALLEST_NORMAL_FLOAT16 < value < _LARGEST_FLOAT16
            found[member] = _norm_in_pieces(tensors[member]) if is_out_of_range and value else value
    return found


def _norm_in_pieces(tensor: Any) -> float:
    """Asking for a float32 norm of the whole tensor would copy it, and add twice its size to the peak memory."""
    if tensor.numel() <= _FLOAT16_PIECE:
        return float(tensor.float().norm())
    axis = max(range(tensor.dim()), key=tensor.size)
    return math.hypot(*map(_norm_in_pieces, tensor.chunk(8, axis)))


def _by_device_and_dtype(tensors: Sequence[Any]) -> dict[tuple[Any, Any], list[int]]:
    groups: dict[tuple[Any, Any], list[int]] = {}
    for position, tensor in enumerate(tensors):
        groups.setdefault((_CPU if tensor.is_cpu else tensor.device, tensor.dtype), []).append(position)
    return groups


def checksum(values: Floats) -> int:
    return zlib.crc32(values.tobytes())


def bits(mask: Any) -> list[int]:
    """Each row of a boolean array of `ELEMENTS` columns, as one integer."""
    return np.packbits(mask, axis=1).view(np.uint64).ravel().tolist()


def dtype_name(dtype: Any) -> str:
    return str(dtype).removeprefix("torch.")


def random_state() -> bytes:
    """Changes whenever torch draws from a default generator. Reading it does not wait for a device."""
    state = torch.default_generator.get_state().numpy().tobytes()
    if torch.cuda.is_initialized():
        state += torch.cuda.default_generators[torch.cuda.current_device()].get_state().numpy().tobytes()
    return state


class GradientMark:
    """Tells later whether a gradient is still the same tensor, and untouched, without keeping it alive."""

    __slots__ = ("_tensor", "_version")

    def __init__(self, gradient: Any) -> None:
        self._tensor, self._version = WeakTensor(gradient), compat.version(gradient)

    def is_same(self, gradient: Any) -> bool:
        return gradient is not None and self._tensor() is gradient

    def is_untouched(self, gradient: Any) -> bool:
        return self.is_same(gradient) and compat.version(gradient) == self._version

    def changes(self, gradient: Any) -> float:
        """How often it has been written to since. Infinite if it has been replaced."""
        return compat.version(gradient) - self._version if self.is_same(gradient) else math.inf
