"""The process between us and an isolated command. It ends the command's processes, even if we are killed.

It reads its job as a line of JSON on standard input, and writes what happens to the job's `status` file. One more line
asks it to end the command. If the input closes without that line, we have died, so it also removes the scratch folders.
"""

from __future__ import annotations

import contextlib
import json
import os
import shutil
import signal
import stat
import subprocess
import sys
import threading
import time

import psutil

from mlflow_doctor.dry_run.isolation import linux
from mlflow_doctor.dry_run.isolation.layout import Layout
from mlflow_doctor.dry_run.isolation.overlay import Overlay
from mlflow_doctor.dry_run.isolation.ptrace.tracer import Tracer
from mlflow_doctor.dry_run.isolation.sandbox import Sandbox
from mlflow_doctor.dry_run.isolation.shared_folders import remove_unused
from mlflow_doctor.dry_run.isolation.way import Way

WAYS: dict[str, type[Way]] = {way.name: way for way in (Overlay, Tracer, Sandbox, Way)}


def main() -> None:
    job = json.loads(sys.stdin.readline())
    layout = Layout(**job["layout"])
    way = WAYS[job["way"]](layout)
    if psutil.LINUX:
        linux.adopt_orphans()

    try:
        pid = way.start(job["command"])
    except (OSError, subprocess.SubprocessError) as error:
        _report(job["status"], {"error": getattr(error, "strerror", None) or str(error)})
        is_abandoned = not sys.stdin.readline()
    else:
        ender = _Ender(pid)
        ender.start()
        _report(job["status"], {"exit": way.wait()})
        way.finish()
        ender.join()
        is_abandoned = ender.is_abandoned
    if is_abandoned:
        remove_scratch(layout)


class _Ender(threading.Thread):
    """Waits for the next line of input, or its end, and then kills the command with all that it started."""

    def __init__(self, pid: int) -> None:
        super().__init__(daemon=True)
        self._pid = pid
        self.is_abandoned = False

    def run(self) -> None:
        self.is_abandoned = not sys.stdin.readline()
        while family := _living_descendants():
            # All are stopped before any is killed, so that none can react to the death of another.
            for process in family:
                with contextlib.suppress(psutil.Error):
                    process.suspend()
            for process in family:
                with contextlib.suppress(psutil.Error):
                    process.kill()
            time.sleep(0.005)
        if psutil.MACOS:  # It has no way to adopt orphans, but most stay in the command's group.
            with contextlib.suppress(OSError):
                os.killpg(self._pid, signal.SIGKILL)


def _living_descendants() -> list[psutil.Process]:
    return [process for process in psutil.Process().children(recursive=True) if is_alive(process)]


def is_alive(process: psutil.Process) -> bool:
    try:
        return process.is_running() and process.status() != psutil.STATUS_ZOMBIE
    except psutil.Error:
        return False


def _report(path: str, status: dict[str, int | str]) -> None:
    with contextlib.suppress(OSError):  # With a full disk, the command must still be ended.
        with open(f"{path}.partial", "w", encoding="utf-8") as file:
            json.dump(status, file)
        os.replace(f"{path}.partial", path)


def remove_scratch(layout: Layout) -> None:
    """Remove all that the isolation made."""
    for scratch in filter(None, (layout.scratch, layout.memory_scratch)):
        for folder, names, _ in os.walk(scratch):
            for name in names:
                path = os.path.join(folder, name)
                if not os.path.islink(path):  # An overlay and the command may have made folders read-only.
                    with contextlib.suppress(OSError):
                        os.chmod(path, stat.S_IRWXU)
        shutil.rmtree(scratch, ignore_errors=True)
    remove_unused(layout.made)
