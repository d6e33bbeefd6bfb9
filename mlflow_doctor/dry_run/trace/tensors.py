"""Takes fingerprints and samples of tensors, with little memory however large they are."""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Iterator

import torch
from torch import Tensor

from mlflow_doctor.dry_run.trace.fingerprint import PERIOD, WIDTH, Fingerprint, directions

_ROWS_AT_ONCE = 256
_HUGE = 1e30
"""A value this large is a mask's stand-in for infinity, and would drown all the others."""
_SAMPLED_VALUES = 64


@contextlib.contextmanager
def unseen() -> Iterator[None]:
    """Compute in full precision, and out of sight of autograd, of function modes and of the probe."""
    with torch._C.DisableTorchFunction(), torch._C._DisableAutocast():
        was_enabled = torch.is_grad_enabled()
        try:
            torch._C._set_grad_enabled(False)  # The probe would take `no_grad` for the start of an evaluation.
            yield
        finally:
            torch._C._set_grad_enabled(was_enabled)


def fingerprint(tensor: Tensor) -> Fingerprint | None:
    """Return None for a tensor whose values cannot be read, as on the meta device or inside `vmap`."""
    with unseen():
        try:
            return _project(_plain(tensor))
        except (RuntimeError, TypeError, NotImplementedError):
            return None


def pooled_fingerprint(tensor: Tensor) -> Fingerprint | None:
    """Return a fingerprint of a sum over the rows, which adds up over the parts into which a batch is cut."""
    with unseen():
        try:
            rows = _plain(tensor)
            if not rows.dim():
                return _project(rows)
            # The plain sum of a normalised batch is 0, so the sum of the sizes is added.
            total = rows.sum(0, dtype=torch.float32)
            if rows.is_floating_point():
                total += torch.linalg.vector_norm(rows, 1, dim=0).float()
            return _project(total)
        except (RuntimeError, TypeError, NotImplementedError):
            return None


def sample(tensor: Tensor) -> list[float]:
    """Return a few of the values. Tensors of one size give those at the same positions."""
    with unseen():
        values = _plain(tensor).reshape(-1)
        return values[_positions(len(values), values.device)].cpu().double().tolist()


def rounding_error(dtype: torch.dtype) -> float:
    """Return the most that rounding to this type changes a value by, as a share of it."""
    if not dtype.is_floating_point:
        return 0.0
    return float(torch.finfo(dtype).eps) / 2


def signs(count: int, device: torch.device) -> Tensor:
    """Return that many ones with random signs, drawn from no generator of the script's."""
    positions = torch.arange(count, device=device) % (PERIOD * WIDTH)
    return _directions(device).reshape(-1)[positions].sign()


def _plain(tensor: Tensor) -> Tensor:
    if type(tensor).__name__ == "DTensor":
        tensor = tensor.to_local()
    tensor = tensor.detach()
    if tensor.layout != torch.strided:
        tensor = tensor.to_dense()
    if tensor.is_complex():
        tensor = torch.view_as_real(tensor.resolve_conj())
    return tensor


def _project(tensor: Tensor) -> Fingerprint:
    values = tensor.reshape(-1)
    total = _projections(values, is_cleaned=False)
    has_nan = False
    if not all(abs(each) < _HUGE for each in total):
        has_nan = bool(values.isnan().any())
        total = _projections(values, is_cleaned=True)
    return Fingerprint(tuple(size for size in tensor.shape if size != 1), tuple(total), has_nan)


def _projections(values: Tensor, is_cleaned: bool) -> list[float]:
    basis = _directions(values.device)
    total = basis.new_zeros(WIDTH)
    for start in range(0, len(values), PERIOD * _ROWS_AT_ONCE):
        part = values[start : start + PERIOD * _ROWS_AT_ONCE].float()
        if is_cleaned:
            part = part.where(part.abs() < _HUGE, 0.0)
        if len(values) <= PERIOD:
            return (part @ basis[: len(part)]).tolist()
        rows = torch.nn.functional.pad(part, (0, -len(part) % PERIOD)).view(-1, PERIOD)
        # Each row gets weights of its own, so that swapping two rows changes the result.
        numbers = torch.arange(len(rows), device=basis.device) + start // PERIOD
        total += ((rows @ basis) * basis[numbers % PERIOD]).sum(0)
    return total.tolist()


@functools.cache
def _directions(device: torch.device) -> Tensor:
    with torch.inference_mode(False):
        return torch.tensor(directions(), dtype=torch.float32, device=device).view(PERIOD, WIDTH)


@functools.lru_cache(maxsize=256)
def _positions(size: int, device: torch.device) -> Tensor:
    positions = range(size)
    if size > _SAMPLED_VALUES:
        golden_ratio = 0.6180339887498949  # Its multiples spread evenly, and line up with no row.
        positions = [int(number * golden_ratio % 1 * size) for number in range(_SAMPLED_VALUES)]  # type: ignore[assignment]
    with torch.inference_mode(False):
        return torch.tensor(positions, dtype=torch.int64, device=device)
