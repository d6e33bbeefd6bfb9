"""Runs compiled code eagerly, so that its modules and operations can be seen."""

from __future__ import annotations

import contextlib
import functools
import sys
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor

from mlflow_doctor.collect.torch import compat


def stop_compiling() -> None:
    """Call this once `torch._dynamo` has been imported."""
    if hasattr(torch.compiler, "set_stance"):
        torch.compiler.set_stance("force_eager")
    else:
        sys.modules["torch._dynamo"].config.disable = True


def keep_compiling_flex_attention() -> None:
    """Call this once `torch.nn.attention.flex_attention` has been imported.

    Without the compiler, it loses the gradient of whatever its `score_mod` captures, and on a GPU it holds all the
    scores in memory.
    """
    module: Any = sys.modules["torch.nn.attention.flex_attention"]
    attend = module.flex_attention

    @functools.cache
    def fused() -> Callable[..., Any]:
        return torch.compile(attend)

    @functools.wraps(attend)
    def flex_attention(query: Tensor, *args: Any, **kwargs: Any) -> Any:
        with _compiling(), _without_our_modes():
            if query.is_cuda:
                return fused()(query, *args, **kwargs)
            return attend(query, *args, **kwargs)

    module.flex_attention = flex_attention


@contextlib.contextmanager
def _without_our_modes() -> Iterator[None]:
    """Take off the function modes with which a step is watched, as the compiler would trace them."""
    modes = torch.overrides._get_current_function_mode_stack()
    ours = [mode for mode in modes if type(mode).__module__.startswith("mlflow_doctor.")]
    for mode in ours:
        compat.remove_function_mode(mode)
    try:
        yield
    finally:
        for mode in ours:
            mode.__enter__()


def _compiling() -> Any:
    if hasattr(torch.compiler, "set_stance"):
        return torch.compiler.set_stance("default")
    return torch._dynamo.config.patch(disable=False)
