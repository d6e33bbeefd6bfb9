"""What the processes of a traced command write down. A trace lives only as long as its dry run."""

from __future__ import annotations

from dataclasses import dataclass, field

from mlflow_doctor.core.evidence.experiments import Place
from mlflow_doctor.dry_run.trace.fingerprint import Fingerprint
from mlflow_doctor.dry_run.trace.graph import Node


@dataclass
class Role:
    """What a process is. The last such record of a process counts."""

    rank: int = 0
    is_worker: bool = False


@dataclass
class Source:
    """A file of the user's that was run, or read as configuration."""

    path: str
    text: str


@dataclass
class Value:
    """What a statement made."""

    name: str
    kind: str
    """The dtype of an array, or the name of a class."""
    shape: tuple[int, ...] | None = None
    """The shape of an array, or the length of a collection."""
    low: float | None = None
    high: float | None = None
    has_nan: bool = False
    scalar: bool | int | float | None = None
    """The value itself, if it is a single number."""
    is_from_weights: bool = False
    fingerprint: Fingerprint | None = None


@dataclass
class Execution:
    """One of the first times that a statement ran."""

    path: str
    line: int
    """The statement's first line."""
    time: float
    step: int
    is_at_import: bool
    values: list[Value] = field(default_factory=list)


@dataclass
class Settings:
    """Named options, such as the script's parsed arguments."""

    values: dict[str, bool | int | float | str | None]
    may_be_data: list[str] = field(default_factory=list)
    """The names whose values came from neither a command line, a configuration nor a default."""


@dataclass
class Weight:
    """A parameter, as it was before its first update."""

    name: str
    model: str
    """The class of the outermost module that holds it."""
    shape: tuple[int, ...]
    initial: Fingerprint | None
    rounding_error: float
    place: Place
    """Where it was last given values."""


@dataclass
class WeightUpdate:
    """One parameter in one update. The samples are of the same few positions."""

    gradient: Fingerprint | None
    gradient_sample: list[float]
    before: list[float]
    after: list[float] = field(default_factory=list)
    after_all: list[float] | None = None
    """The sample just before the weight's next update. It is filled in when the trace is read."""
    settings: dict[str, str] = field(default_factory=dict)
    """The settings of its group in the optimizer, with the optimizer's class as "optimizer"."""
    gradient_after_backward: Fingerprint | None = None
    """The gradient before any clipping. It is taken only in a step that is traced in detail."""


@dataclass(frozen=True)
class Result:
    """What is kept of an operation's result."""

    whole: Fingerprint | None
    pooled: Fingerprint | None
    """The fingerprint of the sum over its rows."""


@dataclass
class Backward:
    """One backward pass."""

    loss: float
    place: Place
    node: int | None = None
    """The node of the loss, in a step that is traced in detail."""


@dataclass
class State:
    """All that a resumed run must get back, as it is just before an update."""

    weights: dict[int, Fingerprint | None]
    optimizer: dict[tuple[int, str], Fingerprint | None]
    """The optimizer's state, by the number of the weight and the name of the entry."""
    buffers: dict[str, Fingerprint | None]
    loss_scale: float | None
    copies: list[Fingerprint | None]
    """The other tensors that lie near the largest weight. One that moves with each step is a running average."""


@dataclass
class Update:
    """One step of an optimizer, with the backward passes since the last one."""

    step: int
    """The number of steps that the first optimizer had taken before."""
    backwards: list[Backward]
    weights: dict[int, WeightUpdate]
    """The change of each Weight, by its number. Weights count in the order that they were written down."""
    place: Place
    optimizer_lines: list[str] = field(default_factory=list)
    """Where the optimizer and its schedulers were built."""
    schedulers: list[str] = field(default_factory=list)
    batch: Fingerprint | None = None
    """The fingerprint of the last batch that a DataLoader gave."""
    batch_number: int = 0
    """That batch's number in its epoch, from 1."""
    graph: list[Node[Result]] = field(default_factory=list)
    weight_nodes: dict[int, int] = field(default_factory=dict)
    rounding_error: float = 0.0
    """The rounding error of the coarsest type of float so far."""
    state: State | None = None


@dataclass
class Evaluation:
    """One of the first calls of a model in eval mode, from one place in the script. Its last node is the output."""

    step: int
    graph: list[Node[Result]]


@dataclass
class Metric:
    """A value that the script logged to MLflow."""

    name: str
    value: float
    step: int
    line: str


@dataclass
class Checkpoint:
    """A file that the script wrote after this many steps, and that can hold its weights."""

    step: int
    path: str


@dataclass
class Load:
    """The script has loaded a model's state dict, before its first update."""

    line: str


@dataclass
class Stop:
    """The script was stopped here."""

    stack: list[tuple[str, int]]
    """The path and the line of each frame."""


@dataclass
class Closing:
    """From this step on, the script ran only so that it would get to its evaluation."""

    step: int
    cuts_epochs: bool
