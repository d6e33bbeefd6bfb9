"""What each system call that names a file means, and how it is made to act on the private layer."""

from __future__ import annotations

import errno
import itertools
import os
import stat
import struct
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial

from mlflow_doctor.dry_run.isolation.layout import Layout
from mlflow_doctor.dry_run.isolation.ptrace.layer import Layer
from mlflow_doctor.dry_run.isolation.ptrace.listings import Listings
from mlflow_doctor.dry_run.isolation.ptrace.paths import AT_FDCWD, Place, Resolver
from mlflow_doctor.dry_run.isolation.ptrace.thread import Thread

_AT_SYMLINK_NOFOLLOW = 0x100
_AT_REMOVEDIR = 0x200
_AT_SYMLINK_FOLLOW = 0x400
_RENAME_NOREPLACE = 1
_UNIX_FAMILY = struct.pack("H", 1)


@dataclass(frozen=True)
class PathArgument:
    """Where a call has a path. Each number is the position of an argument."""

    position: int
    folder: int | None = None
    """The descriptor of the folder from which a relative path starts."""
    flags: int | None = None
    follows: bool = True
    """Whether a link at the path's end is followed, unless the flags say otherwise."""


class Redirector:
    """Has a method for each kind of call. An OSError from one is the call's result."""

    def __init__(self, layout: Layout, layer: Layer) -> None:
        self._layout = layout
        self._layer = layer
        self._resolver = Resolver(layout, layer)
        self._listings = Listings(layer)

    def look(self, thread: Thread, argument: PathArgument) -> None:
        """Handle a call that changes no file."""
        place = self._resolve(thread, argument)
        if place is not None and place.is_diverted:
            _redirect(thread, argument, place.real_path)

    def open(self, thread: Thread, argument: PathArgument, flags_position: int | None = None) -> None:
        flags = os.O_WRONLY | os.O_CREAT | os.O_TRUNC
        if flags_position is not None:
            flags = thread.argument(flags_position)
        is_exclusive = _has_all(flags, os.O_CREAT | os.O_EXCL)
        place = self._resolve(thread, argument, follow=not is_exclusive and not flags & os.O_NOFOLLOW)
        if place is None:
            return

        changes_contents = bool(flags & (os.O_WRONLY | os.O_RDWR | os.O_TRUNC)) and not is_exclusive
        if place.is_shared or flags & os.O_PATH:
            real_path = place.real_path
        elif _has_all(flags, os.O_TMPFILE) and stat.S_ISDIR(place.mode):
            real_path = self._layer.private_folder(place.path)
        elif flags & os.O_CREAT and not place.mode:
            real_path = self._layer.make_room(place.path)
        elif changes_contents and stat.S_ISREG(place.mode):
            if not os.access(place.real_path, os.W_OK):
                raise OSError(errno.EACCES, "")
            real_path = self._layer.make_private(place.path, keep_contents=not flags & os.O_TRUNC)
        else:
            real_path = place.real_path
        if place.is_diverted or real_path != place.real_path:
            _redirect(thread, argument, real_path)

    def create(self, thread: Thread, argument: PathArgument) -> None:
        """Handle a call that makes a folder, a link or a special file."""
        place = self._resolve(thread, argument, follow=False)
        if place is not None:
            _redirect(thread, argument, self._room_for(place))

    def change(self, thread: Thread, argument: PathArgument) -> None:
        """Handle a call that changes a file's size, permissions, owner, times or attributes."""
        place = self._resolve(thread, argument)
        if place is None:
            if argument.folder is not None:
                self.change_open_file(thread)
        elif place.is_shared or not place.mode or self._layer.is_private(place.path):
            _redirect(thread, argument, place.real_path)
        elif stat.S_ISREG(place.mode) or stat.S_ISLNK(place.mode):
            _redirect(thread, argument, self._layer.make_private(place.path))
        else:
            thread.answer(0)  # A real folder cannot be copied, so the change is dropped.

    def truncate(self, thread: Thread, argument: PathArgument) -> None:
        place = self._resolve(thread, argument)
        if place is not None and stat.S_ISDIR(place.mode):
            raise OSError(errno.EISDIR, "")
        self.change(thread, argument)

    def change_open_file(self, thread: Thread) -> None:
        """Drop such a change if the descriptor is that of a real file, which was opened only to be read."""
        target = self._resolver.target_of(thread.id, thread.descriptor(0))
        is_real_file = target.startswith("/") and self._layer.visible(target) == target
        if is_real_file and not self._resolver.is_shared(target):
            thread.answer(0)

    def remove(self, thread: Thread, argument: PathArgument, is_folder: bool = False) -> None:
        place = self._resolve(thread, argument, follow=False)
        self._resolver.forget_folders()
        if place is None:
            return
        if place.is_shared:
            _redirect(thread, argument, place.real_path)
            return
        self._layer.remove(place.path, is_folder or bool(_flags(thread, argument) & _AT_REMOVEDIR))
        thread.answer(0)

    def rename(self, thread: Thread, old: PathArgument, new: PathArgument) -> None:
        source = self._resolve(thread, old, follow=False)
        target = self._resolve(thread, new, follow=False)
        self._resolver.forget_folders()
        if source is None or target is None:
            return
        if source.is_shared and target.is_shared:
            _redirect(thread, old, source.real_path)
            _redirect(thread, new, target.real_path)
            return

        flags = _flags(thread, new)
        if flags & ~_RENAME_NOREPLACE:
            raise OSError(errno.EINVAL, "")  # So says any file system that cannot exchange two files.
        if flags and source.mode and target.mode:
            raise OSError(errno.EEXIST, "")
        if target.is_shared and stat.S_ISREG(source.mode):
            _redirect(thread, old, self._layer.make_private(source.path))
            _redirect(thread, new, target.real_path)
            return
        if source.is_shared or target.is_shared:
            raise OSError(errno.EXDEV, "")  # Programs then copy, as they do between disks.
        self._layer.rename(source.path, target.path)
        thread.answer(0)

    def link(self, thread: Thread, old: PathArgument, new: PathArgument) -> None:
        source = self._resolve(thread, old, follow=bool(_flags(thread, old) & _AT_SYMLINK_FOLLOW))
        if source is not None and not source.mode and not source.is_shared:
            raise OSError(errno.ENOENT, "")
        self.create(thread, new)
        if source is None:
            # A link to an open file is made only for one that has no name yet, and such a file is private.
            if not self._resolver.target_of(thread.id, thread.descriptor(0)).endswith(" (deleted)"):
                raise OSError(errno.EXDEV, "")
        elif source.is_shared:
            _redirect(thread, old, source.real_path)
        elif stat.S_ISDIR(source.mode):
            raise OSError(errno.EPERM, "")
        else:
            # A real file would be changed through its new name.
            _redirect(thread, old, self._layer.make_private(source.path))

    def use_socket(self, thread: Thread, creates: bool) -> None:
        """Handle `bind` and `connect`, whose address may be a path."""
        address = thread.read(thread.argument(1), min(thread.descriptor(2), 128))
        path = os.fsdecode(address[2:].partition(b"\0")[0])
        if not address.startswith(_UNIX_FAMILY) or not path:
            return
        place = self._resolver.resolve(thread.id, AT_FDCWD, path, follow=not creates)
        real_path = place.real_path
        if creates and not place.mode:
            real_path = self._room_for(place)
        if place.is_diverted or real_path != place.real_path:
            address = _UNIX_FAMILY + os.fsencode(self._shortened(real_path)) + b"\0"
            thread.point_argument_at(1, address)
            thread.set_argument(2, len(address))

    def list_folder(self, thread: Thread) -> None:
        folder = self._layer.visible(self._resolver.target_of(thread.id, thread.descriptor(0)))
        self._listings.continue_listing(thread, folder)

    def name_working_folder(self, thread: Thread) -> None:
        real_path = self._resolver.target_of(thread.id, AT_FDCWD)
        visible = self._layer.visible(real_path)
        if visible == real_path or real_path.endswith(" (deleted)"):
            return
        name = os.fsencode(visible) + b"\0"
        if len(name) > thread.argument(1):
            raise OSError(errno.ERANGE, "")
        thread.write(thread.argument(0), name)
        thread.answer(len(name))

    def _resolve(self, thread: Thread, argument: PathArgument, follow: bool | None = None) -> Place | None:
        """Return where the argument leads, or None if it is empty and the call is about an open file."""
        path = thread.path(argument.position)
        if not path:
            return None
        if follow is None:
            follow = argument.follows and not _flags(thread, argument) & _AT_SYMLINK_NOFOLLOW
        folder = AT_FDCWD
        if argument.folder is not None:
            folder = thread.descriptor(argument.folder)
        place = self._resolver.resolve(thread.id, folder, path, follow or path.endswith("/"))
        if path.endswith("/") and place.mode and not stat.S_ISDIR(place.mode):
            raise OSError(errno.ENOTDIR, "")
        return place

    def _room_for(self, place: Place) -> str:
        if place.is_shared:
            return place.real_path
        if place.mode:
            raise OSError(errno.EEXIST, "")
        return self._layer.make_room(place.path)

    def _shortened(self, real_path: str) -> str:
        """Return the path by way of a link in the scratch folder, as a socket's address holds only 107 bytes."""
        folder, name = os.path.split(real_path)
        links = (os.path.join(self._layout.scratch, str(number)) for number in itertools.count())
        link = next(link for link in links if not os.path.islink(link) or os.readlink(link) == folder)
        if not os.path.islink(link):
            os.symlink(folder, link)
        return os.path.join(link, name)


def _flags(thread: Thread, argument: PathArgument) -> int:
    if argument.flags is None:
        return 0
    return thread.descriptor(argument.flags)


def _has_all(flags: int, wanted: int) -> bool:
    return flags & wanted == wanted


def _redirect(thread: Thread, argument: PathArgument, real_path: str) -> None:
    thread.point_argument_at(argument.position, os.fsencode(real_path) + b"\0")


def handlers(calls: Redirector) -> dict[str, Callable[[Thread], None]]:
    """Return the handler of each call that names a file, by the call's name."""
    first = PathArgument(0)
    first_link = PathArgument(0, follows=False)
    second = PathArgument(1)
    at = PathArgument(1, folder=0)

    def at_with_flags(position: int) -> PathArgument:
        return PathArgument(1, folder=0, flags=position)

    return {
        "open": partial(calls.open, argument=first, flags_position=1),
        "openat": partial(calls.open, argument=at, flags_position=2),
        "creat": partial(calls.open, argument=first),
        "access": partial(calls.look, argument=first),
        "faccessat": partial(calls.look, argument=at),
        "faccessat2": partial(calls.look, argument=at_with_flags(3)),
        "stat": partial(calls.look, argument=first),
        "lstat": partial(calls.look, argument=first_link),
        "newfstatat": partial(calls.look, argument=at_with_flags(3)),
        "statx": partial(calls.look, argument=at_with_flags(2)),
        "statfs": partial(calls.look, argument=first),
        "readlink": partial(calls.look, argument=first_link),
        "readlinkat": partial(calls.look, argument=PathArgument(1, folder=0, follows=False)),
        "getxattr": partial(calls.look, argument=first),
        "lgetxattr": partial(calls.look, argument=first_link),
        "listxattr": partial(calls.look, argument=first),
        "llistxattr": partial(calls.look, argument=first_link),
        "inotify_add_watch": partial(calls.look, argument=second),
        "chdir": partial(calls.look, argument=first),
        "execve": partial(calls.look, argument=first),
        "execveat": partial(calls.look, argument=at_with_flags(4)),
        "mkdir": partial(calls.create, argument=first),
        "mkdirat": partial(calls.create, argument=at),
        "mknod": partial(calls.create, argument=first),
        "mknodat": partial(calls.create, argument=at),
        "symlink": partial(calls.create, argument=second),
        "symlinkat": partial(calls.create, argument=PathArgument(2, folder=1)),
        "truncate": partial(calls.truncate, argument=first),
        "chmod": partial(calls.change, argument=first),
        "fchmodat": partial(calls.change, argument=at),
        "chown": partial(calls.change, argument=first),
        "lchown": partial(calls.change, argument=first_link),
        "fchownat": partial(calls.change, argument=at_with_flags(4)),
        "utime": partial(calls.change, argument=first),
        "utimes": partial(calls.change, argument=first),
        "futimesat": partial(calls.change, argument=at),
        "utimensat": partial(calls.change, argument=at_with_flags(3)),
        "setxattr": partial(calls.change, argument=first),
        "lsetxattr": partial(calls.change, argument=first_link),
        "removexattr": partial(calls.change, argument=first),
        "lremovexattr": partial(calls.change, argument=first_link),
        "fchmod": calls.change_open_file,
        "fchown": calls.change_open_file,
        "fsetxattr": calls.change_open_file,
        "fremovexattr": calls.change_open_file,
        "unlink": partial(calls.remove, argument=first),
        "unlinkat": partial(calls.remove, argument=at_with_flags(2)),
        "rmdir": partial(calls.remove, argument=first, is_folder=True),
        "rename": partial(calls.rename, old=first, new=second),
        "renameat": partial(calls.rename, old=at, new=PathArgument(3, folder=2)),
        "renameat2": partial(calls.rename, old=at, new=PathArgument(3, folder=2, flags=4)),
        "link": partial(calls.link, old=first, new=second),
        "linkat": partial(calls.link, old=at_with_flags(4), new=PathArgument(3, folder=2)),
        "bind": partial(calls.use_socket, creates=True),
        "connect": partial(calls.use_socket, creates=False),
        "getdents64": calls.list_folder,
        "getcwd": calls.name_working_folder,
    }
