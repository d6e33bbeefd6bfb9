"""Says what a trace watches in each Python process of the command. It imports torch for nobody."""

from __future__ import annotations

from collections.abc import Callable

from mlflow_doctor.collect.loop.location import user_line
from mlflow_doctor.dry_run.script import compiling
from mlflow_doctor.dry_run.script.seeds import seed_everything
from mlflow_doctor.dry_run.trace.lines import LineTracer
from mlflow_doctor.dry_run.trace.records import Metric
from mlflow_doctor.dry_run.trace.stream import TraceWriter
from mlflow_doctor.dry_run.workspace import Workspace
from mlflow_doctor.tracking.scratch import watch_metrics


def watch(workspace: Workspace, after_import: Callable[[str, Callable[[], None]], None]) -> None:
    writer = TraceWriter(workspace.folder)
    lines = LineTracer(writer)

    def watch_training() -> None:
        from mlflow_doctor.dry_run.trace.training import TrainingTracer

        TrainingTracer(workspace, writer, lines).install()

    def note_metric(name: str, value: float) -> None:
        writer.write(Metric(name, value, lines.step, user_line()))

    if workspace.read("plan")["trace"]["is_for_listing"] and not workspace.read("progress"):
        workspace.write("progress", {"activity": "its start", "may_end": True})
    seed_everything(after_import)
    compiling.run_eagerly(after_import)
    after_import("torch", watch_training)
    after_import("mlflow", lambda: watch_metrics(note_metric))
    lines.start()
