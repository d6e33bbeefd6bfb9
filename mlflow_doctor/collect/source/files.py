"""Finds the user's own source files, and hashes them.

Git is never started: a script that waits for any of its child processes would be handed ours.
"""

from __future__ import annotations

import hashlib
import os
import sys
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import cache
from pathlib import Path
from types import ModuleType

from mlflow_doctor.collect.loop.location import shown_path
from mlflow_doctor.core.evidence.source import Argument
from mlflow_doctor.core.signals import ignoring

_CONFIG_SUFFIXES = (".yaml", ".yml", ".toml", ".json", ".gin", ".cfg", ".ini", ".py")
_LARGEST_FILE = 1 << 20
"""In bytes. A larger file is data."""
_LARGEST_INDEX = 1 << 23
"""In bytes, which is about 80,000 files. Searching a larger index would hold up the training thread."""
_HASH_LENGTH = 12


@dataclass(frozen=True)
class HashedFile:
    """The hash of a file, and whether git knows that content."""

    digest: str
    is_uncommitted: bool


def imported_files() -> Iterator[tuple[str, str]]:
    """Yield the name and the path of each imported module that is neither installed nor ours."""
    for name, module in sys.modules.copy().items():
        if not issubclass(type(module), ModuleType):
            continue
        # Asking a lazy module for an attribute would import it.
        path = object.__getattribute__(module, "__dict__").get("__file__")
        if not isinstance(path, str) or not path.endswith(".py"):
            continue
        if shown_path(path):
            yield _name_in_any_checkout(name, Path(path)), path


def _name_in_any_checkout(module: str, path: Path) -> str:
    """Return the end of a module's path, as `models/net.py` is for `models.net`."""
    depth = module.count(".") + 1
    if path.name == "__init__.py":
        depth += 1
    return "/".join(path.parts[-depth:])


def config_files(arguments: Sequence[Argument]) -> Iterator[tuple[str, str]]:
    """Yield the name and the path of each file of settings that the command line names."""
    for argument in arguments:
        if argument.value and argument.value.endswith(_CONFIG_SUFFIXES):
            yield os.path.basename(argument.value), os.path.abspath(argument.value)


@cache
def hash_module(path: str) -> HashedFile | None:
    """Hash a module once. An edit that is made later does not change the code that this process runs."""
    return hash_file(path)


def hash_file(path: str) -> HashedFile | None:
    """Return the hash of a small file, or None if it cannot be read."""
    with ignoring(OSError):
        file = Path(path)
        if file.is_file() and file.stat().st_size <= _LARGEST_FILE:
            content = file.read_bytes()
            digest = _blob_id(content.replace(b"\r\n", b"\n"))
            index = _git_index(file.resolve().parent)
            is_known = digest in index or _blob_id(content) in index
            return HashedFile(digest.hex()[:_HASH_LENGTH], is_uncommitted=bool(index) and not is_known)
    return None


def _blob_id(content: bytes) -> bytes:
    """Return the id that git gives to this content."""
    return hashlib.sha1(b"blob %d\0%b" % (len(content), content), usedforsecurity=False).digest()


@cache
def _git_index(folder: Path) -> bytes:
    """Return the index of the repository that holds a folder, or nothing. It has the id of each file that was added."""
    git = folder / ".git"
    if git.is_file():  # A worktree or a submodule points to its repository.
        git = folder / os.fsdecode(git.read_bytes()).removeprefix("gitdir:").strip()
    if git.is_dir():
        parts = [*git.glob("index"), *git.glob("sharedindex.*")]
        if sum(part.stat().st_size for part in parts) > _LARGEST_INDEX:
            return b""
        return b"".join(part.read_bytes() for part in parts)
    if folder == folder.parent:
        return b""
    return _git_index(folder.parent)
