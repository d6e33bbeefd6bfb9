"""Finds the line of the user's code, and the libraries, that a call comes from."""

from __future__ import annotations

import os
import sys
import sysconfig
import traceback
from functools import cache
from pathlib import Path
from types import CodeType

from mlflow_doctor.core.signals import ignoring

_OUR_FOLDER = f"{Path(__file__).parents[2]}{os.sep}"
_STANDARD_LIBRARY = sysconfig.get_path("stdlib")
"""Asked for once and early: `sysconfig` imports a module, and cannot answer an import hook while it does."""
_ENTRY_POINTS = os.path.join(sysconfig.get_path("scripts"), "")
"""The folder of the small scripts, such as `torchrun`, that start an installed program."""
_FRAMEWORKS = {
    "trl": "trl",
    "transformers": "trainer",
    "lightning": "lightning",
    "pytorch_lightning": "lightning",
    "keras": "keras",
}
"""The name in evidence of each package that runs a training loop. One that builds on another comes before it."""
_base_folder = ""


def user_line(outside: CodeType | None = None) -> str:
    """Return the innermost file and line on the stack that is the user's own, or an empty string.

    Whatever the function with the code `outside` has called is passed over.
    """
    line = ""
    frame = sys._getframe().f_back
    while frame is not None:
        if frame.f_code is outside:
            line = ""
        elif not line:
            path = shown_path(frame.f_code.co_filename)
            if path:
                line = f"{path}:{frame.f_lineno}"
        frame = frame.f_back
    return line


def calling_modules() -> set[str]:
    """Return the import paths of the modules that have a call on the stack."""
    return {str(frame.f_globals.get("__name__")) for frame, _ in traceback.walk_stack(sys._getframe(1))}


def framework() -> str:
    """Return the training framework that has a call on the stack, or an empty string."""
    packages = {module.partition(".")[0] for module in calling_modules()}
    for package, name in _FRAMEWORKS.items():
        if package in packages:
            return name
    return ""


def show_paths_from(folder: str) -> None:
    """Make paths start from this folder, and not from the working directory, which a command may have left."""
    global _base_folder
    _base_folder = folder
    shown_path.cache_clear()
    installed_path.cache_clear()


@cache
def shown_path(path: str) -> str:
    """Return the path as it is shown, or an empty string for a file of ours or of a library."""
    if path.startswith((_OUR_FOLDER, _STANDARD_LIBRARY, _ENTRY_POINTS, "<frozen")) or installed_path(path):
        return ""
    with ignoring(OSError):  # The working directory may have been deleted.
        return path.removeprefix((_base_folder or os.getcwd()) + os.sep)
    return path


@cache
def installed_path(path: str) -> str:
    """Return a file's path from where its package is installed, as in "torch/optim/sgd.py", or an empty string.

    That may be an environment, or the folder of a `pip install --target`.
    """
    _, separator, inside = path.rpartition(f"-packages{os.sep}")
    if separator:
        return inside
    # The first folder is the script's own, whatever else has been put there.
    folders = [each for each in map(str, sys.path[1:]) if each and path.startswith(os.path.join(each, ""))]
    for folder in filter(_holds_distributions, folders):
        return os.path.relpath(path, folder)
    return ""


@cache
def _holds_distributions(folder: str) -> bool:
    with ignoring(OSError):
        return folder != os.getcwd() and any(Path(folder).glob("*.dist-info"))
    return False
