"""Measurements of where a loop's time goes, and of where it has stopped."""

from __future__ import annotations

from dataclasses import dataclass, field
from functools import cached_property

from mlflow_doctor.core.evidence.measurement import Measurement

DATA = "data"
FORWARD = "forward"
BACKWARD = "backward"
OPTIMIZER = "optimizer"
EVALUATION = "evaluation"
CHECKPOINT = "checkpoint"
LOGGING = "logging"
OTHER = "other"
PHASE_NAMES = {
    DATA: "waiting for data",
    FORWARD: "forward",
    BACKWARD: "backward",
    OPTIMIZER: "the optimizer",
    EVALUATION: "evaluation",
    CHECKPOINT: "checkpoints",
    LOGGING: "MLflow's logging",
    OTHER: "the rest of the loop",
}
PHASES = tuple(PHASE_NAMES)


@dataclass
class Stretch:
    """Consecutive steps, and the seconds that they spent in each phase."""

    last_step: int
    steps: int
    seconds: dict[str, float]
    samples: int = 0
    """The rows of a DataLoader that these steps trained on, or 0 if they could not be counted."""

    @property
    def total(self) -> float:
        return sum(self.seconds.values())

    def per_step(self, phase: str) -> float:
        return self.seconds.get(phase, 0.0) / max(1, self.steps)

    @classmethod
    def joined(cls, parts: list[Stretch]) -> Stretch:
        seconds = {phase: sum(part.seconds.get(phase, 0.0) for part in parts) for phase in PHASES}
        return cls(
            last_step=parts[-1].last_step,
            steps=sum(part.steps for part in parts),
            seconds=seconds,
            samples=sum(part.samples for part in parts),
        )


@dataclass
class TimeBudget(Measurement):
    """Where the time went, from the end of the first step to the last thing that the loop was seen to do."""

    kind = "time-budget"

    stretches: list[Stretch]
    """In order, each of the same number of steps but the last."""
    clock: str
    """Either "cpu" or "cuda", or "host" for a device whose queue of work was not measured."""
    logging_calls: int = 0
    synchronous_calls: int = 0
    peak_memory: int | None = None
    """Of this process, in bytes."""
    peak_device_memory: int | None = None
    saved_at: list[float] = field(default_factory=list)
    """When `torch.save` was last called, a few times over, in seconds since the epoch."""

    @cached_property
    def whole(self) -> Stretch:
        return Stretch.joined(self.stretches)


@dataclass
class TrainingLoader(Measurement):
    """The DataLoader that feeds training."""

    kind = "training-loader"

    workers: int
    is_persistent: bool
    is_pinned: bool
    cores: float | None
    """Those that the job may use, divided by its ranks on this machine."""
    reader: str
    """The dataset's method that gives samples, with its file and line if it is the user's."""
    passes: int = 0
    starting_seconds: float = 0.0
    """Spent on starting passes and waiting for their first batches."""
    places: dict[str, int] = field(default_factory=dict)
    """How often a look at the stack found the loop at each of the user's lines, while it waited for a batch."""


@dataclass
class Recompilations(Measurement):
    """The compilations of one function under `torch.compile`, after its first."""

    kind = "recompilations"

    function: str
    location: str
    count: int
    seconds: float
    reason: str
    """Torch's, for the latest."""


@dataclass
class RankPace:
    """How one rank spent a stretch of steps."""

    rank: int
    host: str
    stretch: Stretch


@dataclass
class RankPaces(Measurement):
    """How ranks spent the same steps."""

    kind = "rank-paces"

    ranks: int
    """How many were compared."""
    typical: dict[str, float]
    """The median over ranks of the seconds that a step spends in each phase."""
    slowest: list[RankPace]
    """For each phase, the rank that spends longest in it. With two ranks, both."""


@dataclass
class Frame:
    """One line of a Python stack."""

    module: str
    function: str
    line: int
    file: str = ""
    """Only for the user's own code."""

    def __str__(self) -> str:
        return f"{self.file or self.module}:{self.line} in {self.function}"


SLEEP = Frame("time", "sleep", 0)
INPUT = Frame("builtins", "input", 0)
"""One of these ends a stack whose innermost line is the user's, and is known to be in that call."""


@dataclass
class Position:
    """Where a loop is. The counts are since the process group was made, or else since the run began."""

    counter: str
    """The counts of two ranks can be compared if this is the same, and not empty."""
    steps: int
    backwards: int
    """Those begun since the latest step."""
    phase: str
    batches: int | None = None
    """Taken in the latest pass over the training DataLoader."""
    has_left_pass: bool = False
    stack: list[Frame] = field(default_factory=list)
    """Innermost last. It is empty for a rank that is not stopped, or no longer answers."""


@dataclass
class StoppedRanks:
    """The ranks that are at one position."""

    ranks: list[int]
    hosts: list[str]
    """Of the first few."""
    position: Position
    seconds: float
    """For how long none of them has changed its stack, or read or written much."""
    idle_seconds: float
    """For how much of that none of them, nor a child process, has kept a processor busy."""


@dataclass
class Stall(Measurement):
    """Where a loop stood still. It has neither begun a backward nor finished a step since this was measured."""

    kind = "stall"

    step: int
    longest_pause: float
    groups: list[StoppedRanks]
    unknown_ranks: int = 0
    """Those that never answered."""
    timeout: float | None = None
    """The seconds after which the process group gives up on a collective."""
    is_over: bool = False
    """This rank's stack has changed since."""
