"""Finds the line of the user's code, and the framework, that an event comes from."""

from __future__ import annotations

import os
import sys
import sysconfig
import traceback
from functools import cache

from mlflow_doctor.core.signals import ignoring

_FRAMEWORKS = {
    "trl": "trl", "transformers": "trainer", "lightning": "lightning", "pytorch_lightning": "lightning",
    "keras": "keras",
}  # fmt: skip


def user_line() -> str:
    """The innermost file and line on the stack that is the user's own."""
    frame = sys._getframe().f_back
    line = ""
    while frame is not None:
        path = frame.f_code.co_filename
        if frame.f_globals.get("__name__") == "mlflow_doctor.collect.loop.dispatcher":
            line = ""  # The frames so far are an observer's, which may be in a file of the user's too.
        elif not line and (name := shown_path(path)):
            line = f"{name}:{frame.f_lineno}"
        frame = frame.f_back
    return line


def framework() -> str:
    """The training framework that is on the stack, or nothing."""
    packages = {str(frame.f_globals.get("__name__")).partition(".")[0] for frame, _ in traceback.walk_stack(None)}
    return next((name for package, name in _FRAMEWORKS.items() if package in packages), "")


@cache
def shown_path(path: str) -> str:
    """The path as it is shown, or nothing for a file of ours or of a library."""
    ours = os.path.dirname(os.path.dirname(os.path.dirname(__file__))) + os.sep
    if path.startswith((ours, sysconfig.get_path("stdlib"), "<frozen")) or "-packages" + os.sep in path:
        return ""
    with ignoring(OSError):  # The working directory may have been deleted.
        return path.removeprefix(os.getcwd() + os.sep)
    return path
