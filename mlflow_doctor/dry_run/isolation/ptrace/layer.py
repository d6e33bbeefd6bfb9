"""The command's view of the files: the real ones, under a private layer of changes.

A path is *visible* as the command knows it. Its *origin* is the real path whose contents show there: usually itself,
and another after a rename. A path with no origin is private: it was removed, or lies in the scratch folder.
"""

from __future__ import annotations

import contextlib
import errno
import os
import shutil
import stat
from dataclasses import dataclass, field

from mlflow_doctor.dry_run.isolation.layout import SHARED_MEMORY, Layout, is_within


@dataclass
class Node:
    """A visible path that has changed, or has a change beneath it. Other paths follow their nearest node."""

    origin: str | None
    children: dict[str, Node] = field(default_factory=dict)


class Layer:
    """Keeps the changes. Its methods take visible paths without links, and raise the errors that the kernel would."""

    def __init__(self, layout: Layout, root: Node | None = None) -> None:
        self.root = root or Node("/")
        self._on_disk = os.path.join(layout.scratch, "files")
        self._in_memory = os.path.join(layout.memory_scratch or layout.scratch, "files")
        self._hidden = {layout.scratch, layout.memory_scratch or layout.scratch}
        """A command that empties the temporary folder must not find its way into these."""
        for path in self._hidden:
            self._node(path)

    def locate(self, path: str) -> str:
        """Return the real path at which the kernel finds what is visible at `path`."""
        origin = self._origin(path)
        if origin is None:
            return self._private(path)
        if origin != path and stat.S_ISDIR(_mode(origin)):
            # A descriptor of the origin would lead back to the folder's old name.
            return self.private_folder(path)
        return origin

    def visible(self, real_path: str) -> str:
        """Return the visible path of what `locate` gave."""
        for prefix in (self._on_disk, self._in_memory):
            if is_within(real_path, prefix):
                return real_path.removeprefix(prefix) or "/"
        return real_path

    def mode(self, path: str) -> int:
        """Return the type and permissions, without following a link, or 0 if nothing is there."""
        return _mode(self._origin(path) or self._private(path))

    def is_private(self, path: str) -> bool:
        return self._origin(path) is None

    def is_listed_truly(self, folder: str) -> bool:
        """Whether the kernel's listing of the located folder is the visible one."""
        node = self._known_node(folder)
        has_changes = node is not None and bool(node.children)
        return not has_changes and self._origin(folder) in (None, folder)

    def entries(self, folder: str) -> list[tuple[str, int]]:
        """Return the name and the type of each visible entry."""
        node = self._known_node(folder) or Node(None)
        found = []
        with os.scandir(self._origin(folder) or self._private(folder)) as unchanged:
            for entry in unchanged:
                if entry.name not in node.children:
                    found.append((entry.name, _type_of(entry)))
        for name in node.children:
            path = os.path.join(folder, name)
            mode = self.mode(path)
            if mode and path not in self._hidden:
                found.append((name, stat.S_IFMT(mode)))
        return found

    def private_folder(self, folder: str) -> str:
        """Return the folder in which the private entries of a visible one are kept, and make it if need be."""
        private = self._private(folder)
        os.makedirs(private, exist_ok=True)
        return private

    def make_room(self, path: str) -> str:
        """Return the real path at which to create something new."""
        self._require_writable(os.path.dirname(path))
        return self._detach(path)

    def make_private(self, path: str, keep_contents: bool = True) -> str:
        """Return the real path at which to change a file or a link, after copying it there if it was a real one."""
        origin = self._origin(path)
        if origin is None:
            return self._private(path)
        self.private_folder(os.path.dirname(path))
        private = self._private(path)
        try:
            if keep_contents:
                shutil.copy2(origin, private, follow_symlinks=False)
            else:
                open(private, "wb").close()
                shutil.copymode(origin, private)
        except OSError:
            with contextlib.suppress(OSError):
                os.unlink(private)
            raise
        return self._detach(path)

    def remove(self, path: str, is_folder: bool) -> None:
        mode = self.mode(path)
        if not mode:
            raise OSError(errno.ENOENT, "")
        self._require_removable(path, mode, is_folder)
        self._require_writable(os.path.dirname(path))
        self._discard(path)

    def rename(self, source: str, target: str) -> None:
        """Move a file or a folder, without copying any real file."""
        mode = self.mode(source)
        if not mode:
            raise OSError(errno.ENOENT, "")
        if source == target:
            return
        if is_within(target, source):
            raise OSError(errno.EINVAL, "")
        if is_within(source, target):
            raise OSError(errno.ENOTEMPTY, "")
        if is_within(source, SHARED_MEMORY) != is_within(target, SHARED_MEMORY):
            raise OSError(errno.EXDEV, "")
        self._require_writable(os.path.dirname(source))
        self._require_writable(os.path.dirname(target))
        if target_mode := self.mode(target):
            if os.path.samestat(os.lstat(self.locate(source)), os.lstat(self.locate(target))):
                return
            self._require_removable(target, target_mode, stat.S_ISDIR(mode))

        moved = self._node(source)
        self.private_folder(os.path.dirname(target))
        if stat.S_ISDIR(mode) or moved.origin is not None:
            self._discard(target)
        if os.path.lexists(self._private(source)):
            os.replace(self._private(source), self._private(target))
        self._set_node(target, moved)
        self._set_node(source, Node(None))

    def _require_removable(self, path: str, mode: int, is_folder: bool) -> None:
        if is_folder and not stat.S_ISDIR(mode):
            raise OSError(errno.ENOTDIR, "")
        if not is_folder and stat.S_ISDIR(mode):
            raise OSError(errno.EISDIR, "")
        if is_folder and self.entries(path):
            raise OSError(errno.ENOTEMPTY, "")

    def _require_writable(self, folder: str) -> None:
        if not os.access(self._origin(folder) or self._private(folder), os.W_OK):
            raise OSError(errno.EACCES, "")

    def _discard(self, path: str) -> None:
        private = self._private(path)
        mode = _mode(private)
        if stat.S_ISDIR(mode):
            shutil.rmtree(private)
        elif mode:
            os.unlink(private)
        self._set_node(path, Node(None))

    def _detach(self, path: str) -> str:
        """Let nothing real show at the path from now on, and return its private path."""
        self.private_folder(os.path.dirname(path))
        if not self.is_private(path):
            self._set_node(path, Node(None))
        return self._private(path)

    def _private(self, path: str) -> str:
        if is_within(path, SHARED_MEMORY):
            return self._in_memory + path
        return self._on_disk + path

    def _origin(self, path: str) -> str | None:
        node = self.root
        names = _names(path)
        for depth, name in enumerate(names):
            if name not in node.children:
                return _beneath(node.origin, "/".join(names[depth:]))
            node = node.children[name]
        return node.origin

    def _known_node(self, path: str) -> Node | None:
        node = self.root
        for name in _names(path):
            if name not in node.children:
                return None
            node = node.children[name]
        return node

    def _node(self, path: str) -> Node:
        node = self.root
        for name in _names(path):
            node = node.children.setdefault(name, Node(_beneath(node.origin, name)))
        return node

    def _set_node(self, path: str, node: Node) -> None:
        folder, name = os.path.split(path)
        self._node(folder).children[name] = node


def _names(path: str) -> list[str]:
    if path == "/":
        return []
    return path[1:].split("/")


def _beneath(origin: str | None, relative_path: str) -> str | None:
    if origin is None:
        return None
    return f"{origin.rstrip('/')}/{relative_path}"


def _mode(real_path: str) -> int:
    try:
        return os.lstat(real_path).st_mode
    except (FileNotFoundError, NotADirectoryError):
        return 0


def _type_of(entry: os.DirEntry[str]) -> int:
    """Return the type that the listing gave, which spares a `stat` for each file of a dataset. 0 is unknown."""
    if entry.is_file(follow_symlinks=False):
        return stat.S_IFREG
    if entry.is_dir(follow_symlinks=False):
        return stat.S_IFDIR
    if entry.is_symlink():
        return stat.S_IFLNK
    return 0
