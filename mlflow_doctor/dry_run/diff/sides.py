"""Traces one side of a comparison: a command, perhaps with an older revision laid over the working tree."""

from __future__ import annotations

import shlex
import subprocess
from collections.abc import Callable, Sequence
from dataclasses import asdict, dataclass, replace

from mlflow_doctor.core.errors import InputError
from mlflow_doctor.dry_run.diff.evaluation import printed_metrics
from mlflow_doctor.dry_run.launch import DryRun, Launch, dry_run
from mlflow_doctor.dry_run.script.seeds import ENVIRONMENT
from mlflow_doctor.dry_run.trace.plan import TracePlan
from mlflow_doctor.dry_run.trace.reading import Trace, read_trace
from mlflow_doctor.dry_run.trouble import ScriptFailed, Trouble
from mlflow_doctor.dry_run.workspace import Workspace


@dataclass
class Command:
    """One of the two things that are compared."""

    name: str
    """What messages call it."""
    launch: Launch
    show: Callable[[str], None]

    def trace(self, plan: TracePlan) -> Trace:
        """Run the command in a new isolation. Raise ScriptFailed if it crashes or never trains."""
        trace, trouble = dry_run(self.launch, lambda run: trace_in(run, plan), self._show)
        if trouble is not None:
            raise ScriptFailed(shlex.join(self.launch.command), trouble.after(f"{self.name.capitalize()} failed."))
        return trace

    def _show(self, activity: str) -> None:
        self.show(f"{self.name}, {activity}")


def at_commit(launch: Launch, commit: str) -> Launch:
    """Return the launch with an older commit laid over the working tree.

    Only tracked files change, so the old code finds the data, and an editable install finds the old code.
    """
    return replace(launch, first=["git", "restore", f"--source={commit}", "--worktree", "--", ":/"])


def trace_in(run: DryRun, plan: TracePlan, arguments: Sequence[str] = ()) -> tuple[Trace, Trouble | None]:
    workspace, trouble = run.watch(
        "mlflow_doctor.dry_run.trace.watcher", {"trace": asdict(plan)}, ENVIRONMENT, arguments
    )
    trace = trace_of(workspace)
    if trouble is None and not trace.updates and not plan.is_for_listing:
        trouble = Trouble("The script never updated a weight.")
    return trace, trouble


def trace_of(workspace: Workspace) -> Trace:
    trace = read_trace(workspace.folder)
    trace.has_ended = workspace.read("progress").get("activity") != "done"
    if not trace.metrics:
        trace.metrics = printed_metrics(workspace.output, trace.steps)
    return trace


def commit_of(revision: str) -> str:
    """Return the commit that a revision names in the repository of the working folder."""
    if _git("rev-parse", "--show-toplevel") is None:
        raise InputError("--against needs a git repository, and the working folder is in none. Try --baseline.")
    commit = _git("rev-parse", "--verify", "--quiet", "--end-of-options", f"{revision}^{{commit}}")
    if commit is None:
        raise InputError(f"The repository has no revision {revision!r}. A shallow clone may need `git fetch` first.")
    return commit


def _git(*arguments: str) -> str | None:
    try:
        done = subprocess.run(["git", *arguments], capture_output=True, text=True)
    except OSError as error:
        raise InputError(f"--against needs git, which cannot be started: {error.strerror}.") from error
    return done.stdout.strip() if done.returncode == 0 else None
