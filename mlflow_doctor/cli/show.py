"""`mlflow-doctor show`."""

import os
from pathlib import Path

import click

from mlflow_doctor.cli.options import output_options, tracking_uri_option
from mlflow_doctor.cli.output import Output
from mlflow_doctor.core import storage
from mlflow_doctor.core.errors import InputError
from mlflow_doctor.core.report import Report
from mlflow_doctor.engine.run_ids import is_link, is_run_id

_LARGEST_BYTES = 1 << 30


@click.command()
@click.argument("typed", metavar="RUN|FILE")
@click.option(
    "--experiment", "-e", "experiments", multiple=True, metavar="NAME|ID", help="Where a run's name is looked up."
)
@tracking_uri_option
@output_options
def show(typed: str, experiments: tuple[str, ...], tracking_uri: str | None, output: Output) -> None:
    """Print the report of a run, or a saved one. Nothing is written to the run.

    RUN is an id, the start of one, a name, or a link from the UI. FILE is a run's doctor/report.json, or a file from
    --json-out.
    """
    try:
        if os.path.exists(typed) and not os.path.isdir(typed):  # An output folder often has its run's name.
            reports = _read(typed)
        else:
            reports = [_of_run(typed, experiments, tracking_uri, with_curves=output.html is not None)]
        for report in reports:
            output.show(report)
    except InputError as error:
        output.error(typed, str(error))
    output.finish()


def _of_run(typed: str, experiments: tuple[str, ...], tracking_uri: str | None, with_curves: bool) -> Report:
    # Showing a file needs neither the rules nor MLflow, which take seconds to import.
    from mlflow_doctor.tracking.connect import connect
    from mlflow_doctor.tracking.reports import stored_report
    from mlflow_doctor.tracking.run_names import NoSuchRun, find_run

    try:
        client = connect(tracking_uri)
    except InputError as error:
        if is_run_id(typed) or is_link(typed):
            raise
        raise InputError(f"There is no file {typed}. {error}") from None
    try:
        run = find_run(client, typed, experiments)
    except NoSuchRun as error:
        raise InputError(f"There is no file {typed}. {error}") from None
    return stored_report(client, run, with_curves)


def _read(path: str) -> list[Report]:
    """Return the reports in a file, which holds one, or a list of them under "runs"."""
    try:
        if Path(path).stat().st_size > _LARGEST_BYTES:
            raise InputError(f"{path} is over the limit of 1 GiB for a report.")
        saved = storage.loads(Path(path).read_bytes(), path)
    except OSError as error:
        raise InputError(f"Cannot read {path}: {error.strerror}.") from error
    if isinstance(saved, dict) and isinstance(saved.get("runs"), list):
        return [Report.from_dict(data, path) for data in saved["runs"]]
    return [Report.from_dict(saved, path)]
