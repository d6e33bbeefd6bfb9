"""Measurements of optimizers, gradients, and what steps do to the parameters."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Literal

from mlflow_doctor.core.evidence.facts import Answer
from mlflow_doctor.core.evidence.measurement import Measurement


class Update(Answer):
    """What a step did to a parameter."""

    FROZEN = "frozen"
    UPDATED = "updated"
    UNMOVED = "unmoved"
    """It had a gradient and a learning rate, and kept its value."""
    ZERO_RATE = "zero-rate"
    ZERO_GRADIENT = "zero-gradient"
    ERASED = "erased"
    """Backward gave it a gradient, which was gone by the step."""
    NO_GRADIENT = "no-gradient"
    """It is in the optimizer, and backward did not reach it."""
    NO_OPTIMIZER = "no-optimizer"
    """Backward gave it a gradient, and no optimizer holds it."""
    NOT_STEPPED = "not-stepped"
    """The optimizer that holds it has never stepped."""
    UNUSED = "unused"
    """It has neither a gradient nor an optimizer."""
    MOVED_ELSEWHERE = "moved-elsewhere"
    """Something other than a step that we saw changes it."""
    UNKNOWN = "unknown"


Place = Literal["before", "among", "after", "apart"]


@dataclass
class ParameterGroup(Measurement):
    """Parameters of one model with like names, to which the same has happened."""

    kind = "parameters"

    model: str
    """Empty for tensors that belong to no module."""
    names: list[str]
    """The first few."""
    tensors: int
    size: int
    dtype: str
    state: Update
    streak: int
    """How many sampled steps in a row, up to the latest, found this state."""
    since: int
    optimizer: int | None
    """The `number` of the optimizer that holds them."""
    ever_updated: bool
    moving_share: float | None
    """Of the sampled elements that had a gradient, the share that a step has ever changed."""
    gradient_norm: float
    update_size: float
    """The latest step's change, relative to the weights."""
    training: bool
    ran: bool
    """Their module was seen to run in training mode on a step that gave them no gradient."""
    place: Place
    """Where they lie relative to the parameters that are being updated."""
    has_peer: bool
    """A parameter of the same depth and form is being updated, as with experts, task heads and copies."""
    is_copy: bool = False
    """An updated parameter has the same shape and nearly the same name, as in a teacher or a target network."""
    inside_stack: bool = False
    """A later layer of the same stack is being updated."""
    was_frozen: bool = False
    """They were frozen earlier in this run."""
    ran_without_gradients: bool = False
    """Their module was seen to run in training mode under `no_grad` or `inference_mode`."""
    was_read_at_end: bool = False
    """They seemed stuck, and were still there to be read again when the run ended."""


@dataclass
class SchedulerSteps:
    """How far one scheduler has advanced."""

    name: str
    steps: int
    horizon: int | None
    """The number of calls that its schedule is laid out over, if it says."""
    first_after: int | None = None
    """The optimizer's steps before its first."""
    pace: tuple[int, int] = (0, 0)
    """How far it had advanced, and the optimizer's steps, when it was last asked."""
    warm_up: int | None = None
    """The number of calls that its warm-up takes, if it says."""
    first_change: int | None = None
    """The number of calls before it first changes the rate, if it says."""
    location: str = ""
    """The user's line that steps it."""


@dataclass
class OptimizerSteps(Measurement):
    """The steps that one optimizer has taken, and its learning rate."""

    kind = "optimizers"

    number: int
    name: str
    standard: bool
    """Whether its `step` is one of torch's own."""
    steps: int
    last_step: int
    skipped: int
    """Steps in a row, up to the latest, that a `GradScaler` left out."""
    location: str
    rate: float
    base_rate: float
    """What the user set, before any scheduler."""
    peak_rate: float
    rate_changed: bool
    rate_rising: bool
    """The rate has not yet stopped climbing, or is still under what its scheduler began from."""
    schedulers: list[SchedulerSteps]
    subject: str = ""
    """Its name in facts."""
    epochs_before: int = 0
    """Those of the run's epochs that came before its first step."""
    final_rate: float | None = None
    """When the run ended. The other rates are those of sampled steps."""
    creation_line: str = ""
    """The user's line that created it. `location` is that of its step."""

    @property
    def settings_line(self) -> str:
        """The nearest known line to where it was given its parameters and its rate."""
        return self.creation_line or self.location


@dataclass
class PendingGradients(Measurement):
    """The backward passes since an optimizer last stepped, when they gave its parameters gradients."""

    kind = "pending-gradients"

    optimizer: int
    backwards: int
    discarded: int
    """How many of them were followed by `zero_grad`."""
    epochs: int
    since: float
    """When the second of them began, in seconds since the epoch."""
    weights_moved: bool
    training: bool
    names: list[str]
    location: str
    began_another_epoch: bool = False
    """They have outlasted a pass over the DataLoader."""
    optimizer_zeroes: bool = False
    """Meanwhile `zero_grad` was called on an optimizer, and not only on modules."""
    is_another_loop: bool = False
    """The optimizer has stepped before, but after a backward at another line."""


@dataclass
class UnreadGradients(Measurement):
    """Before any optimizer step, gradients were computed and zeroed, and nothing read them. Only `check` can tell."""

    kind = "unread-gradients"

    batches: int


@dataclass
class GradientChange(Measurement):
    """The largest rise, or the deepest fall, of a gradient on any sampled step."""

    kind = "gradient-changes"

    direction: Literal["rise", "fall"]
    step: int
    name: str
    """The parameter that rose most, or the one nearest the loss at which half of the fall had happened."""
    ratio: float
    """A rise is the total norm over its usual value. A fall is the smallest norm over the usual largest one."""


@dataclass
class NonFiniteOrigin(Measurement):
    """Where the latest stretch of NaN or infinite values began."""

    kind = "non-finite-origin"

    step: int
    place: Literal["input", "target", "activation", "loss", "gradient", "weight", "unknown"]
    name: str = ""
    """The parameter, or that of the nearest layer."""
    location: str = ""
    operation: str = ""
    """For an activation: autograd's name for the first operation whose result was seen not to be finite."""
    dtype: str = ""
    peak: float = 0.0
    """The largest finite value in that activation, or in a float16 one before it."""


@dataclass
class NanWeights(Measurement):
    """Trained weights held NaN when they were last read."""

    kind = "nan-weights"

    step: int
    """That at which this was first seen."""
    broken: int = 0
    tensors: int = 0
    """How many tensors held NaN, and how many were read."""
