"""Follows a path through the command's view of the files, as the kernel would through the real ones."""

from __future__ import annotations

import errno
import os
import stat
from typing import NamedTuple

from mlflow_doctor.dry_run.isolation.layout import KERNEL_FOLDERS, REAL_ROOT, SHARED_MEMORY, Layout, is_within
from mlflow_doctor.dry_run.isolation.ptrace.layer import Layer

AT_FDCWD = -100
_MOST_LINKS = 40


class Place(NamedTuple):
    """Where a path leads."""

    path: str
    """The visible path, without links."""
    real_path: str
    mode: int
    """The type and permissions, or 0 if nothing is there."""
    is_shared: bool
    """Whether a change to it is real."""
    is_diverted: bool
    """Whether the kernel, given the command's own path, could end somewhere else."""


class Resolver:
    """Resolves the paths in the calls of the command's threads."""

    def __init__(self, layout: Layout, layer: Layer) -> None:
        self._layer = layer
        self._has_real_root = layout.has_real_root
        self._shared_prefixes = tuple(f"{path.rstrip('/')}/" for path in layout.shared)
        self._kernel_prefixes = tuple(f"{path}/" for path in KERNEL_FOLDERS)
        self._folders: dict[tuple[str, str], Place] = {}
        """The folders that paths have led to. Python's imports ask for the same few thousands of times."""

    def forget_folders(self) -> None:
        """Call this when something is removed or renamed."""
        self._folders.clear()

    def target_of(self, thread_id: int, descriptor: int) -> str:
        """Return the real path of a thread's open file, or of its working folder."""
        if descriptor == AT_FDCWD:
            return os.readlink(f"/proc/{thread_id}/cwd")
        try:
            return os.readlink(f"/proc/{thread_id}/fd/{descriptor}")
        except FileNotFoundError:
            raise OSError(errno.EBADF, "") from None

    def resolve(self, thread_id: int, folder_descriptor: int, path: str, follow: bool) -> Place:
        """Return where a path leads. With `follow`, a link at its end is followed too."""
        if self._has_real_root and is_within(path, REAL_ROOT):
            real_path = path.removeprefix(REAL_ROOT) or "/"
            return Place(real_path, real_path, mode=0, is_shared=True, is_diverted=True)

        start = "/"
        if not path.startswith("/"):
            start = self.target_of(thread_id, folder_descriptor)
        if not start.startswith("/"):
            raise OSError(errno.ENOTDIR, "")

        stripped = path.rstrip("/")
        folder_path, slash, name = stripped.rpartition("/")
        folder = self._folder(thread_id, start, folder_path + slash)
        return self._walk(thread_id, folder, [name], follow)

    def _folder(self, thread_id: int, start: str, path: str) -> Place:
        known = self._folders.get((start, path))
        if known is not None:
            return known
        whole = os.path.join(start, path)
        visible = self._layer.visible(whole)
        root = self._place("/", is_diverted=visible != whole)
        folder = self._walk(thread_id, root, [*visible.split("/"), "."], follow=True)
        # What lies behind /proc/self or /dev/fd differs from one call to the next.
        if "proc/" not in whole and "dev/fd" not in whole:
            self._folders[start, path] = folder
        return folder

    def _walk(self, thread_id: int, here: Place, names: list[str], follow: bool) -> Place:
        names.reverse()
        links = 0
        while names:
            name = names.pop()
            if not here.mode:
                raise OSError(errno.ENOENT, "")
            if not stat.S_ISDIR(here.mode):
                raise OSError(errno.ENOTDIR, "")
            if name in ("", "."):
                continue
            if name == "..":
                here = self._place(os.path.dirname(here.path), here.is_diverted)
                continue
            if here.path == "/proc" and name in ("self", "thread-self"):
                name = str(thread_id)

            entry = self._place(f"{here.path.rstrip('/')}/{name}", here.is_diverted)
            if not stat.S_ISLNK(entry.mode) or not (names or follow):
                here = entry
                continue

            links += 1
            if links > _MOST_LINKS:
                raise OSError(errno.ELOOP, "")
            target = os.readlink(entry.real_path)
            if _is_nameless(entry.path, target):
                return entry._replace(real_path=os.path.join(entry.real_path, *reversed(names)))
            visible = self._layer.visible(target)
            start = here.path
            if target.startswith("/"):
                start = "/"
            here = self._place(start, entry.is_diverted or visible != target)
            names += reversed(visible.split("/"))
        return here

    def _place(self, path: str, is_diverted: bool) -> Place:
        real_path = self._layer.locate(path)
        return Place(path, real_path, self._layer.mode(path), self.is_shared(path), is_diverted or real_path != path)

    def is_shared(self, path: str) -> bool:
        """Whether a change at this visible path is real."""
        as_folder = f"{path}/"
        if as_folder.startswith(self._shared_prefixes):
            return True
        return as_folder.startswith(self._kernel_prefixes) and not is_within(path, SHARED_MEMORY)


def _is_nameless(link: str, target: str) -> bool:
    """Whether the link stands for an open pipe, socket or deleted file, which only the kernel can follow."""
    if not link.startswith("/proc/"):
        return False
    return target.endswith(" (deleted)") or (":" in target and not target.startswith("/"))
