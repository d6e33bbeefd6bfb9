"""`mlflow-doctor preflight`."""

from __future__ import annotations

import contextlib
import sys
import threading
from collections.abc import Callable, Iterator
from dataclasses import replace
from typing import TYPE_CHECKING, Any

import click

from mlflow_doctor.cli.options import output_options, settings_options, tracking_uri_option
from mlflow_doctor.cli.output import Output
from mlflow_doctor.core.config import Config
from mlflow_doctor.core.errors import InputError
from mlflow_doctor.core.text import printable, size
from mlflow_doctor.engine.preflight import inspect_data, inspect_machine, rules_for_preflight, verdict

if TYPE_CHECKING:
    from mlflow_doctor.collect.dataset.inspector import Inspector

_LARGE = 50 << 20
_SECONDS_BETWEEN_UPDATES = {True: 0.2, False: 5.0}
"""On a terminal, and in a log."""


@click.command()
@click.option(
    "--dataset", multiple=True, metavar="PATH", help="A CSV, TSV, JSON Lines or Parquet file, or a folder. Repeatable."
)
@click.option("--eval-dataset", multiple=True, metavar="PATH", help="Look for its rows in the dataset. Repeatable.")
@click.option("--label-column", metavar="NAME", help="Default: guessed.")
@click.option("--input-column", multiple=True, metavar="NAME", help="Default: guessed. Repeatable.")
@click.option("--output-dir", metavar="PATH", help="Where the job will save. Default: the working folder.")
@click.option("--accelerate-config", metavar="FILE", help="Default: the one that `accelerate launch` uses.")
@click.option("--test-cuda/--no-test-cuda", default=True, help="Compute on each GPU, in a child process. Default: on.")
@tracking_uri_option
@settings_options
@output_options
def preflight(
    dataset: tuple[str, ...],
    eval_dataset: tuple[str, ...],
    label_column: str | None,
    input_column: tuple[str, ...],
    output_dir: str | None,
    accelerate_config: str | None,
    test_cuda: bool,
    tracking_uri: str | None,
    settings: dict[str, Any],
    output: Output,
) -> None:
    """Check this machine, and a dataset, before a job costs money."""
    rules = rules_for_preflight(Config.load(settings))
    machine = inspect_machine(output_dir, tracking_uri, accelerate_config, test_cuda)
    try:
        data = inspect_data(dataset or None, eval_dataset or None, label_column, input_column, _progress)
    except InputError as error:  # The machine is still worth reporting.
        message = str(error)
        source = next((path for path in (*dataset, *eval_dataset) if path in message), "")
        output.error(source, message)
        report = verdict(machine, None, rules, without_data="the dataset could not be read")
        output.show(replace(report, judged=False, why_unjudged="The dataset could not be read"), in_full=True)
    else:
        output.show(verdict(machine, data, rules), in_full=True)
    output.finish()


@contextlib.contextmanager
def _progress(inspector: Inspector, total_bytes: int) -> Iterator[None]:
    """Show on stderr how far the inspection of a large dataset has come, for as long as the block runs."""
    if total_bytes < _LARGE:
        yield
        return
    from rich.console import Console
    from rich.text import Text

    console = Console(stderr=True)
    done = threading.Event()
    on_terminal = sys.stderr.isatty()

    def show_until_done(show: Callable[[Text], None]) -> None:
        while not done.wait(_SECONDS_BETWEEN_UPDATES[on_terminal]):
            activity, percent = inspector.progress()
            line = printable(activity)
            if percent is not None:
                line += f": {percent:.0f}%"
            show(Text(line))

    def report() -> None:
        if on_terminal:
            with console.status("") as status:
                show_until_done(status.update)
        else:
            show_until_done(console.print)

    console.print(f"Checking {size(total_bytes)} of data...", highlight=False)
    thread = threading.Thread(target=report, daemon=True)
    thread.start()
    try:
        yield
    finally:
        done.set()
        thread.join()
