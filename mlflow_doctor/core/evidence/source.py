"""Which code a run ran and how it was started, in names and hashes. No source code is kept."""

from __future__ import annotations

from dataclasses import dataclass, field

from mlflow_doctor.core.evidence.measurement import Measurement


@dataclass
class Argument:
    """One argument of a script, such as `--lr 0.1`, `model.depth=4` or `fit`."""

    name: str = ""
    """Empty for a positional argument."""
    value: str | None = ""
    """Empty for a switch. None for free text, which is not kept because it may be a password."""
    is_joined: bool = False
    """Whether an equals sign stood between the two."""


@dataclass
class SourceFile:
    """One of the user's files. As the key of a dictionary, a name such as `secrets.py` would have its hash hidden."""

    name: str
    """It is the same in every checkout."""
    digest: str
    is_uncommitted: bool = False
    """Whether it lies in a git repository to which this content had not been added."""


@dataclass
class Source(Measurement):
    """The user's own files that the process had loaded, and its command line."""

    kind = "source"

    files: list[SourceFile] = field(default_factory=list)
    program: list[str] = field(default_factory=list)
    """The command up to the script's name, such as `python train.py`. Empty for a notebook."""
    arguments: list[Argument] = field(default_factory=list)
