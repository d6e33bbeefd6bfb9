"""`mlflow-doctor demo`."""

import os
import shlex
import sys
from importlib.util import find_spec
from pathlib import Path

import click
from rich.console import Console

from mlflow_doctor.core.errors import InputError


@click.command()
@click.option(
    "--folder",
    type=click.Path(file_okay=False, path_type=Path),
    default=Path("mlflow-doctor-demo"),
    help="Where the store goes. Default: ./mlflow-doctor-demo.",
)
def demo(folder: Path) -> None:
    """Train a few small models, some of them broken, into a local store, and show the diagnoses."""
    try:
        folder.mkdir(parents=True, exist_ok=True)
    except OSError as error:
        raise InputError(f"Cannot create {folder}: {error.strerror}.") from error
    os.environ.setdefault("MLFLOW_DISABLE_TELEMETRY", "true")

    from mlflow_doctor.analysis.overview import Overview
    from mlflow_doctor.render import terminal
    from mlflow_doctor.render.html import LOCAL_UI
    from mlflow_doctor.render.overview import print_overview
    from mlflow_doctor.tracking.demo import check_store, save_view, train_all

    check_store(folder / "mlflow.db")
    console = terminal.make_console()
    overview = Overview()
    uri = f"sqlite:///{folder.resolve() / 'mlflow.db'}"
    for outcome in train_all(uri, folder.resolve(), lambda text: console.print(f"\n{text}", style="bold")):
        overview.add(outcome)
    if find_spec("torch"):
        _check_a_script(console)
    console.print()
    print_overview(console, overview)
    command = [_mlflow_program(), "ui", "--backend-store-uri", uri]
    console.print("\nTo see them in the MLflow UI, start it:\n")
    console.print(f"  {shlex.join(command)}\n", style="bold", soft_wrap=True)
    console.print("Then open the runs, with their verdicts as columns:\n")
    console.print(f"  {LOCAL_UI}/{save_view(uri, outcome.experiment_id)}\n", style="bold", soft_wrap=True)


def _mlflow_program() -> str:
    """Return the `mlflow` of this environment, which need not be on the PATH."""
    beside_us = Path(sys.executable).with_name("mlflow")
    if beside_us.exists():
        return str(beside_us)
    return "mlflow"


def _check_a_script(console: Console) -> None:
    from mlflow_doctor.core.config import Config
    from mlflow_doctor.dry_run.check.verdict import Effort, run_check
    from mlflow_doctor.dry_run.isolation.session import IN_PLACE
    from mlflow_doctor.dry_run.launch import Launch
    from mlflow_doctor.render.checklist import check_in_brief
    from mlflow_doctor.render.terminal import print_script_report

    arguments = ["-m", "mlflow_doctor.demo.language_model"]
    console.print("\nChecking a language model that can see the answer:", style="bold")
    console.print(f"  mlflow-doctor check -- python {shlex.join(arguments)}\n")
    # Our own script writes nothing, so it needs no isolation, and the demo works where there is none.
    report, trouble = run_check(Launch([sys.executable, *arguments], isolation=IN_PLACE), Effort(), Config())
    if report is None:
        if trouble:
            raise InputError(trouble.for_terminal())
        raise InputError("The check saw no training.")
    print_script_report(console, report, facts=check_in_brief(report))
