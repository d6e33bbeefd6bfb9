"""Keeps the script from overwriting, moving or removing a checkpoint that was there before the check began.

What it writes in the place of one goes to the workspace, and is read back from there.
"""

from __future__ import annotations

import builtins
import contextlib
import functools
import hashlib
import io
import os
import shutil
import sys
from collections.abc import Callable
from typing import Any

from mlflow_doctor.check.workspace import Workspace

_SUFFIXES = (".pt", ".pth", ".ckpt", ".bin", ".safetensors", ".keras", ".h5", ".hdf5", ".distcp", ".pth.tar", ".pkl")
_COMPANIONS = (".json", ".metadata")
"""In a folder of checkpoints, such files describe them."""
_open = io.open


class CheckpointGuard:
    def __init__(self, workspace: Workspace, began: float) -> None:
        self._workspace, self._began = workspace, began

    def install(self) -> None:
        builtins.open = io.open = self._guarded_open
        for name in ("remove", "unlink"):
            setattr(os, name, self._removing(getattr(os, name)))
        for name in ("rename", "replace"):
            setattr(os, name, self._moving(getattr(os, name)))
        shutil.rmtree = self._removing(shutil.rmtree)  # type: ignore[assignment]

    def after_imports(self) -> dict[str, Callable[[], None]]:
        """For the libraries that write files without Python's `open`."""

        def torch() -> None:
            module: Any = sys.modules["torch"]
            module.save = module.serialization.save = self._saving(module.save, "f")

        def safetensors() -> None:
            module: Any = sys.modules["safetensors.torch"]
            module.save_file = self._saving(module.save_file, "filename")

        def h5py() -> None:
            file = sys.modules["h5py"].File
            opened, saving = file.__init__, self._saving(file.__init__, "name")
            file.__init__ = lambda this, name, mode="r", *rest, **named: (saving if mode == "w" else opened)(
                this, name, mode, *rest, **named
            )

        return {"torch": torch, "safetensors.torch": safetensors, "h5py": h5py}

    def _is_old(self, path: Any) -> bool:
        if not (isinstance(path, str | os.PathLike) and os.path.isfile(path)):
            return False
        with contextlib.suppress(OSError):
            status = os.stat(path)
            # A `chmod` renews one of these times, and the other may have come from a clock that is ahead.
            return min(status.st_mtime, status.st_ctime) < self._began
        return False

    def _is_protected(self, path: Any) -> bool:
        """A folder is if it holds a checkpoint, however deep."""
        if isinstance(path, str | os.PathLike) and os.path.isdir(path):
            found = (os.path.join(folder, name) for folder, _, names in os.walk(os.fsdecode(path)) for name in names)
            return any(self._is_old(each) and _is_checkpoint(each) for each in found)
        if not self._is_old(path):
            return False
        folder = os.path.dirname(os.path.abspath(path))
        if os.fspath(path).endswith(_COMPANIONS) and folder != os.getcwd():
            return any(name.endswith(_SUFFIXES) for name in os.listdir(folder))
        return _is_checkpoint(os.fspath(path))

    def _substitute(self, path: Any) -> str:
        name = hashlib.sha256(os.fsencode(os.path.realpath(path))).hexdigest()
        return str(self._workspace.folder / name)

    def _hold_back(self, path: Any) -> str:
        self._workspace.add("held-back", os.path.relpath(path))
        return self._substitute(path)

    def _guarded_open(self, file: Any, mode: str = "r", *args: Any, **kwargs: Any) -> Any:
        if "w" in mode and self._is_old(file) and self._is_protected(file):
            file = self._hold_back(file)
        elif mode == "rb" and self._is_old(file) and os.path.exists(substitute := self._substitute(file)):
            file = substitute
        return _open(file, mode, *args, **kwargs)

    def _saving(self, save: Callable[..., Any], keyword: str) -> Callable[..., Any]:
        """The path is the second argument. Whatever file it names is kept."""

        @functools.wraps(save)
        def guarded(*args: Any, **kwargs: Any) -> Any:
            if len(args) > 1 and self._is_old(args[1]):
                args = (args[0], self._hold_back(args[1]), *args[2:])
            elif self._is_old(kwargs.get(keyword)):
                kwargs[keyword] = self._hold_back(kwargs[keyword])
            return save(*args, **kwargs)

        return guarded

    def _removing(self, remove: Callable[..., None]) -> Callable[..., None]:
        @functools.wraps(remove)
        def guarded(path: Any, *args: Any, **kwargs: Any) -> None:
            if kwargs.get("dir_fd") is None and not os.path.islink(path) and self._is_protected(path):
                self._hold_back(path)
            else:
                remove(path, *args, **kwargs)

        return guarded

    def _moving(self, move: Callable[..., None]) -> Callable[..., None]:
        @functools.wraps(move)
        def guarded(src: Any, dst: Any, **kwargs: Any) -> None:
            if self._is_protected(src):
                self._hold_back(src)
            elif self._is_protected(dst):
                substitute = self._hold_back(dst)
                shutil.rmtree(substitute, ignore_errors=True)
                shutil.move(src, substitute)
            else:
                move(src, dst, **kwargs)

        return guarded


def _is_checkpoint(path: str) -> bool:
    """By its name, or by the start of an archive of torch's, a pickle, or a safetensors file."""
    if path.endswith(_SUFFIXES):
        return True
    try:
        with _open(path, "rb") as file:
            head = file.read(512)
    except OSError:
        return False
    return (head.startswith(b"PK") and b"data.pkl" in head) or head.startswith(b"\x80\x02") or head[6:10] == b'\0\0{"'
