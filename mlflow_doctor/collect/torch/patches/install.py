"""Every place where we patch torch. Each patch names its call, and `recording/handlers/` has a method of that name.

Patches are installed once and never removed, since a change would make compiled code recompile. Nothing is put on the
user's own objects, so those copy, pickle and die as they would without us.
"""

from __future__ import annotations

import sys
import traceback
import weakref
from collections.abc import Callable
from functools import partial
from types import CodeType, SimpleNamespace
from typing import Any

import torch
from torch import nn
from torch.optim import Optimizer

from mlflow_doctor.collect.loop.location import user_line
from mlflow_doctor.collect.loop.values import WeakTensor, is_a
from mlflow_doctor.collect.torch import compat
from mlflow_doctor.collect.torch.patches.steps import patch_steps
from mlflow_doctor.collect.torch.patches.wrappers import (
    Callback,
    eagerly,
    never_compiled,
    tell,
    wrap,
    wrap_switch,
    wrapped,
)
from mlflow_doctor.collect.torch.probe import Load, Probe
from mlflow_doctor.core.errors import describe
from mlflow_doctor.core.signals import ignoring, reraise_if_from_signal


def install(probe: Probe) -> None:
    _hide_our_references()
    patch_steps(probe)
    _patch_backward(probe)
    wrap(Optimizer, "zero_grad", before=_telling(probe, "zero_grad"))
    wrap(nn.Module, "zero_grad", before=_telling(probe, "zero_grad"))
    install_optional(probe)


def install_optional(probe: Probe) -> None:
    """Install the patches that the probe can do without, and note why for each that fails."""
    for feature, patch in OPTIONAL.items():
        try:
            patch(probe)
        except Exception as error:
            reraise_if_from_signal()
            probe.unobserved[feature] = f"this torch does not let the probe see {feature}: {describe(error)}"


def _telling(probe: Probe, call: str) -> Callback:
    return partial(tell, probe, call)


def _hide_our_references() -> None:
    """Have `swap_tensors` overlook our weak references. It refuses a tensor with one, and `cpu()` swaps a DTensor."""

    def getweakrefs(value: object) -> list[object]:
        return [reference for reference in weakref.getweakrefs(value) if type(reference) is not WeakTensor]

    if getattr(torch.utils, "weakref", None) is weakref:
        torch.utils.weakref = SimpleNamespace(**{**vars(weakref), "getweakrefs": getweakrefs})


def _patch_backward(probe: Probe) -> None:
    after = _telling(probe, "after_backward")
    wrap(torch.autograd, "backward", before=_telling(probe, "before_backward"), after=after, failed=after)
    compat.script_as_backward(torch.autograd.backward)


def _patch_loaders(probe: Probe) -> None:
    wrap(
        compat.LoaderIterator,
        "__next__",
        before=_telling(probe, "before_batch"),
        after=_telling(probe, "after_batch"),
        failed=_telling(probe, "no_batch"),
    )
    wrap(compat.LoaderIterator, compat.NEXT_INDICES, after=_telling(probe, "indices_drawn"))
    after = _telling(probe, "after_pass")
    wrap(torch.utils.data.DataLoader, "__iter__", before=_telling(probe, "before_pass"), after=after, failed=after)


def _patch_clipping(probe: Probe) -> None:
    """Reach into torch's functions, since a script may have imported them by name before the probe woke."""
    functions = {"clip_by_norm": compat.clip_by_norm(), "clip_by_value": nn.utils.clip_grad.clip_grad_value_}
    for call, function in functions.items():
        cell = compat.cell_behind(function)
        cell.cell_contents = wrapped(cell.cell_contents, call, before=_telling(probe, call))


def _patch_scalers(probe: Probe) -> None:
    wrap(torch.amp.GradScaler, "unscale_", before=_telling(probe, "unscale"))
    wrap(torch.amp.GradScaler, "step", after=_telling(probe, "after_scaled_step"))


def _patch_schedulers(probe: Probe) -> None:
    # If `LRScheduler.step` were wrapped, its warnings would point at our line and not the user's.
    wrap(compat.scheduler_context(), "__enter__", before=_telling(probe, "scheduler_step"))
    wrap(torch.optim.lr_scheduler.ReduceLROnPlateau, "step", before=_telling(probe, "scheduler_step"))


def _patch_evaluation(probe: Probe) -> None:
    def turns_on(self: object, mode: bool) -> bool:
        return mode

    def always(*args: object) -> bool:
        return True

    # `no_grad` goes through `set_grad_enabled`. Its own methods must stay, since TorchScript compiles their source.
    wrap_switch(torch.set_grad_enabled, "__init__", before=_telling(probe, "grad_mode_set"), restores=turns_on)
    wrap_switch(torch.set_grad_enabled, "__exit__", before=_telling(probe, "grad_mode_left"), restores=always)
    wrap(torch.inference_mode, "__enter__", before=_telling(probe, "inference_entered"))
    wrap_switch(torch.inference_mode, "__exit__", before=_telling(probe, "inference_left"), restores=always)
    # Every `eval` ends in `train(False)`, also that of a Hugging Face model, which never calls torch's own.
    wrap(nn.Module, "train", before=partial(_before_train, probe, nn.Module.train.__code__))


@never_compiled
def _before_train(
    probe: Probe, train: CodeType, module: object = None, /, mode: object = True, *args: object, **kwargs: object
) -> None:
    if mode is not False:  # A trainer calls `train()` at every step, and that must cost next to nothing.
        return
    if not eagerly(_is_passed_down, train):
        eagerly(_note_eval_call, probe, module)
        tell(probe, "eval_called", module)


def _is_passed_down(train: CodeType) -> bool:
    """Return whether the call comes from the `train` of a parent module."""
    return any(frame.f_code is train for frame, _ in traceback.walk_stack(sys._getframe()))


def _note_eval_call(probe: Probe, module: nn.Module) -> None:
    """Keep the line that takes a module out of training mode, for whichever run goes on to train it."""
    with ignoring(Exception):
        # A single layer is put in eval mode to freeze it.
        if vars(module).get("training") and compat.children(module):
            probe.note_eval_call(module, user_line())


def _patch_saved_state(probe: Probe) -> None:
    wrap(nn.Module, "load_state_dict", after=partial(eagerly, _note_load, probe))
    wrap(Optimizer, "load_state_dict", after=partial(eagerly, _note_load, probe))
    wrap(Optimizer, "state_dict", before=_telling(probe, "state_saved"))
    after = _telling(probe, "after_save")
    wrap(torch.serialization, compat.WRITE_ARCHIVE, after=after, failed=after)


def _note_load(
    probe: Probe, result: Any, target: object = None, /, state_dict: Any = None, *args: object, **kwargs: object
) -> None:
    """Keep a load for whichever run trains next. Only a module's load has a result, with the keys that it left out."""
    with ignoring(Exception):
        keys = []
        if result and is_a(state_dict, dict):
            keys = [key for key in dict.keys(state_dict) if type(key) is str]
        missing, unexpected = result or ((), ())
        probe.loads.append(Load(weakref.ref(target), keys, list(missing), list(unexpected), user_line()))
        tell(probe, "state_loaded")


def _patch_creations(probe: Probe) -> None:
    for owner in (Optimizer, torch.utils.data.DataLoader):
        wrap(owner, "__init__", before=partial(eagerly, _note_creation, probe))


def _note_creation(probe: Probe, created: object = None, /, *args: object, **kwargs: object) -> None:
    with ignoring(Exception):
        probe.creations.append((weakref.ref(created), user_line()))


def _patch_saved_tensor_hooks(probe: Probe) -> None:
    if not compat.SHOWS_SAVED_HOOKS:
        hooks = torch.autograd.graph.saved_tensors_hooks
        wrap(hooks, "__enter__", before=partial(eagerly, compat.HOOKED_REGIONS.enter))
        wrap(hooks, "__exit__", after=partial(eagerly, compat.HOOKED_REGIONS.leave))
        compat.HOOKED_REGIONS.begin_following()


OPTIONAL: dict[str, Callable[[Probe], None]] = {
    "loaders": _patch_loaders,
    "clipping": _patch_clipping,
    "scalers": _patch_scalers,
    "schedulers": _patch_schedulers,
    "evaluation": _patch_evaluation,
    "saved state": _patch_saved_state,
    "creations": _patch_creations,
    "saved tensors": _patch_saved_tensor_hooks,
}
