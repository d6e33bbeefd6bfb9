"""What the experiments of `mlflow-doctor check` measure. A difference is a share of the output's typical size."""

from __future__ import annotations

from dataclasses import dataclass, field

from mlflow_doctor.core.evidence.measurement import Measurement

RECURRENT = ("lstm", "gru", "rnn_tanh", "rnn_relu")
"""The operations of recurrent layers."""


@dataclass
class Place:
    """Where an operation was computed."""

    lines: list[str] = field(default_factory=list)
    """The user's files and lines on the stack, as in "train.py:12", the innermost first."""
    library_line: str = ""
    """The innermost line of a library other than torch, if the user's code did not compute it itself."""
    module: str = ""
    is_in_model: bool = False
    """Whether a module with weights was running."""

    @property
    def line(self) -> str:
        return next(iter(self.lines), "")


@dataclass
class Leak:
    """What a change of one part of the input did to a part of the output that should not depend on it."""

    difference: float = 0.0
    """The largest."""
    share: float = 0.0
    """Of those outputs, the share that changed."""
    gradient: float | None = 0.0
    """The largest from those outputs to the changed part, as a share of the largest to any part. None is unknown."""
    precision: float = 0.0
    """The rounding error of one operation."""
    operation: str = ""
    """The first that passes the change on to those outputs."""
    place: Place = field(default_factory=Place)
    is_through_final_state: bool = False
    """The change reached it by way of a recurrent layer's final state."""
    is_after_layers: bool = False
    """No weights are applied after it, other than a single number such as a temperature."""


@dataclass
class SampleInfluence(Measurement):
    kind = "sample-influence"

    input: str
    shape: list[int]
    dimension: int
    """The one that holds the samples."""
    leak: Leak
    is_adversary: bool = False
    """Whether the model takes part in several losses, as a GAN's discriminator does."""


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
    model: str = ""
    reaches_output: bool = False
    """Whether operations lead from it to the main output. It is looked at only if the input does not change that."""
    last_use: Place | None = None
    """Likewise, the last operation on it that involves weights, unless its branch is multiplied by zero."""
    line: str = ""
    """Where the model was called."""


@dataclass
class RepeatedEvaluation(Measurement):
    kind = "repeated-evaluation"

    difference: float
    precision: float
    keeps_state: bool = False
    """The passes are equal if the model's attributes are put back in between."""
    draws: dict[str, Place] = field(default_factory=dict)
    """Each function of torch that drew random numbers, with the place of its first call."""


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
    """Whether the output layer was given weights from a checkpoint."""
    value_when_shrunk: float | None = None
    """With the output layer's weights made a thousand times smaller."""
    line: str = ""
    """Where the output layer was built."""
    known: int = 0
    """How many of the labels cost less than half of what a guess does."""
    has_head: bool = True
    """The last layer has an output for each class, and the classes are not as many as the samples."""
    is_overwritten: bool = False
    """Some loaded weights had other values by the first step."""
    predicts_tokens: bool = False
    """The loaded output layer has a class for each row of an embedding that the model reads."""


@dataclass
class ReloadedOutput(Measurement):
    kind = "reloaded-output"

    difference: float
    precision: float
    not_restored: list[str] = field(default_factory=list)
    """Some tensors that had another value after loading."""
    line: str = ""
    """Where the module that holds the first of them was built."""


@dataclass
class FitAttempt:
    rate: float
    steps: int
    first_loss: float
    last_loss: float
    has_fitted: bool = False
    """Whether the loss fell far enough to end the attempt: by 10% at the script's own rate, and by 30% at another."""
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
    line: str = ""
    """Where backward is called on this loss."""


@dataclass
class FunctionSlope:
    """A custom autograd function, and one of its arguments."""

    function: str
    ratio: float
    """The slope that its backward pass gives, over the slope that its forward pass has."""
    parameter: str
    """The first that this gradient goes on to."""
    place: Place
    backward_line: str = ""


@dataclass
class CheckpointedGradient:
    """How far one parameter's gradient is from what it is without checkpointing."""

    parameter: str
    module: str
    difference: float
    is_missing: bool = False


@dataclass
class GradientCheck(Measurement):
    """Whatever the gradients of one loss owe to something other than torch's own derivatives."""

    kind = "gradient-check"

    precision: float
    slopes: list[FunctionSlope] = field(default_factory=list)
    checkpoint: Place | None = None
    weights: list[CheckpointedGradient] = field(default_factory=list)
    """In the order of the model."""


@dataclass
class UpdatePrecision:
    """What weights of 16 bits keep of their optimizer's updates."""

    kept_share: float
    """Of the movement that the same steps give in float32."""
    rate: float
    optimizer: str
    parameter: str
    line: str = ""
    """Where the weights were given their type."""


@dataclass
class OutputPrecision:
    """How far the output is from that in float32. Both numbers are medians."""

    difference: float
    explained: float
    """The difference that comes from only rounding the result of each layer."""
    operation: str = ""
    place: Place = field(default_factory=Place)


@dataclass
class PrecisionCheck(Measurement):
    """What one loss's model loses by computing in 16 bits."""

    kind = "precision-check"

    dtype: str
    updates: UpdatePrecision | None = None
    output: OutputPrecision | None = None


@dataclass
class TrainingCost(Measurement):
    """What the script's first steps cost. Each check measures it, so `needs` names it to mean the experiments."""

    kind = "experiments"
    when_missing = "only `mlflow-doctor check` runs experiments"
    is_on_request = True

    steps: int
    seconds_a_step: float | None
    peak_memory: int
    device: str
    planned_steps: int | None = None
    was_compiled: bool = False
