"""Every place where we touch torch. Installed once and never removed: a change would make compiled code recompile.

Nothing is put on the user's own objects, so they copy, pickle and die as they would without us.
"""

from __future__ import annotations

from collections.abc import Callable

import torch

from mlflow_doctor.collect.probe.attach.audience import AUDIENCE
from mlflow_doctor.collect.probe.attach.step_hooks import hook_steps
from mlflow_doctor.collect.probe.attach.weak_tensors import hide_from
from mlflow_doctor.collect.probe.attach.wrapping import announce, surround
from mlflow_doctor.core.errors import describe


def install() -> None:
    hide_from(torch.utils)
    hook_steps()
    surround(torch.autograd, "backward", "before_backward", "after_backward")
    torch.jit._builtins._register_builtin(torch.autograd.backward, "aten::backward")  # TorchScript knows it by its id
    announce(torch.optim.Optimizer, "zero_grad", "zero_grad")
    announce(torch.nn.Module, "zero_grad", "zero_grad")
    install_optional()


def install_optional() -> None:
    for feature, hook in OPTIONAL.items():
        try:
            hook()
        except Exception as error:
            AUDIENCE.missing[feature] = f"this torch does not let the probe see {feature}: {describe(error)}"


def _hook_loaders() -> None:
    surround(torch.utils.data.dataloader._BaseDataLoaderIter, "__next__", "before_batch", "after_batch")


def _hook_clipping() -> None:
    utils = torch.nn.utils
    # The private function also catches a `clip_grad_norm_` that was imported by name before us.
    by_norm = "_clip_grads_with_norm_" if hasattr(utils.clip_grad, "_clip_grads_with_norm_") else "clip_grad_norm_"
    for name in (by_norm, "clip_grad_value_"):
        original = getattr(utils.clip_grad, name)
        announce(utils.clip_grad, name, "clip")
        for alias in [alias for alias, value in vars(utils).items() if value is original]:
            setattr(utils, alias, getattr(utils.clip_grad, name))


def _hook_scalers() -> None:
    announce(torch.amp.GradScaler, "unscale_", "unscale")
    surround(torch.amp.GradScaler, "step", "before_scaled_step", "after_scaled_step")


def _hook_schedulers() -> None:
    # Not `LRScheduler.step`, whose warnings would then point at our line rather than the user's.
    announce(torch.optim.lr_scheduler._enable_get_lr_call, "__enter__", "scheduler_step")
    announce(torch.optim.lr_scheduler.ReduceLROnPlateau, "step", "scheduler_step")


def _hook_evaluation() -> None:
    # `no_grad` goes through this. Its own methods must stay as they are, since TorchScript compiles their source.
    announce(torch.set_grad_enabled, "__init__", "grad_mode", restores=lambda self, mode: mode)
    announce(torch.set_grad_enabled, "__exit__", "grad_mode_left", restores=lambda *_: True)
    announce(torch.inference_mode, "__enter__", "inference_entered")
    announce(torch.inference_mode, "__exit__", "inference_left", restores=lambda *_: True)
    announce(torch.nn.Module, "eval", "eval_called")


OPTIONAL: dict[str, Callable[[], None]] = {
    "loaders": _hook_loaders,
    "clipping": _hook_clipping,
    "scalers": _hook_scalers,
    "schedulers": _hook_schedulers,
    "evaluation": _hook_evaluation,
}
