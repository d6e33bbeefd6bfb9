"""What the probe observes of a PyTorch loop: the evidence of kind "loop".

A step is one round of optimizer steps, counted from 0 at the start of the run. Nothing here holds raw data.
Stored observations may lack the fields of the classes named "Extras".
"""

from __future__ import annotations

from typing import Any, Literal, TypedDict

SCHEMA_VERSION = 1


class _Counts(TypedDict):
    count: int
    first: int
    """The step at which the value was first seen."""
    streak: int
    """The most observations in a row that had this value."""
    since: int
    """The step at which that streak began."""


class Tally(_Counts, total=False):
    """How often a fact had one value, with the particulars of the latest time."""

    names: list[str]
    location: str
    detail: str
    low: float
    high: float
    """The range of a number that was measured along with the value."""


class Fact(TypedDict):
    """One question, asked of the loop again and again. `core/invariants/kinds.py` lists most of them."""

    kind: str
    subject: str
    when: str
    """The precondition under which it was asked, or nothing."""
    values: dict[str, Tally]


State = Literal[
    "frozen",
    "updated",
    "unmoved",  # it had a gradient and a learning rate, and kept its value
    "zero-rate",
    "zero-gradient",
    "erased",  # backward gave it a gradient, which was gone by the step
    "no-gradient",  # it is in the optimizer, and backward did not reach it
    "no-optimizer",  # backward gave it a gradient, and no optimizer holds it
    "not-stepped",  # the optimizer that holds it has never stepped
    "unused",  # it has neither a gradient nor an optimizer
    "moved-elsewhere",  # something other than a step that we saw changes it
    "unknown",
]


class _GroupExtras(TypedDict, total=False):
    scored: bool
    """A loss that came from it was added to the total as a number, on a step that gave it no gradient."""
    was_frozen: bool
    """Earlier in this run."""


class ParameterGroup(_GroupExtras):
    """Parameters of one model with like names, to which the same has happened."""

    model: str
    """Empty for tensors that belong to no module."""
    names: list[str]
    """The first few."""
    tensors: int
    size: int
    dtype: str
    state: State
    streak: int
    """How many sampled steps in a row, up to the latest, found this state."""
    since: int
    optimizer: int | None
    """A position in `Loop.optimizers`."""
    ever_updated: bool
    moving_share: float | None
    """Of the sampled elements that had a gradient, the share that a step has ever changed."""
    gradient_norm: float
    update_size: float
    """The latest step's change, relative to the weights."""
    training: bool
    ran: bool
    """Its module was seen to run in training mode on a step that gave it no gradient."""
    place: Literal["before", "among", "after", "apart"]
    """Where it lies relative to the parameters that are being updated."""
    has_peer: bool
    """A parameter of the same depth and form is being updated, as with experts, task heads and copies."""


class _SchedulerExtras(TypedDict, total=False):
    first_after: int
    """The optimizer's steps before its first."""
    pace: list[int]
    """Its steps and the optimizer's, when it was last asked."""
    has_call: bool
    """The training code has a call that may step it, whether or not that has been reached."""


class Scheduler(_SchedulerExtras):
    name: str
    steps: int
    """Those that were seen, which include its first."""
    horizon: int | None
    """The number of calls that its schedule is laid out over, if it says."""


class Waiting(TypedDict):
    """The backward passes since an optimizer last stepped, when they gave its parameters gradients."""

    backwards: int
    discarded: int
    """How many of them were followed by `zero_grad`."""
    epochs: int
    since: float
    """Seconds since the epoch."""
    weights_moved: bool
    training: bool
    names: list[str]
    location: str


class _OptimizerExtras(TypedDict, total=False):
    subject: str
    """Its name in facts."""
    epochs_before: int
    """Those of the run's epochs that came before its first step."""


class Optimizer(_OptimizerExtras):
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
    schedulers: list[Scheduler]
    waiting: Waiting | None


class Interlude(TypedDict):
    """Forward passes that no backward followed, between two training batches."""

    step: int
    start: float
    end: float | None
    """Seconds since the epoch; None while training has not gone on."""
    mode: Literal["train", "eval"]
    moved: Literal["statistics", "random", ""]
    other_loader: bool
    model: str
    names: list[str]
    location: str


class _RepeatsExtras(TypedDict, total=False):
    may_be_meant: bool
    """The batch or its index is kept from step to step, as a few-shot subset is."""


class Repeats(_RepeatsExtras):
    """The latest stretch of steps that all trained on the same batch."""

    first: int
    last: int
    samples: int
    longest_before: int
    """The steps in the longest such stretch that came to an end."""
    more_data: str
    """What proves that there is more data than this batch, if anything does."""
    location: str


class Units(TypedDict):
    """The ReLU units after one layer."""

    layer: str
    units: int
    silent: int
    """How many gave 0 for every example in the latest samples."""
    examples: int
    since: int


class Loop(TypedDict):
    schema_version: int
    steps: int
    backwards: int
    sampled_steps: int
    epochs: int | None
    """Complete passes over the training DataLoader; None without one."""
    batch_size: int | None
    """The first dimension of the first batch that was read."""
    world_size: int
    devices: list[str]
    parameter_count: int
    facts: list[Fact]
    parameters: list[ParameterGroup]
    optimizers: list[Optimizer]
    interludes: list[Interlude]
    """The first and the latest."""
    interlude_counts: dict[str, int]
    """By mode."""
    repeats: Repeats | None
    units: list[Units]
    blind: dict[str, str]
    """What could not be observed, and why."""
    series: dict[str, dict[str, Any]]
    first_affected: dict[str, dict[str, Any]]
