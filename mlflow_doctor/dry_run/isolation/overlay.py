"""Isolates by overlay mounts, in a mount namespace that ends with the command.

In a user namespace, the kernel refuses an overlay on a folder that has a mount beneath it, as `/` always has. So the
command gets a root of its own. Such folders are rebuilt in it entry by entry, and every other folder is an overlay.
"""

from __future__ import annotations

import contextlib
import errno
import hashlib
import os
import shutil
import stat
import subprocess
from collections.abc import Sequence
from pathlib import Path

import psutil

from mlflow_doctor.dry_run.isolation import linux
from mlflow_doctor.dry_run.isolation.layout import KERNEL_FOLDERS, REAL_ROOT, SHARED_MEMORY, is_within_any
from mlflow_doctor.dry_run.isolation.way import Way

_CLONE_NEWNS = 0x20000
_CLONE_NEWUSER = 0x10000000
_MS_RDONLY = 0x1
_MS_REMOUNT = 0x20
_MS_BIND = 0x1000
_MS_REC = 0x4000
_MS_PRIVATE = 0x40000

_MOST_REBUILT_ENTRIES = 2000
"""More would take longer than the next way does."""
_LARGEST_COPIED_FILE = 1 << 20


class Overlay(Way):
    """The quickest way, where the process may have a mount namespace."""

    name = "overlay"
    # An overlay in a user namespace cannot rename an old folder, change what another user owns, or move a file to
    # another overlay. A large file in a rebuilt folder is a read-only mount.
    refusals = (errno.EXDEV, errno.EOVERFLOW, errno.EACCES, errno.EPERM, errno.EROFS, errno.EBUSY)

    def start(self, command: Sequence[str]) -> int:
        # Only the child enters the namespace. The runner removes the scratch folder, and must see no mount in it.
        self._process = subprocess.Popen(
            command, stdin=subprocess.DEVNULL, start_new_session=True, preexec_fn=self._enter
        )
        return self._process.pid

    def _enter(self) -> None:
        working_folder = os.getcwd()
        self._root = os.path.join(self.layout.scratch, "root")
        self._mount_points = _mount_points()
        self._rebuilt_entries = 0
        self._options = _enter_namespace()
        _mount(None, "/", _MS_REC | _MS_PRIVATE)

        os.makedirs(self._root, exist_ok=True)
        self._rebuild("/")
        if self.layout.memory_scratch:
            self._overlay(SHARED_MEMORY, self.layout.memory_scratch)
        for path in _listening_sockets():
            with contextlib.suppress(OSError):  # It has gone, or is out of our reach.
                self._bind(path)
        for path in self.layout.shared:
            self._bind(path)
        if self.layout.has_real_root:
            os.makedirs(self._root + REAL_ROOT, exist_ok=True)
            _mount("/", self._root + REAL_ROOT, _MS_BIND | _MS_REC)

        os.chroot(self._root)
        os.chdir(working_folder)

    def _rebuild(self, folder: str) -> None:
        if not os.access(folder, os.X_OK):
            return
        for entry in os.scandir(folder):
            self._rebuilt_entries += 1
            if self._rebuilt_entries > _MOST_REBUILT_ENTRIES:
                raise OSError(errno.E2BIG, "too many files lie beside a mount point")
            if entry.is_dir(follow_symlinks=False):
                self._place_folder(entry.path)
            else:
                self._place_file(entry.path)

    def _place_folder(self, path: str) -> None:
        os.makedirs(self._root + path, exist_ok=True)
        if path in KERNEL_FOLDERS:
            self._bind(path)
        elif any(point.startswith(path + "/") for point in self._mount_points):
            self._rebuild(path)
        elif os.access(path, os.X_OK):
            try:
                self._overlay(path, self.layout.scratch)
            except OSError:  # Some file systems, such as FAT, cannot lie under an overlay.
                self._bind_read_only(path)

    def _place_file(self, path: str) -> None:
        status = os.lstat(path)
        placed = self._root + path
        is_small = stat.S_ISREG(status.st_mode) and status.st_size <= _LARGEST_COPIED_FILE
        if stat.S_ISLNK(status.st_mode) or (is_small and os.access(path, os.R_OK)):
            if not os.path.lexists(placed):  # An earlier command of this session may have changed it.
                shutil.copy2(path, placed, follow_symlinks=False)
        else:
            Path(placed).touch()
            self._bind_read_only(path)

    def _overlay(self, path: str, scratch: str) -> None:
        layers = os.path.join(scratch, "layers", hashlib.sha256(os.fsencode(path)).hexdigest())
        folders = {"lowerdir": path, "upperdir": f"{layers}/upper", "workdir": f"{layers}/work"}
        os.makedirs(folders["upperdir"], exist_ok=True)
        os.makedirs(folders["workdir"], exist_ok=True)
        os.chmod(folders["upperdir"], stat.S_IMODE(os.stat(path).st_mode) | stat.S_IRWXU)

        # A path in the options could not hold a comma or a colon. The descriptors are closed as the command starts.
        options = [f"{name}=/proc/self/fd/{os.open(folder, os.O_PATH)}" for name, folder in folders.items()]
        _mount("overlay", self._root + path, 0, "overlay", ",".join([*options, self._options]))

    def _bind(self, path: str) -> None:
        _mount(path, self._root + path, _MS_BIND | _MS_REC)

    def _bind_read_only(self, path: str) -> None:
        self._bind(path)
        # A user namespace may not clear these flags, which have the same numbers in `statvfs` and in `mount`.
        locked = os.statvfs(path).f_flag & (os.ST_NOSUID | os.ST_NODEV | os.ST_NOEXEC)
        _mount(None, self._root + path, _MS_REMOUNT | _MS_BIND | _MS_RDONLY | locked)


def _enter_namespace() -> str:
    """Enter a mount namespace, and return the options for overlays in it."""
    with contextlib.suppress(PermissionError):
        linux.call("unshare", _CLONE_NEWNS)
        # With the machine's own privileges, an overlay renames folders and files without copying them.
        return "redirect_dir=on,metacopy=on"

    user = os.geteuid()
    group = os.getegid()
    linux.call("unshare", _CLONE_NEWUSER | _CLONE_NEWNS)
    Path("/proc/self/setgroups").write_text("deny")
    Path("/proc/self/uid_map").write_text(f"{user} {user} 1")
    Path("/proc/self/gid_map").write_text(f"{group} {group} 1")
    return "userxattr"


def _mount_points() -> list[str]:
    mounts = psutil.disk_partitions(all=True)
    mounts = [mount for mount in mounts if not is_within_any(mount.mountpoint, KERNEL_FOLDERS)]
    if any(mount.fstype == "autofs" for mount in mounts):
        raise OSError(errno.ENOTSUP, "what is mounted on demand would not appear")
    return [mount.mountpoint for mount in mounts]


def _listening_sockets() -> set[str]:
    """Return the sockets of the machine's services. None can be connected to through an overlay."""
    lines = Path("/proc/net/unix").read_text(errors="surrogateescape").splitlines()
    paths = {line.split(maxsplit=7)[-1] for line in lines}
    real_paths = {os.path.realpath(path) for path in paths if path.startswith("/")}
    return {path for path in real_paths if _is_socket(path)}


def _is_socket(path: str) -> bool:
    return os.path.exists(path) and stat.S_ISSOCK(os.stat(path).st_mode)


def _mount(source: str | None, target: str, flags: int, kind: str = "", options: str = "") -> None:
    linux.call("mount", os.fsencode(source or "none"), os.fsencode(target), kind.encode(), flags, options.encode())
