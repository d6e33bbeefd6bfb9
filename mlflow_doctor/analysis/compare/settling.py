"""The `diff` command that would settle why two runs differ.

It has `--against` if the source differs, and `--baseline` if the arguments or a main package do, with `OLD_PYTHON` for
the user to replace. Otherwise it runs one command twice, which shows whether the script repeats itself. There is none
for logs or notebooks, or when only the speed differs.
"""

from __future__ import annotations

import re
import shlex
from collections.abc import Sequence

from mlflow_doctor.analysis.compare.differences import MAIN_PACKAGES, changed_settings
from mlflow_doctor.core.comparison import NextStep
from mlflow_doctor.core.evidence.references import RunProfile
from mlflow_doctor.core.text import listed

_COMMIT = re.compile(r"[0-9a-f]{7,64}")
"""Anyone can set the tag, so nothing else is put into a command."""
_OLD_PYTHON = "OLD_PYTHON"


def next_step(run: RunProfile, baseline: RunProfile) -> NextStep | None:
    """Return the command that runs both again and finds where they part, or None if their scripts are not known."""
    if not run.command or not baseline.command:
        return None
    changes = changed_settings(run, baseline)
    files = [each.name for each in changes if each.kind == "file"]
    packages = [each.name for each in changes if each.kind == "package" and each.name in MAIN_PACKAGES]
    has_other_commit = any(each.kind == "commit" and each.name == "commit" for each in changes)
    commit = baseline.settings.get(("commit", "commit"), "")

    options = []
    remarks = []
    if (files or has_other_commit) and _COMMIT.fullmatch(commit):
        options += ["--against", commit[:12]]
        lost = [name for name in files if name in baseline.uncommitted]
        if lost:
            remarks.append(f"Git cannot bring back the uncommitted edits that {baseline.name} had in {listed(lost)}.")
    elif files:
        remarks.append(f"No commit of {baseline.name} is known, so point --baseline at a copy of its {listed(files)}.")

    old_command = list(baseline.command)
    if packages:
        old_command = _under_old_python(old_command)
        remarks.append(f"{_OLD_PYTHON} is a Python with the {listed(packages)} that {baseline.name} had.")
    if old_command != list(run.command) or not options:
        options += ["--baseline", shlex.join(old_command)]
    if old_command == list(run.command) and not files and not has_other_commit:
        remarks.append("No other code or argument was recorded, so this shows whether the script repeats itself.")
    if not run.has_loop:
        remarks.append("It needs a PyTorch loop, and none was seen in this run.")

    advice = " ".join([f"To find where they part, run this with the code of {run.name}.", *remarks])
    return NextStep(advice, shlex.join(["mlflow-doctor", "diff", *options, "--", *run.command]))


def _under_old_python(command: Sequence[str]) -> list[str]:
    if command[0] == "torchrun":
        return [_OLD_PYTHON, "-m", "torch.distributed.run", *command[1:]]
    return [_OLD_PYTHON, *command[1:]]
