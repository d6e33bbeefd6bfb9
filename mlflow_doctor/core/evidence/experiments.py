"""What the experiments of `mlflow-doctor check` measure. A difference is a share of the output's typical size."""

from __future__ import annotations

from dataclasses import dataclass, field

from mlflow_doctor.core.evidence.measurement import Measurement


@dataclass
class Leak:
    """What a change of one part of the input did to a part of the output that should not depend on it."""

    difference: float = 0.0
    """The largest."""
    share: float = 0.0
    """Of those outputs, the share that changed."""
    gradient: float = 0.0
    """The largest gradient from those outputs to the changed part, as a share of the largest to any part."""
    precision: float = 0.0
    """The rounding error of one operation."""
    module: str = ""
    """The first in which the difference appears."""


@dataclass
class SampleInfluence(Measurement):
    kind = "sample-influence"

    input: str
    shape: list[int]
    dimension: int
    """The one that holds the samples."""
    leak: Leak


@dataclass
class FutureInfluence(Measurement):
    kind = "future-influence"

    leak: Leak
    across_documents: Leak | None = None
    """None unless position ids start again within a row."""


@dataclass
class PaddingInfluence(Measurement):
    kind = "padding-influence"

    padded_share: float
    leak: Leak
    difference_when_cut: float | None = None
    """In the output of one row, when its padding is cut off."""


@dataclass
class InputEffect(Measurement):
    kind = "input-effects"

    input: str
    shape: list[int]
    is_declared: bool
    """It is a named parameter of `forward`, and not one field of a batch."""
    difference: float
    """The largest, in any output or in the loss."""
    changes_output: bool
    """It changes the model's main output, and not only a loss, as labels do."""
    is_mask: bool


@dataclass
class RepeatedEvaluation(Measurement):
    kind = "repeated-evaluation"

    difference: float
    precision: float
    keeps_state: bool = False
    """The passes are equal if the model's attributes are put back in between."""
    draws: dict[str, str] = field(default_factory=dict)
    """Each function of torch that drew random numbers, with the first module that called it."""


@dataclass
class InitialLoss(Measurement):
    kind = "initial-loss"

    function: str
    value: float
    """The plain mean over the labels, with no weights or smoothing."""
    classes: int
    labels: int
    output_layer: str
    was_loaded: bool
    """The output layer was given weights from a checkpoint."""


@dataclass
class ReloadedOutput(Measurement):
    kind = "reloaded-output"

    difference: float
    precision: float
    not_restored: list[str] = field(default_factory=list)
    """Some tensors that had another value after loading."""


@dataclass
class FitAttempt:
    rate: float
    steps: int
    first_loss: float
    last_loss: float
    has_fitted: bool = False
    """The loss fell by 30%, which ends an attempt."""
    was_cut_short: bool = False


@dataclass
class BatchFit(Measurement):
    kind = "batch-fit"

    optimizer: str
    attempts: list[FitAttempt]
    """The first is at the script's own rate, or at the peak of its schedule."""
    is_warming_up: bool
    is_plain_loss: bool
    """It is one loss function of torch, whose least value is 0."""
    targets: int
    trained_values: int
    frozen_values: int
    with_adam: list[FitAttempt] = field(default_factory=list)
    """Tried if another optimizer failed at every rate, since it may only be slow."""


@dataclass
class TrainingCost:
    """The evidence of kind "experiments". Their measurements are kept with those of the loop."""

    steps: int
    seconds_a_step: float | None
    peak_memory: int
    device: str
    planned_steps: int | None = None
    was_compiled: bool = False
