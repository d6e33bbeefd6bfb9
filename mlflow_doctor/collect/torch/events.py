"""The events of a training loop. An observer names those that it wants with `@listen`.

Tensors, modules and optimizers in an event are the user's own. Read them, never change them, and keep no reference to
them or to the event once the method returns. Gradients are off while it runs.
"""

from __future__ import annotations

import json
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from torch import Tensor, nn
    from torch.optim import Optimizer
    from torch.optim.lr_scheduler import LRScheduler

    from mlflow_doctor.collect.torch.graph import Graph
    from mlflow_doctor.collect.torch.records.batches import Batch, LoaderPass

WALKED_A_STEP = 2
"""The backward passes of a sampled step whose graph is walked."""
SAMPLED_A_STEP = 32
"""The backward passes of a sampled step whose start counts as sampled."""
_MOST_SHARED_BYTES = 8192


@dataclass(slots=True)
class Event:
    """The base of all events."""


# Data


@dataclass(slots=True)
class BatchRequested(Event):
    """A DataLoader is being asked for a batch."""


@dataclass(slots=True)
class BatchFetched(Event):
    """A DataLoader has returned a batch."""

    batch: Any
    indices: list[int] | None
    """The dataset's indices of its rows, as the sampler gave them, or None for an iterable dataset."""
    for_training: bool
    """False if gradients are off, or if the models that are being trained are in eval mode."""
    record: Batch
    source: LoaderPass


# The forward pass. These are raised only while it is traced: on steps 1 to 9, for a few batches of the first
# evaluations, and after `loop.trace_forward()`. A compiled model is never traced.


@dataclass(slots=True)
class ModuleCalled(Event):
    """A module is being called."""

    module: nn.Module
    args: tuple[Any, ...]
    kwargs: dict[str, Any]
    depth: int
    """0 for a call that no other module made."""
    for_training: bool
    """Whether gradients were on for the call."""


@dataclass(slots=True)
class LossComputed(Event):
    """A loss function of `torch.nn.functional` has returned."""

    function: str
    arguments: dict[str, Any]
    """By name, such as `input`, `target` and `ignore_index`."""
    result: Tensor
    for_training: bool


@dataclass(slots=True)
class DropoutCalled(Event):
    """A module has called `F.dropout` or one of its kin with a rate above 0."""

    module: nn.Module
    is_active: bool


# Backward


@dataclass(slots=True)
class BackwardStarted(Event):
    """Backward is about to run."""

    loss: Tensor | None
    """What backward was called on, or None if that is not one tensor. A GradScaler has already scaled it."""
    graph: Callable[[], Graph]
    """Walks the graph behind it, which takes milliseconds."""


@dataclass(slots=True)
class LossRead(Event):
    """The value of a backward's loss has arrived. That may be some steps late, unless it is unusual and on the CPU."""

    value: float
    step: int
    batches: list[Batch]
    """The DataLoader's batches that it was computed from. Each gives its `dataset_rows()`, or None."""


@dataclass(slots=True)
class GraphWalked(Event):
    """Follows `BackwardStarted` for the first two backward passes of a sampled step, and when a step is overdue."""

    graph: Graph
    loss: Tensor | None


@dataclass(slots=True)
class BackwardFinished(Event):
    """Backward has returned, or has raised."""


# The update


@dataclass(slots=True)
class GradientsZeroed(Event):
    """`zero_grad` is being called on an optimizer or a module."""

    on_optimizer: bool = False


@dataclass(slots=True)
class GradientsUnscaled(Event):
    """A GradScaler is about to divide the gradients by its scale."""

    optimizer: Optimizer
    scale: Tensor | None
    """A tensor on the gradients' device."""


@dataclass(slots=True)
class GradientsClipped(Event):
    """The gradients are about to be clipped."""

    limit: float | None
    norm: Tensor | None
    """A tensor that holds their norm before clipping, or None if they are clipped by value."""


@dataclass(slots=True)
class StepStarted(Event):
    """An optimizer's `step` has been called."""

    optimizer: Optimizer
    leads: bool
    """Of several optimizers, one leads: its steps are the loop's steps."""


@dataclass(slots=True)
class GradientsReady(Event):
    """The gradients of a step can be read: just before it, or just after it if a closure computes them."""

    optimizer: Optimizer
    leads: bool
    scale: Tensor | None
    """A fused optimizer is given gradients that are still scaled. This is then the scale, and otherwise None."""


@dataclass(slots=True)
class LightCheck(Event):
    """An optimizer has stepped, on a sampled step or one of a few others. A listener must not wait for a device."""

    optimizer: Optimizer


@dataclass(slots=True)
class StepFinished(Event):
    """An optimizer has stepped. `loop.step` is still the number of this step."""

    optimizer: Optimizer
    leads: bool


@dataclass(slots=True)
class StepSkipped(Event):
    """A GradScaler has left a step out, because a gradient was not finite."""

    optimizer: Optimizer


@dataclass(slots=True)
class SchedulerStepped(Event):
    """A scheduler's `step` has been called."""

    scheduler: LRScheduler
    optimizer: Optimizer


# Evaluation


@dataclass(slots=True)
class EvalModeSet(Event):
    """`eval()` or `train(False)` is being called on a module."""

    module: nn.Module


@dataclass(slots=True)
class EvaluationStarted(Event):
    """Outside a step, gradients were turned off or a batch came from a loader that is not the training one.

    That also happens for an EMA update or a teacher's pass, and once for each batch of a validation. Another start, or
    a backward, may follow with no `EvaluationEnded` in between.
    """

    held_out: bool
    """It began with a batch from a loader that is not the training one."""


@dataclass(slots=True)
class EvaluationEnded(Event):
    """Gradients are on again, or the next batch is being asked for."""


# Saved state


@dataclass(slots=True)
class StateLoaded(Event):
    """`load_state_dict` has returned. Recent loads from before the run are told before its first backward."""

    target: nn.Module | Optimizer
    keys: list[str]
    """For a module, the keys that it was given."""
    missing: list[str]
    unexpected: list[str]
    location: str
    """The user's file and line."""


@dataclass(slots=True)
class StateSaved(Event):
    """`state_dict` is being called on an optimizer, as it is for a checkpoint that training can resume from."""

    target: Optimizer


# Between ranks. These are raised on steps that every rank chooses alike, whatever is sampled.


@dataclass(slots=True)
class ExchangeStarted(Event):
    """Raised on each rank at the first backward after a step."""

    key: str
    """The same on every rank for the same step of the same optimizer."""
    optimizer: Optimizer
    graph: Callable[[], Graph]
    """Walks the graph of that backward."""
    shared: dict[str, Any] = field(default_factory=dict)

    def share(self, name: str, value: object) -> None:
        """Offer a small JSON-ready value to the other ranks. No rank waits for another."""
        if len(json.dumps(value)) > _MOST_SHARED_BYTES:
            raise ValueError(f"a value that is shared between ranks may take at most {_MOST_SHARED_BYTES} bytes")
        self.shared[name] = value


@dataclass(slots=True)
class RankAnswered(Event):
    """Another rank's values for an exchange have arrived. Raised in a background thread, on ranks that have a run."""

    key: str
    step: int
    rank: int
    ours: dict[str, Any]
    theirs: dict[str, Any]
    is_first_peer: bool
    """Whether that rank is the lowest of those that this one is compared with."""


# The run


@dataclass(slots=True)
class SamplingInterrupted(Event):
    """Events of sampled steps have been missed or are about to be, so whatever spans them must be dropped."""


@dataclass(slots=True)
class RunEnded(Event):
    """The run is about to have its closing report."""


ALWAYS_DELIVERED = (
    ModuleCalled,
    LossComputed,
    DropoutCalled,
    LossRead,
    GraphWalked,
    LightCheck,
    StepSkipped,
    EvalModeSet,
    EvaluationStarted,
    EvaluationEnded,
    StateLoaded,
    StateSaved,
    ExchangeStarted,
    RankAnswered,
    SamplingInterrupted,
    RunEnded,
)
"""These are rare or rationed already, so every listener gets each one, whether or not the step is sampled."""
