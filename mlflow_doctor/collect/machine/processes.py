"""Whose a process on a GPU is."""

import os
import sys
from typing import Literal

import psutil

from mlflow_doctor.core.signals import reraise_if_from_signal

_FIRST_PID_NAMESPACE = 0xEFFFFFFC  # PROC_PID_INIT_INO in the Linux kernel
_PARENTS_OF_UNRELATED_JOBS = ("sh", "bash", "zsh", "fish", "dash", "systemd", "init", "cmd.exe", "powershell.exe")


def owner_of(pid: int) -> Literal["self", "family", "other", "unknown"]:
    if pid == os.getpid():
        return "self"
    if not sees_host_pids():
        return "unknown"
    try:
        return "family" if _is_family(psutil.Process(), psutil.Process(pid)) else "other"
    except (psutil.Error, OSError):
        reraise_if_from_signal()
        return "unknown"


def sees_host_pids() -> bool:
    """In a container, NVML may give the host's process ids, which mean other processes here, or none."""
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
    return parent is not None and other.ppid() == parent.pid and parent.name() not in _PARENTS_OF_UNRELATED_JOBS


def _program(process: psutil.Process) -> str:
    """The script or module that a process runs. The trials of a sweep differ only in the arguments after it."""
    words = [word for word in process.cmdline() if not word.startswith("-")] or [""]
    is_python = os.path.basename(words[0]).lower().startswith("python")
    return os.path.basename(words[1] if is_python and len(words) > 1 else words[0])
