"""How each kind of processor numbers the system calls, and where it keeps their arguments."""

from __future__ import annotations

import errno
import os
from dataclasses import dataclass

FIRST_UNKNOWN_CALL = 451
"""Calls from this number on came after Linux 6.4, and any of them may name a file. They fail as on an older kernel."""


@dataclass(frozen=True)
class Architecture:
    """The positions are those in the kernel's `user_regs_struct`."""

    audit_id: int
    register_count: int
    number_register: int
    argument_registers: tuple[int, ...]
    result_register: int
    stack_register: int
    numbers: dict[str, int]


# Each call's number on x86-64 and on ARM64, which lacks the forms that have no folder argument.
_NUMBERS: dict[str, tuple[int, int | None]] = {
    "access": (21, None),
    "bind": (49, 200),
    "chdir": (80, 49),
    "chmod": (90, None),
    "chown": (92, None),
    "chroot": (161, 51),
    "connect": (42, 203),
    "creat": (85, None),
    "execve": (59, 221),
    "execveat": (322, 281),
    "faccessat": (269, 48),
    "faccessat2": (439, 439),
    "fchmod": (91, 52),
    "fchmodat": (268, 53),
    "fchown": (93, 55),
    "fchownat": (260, 54),
    "fremovexattr": (199, 16),
    "fsetxattr": (190, 7),
    "fsmount": (432, 432),
    "futimesat": (261, None),
    "getcwd": (79, 17),
    "getdents64": (217, 61),
    "getxattr": (191, 8),
    "inotify_add_watch": (254, 27),
    "io_uring_setup": (425, 425),
    "lchown": (94, None),
    "lgetxattr": (192, 9),
    "link": (86, None),
    "linkat": (265, 37),
    "listxattr": (194, 11),
    "llistxattr": (195, 12),
    "lremovexattr": (198, 15),
    "lseek": (8, 62),
    "lsetxattr": (189, 6),
    "lstat": (6, None),
    "mkdir": (83, None),
    "mkdirat": (258, 34),
    "mknod": (133, None),
    "mknodat": (259, 33),
    "mount": (165, 40),
    "move_mount": (429, 429),
    "newfstatat": (262, 79),
    "open": (2, None),
    "open_by_handle_at": (304, 265),
    "openat": (257, 56),
    "openat2": (437, 437),
    "pivot_root": (155, 41),
    "readlink": (89, None),
    "readlinkat": (267, 78),
    "removexattr": (197, 14),
    "rename": (82, None),
    "renameat": (264, 38),
    "renameat2": (316, 276),
    "rmdir": (84, None),
    "setxattr": (188, 5),
    "stat": (4, None),
    "statfs": (137, 43),
    "statx": (332, 291),
    "symlink": (88, None),
    "symlinkat": (266, 36),
    "truncate": (76, 45),
    "umount2": (166, 39),
    "unlink": (87, None),
    "unlinkat": (263, 35),
    "utime": (132, None),
    "utimensat": (280, 88),
    "utimes": (235, None),
}

X86_64 = Architecture(
    audit_id=0xC000003E,
    register_count=27,
    number_register=15,
    argument_registers=(14, 13, 12, 7, 9, 8),
    result_register=10,
    stack_register=19,
    numbers={name: number for name, (number, _) in _NUMBERS.items()},
)
ARM64 = Architecture(
    audit_id=0xC00000B7,
    register_count=34,
    number_register=8,
    argument_registers=(0, 1, 2, 3, 4, 5),
    result_register=0,
    stack_register=31,
    numbers={name: number for name, (_, number) in _NUMBERS.items() if number is not None},
)


def this_architecture() -> Architecture:
    machine = os.uname().machine
    known = {"x86_64": X86_64, "aarch64": ARM64}
    if machine not in known:
        raise OSError(errno.ENOTSUP, f"the system calls of {machine} are not known")
    return known[machine]
