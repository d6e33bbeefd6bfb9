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
class Source(Measurement):
    """The user's own files that the process had loaded, and its command line."""

    kind = "source"

    files: dict[str, str] = field(default_factory=dict)
    """The start of each file's hash, by a name that is the same in every checkout."""
    uncommitted: list[str] = field(default_factory=list)
    """The files that lie in a git repository, and whose content had not been added to it."""
    program: list[str] = field(default_factory=list)
    """The command up to the script's name, such as `python train.py`. Empty for a notebook."""
    arguments: list[Argument] = field(default_factory=list)
