"""Makes this machine look like those that users have, for the processes that one thread starts."""

import contextlib
import ctypes
import errno
import os
import struct
from concurrent.futures import ThreadPoolExecutor

import pytest

from mlflow_doctor.dry_run.isolation import linux
from mlflow_doctor.dry_run.isolation.session import CannotIsolate, working_ways

PR_SET_SECCOMP, PR_CAPBSET_DROP, PR_SET_NO_NEW_PRIVS, CAP_SYS_ADMIN = 22, 24, 38, 21
NUMBERS = {"x86_64": {"unshare": 272, "ptrace": 101}, "aarch64": {"unshare": 97, "ptrace": 117}}


def as_it_is():
    pass


def unprivileged():
    """Overlays then need a user namespace, even for root."""
    with contextlib.suppress(PermissionError):
        linux.call("prctl", PR_CAPBSET_DROP, CAP_SYS_ADMIN, 0, 0, 0)


def container():
    """Docker's default profile forbids namespaces in this way."""
    forbid("unshare")


def locked_down():
    forbid("unshare")
    forbid("ptrace")


def forbid(call):
    number = NUMBERS[os.uname().machine][call]
    program = [(0x20, 0, 0, 0), (0x15, 0, 1, number), (0x06, 0, 0, 0x50000 | errno.EPERM), (0x06, 0, 0, 0x7FFF0000)]
    code = ctypes.create_string_buffer(b"".join(struct.pack("HBBI", *each) for each in program))
    linux.call("prctl", PR_SET_NO_NEW_PRIVS, 1, 0, 0, 0)
    linux.call("prctl", PR_SET_SECCOMP, 2, struct.pack("HP", len(program), ctypes.addressof(code)), 0, 0)


def on(machine, function, *arguments):
    """Call the function in a thread of its own, since what a thread gives up it cannot get back."""
    with ThreadPoolExecutor(1, initializer=machine) as thread:
        return thread.submit(function, *arguments).result()


def require(machine, way):
    try:
        on(machine, lambda: next(working_ways(way)))
    except CannotIsolate:
        pytest.skip(f"this machine does not allow {way}")


MACHINES = [
    pytest.param((as_it_is, "overlay"), id="overlay"),
    pytest.param((unprivileged, "overlay"), id="overlay-in-user-namespace"),
    pytest.param((container, "ptrace"), id="container"),
]
