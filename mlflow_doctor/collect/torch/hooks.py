"""Every place where we touch torch. Each hook names the method of `Recorder` that hears of it.

They are installed once and never removed, since a change would make compiled code recompile. Nothing is put on the
user's own objects, so those copy, pickle and die as they would without us.
"""

from __future__ import annotations

import weakref
from collections.abc import Callable
from types import SimpleNamespace
from typing import Any

import torch

from mlflow_doctor.collect.loop.location import user_line
from mlflow_doctor.collect.loop.values import WeakTensor, is_a
from mlflow_doctor.collect.torch import compat
from mlflow_doctor.collect.torch.loaders import note_indices
from mlflow_doctor.collect.torch.router import ROUTER
from mlflow_doctor.collect.torch.step_hooks import hook_steps
from mlflow_doctor.collect.torch.wrappers import announce, announce_mode, remember, surround, tell
from mlflow_doctor.core.errors import describe
from mlflow_doctor.core.signals import reraise_if_from_signal


def install() -> None:
    _hide_our_references()
    hook_steps()
    surround(torch.autograd, "backward", "before_backward", "after_backward")
    compat.script_as_backward(torch.autograd.backward)
    announce(torch.optim.Optimizer, "zero_grad", "zero_grad")
    announce(torch.nn.Module, "zero_grad", "zero_grad")
    install_optional()


def install_optional() -> None:
    for feature, hook in OPTIONAL.items():
        try:
            hook()
        except Exception as error:
            reraise_if_from_signal()
            ROUTER.unobserved[feature] = f"this torch does not let the probe see {feature}: {describe(error)}"


def _hide_our_references() -> None:
    """`swap_tensors` refuses a tensor that has a weak reference, and `model.cpu()` swaps every DTensor."""

    def getweakrefs(value: Any) -> list[Any]:
        return [each for each in weakref.getweakrefs(value) if type(each) is not WeakTensor]

    if getattr(torch.utils, "weakref", None) is weakref:
        torch.utils.weakref = SimpleNamespace(**{**vars(weakref), "getweakrefs": getweakrefs})


def _hook_loaders() -> None:
    surround(compat.loader_iterator(), "__next__", "before_batch", "after_batch")
    surround(torch.utils.data.DataLoader, "__iter__", "before_pass", "after_pass")
    remember(compat.loader_iterator(), compat.NEXT_INDICES, note_indices)


def _hook_clipping() -> None:
    utils = torch.nn.utils
    for name, call in ((compat.clip_by_norm_name(), "clip_by_norm"), ("clip_grad_value_", "clip_by_value")):
        original = getattr(utils.clip_grad, name)
        announce(utils.clip_grad, name, call)
        for alias in [alias for alias, value in vars(utils).items() if value is original]:
            setattr(utils, alias, getattr(utils.clip_grad, name))


def _hook_scalers() -> None:
    announce(torch.amp.GradScaler, "unscale_", "unscale")
    surround(torch.amp.GradScaler, "step", None, "after_scaled_step")


def _hook_schedulers() -> None:
    # If `LRScheduler.step` were wrapped, its warnings would point at our line and not the user's.
    announce(compat.scheduler_context(), "__enter__", "scheduler_step")
    announce(torch.optim.lr_scheduler.ReduceLROnPlateau, "step", "scheduler_step")


def _hook_evaluation() -> None:
    # `no_grad` goes through this. Its own methods must stay as they are, since TorchScript compiles their source.
    announce_mode(torch.set_grad_enabled, "__init__", "grad_mode", restores=lambda self, mode: mode)
    announce_mode(torch.set_grad_enabled, "__exit__", "grad_mode_left", restores=lambda *_: True)
    announce(torch.inference_mode, "__enter__", "inference_entered")
    announce_mode(torch.inference_mode, "__exit__", "inference_left", restores=lambda *_: True)
    announce(torch.nn.Module, "eval", "eval_called")


def _hook_saved_state() -> None:
    remember(torch.nn.Module, "load_state_dict", _note_load)
    remember(torch.optim.Optimizer, "load_state_dict", _note_load)
    announce(torch.optim.Optimizer, "state_dict", "state_saved")
    surround(torch.serialization, compat.WRITE_ARCHIVE, None, "after_save")


def _note_load(args: Any, kwargs: Any, result: Any) -> None:
    """A checkpoint is often loaded before the run opens, so the load waits for whichever run trains next."""
    state = args[1] if len(args) > 1 else kwargs.get("state_dict")
    keys = [key for key in dict.keys(state) if type(key) is str] if result and is_a(state, dict) else []
    missing, unexpected = result or ((), ())
    ROUTER.loads.append((weakref.ref(args[0]), keys, list(missing), list(unexpected), user_line()))
    tell("state_loaded")


OPTIONAL: dict[str, Callable[[], None]] = {
    "loaders": _hook_loaders,
    "clipping": _hook_clipping,
    "scalers": _hook_scalers,
    "schedulers": _hook_schedulers,
    "evaluation": _hook_evaluation,
    "saved state": _hook_saved_state,
}
