"""Isolates on macOS: the command runs in a clone of the working folder, and the sandbox denies other writes."""

from __future__ import annotations

import errno
import os
import subprocess
from collections.abc import Sequence

from mlflow_doctor.dry_run.isolation.layout import Layout
from mlflow_doctor.dry_run.isolation.way import Way


class Sandbox(Way):
    """The way of macOS, which can refuse a write but cannot send it elsewhere."""

    name = "sandbox"
    refusals = (errno.EPERM,)

    @staticmethod
    def working_folder(layout: Layout) -> str:
        return os.path.join(layout.scratch, "project")

    def start(self, command: Sequence[str]) -> int:
        if self.layout.has_real_root:
            raise OSError(errno.ENOTSUP, "on macOS, --log needs --in-place")
        clone = self.working_folder(self.layout)
        temporary = os.path.join(self.layout.scratch, "tmp")
        if not os.path.exists(clone):
            os.mkdir(temporary)
            # On APFS a clone shares its blocks with the original, so no data is copied.
            subprocess.run(["cp", "-c", "-R", "-p", os.getcwd(), clone], check=True)

        os.chdir(clone)
        os.environ["PWD"] = clone
        os.environ["TMPDIR"] = temporary
        return super().start(sandboxed(command, [self.layout.scratch, "/dev", *self.layout.shared]))


def sandboxed(command: Sequence[str], writable: Sequence[str]) -> list[str]:
    """Return the command that runs `command` with writes allowed only beneath those paths."""
    rules = ["(version 1)", "(allow default)", "(deny file-write*)"]
    parameters = []
    for number, path in enumerate(writable):
        # As a parameter, a path needs no quoting.
        parameters += ["-D", f"WRITABLE_{number}={path}"]
        rules.append(f'(allow file-write* (subpath (param "WRITABLE_{number}")))')
    return ["sandbox-exec", *parameters, "-p", "\n".join(rules), "--", *command]
