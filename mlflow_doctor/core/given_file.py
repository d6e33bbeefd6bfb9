"""What became of a file that was given to `analyze`, by itself or in a folder."""

from __future__ import annotations

from dataclasses import dataclass
from enum import Enum


class Fate(Enum):
    """The values are the words that a page uses, and their order is the page's."""

    UNREADABLE = "unreadable"
    NO_TRAINING = "with no training"
    JUDGED = "judged"
    MERGED = "merged into a run"
    PASSED_OVER = "passed over"


@dataclass(frozen=True)
class GivenFile:
    """One file, or a folder that could not be searched."""

    path: str
    fate: Fate
    run: str = ""
    """The source of the report that it went into, if that is not its own path."""
