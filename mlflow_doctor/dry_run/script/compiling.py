"""Runs compiled code eagerly, so that its modules and operations can be seen. It imports torch for nobody."""

from __future__ import annotations

import contextlib
import functools
import sys
from collections.abc import Callable, Iterator
from typing import Any


def run_eagerly(after_import: Callable[[str, Callable[[], None]], None]) -> None:
    after_import("torch._dynamo", _stop_compiling)
    after_import("torch.nn.attention.flex_attention", _keep_compiling_flex_attention)


def _stop_compiling() -> None:
    torch = sys.modules["torch"]
    if hasattr(torch.compiler, "set_stance"):
        torch.compiler.set_stance("force_eager")
    else:
        sys.modules["torch._dynamo"].config.disable = True


def _keep_compiling_flex_attention() -> None:
    """Let `flex_attention` alone be compiled.

    Without the compiler, it loses the gradient of whatever its `score_mod` captures, and on a GPU it holds all the
    scores in memory.
    """
    module: Any = sys.modules["torch.nn.attention.flex_attention"]
    attend = module.flex_attention

    @functools.cache
    def fused() -> Callable[..., Any]:
        return sys.modules["torch"].compile(attend)

    @functools.wraps(attend)
    def flex_attention(query: Any, *args: Any, **kwargs: Any) -> Any:
        with _compiling(), _without_our_modes():
            if query.is_cuda:
                return fused()(query, *args, **kwargs)
            return attend(query, *args, **kwargs)

    module.flex_attention = flex_attention


@contextlib.contextmanager
def _without_our_modes() -> Iterator[None]:
    """Take off the function modes with which a step is watched, as the compiler would trace them."""
    from mlflow_doctor.collect.torch import compat

    modes = sys.modules["torch"].overrides._get_current_function_mode_stack()
    ours = [mode for mode in modes if type(mode).__module__.startswith("mlflow_doctor.")]
    for mode in ours:
        compat.remove_function_mode(mode)
    try:
        yield
    finally:
        for mode in ours:
            mode.__enter__()


def _compiling() -> Any:
    torch = sys.modules["torch"]
    if hasattr(torch.compiler, "set_stance"):
        return torch.compiler.set_stance("default")
    return torch._dynamo.config.patch(disable=False)
