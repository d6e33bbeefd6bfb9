"""Measurements of forward passes: their mode, their inputs and their activations."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Literal

from mlflow_doctor.core.evidence.measurement import Measurement
from mlflow_doctor.core.evidence.questions import Mode

LoaderState = Literal["", "used-up", "moved-on", "not-advanced", "restarted"]


@dataclass
class ForwardOnlyPass(Measurement):
    """The forward passes between two training batches that no backward followed. The first and latest are kept."""

    kind = "forward-only-passes"

    step: int
    start: float
    end: float | None
    """Seconds since the epoch; None while training has not gone on."""
    mode: Mode
    moved: Literal["statistics", "random", ""]
    """What showed training mode: BatchNorm's statistics, or the random state."""
    other_loader: bool
    model: str
    names: list[str]
    location: str


@dataclass
class ForwardOnlyCounts(Measurement):
    """How many stretches of forward passes with no backward the run has had in each mode."""

    kind = "forward-only-counts"

    train: int = 0
    eval: int = 0


@dataclass
class LeftInEvalMode(Measurement):
    """What had put a model, or parts of it, in eval mode, at the latest sampled backward that found it so."""

    kind = "left-in-eval-mode"

    subject: str
    """The model's, in facts."""
    model: str
    """The name of its class."""
    lines: list[tuple[str, str]]
    """The path of each module and the user's line, newest first. The path of the whole model is empty."""


@dataclass
class ModeSwitch(Measurement):
    """How one model came to take its first step in eval mode, and what followed."""

    kind = "mode-switches"

    subject: str
    """The model's, in facts. Models of one class share it."""
    step: int
    follows_training: bool
    """It had been stepped in training mode before."""
    follows_evaluation: bool
    """Eval mode was set for an evaluation that came first, and not for this step."""
    reaches_own_dataset: bool = False
    """It has been stepped in eval mode on the dataset that it had in training mode. Only a DataLoader shows that."""
    is_undone: bool = False
    """A later step found it in training mode."""
    is_back_on_own_dataset: bool = False
    """That step was on the dataset that it had before."""
    is_evaluated: bool = False
    """At some time it was evaluated in eval mode, other than by those steps."""


@dataclass
class SameBatch(Measurement):
    """The latest stretch of steps that all trained on the same batch."""

    kind = "same-batch"

    first: int
    last: int
    samples: int
    longest_before: int
    """The steps in the longest such stretch that came to an end."""
    location: str
    loader: LoaderState = ""
    """What the training DataLoader did meanwhile, if it has other batches."""
    loader_length: int = 0
    is_kept: bool = False
    """The batch was fetched or sliced once, and has not been asked for since."""
    storage_ratio: int = 0
    """How many times the batch would fit in the tensor that it is a slice of."""
    is_first_slice: bool = False
    source_rows: int = 0
    """The length of a tensor or array that the batch was copied out of. Only version 1 searched for one."""


@dataclass
class InputScale(Measurement):
    """The size of the floating-point data that enters the first trained layer."""

    kind = "input-scale"

    layer: str
    is_normalised: bool
    """The layer's output is divided by its own spread."""
    samples: list[tuple[int, float]]
    """The step and the root mean square, for the first sampled batches and the latest."""
    low: float
    high: float
    mean: float
    location: str
    loader_size: float | None = None
    """Behind frozen layers, the root mean square of the DataLoader's batch. Each sample is the smaller of the two."""
    gain: float | None = None
    """About how many times the size of its input the layer's output is, by its weights when they were first seen.

    A frozen BatchNorm that follows counts as a part of the layer.
    """
    is_convolution: bool = False


@dataclass
class SilentUnits(Measurement):
    """The ReLU units after one layer."""

    kind = "units"

    layer: str
    units: int
    silent: int
    """How many gave 0 for every example in the latest samples."""
    examples: int
    since: int
    feeds_the_loss: bool = False
    """No layer comes between these units and the loss."""
    location: str = ""
