"""Every private part of torch that the probe relies on. `tests/probe/test_compat.py` checks what each is assumed to do.

A part that a release lacks raises where it is used, which switches off only the hook or the observer that needs it.
"""

from __future__ import annotations

import inspect
import operator
import os
import sys
from collections.abc import Callable
from datetime import timedelta
from types import CodeType, FrameType, GeneratorType
from typing import Any

import torch
import torch.distributed as dist

from mlflow_doctor.collect.loop.values import attributes, is_a
from mlflow_doctor.core.signals import reraise_if_from_signal

# Dynamo. None of this imports `torch._dynamo`, which takes seconds.

_frames = torch._C._dynamo.eval_frame
set_frame_compiler = _frames.set_eval_frame
frame_compiler = getattr(_frames, "get_eval_frame_callback", lambda: None)
COMPILE_WRAPPER = "compile_wrapper"
"""The name of the function through which `torch.compile` calls what it was given."""


def skip_compiling(code: CodeType, with_callees: bool) -> None:
    if hasattr(_frames, "set_code_exec_strategy"):
        skip, default = _frames._FrameAction.SKIP, _frames._FrameAction.DEFAULT
        _frames.set_code_exec_strategy(code, _frames._FrameExecStrategy(skip, skip if with_callees else default))
    else:
        _frames.skip_code(code)


def is_capturing() -> bool:
    """While a CUDA graph is captured or a program is traced, values do not exist and reading one is an error."""
    is_traced = torch.compiler.is_compiling() or torch._C._is_tracing()
    return is_traced or (torch.cuda.is_initialized() and torch.cuda.is_current_stream_capturing())


def recompilations(since: float) -> list[tuple[float, float, str, str, int, str]]:
    """Of those that began after that time: when, their seconds, the function, its file and line, and the reason."""
    records: list[Any] = getattr(sys.modules.get("torch._dynamo.utils"), "get_compilation_metrics", list)()
    return [
        (each.start_time, each.entire_frame_compile_time_s or 0.0, each.co_name, each.co_filename, each.co_firstlineno,
         reason)
        for each in records
        if (reason := getattr(each, "recompile_reason", None)) and (each.start_time or 0) > since
    ]  # fmt: skip


def script_as_backward(function: Any) -> None:
    """TorchScript recognises `backward` by its id, so it must be told of a replacement."""
    torch.jit._builtins._register_builtin(function, "aten::backward")


# Tensors


def unnoticed(function: Callable[..., object], *arguments: Any) -> None:
    """Call `function`, hiding its operations from autograd, the user's modes and CUDA's check for synchronisation.

    This is not a context manager, because Ctrl-C could land between its two halves and leave gradients off.
    """
    with torch._C.DisableTorchFunction(), torch._C._DisableTorchDispatch():
        enabled = torch.is_grad_enabled()
        sync_check = torch.cuda.is_initialized() and torch.cuda.get_sync_debug_mode()
        try:
            torch._C._set_grad_enabled(False)  # `torch.export` would record this call outside the block.
            if sync_check:
                torch.cuda.set_sync_debug_mode(0)
            function(*arguments)
        finally:
            torch._C._set_grad_enabled(enabled)
            if sync_check:
                torch.cuda.set_sync_debug_mode(sync_check)


def remove_function_mode(mode: Any) -> None:
    """Take a TorchFunctionMode off this thread's stack, wherever it is in it."""
    modes = [torch.overrides._pop_mode() for _ in torch.overrides._get_current_function_mode_stack()]
    for each in reversed(modes):
        if each is not mode:
            torch.overrides._push_mode(each)


count_function_modes = torch._C._len_torch_function_stack
"""Such a mode of the user's sees each read of a tensor. A dispatch mode does not see `tolist` on the CPU."""


def local_part(tensor: Any) -> Any:
    """This process's shard of a DTensor, or any other tensor itself."""
    return tensor._local_tensor if type(tensor).__name__ == "DTensor" else tensor


def version(tensor: Any) -> int:
    """Goes up with each change in place. Reading it does not wait for a device."""
    tensor = local_part(tensor)
    return -1 if tensor.is_inference() else tensor._version


plain_version = operator.attrgetter("_version")
"""The same, at less cost, for a local tensor that was not made in inference mode."""


def each_norm(tensors: list[Any]) -> list[Any]:
    return list(torch._foreach_norm(tensors))


def is_parameter(value: Any) -> bool:
    """A subclass of Tensor, such as DTensor, stays in its class when it is made a parameter, and gets this mark."""
    return is_a(value, torch.nn.Parameter) or (is_a(value, torch.Tensor) and bool(attributes(value).get("_is_param")))


def base_of(tensor: Any) -> Any:
    """The tensor that it is a view of, or None."""
    return tensor._base


def storage_id(tensor: Any) -> int:
    return int(tensor.untyped_storage()._cdata)


def stored_values(tensor: Any) -> Any:
    return tensor._values() if tensor.is_sparse else tensor


# Autograd

SHOWS_SAVED_HOOKS = hasattr(getattr(torch._C._autograd, "SavedTensor", None), "unpack_hook")
creation_order = operator.methodcaller("_sequence_nr")


def is_in_backward() -> bool:
    return bool(torch._C._current_graph_task_id() >= 0)


def result_metadata(node: Any) -> Any:
    """The `shape` and `dtype` of the tensor that the node's operation returned."""
    return node._input_metadata[0]


def saved_setting(node: Any, name: str) -> Any:
    value = getattr(node, f"_saved_{name}", None)
    return tuple(map(_signed, value)) if type(value) is tuple else _signed(value)


def _signed(value: Any) -> Any:
    return value - 2**64 if type(value) is int and value >= 2**63 else value  # Integers are stored unsigned.


def saved_tensor(node: Any, name: str) -> Any:
    """None for a tensor that was saved under a hook, since unpacking it would run a checkpointed region again."""
    if not SHOWS_SAVED_HOOKS:
        raise NotImplementedError("this torch does not say whether a saved tensor is safe to read")
    try:
        return getattr(node, f"_saved_{name}") if getattr(node, f"_raw_saved_{name}").unpack_hook is None else None
    except (AttributeError, RuntimeError):  # It was freed or changed in place, which backward is about to report.
        reraise_if_from_signal()
        return None


def saved_tensors(node: Any) -> list[Any]:
    return [getattr(slot, "data", None) for slot in node._raw_saved_tensors if slot.unpack_hook is None]


# Modules. Their own tables are read, which runs none of the user's code and suits a module that is half built.

WRAPPER_FIELDS = ("module", "_orig_mod", "_fsdp_wrapped_module", "_checkpoint_wrapped_module", "_forward_module")


def children(module: Any) -> list[tuple[str, Any]]:
    return _table(module, "_modules")


def own_parameters(module: Any) -> list[tuple[str, Any]]:
    return _table(module, "_parameters")


def own_buffers(module: Any) -> list[tuple[str, Any]]:
    return _table(module, "_buffers")


def _table(module: Any, name: str) -> list[tuple[str, Any]]:
    return [(key, each) for key, each in vars(module).get(name, {}).items() if each is not None]


def module_call() -> CodeType:
    """The function that runs for each call of a module, with the locals `self`, `args` and `kwargs`."""
    return inspect.unwrap(torch.nn.Module._call_impl).__code__


def is_compiled(module: Any) -> bool:
    return "_orig_mod" in vars(module).get("_modules", ()) or vars(module).get("_compiled_call_impl") is not None


# Optimizers


def is_step_frame(frame: FrameType) -> bool:
    """Whether this is torch's wrapper around an optimizer's `step`."""
    return frame.f_code.co_name == "wrapper" and "pre_hook" in frame.f_code.co_varnames


def steps_on_the_stack() -> int:
    frame, steps = sys._getframe().f_back, 0
    while frame is not None:
        steps, frame = steps + is_step_frame(frame), frame.f_back
    return steps


def innermost_optimizer(optimizer: Any) -> Any:
    """The optimizer inside the wrappers of Accelerate and Lightning, or None."""
    for _ in range(4):
        fields = attributes(optimizer)
        if "param_groups" in fields:
            return optimizer
        optimizer = fields.get("optimizer", fields.get("_optimizer"))
    return None


def loss_scale(scaler: Any) -> Any:
    return vars(scaler).get("_scale")


def clip_by_norm_name() -> str:
    """The private function also catches a `clip_grad_norm_` that was imported by name before us."""
    private = "_clip_grads_with_norm_"
    return private if hasattr(torch.nn.utils.clip_grad, private) else "clip_grad_norm_"


def scheduler_context() -> type:
    """What each scheduler enters when it steps. Its attribute `o` is the scheduler."""
    return torch.optim.lr_scheduler._enable_get_lr_call


def is_being_built(scheduler: Any) -> bool:
    """A scheduler takes one step in its constructor."""
    return bool(vars(scheduler).get("_is_initial", vars(scheduler).get("_step_count", 2) <= 1))


# Saving

WRITE_ARCHIVE = "_save"
"""The function of `torch.serialization` that does the work of `torch.save`, however that was imported."""

# DataLoaders

NEXT_INDICES = "_next_index"
_LISTING_ITERATORS: tuple[type, ...] = (type(iter([])), type(iter(range(0))))


def loader_iterator() -> type:
    return torch.utils.data.dataloader._BaseDataLoaderIter


def dataset_of(iterator: Any) -> Any:
    return iterator._dataset


def workers_of(iterator: Any) -> int:
    return int(iterator._num_workers)


def persists_and_pins(iterator: Any) -> tuple[bool, bool]:
    return bool(iterator._persistent_workers), bool(iterator._pin_memory)


def batches_returned(iterator: Any) -> int:
    return getattr(iterator, "_rcvd_idx", iterator._num_yielded)


def batches_requested(iterator: Any) -> int:
    return getattr(iterator, "_send_idx", iterator._num_yielded)


def is_in_order(iterator: Any) -> bool:
    return getattr(iterator, "_in_order", True)


def sampler_of(iterator: Any) -> Any:
    """The sampler of single rows."""
    batches = iterator._index_sampler
    return vars(batches)["sampler"] if type(batches) is torch.utils.data.BatchSampler else batches


def batches_in_pass(iterator: Any) -> int | None:
    """Counted from the indices that one of torch's samplers has left, because `len` would call the user's `__len__`."""
    batches, rows, left = iterator._index_sampler, sampler_of(iterator), iterator._sampler_iter
    is_in_chunks = type(rows) is torch.utils.data.RandomSampler and (rows.replacement or rows._num_samples)
    if type(rows).__module__ not in ("torch.utils.data.sampler", "torch.utils.data.distributed") or is_in_chunks:
        return None
    if batches is not rows and left.gi_frame is not None:
        left = left.gi_frame.f_locals.get("sampler_iter")
    if type(left) is GeneratorType:
        left = left.gi_yieldfrom if left.gi_frame is not None else iter([])
    if type(left) not in _LISTING_ITERATORS:
        return None
    whole, rest = divmod(operator.length_hint(left), 1 if batches is rows else batches.batch_size)
    return batches_requested(iterator) + whole + bool(rest and not batches.drop_last)


# Distributed training

_CONNECTING = timedelta(seconds=30)


def own_store(prefix: str) -> Any:
    """A connection of our own to the process group's store, so that we never wait in line with the user's calls.

    `Store.clone` would do this, but torch has it only from 2.8.
    """
    shared = dist.distributed_c10d._get_default_store()
    server = getattr(shared, "_underlying_non_prefix_store", shared)
    if not isinstance(server, dist.TCPStore):  # No other kind holds a lock while it waits.
        return dist.PrefixStore(prefix, shared)
    # A new connection lacks the prefixes that part jobs on one server, so the ranks of this job agree on a name.
    job = shared.compare_set(f"{prefix}/job", "", os.urandom(8).hex()).decode()
    connection = dist.TCPStore(server.host, server.port, timeout=_CONNECTING, wait_for_workers=False)
    connection.set_timeout(server.timeout)
    return dist.PrefixStore(f"{prefix}/{job}", connection)


def store_port() -> int | None:
    """None unless the process group's store is a TCPStore."""
    store = getattr(dist.distributed_c10d._get_default_store(), "_underlying_non_prefix_store", None)
    return int(store.port) if isinstance(store, dist.TCPStore) else None


def collectives_so_far() -> int:
    try:
        return int(dist.group.WORLD._get_sequence_number_for_group())
    except (AttributeError, RuntimeError):  # Not every backend counts them.
        reraise_if_from_signal()
        return 0


def collective_timeout() -> float | None:
    try:
        world = dist.group.WORLD
        return max(world._get_backend(each).options._timeout.total_seconds() for each in world._device_types)
    except (AttributeError, RuntimeError, ValueError):  # Not every backend shows its options.
        reraise_if_from_signal()
        return None


def lets_replicas_differ(wrapper: Any) -> bool:
    """Local SGD averages only now and then, and under `Join` ranks take different numbers of steps."""
    hooks = " ".join(getattr(hook, "__name__", "") for hook, _ in getattr(wrapper, "_comm_hooks", ()))
    joins = getattr(getattr(wrapper, "_join_config", None), "enable", False)
    return bool(joins) or "localsgd" in hooks.lower().replace("_", "")
