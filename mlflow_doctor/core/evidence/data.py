"""What is known of a run's datasets: counts and row numbers, and cell contents only if the user asked.

A row is named by its number among the data rows, from 1, and as `file:number` in a dataset of several files.
"""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import Literal

from mlflow_doctor.core.evidence.measurement import Measurement
from mlflow_doctor.core.evidence.rows import Copies, MeanOfLabel, Relatives, Windows

IMPORTANCE_FILE = "importance-file"
"""What is `Missing` when the store could not be asked. That hides a fault only beside an almost perfect score."""


@dataclass
class Duplicates:
    """The rows of a dataset that repeat another."""

    exact: int
    """Surplus copies: three equal rows count as two."""
    near: int
    """The further surplus copies that differ only in letter case or spacing."""
    examples: list[list[str]]
    """A few groups of equal rows."""
    classes: int | None = None
    """How many classes have copies, if the label is one of classes."""


@dataclass
class Gap:
    """How many rows lack a value, and the first few of them."""

    count: int
    rows: list[str]


@dataclass
class Conflicts:
    """The rows whose input also appears with another label."""

    inputs: int
    """Distinct inputs that have more than one label."""
    rows: int
    examples: list[list[str]]


@dataclass
class LabelClass:
    """One value of the label. Its name is kept only if the user asked for cell contents."""

    name: str | None
    count: int
    first_row: str


@dataclass
class DatasetProfile:
    """The counts within one dataset."""

    name: str
    rows: int
    held_out: bool
    label: str | None
    label_from: Literal["user", "name", "position"] | None
    inputs: list[str]
    inputs_from: Literal["user", "name", "rest"]
    ignored: list[str]
    """Row ids, which would make every row unique."""
    repeats_expected: bool
    """The inputs take so few values that different examples often look the same."""
    duplicates: Duplicates
    missing: dict[str, Gap]
    without_input: Gap
    conflicts: Conflicts | None
    classes: list[LabelClass] | None
    """Largest first. None if there is no label, or if it is a measurement or free text."""
    predictors: dict[str, float] | None = None
    """The input columns that alone account for most of the label, each with its share. None if they were not tried."""
    labels_drift: bool = False
    """Whether each label is close to that of the row before, as in a series."""
    location: str = ""
    """The user's line that logged it."""


@dataclass
class Overlap:
    """What a held-out set shares with a training set."""

    train: str
    held_out: str
    rows: int
    """Of the held-out set."""
    shared: int
    """Held-out rows whose input is in the training set."""
    examples: list[list[str]]
    """Pairs of a held-out row and its training row."""
    repeats_expected: bool
    location: str = ""
    """The user's line that logged the held-out set."""
    columns: int = 0
    is_label_guessed: bool = False
    """Whether the label was taken for one only because of its place among the columns."""

    # These are measured in a sample of each set, as they are for a fit.
    copies: Copies | None = None
    relatives: list[Relatives] = field(default_factory=list)
    windows: Windows | None = None
    means_of_label: list[MeanOfLabel] = field(default_factory=list)


@dataclass
class Data(Measurement):
    """The counts in all the datasets that were read."""

    kind = "data"
    when_missing = "no dataset was given"
    name_in_summary = "the data"

    facts: dict[str, str]
    """A line about each dataset, for the report."""
    asked: bool
    """The datasets were named in a preflight, rather than seen in `mlflow.log_input`."""
    datasets: list[DatasetProfile]
    overlaps: list[Overlap]


@dataclass
class LoggedDatasets(Measurement):
    """What the tracking store knows of the datasets that were given to `mlflow.log_input`."""

    kind = "logged-datasets"
    is_stored = False

    by_context: dict[str, str]
    """Their names and digests, under such labels as "training dataset"."""


@dataclass
class DatasetPoints(Measurement):
    """The points of a metric that were logged with `dataset=`. A SQL store keeps the points, but not their dataset."""

    kind = "dataset-points"

    metric: str
    dataset: str
    digest: str
    steps: list[int]
    values: list[float]


@dataclass
class TopFeature(Measurement):
    """The feature that a boosted model leans on most."""

    kind = "importance"
    when_missing = "no feature importance was stored"

    feature: str
    share: float
    by: str
    """The measure of importance, such as "gain"."""
