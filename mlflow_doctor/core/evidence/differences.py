"""Where two runs that should be equal part. A difference is a share of the larger tensor's norm."""

from __future__ import annotations

from dataclasses import dataclass, field
from enum import Enum

from mlflow_doctor.core.evidence.experiments import Place
from mlflow_doctor.core.evidence.measurement import Measurement


class Stage(str, Enum):
    """A part of training, in their order."""

    INITIAL_WEIGHTS = "initial weights"
    DATA = "data"
    FORWARD = "forward"
    LOSS = "loss"
    BACKWARD = "backward"
    UPDATE = "update"
    EVALUATION = "evaluation"


@dataclass
class Side:
    """What one of the two runs was doing where they part."""

    place: Place = field(default_factory=Place)
    operation: str = ""
    shape: list[int] | None = None
    value: float | None = None
    """That of a loss or a metric."""


@dataclass
class Edit:
    """A changed line. One that was added or removed has, on the other side, the line that follows the gap."""

    line: str
    baseline_line: str
    is_added: bool = False
    is_removed: bool = False


@dataclass
class Parting:
    """The first place where two runs differ by more than rounding."""

    step: int
    stage: Stage
    run: Side
    baseline: Side
    subject: str = ""
    """The parameter or the metric that differs, if the place is no operation."""
    difference: float | None = None
    """None if there is nothing of the same size to compare."""
    rounding: float = 0.0
    """The difference that a rounding error makes there."""
    ratio: float | None = None
    """Of the run's values to the baseline's, if one is a multiple of the other."""
    settings: dict[str, list[str]] = field(default_factory=dict)
    """The optimizer's settings that differ, each with the run's value and the baseline's."""
    is_random: bool = False
    """Whether the operation draws random numbers."""
    edits: list[Edit] = field(default_factory=list)
    """Those that touch it, the likeliest first."""


@dataclass
class Losses:
    """The loss that one run gave to `backward` in each step: summed over its passes, and averaged over ranks."""

    steps: list[int]
    values: list[float]


@dataclass
class LossPair:
    """The losses of the two runs. They decide nothing, and are kept to be drawn."""

    run: Losses
    baseline: Losses
    is_in_parts: bool = False
    """Whether a step of either run had several backward passes or ranks."""


@dataclass
class RunComparison(Measurement):
    """What `diff` found."""

    kind = "run-comparison"
    is_on_request = True

    equal_steps: int
    is_exact: bool
    """Whether those steps were equal to the last bit of every fingerprint."""
    evaluations: int = 0
    """The calls of the model in eval mode, and the logged scores, that were compared."""
    parting: Parting | None = None
    from_itself: Parting | None = None
    """Where the baseline parts from a second run of itself."""
    is_split_differently: bool = False
    """Whether the runs cut a step's rows into different batches or ranks."""
    losses: LossPair | None = None
    losses_from_itself: LossPair | None = None
    """Those of the baseline's second run and its first, if they part."""


@dataclass
class Resume(Measurement):
    """What a run that was started again from its checkpoint got back."""

    kind = "resume"
    is_on_request = True

    step: int
    """That after which the checkpoint was written."""
    compared_steps: int
    weights: list[str] = field(default_factory=list)
    """The names of those that differ, and likewise below."""
    buffers: list[str] = field(default_factory=list)
    optimizer_entries: list[str] = field(default_factory=list)
    settings: dict[str, list[str]] = field(default_factory=dict)
    """Each setting of the optimizer that differs, with the resumed run's value and the unbroken run's."""
    settings_step: int | None = None
    loss_scales: list[float] | None = None
    lost_average: bool = False
    repeats_batches: int = 0
    """How many batches of the epoch are trained on again, because the resumed run starts it anew."""
    has_other_data: bool = False
    parting: Parting | None = None
    """Where the steps part although all the above came back."""
    line: str = ""
    """Where the script loads its checkpoint."""
    losses: LossPair | None = None
    """Those of the resumed run, counted on from its checkpoint, and of the unbroken run."""
