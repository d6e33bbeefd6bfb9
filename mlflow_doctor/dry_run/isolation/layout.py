"""Where an isolated command's writes go."""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import dataclass

REAL_ROOT = "/.real-root"
"""Under this prefix, a command that was given the real root reaches the real files, and can change them."""
KERNEL_FOLDERS = ("/proc", "/sys", "/dev")
"""These hold devices and the kernel's own state, which GPUs and terminals need as they are."""
SHARED_MEMORY = "/dev/shm"


@dataclass(frozen=True)
class Layout:
    """The folders of one isolation. All paths are absolute, and hold no symbolic link."""

    scratch: str
    """Takes the command's writes, and is removed afterwards."""
    memory_scratch: str | None
    """Takes the writes to shared memory, which CUDA cannot pin unless they stay in memory."""
    shared: list[str]
    """What the command really changes, with everything beneath it."""
    made: list[str]
    """Folders that were made only so that they could be shared. Those that stay empty are removed."""
    has_real_root: bool


def is_within(path: str, folder: str) -> bool:
    """Whether the path is that folder, or lies beneath it."""
    return path == folder or path.startswith(folder.rstrip("/") + "/")


def is_within_any(path: str, folders: Iterable[str]) -> bool:
    return any(is_within(path, folder) for folder in folders)
