"""Every private part of torch that the probe relies on. `test_compat.py` checks what each is assumed to do.

A part that a release lacks raises where it is used, which switches off only the patch or the observer that needs it.
"""

from __future__ import annotations

import gc
import inspect
import math
import operator
import os
import sys
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from datetime import timedelta
from functools import cache
from types import CellType, CodeType, FrameType, FunctionType, GeneratorType
from typing import Any, TypeAlias, TypeVar

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.amp import GradScaler
from torch.autograd.graph import Node as AutogradNode
from torch.optim import Optimizer
from torch.optim.lr_scheduler import LRScheduler
from torch.utils.data import BatchSampler, Dataset, RandomSampler
from torch.utils.data.dataloader import _BaseDataLoaderIter

from mlflow_doctor.collect.loop.values import attributes, is_a
from mlflow_doctor.core.errors import DoctorError
from mlflow_doctor.core.signals import reraise_if_from_signal

T = TypeVar("T")


class TorchTooOld(DoctorError):
    """This release of torch is known not to offer something. That is recorded as a gap, and not said as a failure."""


# Dynamo. None of this imports `torch._dynamo`, which takes seconds.

_frames = torch._C._dynamo.eval_frame
set_frame_compiler = _frames.set_eval_frame
frame_compiler = getattr(_frames, "get_eval_frame_callback", type(None))
"""Returns what compiles the frames of this thread, or None. `NoneType()` is None, and has no frame to be compiled."""


def skip_compiling(code: CodeType) -> None:
    """Keep Dynamo from compiling the frames of this code. It may still compile those that they call."""
    if not hasattr(_frames, "set_code_exec_strategy"):
        _frames.skip_code(code)
        return
    actions = _frames._FrameAction
    _frames.set_code_exec_strategy(code, _frames._FrameExecStrategy(actions.SKIP, actions.DEFAULT))


def is_entry_to_dynamo(frame: FrameType) -> bool:
    """Return whether this is the frame through which `torch.compile` calls what it was given."""
    return frame.f_globals is attributes(sys.modules.get("torch._dynamo.eval_frame"))


def is_capturing() -> bool:
    """Return whether a CUDA graph is being captured or a program traced. Values do not exist then."""
    if torch.compiler.is_compiling() or torch._C._is_tracing():
        return True
    return torch.cuda.is_initialized() and torch.cuda.is_current_stream_capturing()


def allows_tf32() -> bool:
    """Return whether a GPU may round the float32 operands of a product to TF32."""
    matmul = torch.backends.cuda.matmul
    cudnn: Any = torch.backends.cudnn
    if hasattr(cudnn, "conv"):  # From torch 2.9, `allow_tf32` raises once a script has set `fp32_precision`.
        return any(each.fp32_precision == "tf32" for each in (matmul, cudnn.conv, cudnn.rnn))
    return bool(matmul.allow_tf32 or cudnn.allow_tf32)


@dataclass(frozen=True)
class Recompilation:
    """One compilation of a function that had been compiled before."""

    began: float
    seconds: float
    function: str
    path: str
    line: int
    reason: str


def recompilations(since: float) -> Iterator[Recompilation]:
    """Yield those of torch's latest recompilations that began after that time."""
    dynamo = sys.modules.get("torch._dynamo.utils")
    for metrics in getattr(dynamo, "get_compilation_metrics", list)():
        reason = getattr(metrics, "recompile_reason", None)
        if reason and (metrics.start_time or 0) > since:
            yield Recompilation(
                began=metrics.start_time,
                seconds=metrics.entire_frame_compile_time_s or 0.0,
                function=metrics.co_name,
                path=metrics.co_filename,
                line=metrics.co_firstlineno,
                reason=reason,
            )


def script_as_backward(function: Callable[..., None]) -> None:
    """Tell TorchScript of a replacement for `backward`, which it recognises by its id."""
    torch.jit._builtins._register_builtin(function, "aten::backward")


# Tensors


def unnoticed(function: Callable[..., T], /, *args: object, **kwargs: object) -> T:
    """Call `function`, hiding its operations from autograd, the user's modes and CUDA's check for synchronisation.

    This is not a context manager, because Ctrl-C could land between its two halves and leave gradients off.
    """
    with torch._C.DisableTorchFunction(), torch._C._DisableTorchDispatch():
        was_enabled = torch.is_grad_enabled()
        sync_check = torch.cuda.is_initialized() and torch.cuda.get_sync_debug_mode()
        try:
            torch._C._set_grad_enabled(False)  # `torch.export` would record this call outside the block.
            if sync_check:
                torch.cuda.set_sync_debug_mode(0)
            return function(*args, **kwargs)
        finally:
            torch._C._set_grad_enabled(was_enabled)
            if sync_check:
                torch.cuda.set_sync_debug_mode(sync_check)


count_function_modes = torch._C._len_torch_function_stack
"""Returns how many of the user's modes would see a tensor being read. A dispatch mode does not see `tolist`."""


def remove_function_mode(mode: torch.overrides.TorchFunctionMode) -> None:
    """Take the mode off this thread's stack, wherever it is in it."""
    modes = [torch.overrides._pop_mode() for _ in torch.overrides._get_current_function_mode_stack()]
    for other in reversed(modes):
        if other is not mode:
            torch.overrides._push_mode(other)


def local_part(tensor: Tensor) -> Tensor:
    """Return this process's shard of a DTensor, or any other tensor itself."""
    if type(tensor).__name__ == "DTensor":  # Its module is slow to import, and has moved between releases.
        return tensor._local_tensor
    return tensor


def version(tensor: Tensor) -> int:
    """Return a number that goes up with each change in place. Reading it does not wait for a device."""
    tensor = local_part(tensor)
    if tensor.is_inference():
        return -1
    return tensor._version


def each_norm(tensors: list[Tensor]) -> list[Tensor]:
    return list(torch._foreach_norm(tensors))


def is_parameter(value: object) -> bool:
    """Return whether it is a parameter. A subclass of Tensor, such as DTensor, keeps its class and gets a mark."""
    if is_a(value, nn.Parameter):
        return True
    return is_a(value, Tensor) and bool(attributes(value).get("_is_param"))


def base_of(tensor: Tensor) -> Tensor | None:
    """Return the tensor that this one is a view of, or None."""
    return tensor._base


def storage_id(tensor: Tensor) -> int:
    return tensor.untyped_storage()._cdata


def stored_values(tensor: Tensor) -> Tensor:
    """Return the values of a sparse tensor, which need not be coalesced, or any other tensor itself."""
    if tensor.is_sparse:
        return tensor._values()
    return tensor


# Autograd

SHOWS_SAVED_HOOKS = hasattr(getattr(torch._C._autograd, "SavedTensor", None), "unpack_hook")
"""Whether a saved tensor says if it was packed by a hook."""
RESULT_METADATA = "_input_metadata"
"""Where an operation has the shape and dtype of its result. In an older torch they are read from what it saved."""
_UNARY = frozenset({"Neg", "Exp", "Log", "Sqrt", "Clamp", "Clone", "ToCopy", "NativeDropout"})
_UNARY |= {"Relu", "Tanh", "Sigmoid", "Softmax", "LogSoftmax"}
"""The operations whose result has the shape of their operand."""
_ELEMENTWISE = _UNARY | {"Add", "Sub", "Rsub", "Mul", "Div", "MaskedFill"}
"""An operand that one of these broadcasts passes for its result, unless its own shape was saved."""
_OPERAND_NAMES = (("self",), ("other", "target"))
"""The names under which an operation saves its first operand, and its second."""


class _HookedRegions:
    """Follows `saved_tensors_hooks`, on a torch whose saved tensors do not say whether a hook has packed them.

    Each thread numbers its operations in order. One that was saved under a hook has a lower number than its thread had
    reached when that region was left, and so a lower one than the highest such number of any thread.
    """

    def __init__(self) -> None:
        self._open_regions: list[None] = []
        self._first_plain_operation = math.inf

    def begin_following(self) -> None:
        self._first_plain_operation = torch.autograd._get_sequence_nr()

    def enter(self, *arguments: object) -> None:
        self._open_regions.append(None)

    def leave(self, *arguments: object) -> None:
        self._first_plain_operation = max(self._first_plain_operation, torch.autograd._get_sequence_nr())
        del self._open_regions[-1:]

    def may_hold(self, node: AutogradNode) -> bool:
        if self._first_plain_operation == math.inf:
            raise TorchTooOld("this torch does not say whether a saved tensor is safe to read")
        return bool(self._open_regions) or creation_order(node) < self._first_plain_operation


HOOKED_REGIONS = _HookedRegions()


def creation_order(node: AutogradNode) -> int:
    return node._sequence_nr()


def is_in_backward() -> bool:
    return torch._C._current_graph_task_id() >= 0


def is_in_function_forward() -> bool:
    """Return whether an autograd Function's `forward` is running, as that of a reentrant checkpoint.

    Gradients are off there by no choice of the script. So is forward mode, which `no_grad` leaves on.
    """
    return not torch._C._is_fwd_grad_enabled() and not torch.is_inference_mode_enabled()


def result_shape(node: AutogradNode, consumers: Iterable[AutogradNode]) -> tuple[int, ...]:
    """Return the shape of the operation's result. `consumers` lead from it towards the loss."""
    if hasattr(node, RESULT_METADATA):
        return tuple(getattr(node, RESULT_METADATA)[0].shape)
    for consumer in consumers:
        shape = _saved_result_shape(node)
        if shape is None:
            shape = _saved_operand_shape(consumer, node)
        if shape is not None:
            return tuple(shape)
        if _operation(consumer) not in _ELEMENTWISE:
            raise TorchTooOld("this torch does not say what shape an operation's result has")
        node = consumer
    return tuple(_saved_result_shape(node) or ())  # Backward is called on a single number.


def result_dtype(node: AutogradNode) -> torch.dtype:
    if hasattr(node, RESULT_METADATA):
        return getattr(node, RESULT_METADATA)[0].dtype
    while True:
        for name in ("result", "mat1", "mat2", "input", "self"):
            tensor = saved_tensor(node, name)
            if tensor is not None:
                return tensor.dtype
        operands = [function for function, _ in node.next_functions if function is not None]
        if len(operands) != 1 or _operation(node) == "ToCopy":
            raise TorchTooOld("this torch does not say what dtype an operation's result has")
        node = operands[0]  # Only a cast changes the dtype of a lone operand.


def _saved_result_shape(node: AutogradNode) -> Sequence[int] | None:
    """Return the shape of the operation's result, if what it or its operand saved for backward shows that."""
    while _operation(node) in _UNARY and saved_tensor(node, "result") is None:
        operand = node.next_functions[0][0]
        shape = _saved_operand_shape(node, operand)
        if shape is not None or operand is None:
            return shape
        node = operand
    result = getattr(node, "variable", None)
    if result is None:
        result = saved_tensor(node, "result")
    if result is not None:
        return result.shape
    rows = saved_setting(node, "mat1_sym_sizes") or saved_setting(node, "self_sym_sizes")
    columns = saved_setting(node, "mat2_sym_sizes")
    if rows and columns:
        return (rows[0], columns[1])
    return None


def _saved_operand_shape(consumer: AutogradNode, operand: AutogradNode) -> Sequence[int] | None:
    """Return the shape of this operand of the consumer, if the consumer saved it."""
    operands = [function for function, _ in consumer.next_functions]
    for function, names in zip(operands, _OPERAND_NAMES, strict=False):
        if function is not operand:
            continue
        for name in names:
            tensor = saved_tensor(consumer, name)
            if tensor is not None:
                return tensor.shape
        return saved_setting(consumer, f"{names[0]}_sym_sizes")
    return None


def _operation(node: AutogradNode) -> str:
    return node.name().partition("Backward")[0]


def saved_setting(node: AutogradNode, name: str) -> Any:
    """Return an argument of the operation that is not a tensor, or None if it did not save one of that name."""
    value = getattr(node, f"_saved_{name}", None)
    if type(value) is tuple:
        return tuple(map(_signed, value))
    return _signed(value)


def _signed(value: object) -> object:
    if type(value) is int and value >= 2**63:  # Integers are stored unsigned.
        return value - 2**64
    return value


def saved_tensor(node: AutogradNode, name: str) -> Tensor | None:
    """Return a tensor that the operation saved, unless a hook packed it. Unpacking would run a checkpoint again."""
    slot = getattr(node, f"_raw_saved_{name}", None)
    if slot is None or _may_be_packed(node, slot):
        return None
    try:
        return getattr(node, f"_saved_{name}")
    except (AttributeError, RuntimeError):  # It was freed or changed in place, which backward is about to report.
        reraise_if_from_signal()
        return None


def saved_tensors(node: AutogradNode) -> list[Tensor | None]:
    """Return what a custom function saved, as far as this torch lets that be read without unpacking it."""
    slots = node._raw_saved_tensors
    plain = [slot for slot in slots if not _may_be_packed(node, slot)]
    if all(hasattr(slot, "data") for slot in plain):
        return [slot.data for slot in plain]
    if len(plain) < len(slots):  # An older torch gives all of them or none.
        return []
    try:
        return list(node.saved_tensors)
    except RuntimeError:  # One was changed in place, which backward is about to report.
        reraise_if_from_signal()
        return []


def _may_be_packed(node: AutogradNode, slot: Any) -> bool:
    if SHOWS_SAVED_HOOKS:
        return slot.unpack_hook is not None
    return HOOKED_REGIONS.may_hold(node)


# Modules. Their own tables are read, which runs none of the user's code and suits a module that is half built.

WRAPPER_FIELDS = ("module", "_orig_mod", "_fsdp_wrapped_module", "_checkpoint_wrapped_module", "_forward_module")
"""Where the wrappers of torch and Lightning keep the module that they wrap."""


def is_in_training(module: nn.Module) -> bool:
    """Return the module's mode. `torch.jit.freeze` takes that attribute away, and leaves it in eval mode for good."""
    return bool(getattr(module, "training", False))


def children(module: nn.Module) -> list[tuple[str, nn.Module]]:
    """Return what `named_children` would."""
    return _table(module, "_modules")


def own_parameters(module: nn.Module) -> list[tuple[str, Tensor]]:
    """Return what `named_parameters(recurse=False)` would."""
    return _table(module, "_parameters")


def weights_of(module: nn.Module, recurse: bool = True) -> Iterator[nn.Parameter]:
    """Yield what torch's `parameters` would. A model may replace that method, to pick what its optimizer is given."""
    return (weight for _, weight in nn.Module.named_parameters(module, recurse=recurse))


def own_buffers(module: nn.Module) -> list[tuple[str, Tensor]]:
    """Return what `named_buffers(recurse=False)` would."""
    return _table(module, "_buffers")


def batches_tracked_version(norm: nn.Module) -> int | None:
    """Return the `version` of a BatchNorm's count of batches, or None if it has none that changes are counted for."""
    counter = vars(norm).get("_buffers", {}).get("num_batches_tracked")
    if counter is None or counter.is_inference():
        return None
    return version(counter)


def descendants(module: nn.Module) -> Iterator[tuple[str, nn.Module]]:
    """Yield what `named_modules` would: the module and all below it, each once, in the order of their definition."""
    seen = set()
    waiting = [("", module)]
    while waiting:
        path, current = waiting.pop()
        if id(current) in seen:
            continue
        seen.add(id(current))
        yield path, current
        for name, child in reversed(children(current)):
            waiting.append((f"{path}.{name}".removeprefix("."), child))


def _table(module: nn.Module, name: str) -> list[tuple[str, Any]]:
    return [(key, value) for key, value in vars(module).get(name, {}).items() if value is not None]


def module_call() -> CodeType:
    """Return the code that runs for each call of a module. It takes the module, `*args` and `**kwargs`."""
    return inspect.unwrap(nn.Module._call_impl).__code__


def is_compiled(module: nn.Module) -> bool:
    is_wrapper = "_orig_mod" in vars(module).get("_modules", ())
    return is_wrapper or vars(module).get("_compiled_call_impl") is not None


# Optimizers and schedulers


def _example_step() -> None:
    pass


@cache
def _example_step_wrapper() -> FunctionType:
    return inspect.unwrap(Optimizer.profile_hook_step)(_example_step)


def is_step_wrapper(function: object) -> bool:
    """Return whether this is the wrapper that torch puts around an optimizer's `step`."""
    return getattr(function, "__code__", None) is _example_step_wrapper().__code__


def wrapped_step(wrapper: FunctionType) -> CellType:
    """Return the cell in which such a wrapper holds the step."""
    examples = _example_step_wrapper().__closure__ or ()
    cells = zip(wrapper.__closure__ or (), examples, strict=True)
    return next(cell for cell, example in cells if example.cell_contents is _example_step)


def steps_on_the_stack() -> int:
    """Return how many optimizer steps this thread is inside."""
    wrapper = _example_step_wrapper().__code__
    steps = 0
    frame = sys._getframe().f_back
    while frame is not None:
        if frame.f_code == wrapper:  # A class that dill copied has an equal copy.
            steps += 1
        frame = frame.f_back
    return steps


def has_step_hooks(optimizer: Optimizer) -> bool:
    """Return whether its steps would be seen. Those of the wrappers of Accelerate and Lightning would not."""
    return "param_groups" in vars(optimizer) and hasattr(type(optimizer).step, "hooked")


def innermost_optimizer(optimizer: object) -> Optimizer | None:
    """Return the optimizer inside the wrappers of Accelerate and Lightning, or None if there is none."""
    for _ in range(4):
        fields = attributes(optimizer)
        if "param_groups" in fields:
            return optimizer
        optimizer = fields.get("optimizer", fields.get("_optimizer"))
    return None


def loss_scale(scaler: GradScaler) -> Tensor | None:
    return vars(scaler).get("_scale")


def clip_by_norm() -> Callable[..., Any]:
    """Return the function that scales the gradients. Where it is not `clip_grad_norm_`, it is given their norm."""
    return getattr(nn.utils.clip_grad, "_clip_grads_with_norm_", nn.utils.clip_grad.clip_grad_norm_)


def cell_behind(clip: Any) -> CellType:
    """Return the cell in which the decorator of a clipping function, which turns gradients off, holds its body."""
    return next(cell for cell in clip.__closure__ if cell.cell_contents is clip.__wrapped__)


def scheduler_context() -> type:
    """Return the class of the context that each scheduler enters when it steps."""
    return torch.optim.lr_scheduler._enable_get_lr_call


def scheduler_in(context: object) -> LRScheduler:
    """Return the scheduler that entered such a context. Given a scheduler, return that."""
    return vars(context).get("o", context)


def is_being_built(scheduler: LRScheduler) -> bool:
    """Return whether the scheduler is taking the step that its constructor takes."""
    fields = vars(scheduler)
    if "_is_initial" in fields:
        return bool(fields["_is_initial"])
    return fields.get("_step_count", 2) <= 1


# Saving

WRITE_ARCHIVE = "_save"
"""The function of `torch.serialization` that does the work of `torch.save`, however that was imported."""

# DataLoaders

LoaderIterator: TypeAlias = _BaseDataLoaderIter
NEXT_INDICES = "_next_index"
_LISTING_ITERATORS: tuple[type, ...] = (type(iter([])), type(iter(range(0))))
_TORCHS_SAMPLERS = ("torch.utils.data.sampler", "torch.utils.data.distributed")


def dataset_of(iterator: LoaderIterator) -> Dataset:
    return iterator._dataset


def workers_of(iterator: LoaderIterator) -> int:
    return int(iterator._num_workers)


def has_persistent_workers(iterator: LoaderIterator) -> bool:
    return bool(iterator._persistent_workers)


def pins_memory(iterator: LoaderIterator) -> bool:
    return bool(iterator._pin_memory)


def batches_returned(iterator: LoaderIterator) -> int:
    return getattr(iterator, "_rcvd_idx", iterator._num_yielded)


def batches_requested(iterator: LoaderIterator) -> int:
    return getattr(iterator, "_send_idx", iterator._num_yielded)


def is_in_order(iterator: LoaderIterator) -> bool:
    return getattr(iterator, "_in_order", True)


def sampler_of(iterator: LoaderIterator) -> Any:
    """Return the sampler of single rows."""
    sampler = iterator._index_sampler
    if type(sampler) is BatchSampler:
        return sampler.sampler
    return sampler


def batches_in_pass(iterator: LoaderIterator) -> int | None:
    """Return the length of the pass, if its sampler's indices are listed. `len` would call the user's `__len__`."""
    rows_left = _rows_left(iterator)
    if rows_left is None:
        return None
    batcher = iterator._index_sampler
    if type(batcher) is not BatchSampler:
        batches_left = rows_left
    elif batcher.drop_last:
        batches_left = rows_left // batcher.batch_size
    else:
        batches_left = math.ceil(rows_left / batcher.batch_size)
    return batches_requested(iterator) + batches_left


def rows_in_pass(iterator: LoaderIterator) -> int | None:
    """Return the rows that the sampler lists, or None if it lists none or has handed them all out."""
    batcher = iterator._index_sampler
    rows_left = _rows_left(iterator)
    if type(batcher) is not BatchSampler or not rows_left:
        return None
    return batches_requested(iterator) * batcher.batch_size + rows_left


def rows_dropped(iterator: LoaderIterator) -> int:
    """Return how many rows `drop_last` will leave out of the pass, or 0 if that is not known."""
    batcher = iterator._index_sampler
    if type(batcher) is not BatchSampler or not batcher.drop_last:
        return 0
    return (_rows_left(iterator) or 0) % batcher.batch_size


def _rows_left(iterator: LoaderIterator) -> int | None:
    """Return how many indices the sampler has still to give, if it holds them in a list or a range."""
    sampler = sampler_of(iterator)
    indices = iterator._sampler_iter
    is_batched = sampler is not iterator._index_sampler
    if is_batched and indices.gi_frame is None:
        return 0
    if is_batched:
        indices = _iterator_in(indices)
    if type(indices) is GeneratorType:
        # Another generator may go on to a second list when this one is used up.
        draws_in_chunks = type(sampler) is RandomSampler and (sampler.replacement or sampler._num_samples)
        if type(sampler).__module__ not in _TORCHS_SAMPLERS or draws_in_chunks:
            return None
        if indices.gi_frame is None:
            return 0
        indices = indices.gi_yieldfrom
    if type(indices) not in _LISTING_ITERATORS:
        return None
    return operator.length_hint(indices)


def _iterator_in(batcher: Any) -> object:
    """Return the iterator over single rows that a BatchSampler's generator is working through, or None.

    In an older torch only a `for` statement holds it, so it is in no variable, and is gone before a short last batch.
    """
    frame = batcher.gi_frame
    # Whether the generator or its frame holds the statement's iterator depends on the release of Python.
    held = [*frame.f_locals.values(), *gc.get_referents(batcher, frame)]
    iterators = [value for value in held if hasattr(type(value), "__next__")]
    if not iterators:
        return iter([])
    return next((value for value in iterators if type(value) in (GeneratorType, *_LISTING_ITERATORS)), None)


# Distributed training

_CONNECTING = timedelta(seconds=30)


def own_store(prefix: str) -> dist.Store:
    """Return a connection of our own to the process group's store, so that we never wait in line with the user's calls.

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
    """Return the port of the process group's store, if that is a TCPStore."""
    store = getattr(dist.distributed_c10d._get_default_store(), "_underlying_non_prefix_store", None)
    if not isinstance(store, dist.TCPStore):
        return None
    return int(store.port)


def collectives_so_far() -> int:
    try:
        return int(dist.group.WORLD._get_sequence_number_for_group())
    except (AttributeError, RuntimeError):  # Not every backend counts them.
        reraise_if_from_signal()
        return 0


def collective_timeout() -> float | None:
    try:
        world = dist.group.WORLD
        return max(world._get_backend(device).options._timeout.total_seconds() for device in world._device_types)
    except (AttributeError, RuntimeError, ValueError):  # Not every backend shows its options.
        reraise_if_from_signal()
        return None


def lets_replicas_differ(wrapper: nn.parallel.DistributedDataParallel) -> bool:
    """Return whether DDP is set up for local SGD, which averages only now and then, or for `Join`'s uneven steps."""
    if getattr(getattr(wrapper, "_join_config", None), "enable", False):
        return True
    local_sgd = sys.modules.get("torch.distributed.algorithms.ddp_comm_hooks.post_localSGD_hook")
    if local_sgd is None:
        return False
    hooks = getattr(wrapper, "_comm_hooks", ())
    return any(
        hook is local_sgd.post_localSGD_hook or is_a(state, local_sgd.PostLocalSGDState) for hook, state in hooks
    )
