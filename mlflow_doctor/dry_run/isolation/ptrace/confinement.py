"""What a process imposes on itself, and so on all that it starts, before it becomes the command."""

from __future__ import annotations

import ctypes
import errno
import os
import struct
from collections.abc import Iterable

from mlflow_doctor.dry_run.isolation import linux
from mlflow_doctor.dry_run.isolation.ptrace.numbers import FIRST_UNKNOWN_CALL, Architecture

_PR_SET_SECCOMP = 22
_PR_SET_NO_NEW_PRIVS = 38
_SECCOMP_MODE_FILTER = 2

_LOAD = 0x20
_JUMP_IF_EQUAL = 0x15
_JUMP_IF_AT_LEAST = 0x35
_JUMP_IF_ANY_BIT = 0x45
_RETURN = 0x06
_ALLOW = 0x7FFF0000
_TRACE = 0x7FF00000
_NO_SUCH_CALL = 0x00050000 | errno.ENOSYS
_NUMBER_OFFSET = 0
_ARCHITECTURE_OFFSET = 4
_FOURTH_ARGUMENT_OFFSET = 40
_AT_EMPTY_PATH = 0x1000

_REFUSED_CALLS = (
    "openat2",
    "io_uring_setup",
    "open_by_handle_at",
    "mount",
    "umount2",
    "fsmount",
    "move_mount",
    "pivot_root",
    "chroot",
)
"""These reach files in ways that we cannot follow. Programs do without the first two, as they do in Docker."""

_LANDLOCK_CREATE_RULESET = 444
_LANDLOCK_ADD_RULE = 445
_LANDLOCK_RESTRICT_SELF = 446
_LANDLOCK_ASK_VERSION = 1
_LANDLOCK_PATH_BENEATH = 1
_WRITE_FILE = 1 << 1
_CHANGE_FOLDER = 0b11_1111_1111 << 4
"""The rights to remove, make and move each kind of entry."""


def give_up_privileges() -> None:
    """Promise to gain no privileges, without which the kernel allows neither of the confinements."""
    linux.call("prctl", _PR_SET_NO_NEW_PRIVS, 1, 0, 0, 0)


def stop_at(calls: Iterable[str], architecture: Architecture) -> None:
    """Install a seccomp filter that hands these calls to the tracer."""
    numbers = architecture.numbers
    program = [_instruction(_LOAD, _ARCHITECTURE_OFFSET)]
    program += [_instruction(_JUMP_IF_EQUAL, architecture.audit_id, if_true=1), _instruction(_RETURN, _NO_SUCH_CALL)]
    program += [_instruction(_LOAD, _NUMBER_OFFSET)]
    program += _return_if(_JUMP_IF_AT_LEAST, FIRST_UNKNOWN_CALL, _NO_SUCH_CALL)
    for name in _REFUSED_CALLS:
        program += _return_if(_JUMP_IF_EQUAL, numbers[name], _NO_SUCH_CALL)

    # The C library makes each `fstat` a `newfstatat` of an empty path. Letting those through halves the stops.
    program += [_instruction(_JUMP_IF_EQUAL, numbers["newfstatat"], if_false=4)]
    program += [_instruction(_LOAD, _FOURTH_ARGUMENT_OFFSET)]
    program += _return_if(_JUMP_IF_ANY_BIT, _AT_EMPTY_PATH, _ALLOW)
    program += [_instruction(_RETURN, _TRACE)]

    for name in calls:
        if name in numbers:
            program += _return_if(_JUMP_IF_EQUAL, numbers[name], _TRACE)
    program += [_instruction(_RETURN, _ALLOW)]

    code = ctypes.create_string_buffer(b"".join(program))
    description = struct.pack("HP", len(program), ctypes.addressof(code))
    linux.call("prctl", _PR_SET_SECCOMP, _SECCOMP_MODE_FILTER, description, 0, 0)


def _return_if(jump: int, operand: int, action: int) -> list[bytes]:
    return [_instruction(jump, operand, if_false=1), _instruction(_RETURN, action)]


def _instruction(code: int, operand: int, if_true: int = 0, if_false: int = 0) -> bytes:
    """Return one instruction of classic BPF. A jump gives the number of instructions to skip."""
    return struct.pack("HBBI", code, if_true, if_false, operand)


def deny_writes_outside(paths: Iterable[str]) -> None:
    """Have Landlock deny every other write, so that no mistake of the tracer's can cost a file.

    Its first version forbids every move between folders, so it is used from the second on, which came in Linux 5.19.
    """
    try:
        version = linux.call("syscall", _LANDLOCK_CREATE_RULESET, None, 0, _LANDLOCK_ASK_VERSION)
    except OSError:
        return
    if version < 2:
        return

    ruleset = linux.call("syscall", _LANDLOCK_CREATE_RULESET, struct.pack("Q", _WRITE_FILE | _CHANGE_FOLDER), 8, 0)
    for path in paths:
        rights = _WRITE_FILE
        if os.path.isdir(path):
            rights |= _CHANGE_FOLDER
        rule = struct.pack("=Qi", rights, os.open(path, os.O_PATH))
        linux.call("syscall", _LANDLOCK_ADD_RULE, ruleset, _LANDLOCK_PATH_BENEATH, rule, 0)
    linux.call("syscall", _LANDLOCK_RESTRICT_SELF, ruleset, 0)
