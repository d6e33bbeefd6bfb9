"""Measurements of what was loaded from checkpoints, and of the state that training began from."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Literal

from mlflow_doctor.core.evidence.measurement import Measurement

Release = Literal["", "epoch", "window"]


@dataclass
class PartialLoad(Measurement):
    """A module some of whose keys no call of `load_state_dict` has given a value."""

    kind = "partial-loads"

    module: str
    step: int
    location: str
    loaded: int
    missing: int
    unexpected: int
    missing_key: str
    unexpected_key: str
    """An example of each. If a prefix would make keys match, these two would."""
    would_match: int = 0
    remove_prefix: str = ""
    add_prefix: str = ""


@dataclass
class TrainingStart(Measurement):
    """The first optimizer step after the run was opened, or opened again."""

    kind = "training-starts"

    opened_at: float
    """Seconds since the epoch."""
    step: int
    location: str
    """That of the latest load of weights, or else of the step."""
    optimizer: str
    is_new_model: bool
    """This process had not trained the model before, in this run or another."""
    loaded_weights: bool
    """Each module whose parameters the optimizer holds had been given a state dict."""
    had_state: bool
    keeps_state: bool
    """The optimizer had state before that step, and after it."""
    rate: float
    base_rate: float
    scheduler: str = ""
    scheduler_position: int = 0


@dataclass
class UntrainedCopy(Measurement):
    """The last model to be evaluated, after the last backward, had the weights that training began from."""

    kind = "untrained-copy"

    module: str
    backwards: int
    since: float
    """When it first ran, in seconds since the epoch."""
    location: str


@dataclass
class RetainedGraphs(Measurement):
    """The autograd graphs of sampled steps that were all still alive when the oldest of them was oldest."""

    kind = "retained-graphs"

    step: int
    """That of the oldest."""
    graphs: int
    age: int
    """In steps."""
    location: str
    release: Release = ""
    """How old graphs were first seen to go: all at once as their "epoch" ended, or otherwise, as from a "window"."""
    window: int = 0
    """The bound of the longest deque that holds tensors with graphs, if there is one."""
    is_listed: bool = False
    """A list held a tensor with a graph for each of those steps, when they were first worth judging."""
    operations: int = 0
    """How many the graph of the oldest has."""
    is_in_its_epoch: bool = False
    """The pass over the DataLoader that fed the oldest was still going on."""
