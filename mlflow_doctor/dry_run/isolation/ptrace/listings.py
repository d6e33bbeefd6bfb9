"""Lists a folder that holds both real and private entries, in the place of the kernel's `getdents64`."""

from __future__ import annotations

import errno
import os
import stat
import struct
from collections import deque
from pathlib import Path

from mlflow_doctor.dry_run.isolation.ptrace.layer import Layer
from mlflow_doctor.dry_run.isolation.ptrace.thread import Thread

_FIRST_TICKET = 0x7D0C_0000
"""A listing takes several calls. Between them, the descriptor's offset holds a ticket that says which one it is in."""
_HEADER = struct.Struct("=QqHB")
_ANY_INODE = 1
"""The C library passes over an entry whose inode is 0."""


class Listings:
    """Keeps what is left of each listing that has begun."""

    def __init__(self, layer: Layer) -> None:
        self._layer = layer
        self._next_ticket = _FIRST_TICKET
        self._remaining: dict[int, deque[bytes]] = {}

    def continue_listing(self, thread: Thread, folder: str) -> None:
        """Answer the thread's call with the folder's next entries, unless the kernel can."""
        is_listed_truly = self._layer.is_listed_truly(folder)
        if is_listed_truly and not self._remaining:
            return
        ticket = _offset(thread)
        if ticket == 0 and not is_listed_truly:
            ticket = self._begin(folder)
        if not _FIRST_TICKET <= ticket < self._next_ticket:
            return

        records = self._remaining.get(ticket)
        if not records:
            self._remaining.pop(ticket, None)
            thread.answer(0)
            return
        answer = bytearray()
        while records and len(answer) + len(records[0]) <= thread.descriptor(2):
            answer += records.popleft()
        if not answer:
            raise OSError(errno.EINVAL, "")
        thread.write(thread.argument(1), bytes(answer))
        thread.answer_after("lseek", {1: ticket, 2: os.SEEK_SET}, result=len(answer))

    def _begin(self, folder: str) -> int:
        entries = [(".", stat.S_IFDIR), ("..", stat.S_IFDIR), *self._layer.entries(folder)]
        ticket = self._next_ticket
        self._next_ticket += 1
        self._remaining[ticket] = deque(_record(name, kind, ticket) for name, kind in entries)
        return ticket


def _offset(thread: Thread) -> int:
    first_line = Path(f"/proc/{thread.id}/fdinfo/{thread.descriptor(0)}").read_bytes().partition(b"\n")[0]
    return int(first_line.removeprefix(b"pos:"))


def _record(name: str, kind: int, ticket: int) -> bytes:
    """Return a `struct linux_dirent64`. Its name ends with a zero, and its length is a multiple of 8."""
    encoded = os.fsencode(name)
    length = (_HEADER.size + len(encoded) + 8) & ~7
    header = _HEADER.pack(_ANY_INODE, ticket, length, kind >> 12)
    return (header + encoded).ljust(length, b"\0")
