"""Whose a process on a GPU is."""

import os
import sys
from typing import Literal

import psutil

from mlflow_doctor.core.signals import reraise_if_from_signal

_FIRST_PID_NAMESPACE = 0xEFFFFFFC  # PROC_PID_INIT_INO in the Linux kernel
_PARENTS_OF_UNRELATED_JOBS = ("sh", "bash", "zsh", "fish", "dash", "systemd", "init", "cmd.exe", "powershell.exe")


def owner_of(pid: int) -> Literal["self", "family", "other", "unknown"]:
    """Return whose a process is. `family` is another rank, a worker or another trial of the same program."""
    if pid == os.getpid():
        return "self"
    if not sees_host_pids():
        return "unknown"
    try:
        is_family = _is_family(psutil.Process(), psutil.Process(pid))
    except (psutil.Error, OSError):
        reraise_if_from_signal()
        return "unknown"
    return "family" if is_family else "other"


def sees_host_pids() -> bool:
    """Return whether process ids here are those of the host.

    In a container, NVML may give the host's process ids, which mean other processes here, or none.
    """
    try:
        return sys.platform != "linux" or os.stat("/proc/self/ns/pid").st_ino == _FIRST_PID_NAMESPACE
    except OSError:
        reraise_if_from_signal()
        return False


def _is_family(me: psutil.Process, other: psutil.Process) -> bool:
    if other.username() != me.username():
        return False
    if other in me.parents() or me in other.parents() or _program(other) == _program(me):
        return True
    parent = me.parent()
    if parent is None or other.ppid() != parent.pid:
        return False
    return parent.name() not in _PARENTS_OF_UNRELATED_JOBS


def _program(process: psutil.Process) -> str:
    """Return the script or module that a process runs. The trials of a sweep differ only in the arguments after it."""
    words = [word for word in process.cmdline() if not word.startswith("-")]
    if not words:
        return ""
    executable = os.path.basename(words[0])
    if executable.lower().startswith("python") and len(words) > 1:
        return os.path.basename(words[1])
    return executable
