"""What is stored about datasets: counts and row numbers, and cell contents only if the user asked.

A row is named by its number among the data rows, from 1, and as `file:number` in a dataset of several files.
"""

from typing import Literal, TypedDict

SCHEMA_VERSION = 1


class Duplicates(TypedDict):
    exact: int
    """Surplus copies: three equal rows count as two."""
    near: int
    """The further surplus copies that differ only in letter case or spacing."""
    examples: list[list[str]]
    """A few groups of equal rows."""


class Gap(TypedDict):
    count: int
    rows: list[str]


class Conflicts(TypedDict):
    inputs: int
    """Distinct inputs that have more than one label."""
    rows: int
    examples: list[list[str]]


class Class(TypedDict):
    name: str | None
    count: int
    first_row: str


class _ProfileExtras(TypedDict, total=False):
    predictors: dict[str, float]
    """The input columns that alone account for most of the label, each with its share. Older records lack this."""


class Profile(_ProfileExtras):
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
    classes: list[Class] | None
    """Largest first. None if there is no label, or if it is a measurement or free text."""


class Overlap(TypedDict):
    train: str
    held_out: str
    rows: int
    """Of the held-out set."""
    shared: int
    """Held-out rows whose input is in the training set."""
    examples: list[list[str]]
    """Pairs of a held-out row and its training row."""
    repeats_expected: bool


class Data(TypedDict):
    """The evidence of kind "data". That of a run also has `unchecked`, the logged datasets that it does not cover."""

    schema_version: int
    facts: dict[str, str]
    asked: bool
    """The datasets were named in a preflight, rather than seen in `mlflow.log_input`."""
    datasets: list[Profile]
    overlaps: list[Overlap]
