"""`mlflow-doctor show`."""

from pathlib import Path

import click

from mlflow_doctor.cli.options import output_options
from mlflow_doctor.cli.output import Output
from mlflow_doctor.core import storage
from mlflow_doctor.core.errors import InputError
from mlflow_doctor.core.report import Report

_LARGEST_BYTES = 1 << 30


@click.command()
@click.argument("path", metavar="REPORT")
@output_options
def show(path: str, output: Output) -> None:
    """Print a saved report: a run's doctor/report.json, or a file from --json-out."""
    try:
        for report in _read(path):
            output.show(report)
    except InputError as error:
        output.error(path, str(error))
    output.finish()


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
